"""Memory that kernels stream through: aligned, and on huge pages where a CPU has them."""

import contextlib
import ctypes
import functools
import itertools
import mmap
import sys
from collections.abc import Sequence

import torch

from mpt.engine.layouts import Layout

_ALIGNMENT = 64  # bytes: a CPU cache line, and a multiple of the widest GPU access
_HUGE_PAGE = 2 << 20

Scratch = dict[tuple[torch.dtype, torch.device], torch.Tensor]  # plans that never run at once may share it


def at_least(scratch: Scratch, size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """So many elements or more. A plan that has the smaller buffer of before keeps that."""
    if (dtype, device) not in scratch or len(scratch[dtype, device]) < size:
        scratch[dtype, device] = torch.zeros(size, dtype=dtype, device=device)
    return scratch[dtype, device]


def aligned(elements: int) -> int:
    """Rounded up, so that what follows them in the scratch starts on a cache line."""
    return elements + -elements % (_ALIGNMENT // 2)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def ask_for_huge_pages(tensors: Sequence[torch.Tensor]) -> None:
    """Streaming through 4 KiB pages costs a TLB miss on each. Call before any of the memory is first touched:
    the advice for neighbours adds up, so that a huge page can span several tensors."""
    large = [tensor for tensor in tensors if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE // 16]
    if sys.platform == "linux" and sum(tensor.nbytes for tensor in large) >= 2 * _HUGE_PAGE:
        for tensor in large:
            before = tensor.data_ptr() % mmap.PAGESIZE
            start, length = ctypes.c_void_p(tensor.data_ptr() - before), ctypes.c_size_t(tensor.nbytes + before)
            with contextlib.suppress(OSError, AttributeError):
                _libc().madvise(start, length, mmap.MADV_HUGEPAGE)


def empty(layout: Layout, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    tensor = torch.empty_strided(*layout, dtype=dtype, device=device)
    if tensor.nbytes >= 2 * _HUGE_PAGE:
        ask_for_huge_pages([tensor])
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
