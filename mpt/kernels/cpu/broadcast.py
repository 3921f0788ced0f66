"""Loads for each element of a tile the value of its row, its column or its unit."""

from collections.abc import Sequence
from typing import Any

from mpt.kernels.cpu.vectors import (
    F32,
    F64,
    I32,
    I64,
    Variable,
    Vector,
    VectorTile,
    constant,
    lane_numbers,
    only_if,
    read,
    where,
)
from mpt.kernels.tables import Axis, Row


def quotient(index: Vector, divisor: Vector, kind: Any = F64) -> Vector:
    """Exact for indices that floats of this kind hold with a few bits to spare, and much faster than dividing."""
    return ((index.cast("sitofp", kind) + 0.5) * (1.0 / divisor.cast("sitofp", kind))).cast("fptosi", index.element)


def _short(x: Vector, limit: Vector | int) -> Vector:
    return where(x < limit, x, limit)


def _ends_passed(steps: Vector, left: Vector, period: Vector) -> Vector:
    """How many ends of periods lie within so many steps, if the first is `left` away. There are fewer steps than
    lanes, so a longer period can stand in as one of that length."""
    period = _short(period, steps.lanes)
    return quotient(steps + (period - _short(left, period)).cast("trunc", I32), period, F32)


def load_along(address: Vector, axis: Sequence[Vector], tile: VectorTile) -> Vector:
    def value(place: Vector, lanes: int = 1) -> Vector:
        return read(address, F32, VectorTile(place, max(lanes, place.lanes)))

    length, stride = axis[Axis.LENGTH], axis[Axis.STRIDE]
    run = quotient(tile.at, stride)
    outer, inner = quotient(run, length), tile.at - run * stride
    first = outer * stride + inner
    if tile.lanes == first.lanes:
        return value(first)
    count = constant(first, I64, tile.lanes) if tile.existing is None else tile.existing
    lanes, runs_left = lane_numbers(first, I32, tile.lanes), (outer + 1) * length - run
    found = Variable(constant(first, F32, 0.0, tile.lanes))
    is_in_a_run, is_in_two_rows = stride - inner >= tile.lanes, (stride == 1) & (length >= tile.lanes)
    with only_if(is_in_a_run):
        found.set(value(first, tile.lanes))
    with only_if(is_in_two_rows):
        found.set(value(first).pick([0] * tile.lanes))
        with only_if(runs_left < count):
            found.set(where(lanes < runs_left.cast("trunc", I32), found.get(), value(first + 1)))
    with only_if((is_in_a_run | is_in_two_rows) ^ True):
        lanes = _short(lanes, count.cast("trunc", I32) - 1)
        runs = _ends_passed(lanes, stride - inner, stride)
        back = (runs - _ends_passed(runs, runs_left, length)).cast("sext", I64) * stride
        found.set(value(first + lanes.cast("sext", I64) - back))
    return found.get()


def load_factors(factors: Vector, row: Sequence[Vector], tile: VectorTile) -> Vector:
    return load_along(factors + 4 * row[Row.FIRST_UNIT], (row[Row.UNIT], constant(factors, I64, 1)), tile)
