"""Finds the live tensors that the addresses in a launch's tables belong to, by asking the garbage collector."""

import gc
import itertools
import weakref
from collections import defaultdict

import numpy as np
import torch

_frozen = []


def _with_subclasses(kind):
    return {kind}.union(*map(_with_subclasses, kind.__subclasses__()))


def _recent():
    objects, kinds = gc.get_objects(), _with_subclasses(torch.Tensor)
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))  # one pass, all in C


def freeze():
    """Takes all that exists now out of later searches, which would otherwise walk the whole of torch."""
    gc.collect()
    _frozen[:] = [reference for reference in _frozen if reference() is not None] + list(map(weakref.ref, _recent()))
    gc.freeze()


def reach(tensor):
    """The bytes from the first element to the end of the last; zero if the storage no longer holds them."""
    if not tensor.numel():
        return 0
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    held = (tensor.storage_offset() + elements) * tensor.itemsize <= tensor.untyped_storage().nbytes()
    return elements * tensor.itemsize if held else 0


def _has_address(tensor):
    if tensor is None or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested and torch._C._has_storage(tensor)


def _meant(candidates, row):
    """A buffer, its first view and a slice of that all start at one address. The row's sizes say which it is."""
    named = [tensor for tensor in candidates if tensor.numel() in row]
    return max(named, key=reach) if named else min(candidates, key=reach)


def pointees(arguments):
    """For each value in an int64 argument at which a live tensor starts, that tensor."""
    tables = [np.atleast_2d(t.numpy()) for t in arguments if t.dtype == torch.int64 and reach(t)]
    rows = defaultdict(set)
    for table in tables:
        for row in table.reshape(-1, table.shape[-1]).tolist():
            for value in row:
                if 1 << 16 <= value < 1 << 56:
                    rows[value].update(row)
    if not rows:
        return []
    candidates = defaultdict(list)
    for tensor in filter(_has_address, (*_recent(), *(reference() for reference in _frozen))):
        if (address := tensor.data_ptr()) in rows and reach(tensor):
            candidates[address].append(tensor)
    return [_meant(found, rows[address]) for address, found in candidates.items()]
