"""Marks what the engine allocates without writing, so that a kernel which reads it gets poison."""

import contextlib
import ctypes
import importlib
import pkgutil
from unittest import mock

import numpy as np
import torch

import mpt.engine

_MARK = 0xFFF5DEAD  # a NaN in float32 and, twice over, in float64; no arithmetic makes it


def is_unwritten(values):
    """For elements of four or eight bytes. Narrower ones have no pattern to spare."""
    return values.view(f"u{values.itemsize}") == (_MARK if values.itemsize == 4 else _MARK << 32 | _MARK)


def marked(tensor):
    if tensor.is_cpu and (words := tensor.nbytes // 4):
        np.frombuffer((ctypes.c_uint32 * words).from_address(tensor.data_ptr()), np.uint32).fill(_MARK)
    return tensor


class _MarkingTorch:
    """The engine's `torch`. Torch itself knows its functions by identity, so they cannot be replaced there."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def empty(self, *args, **kwargs):
        return marked(torch.empty(*args, **kwargs))

    def empty_like(self, *args, **kwargs):
        return marked(torch.empty_like(*args, **kwargs))


@contextlib.contextmanager
def marking():
    with contextlib.ExitStack() as stack:
        for found in pkgutil.iter_modules(mpt.engine.__path__, "mpt.engine."):
            if hasattr(module := importlib.import_module(found.name), "torch"):
                stack.enter_context(mock.patch.object(module, "torch", _MarkingTorch()))
        yield
