"""Primitives for kernels whose 32-bit lanes hold a tile's even elements first, and then its odd ones.

Two 16-bit neighbours share 32 bits in memory. In this order they are split and joined by shifts and masks, where
widening and narrowing in memory's order would take shuffles. Shorts stay in memory's order.
"""

from typing import Any

from llvmlite import ir

from mpt.kernels.cpu import broadcast, lanes
from mpt.kernels.cpu.vectors import F32, I16, I32, Vector, VectorTile, read, write
from mpt.kernels.specs import Dtype


def _paired(x: Vector) -> Vector:
    return x.pick([*range(0, x.lanes, 2), *range(1, x.lanes, 2)])


def _unpaired(x: Vector) -> Vector:
    return x.pick([lane // 2 + lane % 2 * (x.lanes // 2) for lane in range(x.lanes)])


def _words(shorts: Vector) -> Vector:
    return shorts.emit("bitcast", ir.VectorType(I32, shorts.lanes // 2))


def _lengthened(shorts: Vector) -> Vector:
    return (_words(shorts) << 16).joined(_words(shorts) & -0x10000)


def _upper(bits: Any) -> Any:
    if isinstance(bits, int) or bits.lanes == 1 or bits.element == I16:
        return lanes.upper(bits)
    even, odd = bits.pick(range(bits.lanes // 2)), bits.pick(range(bits.lanes // 2, bits.lanes))
    return (((even >> 16) & 0xFFFF) | (odd & -0x10000)).emit("bitcast", ir.VectorType(I16, bits.lanes))


def load(address: Vector, dtype: int, tile: VectorTile) -> Vector:
    if dtype == Dtype.INT8 or tile.lanes == 1:
        return lanes.load(address, dtype, tile)
    if dtype == Dtype.FP32:
        return _paired(lanes.load(address, dtype, tile))
    return _lengthened(read(address, I16, tile)) >> 16


def store(address: Vector, dtype: int, tile: VectorTile, value: Vector) -> None:
    if dtype == Dtype.INT8 or tile.lanes == 1:
        lanes.store(address, dtype, tile, value)
    else:
        write(address, tile, _unpaired(value) if dtype == Dtype.FP32 else _upper(value << 16))


def halves(bits: Vector, tile: VectorTile) -> Vector:
    return lanes.halves(bits, tile) if tile.lanes == 1 else (bits & 0xFFFF).joined((bits >> 16) & 0xFFFF)


PRIMITIVES = {
    "lengthened": _lengthened,
    "upper": _upper,
    "shortened": _upper,
    "to_float": lambda x: (_lengthened(x) >> 16 if x.element == I16 else x).cast("sitofp", F32),
    "load": load,
    "store": store,
    "halves": halves,
    "inside": lambda value, tile: _paired(lanes.inside(_unpaired(value), tile)) if tile.existing is not None else value,
    "load_factors": lambda *arguments: _paired(broadcast.load_factors(*arguments)),
    "load_along": lambda *arguments: _paired(broadcast.load_along(*arguments)),
}
