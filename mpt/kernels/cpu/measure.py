"""The measuring pass on the CPU."""

import functools
import operator

from numba import types

from mpt.kernels.cpu import threads, vectors
from mpt.kernels.cpu.jit import Pointer, claim, compile_kernel, doubles, extent, int32s, int64s
from mpt.kernels.cpu.vectors import F64, Variable, Vector
from mpt.kernels.formats import widen
from mpt.kernels.layout import ABSENT, COLUMNS, DTYPE_NAMES, GRAD, Span, Table
from mpt.kernels.primitives import PER_VARIANT, load

sum_chunk = DTYPE = PER_VARIANT

_LANES = 64  # independent sums, enough to hide the latency of the additions
_AHEAD = 2048  # elements; without software prefetch this pass takes 1.6 times as long on Zen 5


def _sum_of_squares(address: Vector, start: Vector, stop: Vector) -> Vector:
    sums = {lanes: Variable(vectors.constant(address, F64, 0.0, lanes)) for lanes in (_LANES, 1)}
    for tile in vectors.tiles(start, stop, _LANES, _AHEAD):
        # In float64 the square of any fp32 value is exact, so a fused multiply-add gives the same bits.
        g = widen(load(address, DTYPE, tile), DTYPE).cast("fpext", F64)
        sums[tile.lanes].set(g.call("fmuladd", g, sums[tile.lanes].get()))
    return sums[_LANES].get().fold(operator.add) + sums[1].get()


def _measure(shared: Pointer) -> None:
    rows, owners, partials = shared[3], int32s(shared[4]), doubles(shared[5])
    first, end = claim(shared)
    while first < end:
        for chunk in range(first, end):
            row = int64s(rows + 8 * COLUMNS * owners[chunk])
            start, stop = extent(row, chunk)
            partials[chunk] = 0.0 if row[GRAD] == ABSENT else sum_chunk((row[GRAD], start, stop))
        first, end = claim(shared)


@functools.cache
def _kernel(dtype: int) -> threads.Kernel:
    body = vectors.traced(_sum_of_squares, types.float64, DTYPE=dtype)
    return compile_kernel(_measure, DTYPE_NAMES[dtype], sum_chunk=body)


def measure(table: Table, dtype: int, span: Span) -> None:
    threads.run(_kernel(dtype), span, table.rows.data_ptr(), table.owners.data_ptr(), table.partials.data_ptr())
