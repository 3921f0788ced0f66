"""Loads for each element of a tile the value of its row, its column or its unit. No element takes a division."""

import triton.language as tl

from mpt.kernels.gpu.blocks import Access, Tile, as_float64, typed
from mpt.kernels.primitives import Lanes, Several
from mpt.kernels.specs import Dtype
from mpt.kernels.tables import CHUNK, Axis, Row


def existing_lanes(tile: Several) -> Lanes:
    """Their numbers. Those past the end stand for the last."""
    lanes = tl.arange(0, tile[Tile.LANES])
    if tile[Tile.ACCESS] == Access.RAGGED:
        lanes = tl.minimum(lanes, tile[Tile.LEFT] - 1)
    return lanes


def quotient(index: Lanes, inverse: Lanes) -> Lanes:
    """Of an int64, by the float64 inverse of its divisor. The half covers that inverse's rounding."""
    return ((index.to(tl.float64) + 0.5) * inverse).to(tl.int64)


def short_quotient(index: Lanes, inverse: Lanes) -> Lanes:
    """The same for an index below two chunks, by 2^31 // divisor."""
    return tl.umulhi((2 * index + 1).to(tl.uint32), inverse.to(tl.uint32))


def passed(left: Lanes, period: Lanes) -> Lanes:
    """How much of a period lies behind, if so much is left. One that is longer than a chunk ends at most once in a
    chunk, so it can stand in as one of that length."""
    short = tl.minimum(period, CHUNK)
    return (short - tl.minimum(left, short)).to(tl.int32)


def load_along(address: Lanes, axis: Several, tile: Several) -> Lanes:
    length, stride = axis[Axis.LENGTH], axis[Axis.STRIDE]
    run = quotient(tile[Tile.START], as_float64(axis[Axis.PER_STRIDE]))
    outer, inner = quotient(run, as_float64(axis[Axis.PER_LENGTH])), tile[Tile.START] - run * stride
    at = typed(address, Dtype.FP32) + (outer * stride + inner)
    if tile[Tile.ACCESS] != Access.GATHERED:
        lanes = existing_lanes(tile)
        runs = short_quotient(passed(stride - inner, stride) + lanes, axis[Axis.SHORT_PER_STRIDE]).to(tl.int32)
        outers = short_quotient(passed((outer + 1) * length - run, length) + runs, axis[Axis.SHORT_PER_LENGTH])
        # The stride of a row or a column fits in an int32, and so do the steps back within one tile.
        at += lanes + (outers.to(tl.int32) - runs) * stride.to(tl.int32)
    return tl.load(at)


def locate_factors(factors: Lanes, row: Several, start: Lanes) -> Several:
    """What `load_factors` needs for the chunk at `start`. The divisions are here, outside the loop over tiles."""
    unit = start // row[Row.UNIT]
    inverse = tl.full((), 1 << 31, tl.uint32) // tl.minimum(row[Row.UNIT], CHUNK).to(tl.uint32)
    return factors + row[Row.FIRST_UNIT] + unit, passed((unit + 1) * row[Row.UNIT] - start, row[Row.UNIT]), inverse


def load_factors(factors: Several, row: Several, tile: Several) -> Lanes:
    first, behind, inverse = factors
    at = behind + (tile[Tile.START] & (CHUNK - 1)).to(tl.int32) + existing_lanes(tile)
    return tl.load(first + short_quotient(at, inverse))


def load_factors_anywhere(factors: Lanes, row: Several, tile: Several) -> Lanes:
    """`load_factors` for tiles that keep to no chunk."""
    index = tile[Tile.START] if tile[Tile.ACCESS] == Access.GATHERED else tile[Tile.START] + existing_lanes(tile)
    return tl.load(factors + row[Row.FIRST_UNIT] + quotient(index, 1.0 / row[Row.UNIT].to(tl.float64)))
