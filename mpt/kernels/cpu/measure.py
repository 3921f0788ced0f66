"""The measuring pass on the CPU."""

import functools
import operator
from collections.abc import Callable

import numpy as np
from numba import types

from mpt.kernels.cpu import threads, units, vectors
from mpt.kernels.cpu.jit import Pointer, claim, compile_kernel, doubles, extent, group_settings, int32s, int64s, setting
from mpt.kernels.cpu.lanes import traced
from mpt.kernels.cpu.threads import Arg
from mpt.kernels.cpu.vectors import F32, F64, I32, Variable, Vector, VectorTile
from mpt.kernels.decisions import SMALLEST_SUM
from mpt.kernels.elementary import log2_parts, relative_power
from mpt.kernels.formats import widen
from mpt.kernels.launches import Launch
from mpt.kernels.primitives import INF, PER_VARIANT, clamp, load, magnitude, where
from mpt.kernels.specs import Dtype, Norm, NormSpec
from mpt.kernels.tables import ABSENT, CHUNK, GroupSetting, Partial, Row, Span, StepSetting, Tables

reduce_in_fp32 = reduce_chunk = reduce_again = DTYPE = KIND = CLAMPS = PER_VARIANT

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
        if DTYPE == Dtype.BF16 and tile.lanes > 1:  # the order does not matter, so pairs are split where they lie
            pairs = vectors.read(address, I32, VectorTile(tile.at >> 1, tile.lanes // 2, tile.ahead // 2))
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
    """The chunk's two `Partial`s. If they take a second reduction, that finds the chunk in the cache."""
    start, stop = extent(row, chunk)
    elements = (row[Row.GRAD], start, stop)
    is_whole_16_bit = DTYPE != Dtype.FP32 and stop - start == CHUNK
    raw = reduce_in_fp32(elements) if KIND == Norm.SQUARES and is_whole_16_bit else 0.0
    if not SMALLEST_SUM <= raw < INF:
        raw = reduce_chunk(elements)
    if KIND == Norm.POWERS:
        order = np.float32(setting(settings, StepSetting.ORDER))
        return raw, reduce_again((row[Row.GRAD], start, stop, order, np.float32(raw)))
    if CLAMPS and setting(settings, StepSetting.MAX_NORM) < INF:
        clip_value = setting(group_settings(settings, row), GroupSetting.CLIP_VALUE)
        limit = np.float32(clip_value * setting(settings, StepSetting.SCALE))
        if raw > np.float64(limit) * limit:
            return raw, reduce_again((row[Row.GRAD], start, stop, limit, limit))
    return raw, raw if KIND == Norm.SQUARES else 1.0


def _measure(shared: Pointer) -> None:
    rows, owners = shared[Arg.ROWS], int32s(shared[Arg.OWNERS])
    settings, partials = shared[Arg.SETTINGS], doubles(shared[Arg.PARTIALS])
    first, end = claim(shared)
    while first < end:
        for chunk in range(first, end):
            row = int64s(rows + 8 * owners[chunk])
            sums = (0.0, 0.0) if row[Row.GRAD] == ABSENT else _measure_chunk(row, chunk, settings)
            at = Partial.COUNT * chunk
            partials[at + Partial.RAW], partials[at + Partial.CLIPPED] = sums
        first, end = claim(shared)


@functools.cache
def _kernel(spec: NormSpec) -> threads.Kernel:
    if spec.kind == Norm.UNITS:
        return units.kernel(spec)
    first = {Norm.SQUARES: _squares, Norm.MAGNITUDES: _magnitudes, Norm.PEAK: _peak, Norm.POWERS: _peak}[spec.kind]
    reductions = {
        "reduce_in_fp32": _short_squares,
        "reduce_chunk": first,
        "reduce_again": _powers if spec.kind == Norm.POWERS else _clamped_squares,
    }
    constants = {"DTYPE": spec.grad, "KIND": spec.kind, "CLAMPS": spec.clamps}
    bodies = {name: traced(reduction, types.float64, **constants) for name, reduction in reductions.items()}
    return compile_kernel(_measure, spec.name, **bodies, **constants)


def measure(tables: Tables, spec: NormSpec, span: Span) -> Launch:
    return threads.parallel("measure", _kernel(spec), tables, span)
