"""The measuring pass for unit-wise clipping, on the CPU."""

import operator
from typing import Any

import numpy as np
from numba import types

from mpt.kernels.cpu import threads, vectors
from mpt.kernels.cpu.jit import Pointer, claim, compile_kernel, doubles, extent, floats, int32s, int64s, setting
from mpt.kernels.cpu.vectors import F64, Variable, Vector
from mpt.kernels.decisions import judge_unit, pack_factor
from mpt.kernels.formats import widen
from mpt.kernels.layout import (
    ABSENT,
    CLIP_VALUE,
    CLIPPED,
    COEFS,
    COLUMNS,
    FIRST_CHUNK,
    FIRST_PIECE,
    FIRST_UNIT,
    FLOOR,
    GRAD,
    GROUP,
    PARTIALS,
    PIECES,
    RATIO,
    RAW,
    REFERENCE,
    SCALE,
    UNIT,
    Gauge,
    Variant,
)
from mpt.kernels.primitives import PER_VARIANT, clamp, load

sum_unit = update_unit = UPDATES = SPARES = DTYPE = CLAMPS = REFERENCE_DTYPE = PER_VARIANT

_LANES, _AHEAD = 32, 1024


def _sums(grad: Vector, reference: Vector, start: Vector, stop: Vector, limit: Vector) -> tuple[Vector, ...]:
    """The three sums of `Table.pieces`."""
    totals = [{n: Variable(vectors.constant(grad, F64, 0, n)) for n in (_LANES, 1)} for _ in range(PIECES)]
    for tile in vectors.tiles(start, stop, _LANES, _AHEAD):
        g = widen(load(grad, DTYPE, tile), DTYPE)
        w = None if REFERENCE_DTYPE == ABSENT else widen(load(reference, REFERENCE_DTYPE, tile), REFERENCE_DTYPE)
        for total, value in zip(totals, (g, clamp(g, limit) if CLAMPS else None, w), strict=True):
            if value is not None:
                total[tile.lanes].set(vectors.add_square(total[tile.lanes].get(), value))
    raw, clamped, weights = (total[_LANES].get().fold(operator.add) + total[1].get() for total in totals)
    return raw, clamped if CLAMPS else raw, weights


def _measure_chunk(shared: Pointer, index: int, chunk: int) -> tuple[float, float]:
    row_at, settings, pieces, factors = (
        shared[3] + 8 * COLUMNS * index,
        shared[5],
        doubles(shared[7]),
        floats(shared[8]),
    )
    row = int64s(row_at)
    start, stop = extent(row, chunk)
    length, scale = row[UNIT], setting(settings, 0, SCALE)
    limit = np.float32(setting(settings, row[GROUP], CLIP_VALUE) * scale)
    ratio, floor = setting(settings, row[GROUP], RATIO), setting(settings, row[GROUP], FLOOR)
    whole = row[FIRST_PIECE] == ABSENT
    if whole:  # take the units that begin in this chunk, to their ends
        start, stop = -(-start // length) * length, -(-stop // length) * length
    raw = clipped = 0.0
    for unit in range(start // length, -(-stop // length)):
        sums = sum_unit((row[GRAD], row[REFERENCE], max(unit * length, start), min((unit + 1) * length, stop), limit))
        raw += sums[0]
        if whole:
            factor, left = judge_unit(sums[1], sums[2], ratio, floor, scale)
            factors[row[FIRST_UNIT] + unit] = pack_factor(factor)
            clipped += left
            if UPDATES and (factor < 1 or not SPARES):
                coefs = shared[9] + 4 * COEFS * index
                update_unit((row_at, coefs, shared[8], shared[10], unit * length, (unit + 1) * length))
        else:
            for k in range(PIECES):
                pieces[PIECES * (row[FIRST_PIECE] + chunk - row[FIRST_CHUNK] + unit) + k] = sums[k]
    return raw, clipped


def _measure_units(shared: Pointer) -> None:
    rows, owners, partials = int64s(shared[3]), int32s(shared[4]), doubles(shared[6])
    first, end = claim(shared)
    while first < end:
        for chunk in range(first, end):
            absent = rows[COLUMNS * owners[chunk] + GRAD] == ABSENT
            sums = (0.0, 0.0) if absent else _measure_chunk(shared, owners[chunk], chunk)
            partials[PARTIALS * chunk + RAW], partials[PARTIALS * chunk + CLIPPED] = sums
        first, end = claim(shared)


def _nothing(*arguments: Vector) -> None:
    pass


def kernel(gauge: Gauge, variant: Variant | None = None, update: Any = None) -> threads.Kernel:
    """With a variant and its traced `update`, the kernel also updates each unit once it has its factor."""
    body = vectors.traced(_sums, types.UniTuple(types.float64, PIECES), **gauge.constants)
    name = f"{gauge.name}_{variant.name}" if variant else gauge.name
    then = {"update_unit": update or vectors.traced(_nothing), "UPDATES": bool(variant)}
    return compile_kernel(_measure_units, name, sum_unit=body, SPARES=bool(variant and variant.rule.spares), **then)
