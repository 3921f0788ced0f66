"""Adds up the chunks' sums of each tensor, in Triton."""

import functools

import torch
import triton.language as tl

from mpt.kernels.decisions import counted_and_fault
from mpt.kernels.gpu.blocks import add_up, load_tuple
from mpt.kernels.gpu.jit import Kernel, as_launch
from mpt.kernels.launches import Launch
from mpt.kernels.primitives import Lanes
from mpt.kernels.tables import Segment

LANES = 1024  # never tuned: it fixes the order of the additions


def _sum_segments(values: Lanes, segments: Lanes, sums: Lanes, faults: Lanes, width: int) -> None:
    """One program for each column of each segment."""
    at = tl.program_id(0)
    segment = load_tuple(segments + at // width * Segment.COUNT, Segment.COUNT)
    totals = tl.zeros((LANES,), tl.float64)
    done = segment[Segment.FIRST]
    while done < segment[Segment.END]:
        chunk = done + tl.arange(0, LANES)
        totals += tl.load(values + chunk * width + at % width, chunk < segment[Segment.END], other=0.0)
        done += LANES
    counted, fault = counted_and_fault(add_up(totals), segment[Segment.COUNTED] != 0)
    tl.store(sums + at, counted)
    tl.store(faults + at, fault)


@functools.cache
def _kernel() -> Kernel:
    return Kernel(_sum_segments, "sum_segments")


def sum_segments(values: torch.Tensor, segments: torch.Tensor, sums: torch.Tensor, faults: torch.Tensor) -> Launch:
    kernel = _kernel().bind(sums.numel(), values, segments, sums, faults, sums.shape[1], warps=4)
    return as_launch("sum_segments", kernel)
