"""Flat buffers, and aligned views into them."""

import contextlib
import ctypes
import functools
import itertools
import mmap
import sys
from collections.abc import Sequence

import torch

from mpt.engine.tensors import Layout, has_memory, is_dense

_ALIGNMENT = 64  # bytes: a CPU cache line, and a multiple of the widest GPU access
_HUGE_PAGE = 2 << 20


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _ask_for_huge_pages(flat: torch.Tensor) -> None:
    """Streaming through 4 KiB pages costs a TLB miss on each. Call before the memory is first touched."""
    if sys.platform == "linux" and flat.is_cpu and flat.nbytes >= 2 * _HUGE_PAGE:
        skip = -flat.data_ptr() % mmap.PAGESIZE
        with contextlib.suppress(OSError, AttributeError):
            start, length = ctypes.c_void_p(flat.data_ptr() + skip), ctypes.c_size_t(flat.nbytes - skip)
            _libc().madvise(start, length, mmap.MADV_HUGEPAGE)


def empty(layout: Layout, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    tensor = torch.empty_strided(*layout, dtype=dtype, device=device)
    _ask_for_huge_pages(tensor)
    return tensor


def allocate(
    layouts: Sequence[Layout], dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """One zeroed buffer, and a view into it for each layout."""
    unit = _ALIGNMENT // dtype.itemsize
    starts = [0, *itertools.accumulate(-(-shape.numel() // unit) * unit for shape, _ in layouts)]
    flat = empty((torch.Size(starts[-1:]), (1,)), dtype, device).zero_()
    # Detached, so that a view whose `.data` is replaced lets go of the buffer.
    return flat, [flat.as_strided(*layout, start).detach() for layout, start in zip(layouts, starts, strict=False)]


def with_own_storage(view: torch.Tensor) -> torch.Tensor:
    """The same memory, as a tensor that pickles without the rest of its buffer. Do not keep it: it would not
    notice if the buffer were resized or moved to shared memory."""
    if not is_dense(view) or not has_memory(view):  # its owner has put something else into it
        return view.detach()
    start = int(view.storage_offset()) * view.itemsize
    storage = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())
