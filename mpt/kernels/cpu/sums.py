"""Adds up the chunks' sums of each tensor, on the CPU."""

import functools

import torch

from mpt.kernels.cpu import threads
from mpt.kernels.cpu.jit import Pointer, compile_kernel, doubles, int64s, take
from mpt.kernels.decisions import counted_and_fault
from mpt.kernels.launches import Launch
from mpt.kernels.tables import Segment


def _sum_segments(arguments: Pointer) -> None:
    values_at, segments_at, sums_at, faults_at, count, width = take(arguments, 6)
    values, sums, faults = doubles(values_at), doubles(sums_at), doubles(faults_at)
    for index in range(count):
        segment = int64s(segments_at + 8 * Segment.COUNT * index)
        for column in range(width):
            total = 0.0
            for chunk in range(segment[Segment.FIRST], segment[Segment.END]):
                total += values[width * chunk + column]
            at = width * index + column
            sums[at], faults[at] = counted_and_fault(total, segment[Segment.COUNTED] != 0)


@functools.cache
def _kernel() -> threads.Kernel:
    return compile_kernel(_sum_segments, "sum_segments")


def sum_segments(values: torch.Tensor, segments: torch.Tensor, sums: torch.Tensor, faults: torch.Tensor) -> Launch:
    return threads.serial("sum_segments", _kernel(), values, segments, sums, faults, *sums.shape)
