"""The measuring pass on the CPU."""

import functools
import operator
from collections.abc import Callable

import numpy as np
from numba import types

from mpt.kernels.cpu import threads, units, vectors
from mpt.kernels.cpu.jit import Pointer, claim, compile_kernel, doubles, extent, int32s, int64s, setting
from mpt.kernels.cpu.vectors import F32, F64, I32, Tile, Variable, Vector
from mpt.kernels.formats import widen
from mpt.kernels.layout import (
    ABSENT,
    BF16,
    CHUNK,
    CLIP_VALUE,
    CLIPPED,
    COLUMNS,
    FP32,
    GRAD,
    GROUP,
    MAGNITUDES,
    MAX_NORM,
    ORDER,
    PARTIALS,
    PEAK,
    POWERS,
    RAW,
    SCALE,
    SMALLEST_SUM,
    SQUARES,
    UNITS,
    Gauge,
    Span,
    Table,
)
from mpt.kernels.powers import log2_parts, relative_power
from mpt.kernels.primitives import INF, PER_VARIANT, clamp, load, magnitude, where

quick_look = first_look = second_look = DTYPE = KIND = CLAMPS = PER_VARIANT

_LANES = 64  # independent sums, enough to hide the latency of the additions
_AHEAD = 2048  # elements; without software prefetch this pass takes 1.6 times as long on Zen 5

Combine = Callable[[Vector, Vector], Vector]


def _reduce(address: Vector, start: Vector, stop: Vector, element: object, add: Combine, merge: Combine) -> Vector:
    """Folds each fp32 value into its lane's total with `add`, then the lanes with `merge`."""
    totals = {lanes: Variable(vectors.constant(address, element, 0, lanes)) for lanes in (_LANES, 1)}
    for tile in vectors.tiles(start, stop, _LANES, _AHEAD):
        totals[tile.lanes].set(add(totals[tile.lanes].get(), widen(load(address, DTYPE, tile), DTYPE)))
    return merge(totals[_LANES].get().fold(merge), totals[1].get())


def _squares(address: Vector, start: Vector, stop: Vector) -> Vector:
    return _reduce(address, start, stop, F64, vectors.add_square, operator.add)


def _short_squares(address: Vector, start: Vector, stop: Vector) -> Vector:
    """For 16-bit values, which arrive faster than a CPU turns them into float64: eight squares at a time are first
    added in fp32. The result is of no use if that overflowed or underflowed."""
    totals = {lanes: Variable(vectors.constant(address, F64, 0, max(1, lanes // 8))) for lanes in (2 * _LANES, 1)}
    for tile in vectors.tiles(start, stop, 2 * _LANES, _AHEAD):
        if DTYPE == BF16 and tile.lanes > 1:  # the order does not matter, so pairs are split where they lie
            pairs = vectors.read(address, I32, Tile(tile.at >> 1, tile.lanes // 2, tile.ahead // 2))
            low, high = (pairs << 16).cast("bitcast", F32), (pairs & -0x10000).cast("bitcast", F32)
            squares = low * low + high * high
        else:
            g = widen(load(address, DTYPE, tile), DTYPE)
            squares = g * g
        total = totals[tile.lanes]
        total.set(total.get() + squares.fold(operator.add, total.get().lanes).cast("fpext", F64))
    return totals[2 * _LANES].get().fold(operator.add) + totals[1].get()


def _clamped_squares(address: Vector, start: Vector, stop: Vector, limit: Vector, _: Vector) -> Vector:
    return _reduce(address, start, stop, F64, lambda total, g: vectors.add_square(total, clamp(g, limit)), operator.add)


def _magnitudes(address: Vector, start: Vector, stop: Vector) -> Vector:
    return _reduce(address, start, stop, F64, lambda total, g: total + magnitude(g).cast("fpext", F64), operator.add)


def _peak(address: Vector, start: Vector, stop: Vector) -> Vector:
    def larger(a: Vector, b: Vector) -> Vector:
        return where(a > b, a, b)

    # As integers, magnitudes keep their order and a NaN beats them all.
    bits = _reduce(address, start, stop, I32, lambda top, g: larger(top, magnitude(g).cast("bitcast", I32)), larger)
    return bits.cast("bitcast", F32).cast("fpext", F64)


def _powers(address: Vector, start: Vector, stop: Vector, order: Vector, peak: Vector) -> Vector:
    peak_log = log2_parts(peak)

    def add(total: Vector, g: Vector) -> Vector:
        return total + relative_power(magnitude(g), peak_log, order).cast("fpext", F64)

    return _reduce(address, start, stop, F64, add, operator.add)


def _measure_chunk(row: Pointer, chunk: int, settings: int) -> tuple[float, float]:
    """RAW and CLIPPED. A second look finds the chunk in the cache."""
    start, stop = extent(row, chunk)
    raw = quick_look((row[GRAD], start, stop)) if KIND == SQUARES and DTYPE != FP32 and stop - start == CHUNK else 0.0
    if not SMALLEST_SUM <= raw < INF:
        raw = first_look((row[GRAD], start, stop))
    if KIND == POWERS:
        return raw, second_look((row[GRAD], start, stop, np.float32(setting(settings, 0, ORDER)), np.float32(raw)))
    if CLAMPS and setting(settings, 0, MAX_NORM) < INF:
        limit = np.float32(setting(settings, row[GROUP], CLIP_VALUE) * setting(settings, 0, SCALE))
        if raw > np.float64(limit) * limit:
            return raw, second_look((row[GRAD], start, stop, limit, limit))
    return raw, raw if KIND == SQUARES else 1.0


def _measure(shared: Pointer) -> None:
    rows, owners, settings, partials = shared[3], int32s(shared[4]), shared[5], doubles(shared[6])
    first, end = claim(shared)
    while first < end:
        for chunk in range(first, end):
            row = int64s(rows + 8 * COLUMNS * owners[chunk])
            sums = (0.0, 0.0) if row[GRAD] == ABSENT else _measure_chunk(row, chunk, settings)
            partials[PARTIALS * chunk + RAW], partials[PARTIALS * chunk + CLIPPED] = sums
        first, end = claim(shared)


@functools.cache
def _kernel(gauge: Gauge) -> threads.Kernel:
    if gauge.kind == UNITS:
        return units.kernel(gauge)
    first = {SQUARES: _squares, MAGNITUDES: _magnitudes, PEAK: _peak, POWERS: _peak}[gauge.kind]
    looks = {
        "quick_look": _short_squares,
        "first_look": first,
        "second_look": _powers if gauge.kind == POWERS else _clamped_squares,
    }
    bodies = {name: vectors.traced(look, types.float64, **gauge.constants) for name, look in looks.items()}
    return compile_kernel(_measure, gauge.name, **bodies, **gauge.constants)


def measure(table: Table, gauge: Gauge, span: Span) -> None:
    tensors = (table.rows, table.owners, table.settings, table.partials, table.pieces, table.factors)
    threads.run(_kernel(gauge), span, *(tensor.data_ptr() for tensor in tensors))
