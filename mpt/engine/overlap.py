"""Finds tensors that share memory. Kernels would write such elements twice, or read them half updated."""

import itertools
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np
import torch

from mpt.engine import layouts


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """An array at the same addresses, for NumPy's exact test. Nothing reads it, so they may be a GPU's."""
    axes = layouts.axes(tensor)[::-1]
    described = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(size for _, size in axes),
        "strides": tuple(stride * tensor.itemsize for stride, _ in axes),
        "typestr": f"V{tensor.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=described))


def repeats_elements(tensor: torch.Tensor) -> bool:
    """Whether two of its elements share memory, as in an expanded tensor."""
    if not tensor.numel() or not tensor.data_ptr() or layouts.is_dense(tensor):
        return False
    array = _as_array(tensor)
    while array.ndim:
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def ranges_meet(starts: np.ndarray, ends: np.ndarray, written: int) -> bool:
    """Whether any of the first `written` ranges of addresses meets any other range. None may be empty."""
    order = starts[:written].argsort()
    low, high = starts[order], ends[order]
    if np.count_nonzero(low[1:] < high[:-1]):
        return True
    return bool(np.count_nonzero(high.searchsorted(starts[written:], "right") < low.searchsorted(ends[written:])))


def _overlapping_clusters(ranges: list[tuple[int, int, int]]) -> Iterator[list[int]]:
    """From (start, end, index): the indices of each cluster of several ranges that meet."""
    cluster: list[int] = []
    reached = 0
    for start, end, index in sorted(ranges):
        if start >= reached:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(index)
        reached = max(reached, end)
    if len(cluster) > 1:
        yield cluster


def _by_columns(tensors: Sequence[torch.Tensor], cluster: list[int]) -> Iterator[list[int]]:
    """Splits a cluster of column blocks of one matrix: their address ranges overlap, but not within one row."""
    arrays = [_as_array(tensors[index]) for index in cluster]
    if len(pitches := {array.strides[:1] for array in arrays}) == 1 and (pitch := sum(*pitches)):
        starts = [(tensors[index].data_ptr() - tensors[cluster[0]].data_ptr()) % pitch for index in cluster]
        widths = [layouts.reach(tensors[k]) - pitch * (len(a) - 1) for k, a in zip(cluster, arrays, strict=True)]
        ranges = [(start, start + width, k) for start, width, k in zip(starts, widths, cluster, strict=True)]
        if all(end <= pitch for _, end, _ in ranges):
            return _overlapping_clusters(ranges)
    return iter([cluster])


def pairs(tensors: Sequence[torch.Tensor], written: int) -> Iterator[tuple[int, int]]:
    """The indices, lower first, of two tensors that share an element, of which one is among the first `written`."""
    ranges = [(t.data_ptr(), t.data_ptr() + layouts.reach(t), k) for k, t in enumerate(tensors) if t.numel()]
    for wide in _overlapping_clusters([each for each in ranges if each[0]]):
        for cluster in map(sorted, _by_columns(tensors, wide)):
            arrays = {index: _as_array(tensors[index]) for index in cluster}
            for first, second in itertools.combinations(cluster, 2):
                if first >= written:  # the cluster is sorted, so the remaining pairs are only read
                    break
                if tensors[first].device == tensors[second].device and np.shares_memory(arrays[first], arrays[second]):
                    yield first, second
