"""The `primitives` on the CPU's vectors, and the bridge that lets Numba call shared code on them."""

import functools
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from mpt.kernels.cpu.broadcast import load_along, load_factors
from mpt.kernels.cpu.vectors import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Vector,
    VectorTile,
    clamp,
    constant,
    lane_numbers,
    only_if,
    read,
    where,
    write,
)
from mpt.kernels.primitives import Specializer
from mpt.kernels.specs import Dtype
from mpt.kernels.tables import BLOCK, CHUNK


def _stored_as(dtype: int) -> Any:
    return I8 if dtype == Dtype.INT8 else I16


def load(address: Vector, dtype: int, tile: VectorTile) -> Vector:
    if dtype == Dtype.FP32:
        return read(address, F32, tile)
    return read(address, _stored_as(dtype), tile).cast("sext", I16 if dtype == Dtype.INT8 else I32)


def store(address: Vector, dtype: int, tile: VectorTile, value: Vector) -> None:
    write(address, tile, value if dtype == Dtype.FP32 else value.cast("trunc", _stored_as(dtype)))


def upper(bits: Any) -> Any:
    if isinstance(bits, int):
        return bits >> 16
    return bits if bits.element == I16 else (bits >> 16).cast("trunc", I16)


def lengthened(shorts: Vector) -> Vector:
    return shorts.cast("zext", I32) << 16


def _blocks(tile: VectorTile) -> VectorTile:
    return VectorTile(tile.at >> (BLOCK.bit_length() - 1), max(1, tile.lanes // BLOCK))


def load_headers(address: Vector, tile: VectorTile) -> Vector:
    return read(address, I16, _blocks(tile)).cast("sext", I32)


def store_headers(address: Vector, tile: VectorTile, header: Vector) -> None:
    write(address, _blocks(tile), header.cast("trunc", I16))


def inside(value: Vector, tile: VectorTile) -> Vector:
    return value if tile.existing is None else where(_lane_numbers(tile) < tile.existing.cast("trunc", I32), value, 0.0)


def larger(a: Vector, b: Any) -> Vector:
    return where(a > b, a, b)


def smaller(a: Vector, b: Any) -> Vector:
    return where(a < b, a, b)


def pair_numbers(tile: VectorTile) -> Vector:
    pairs = tile._replace(lanes=max(1, tile.lanes // 2))
    return ((tile.at & (CHUNK - 1)) >> 1).cast("trunc", I32) + _lane_numbers(pairs)


def halves(bits: Vector, tile: VectorTile) -> Vector:
    if tile.lanes == 1:
        return where((tile.at & 1) == 0, bits, bits >> 16) & 0xFFFF
    return bits.emit("bitcast", ir.VectorType(I16, tile.lanes)).cast("zext", I32)


def store_if(condition: Vector, address: Vector, dtype: int, tile: VectorTile, value: Vector) -> None:
    with only_if(condition):
        store(address, dtype, tile, value)


def _lane_numbers(tile: VectorTile) -> Vector:
    return lane_numbers(tile.at, I32, tile.lanes)


@functools.cache
def _converts_halves() -> bool:
    """Without an instruction for it, LLVM would call a library function that Numba does not provide."""
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return platform.machine().lower() in ("arm64", "aarch64") or "+f16c" in features


def from_half(bits: Vector) -> Vector:
    if _converts_halves():
        return bits.cast("trunc", I16).cast("bitcast", F16).cast("fpext", F32)
    shifted = (bits & 0x7FFF) << 13
    rebased = (shifted.cast("bitcast", F32) * 2.0**112).cast("bitcast", I32)
    unsigned = where((bits & 0x7C00) == 0x7C00, shifted | 0x7F800000, rebased)
    return (unsigned | ((bits >> 15) << 31)).cast("bitcast", F32)


def to_half(value: Vector) -> Vector:
    if _converts_halves():
        return value.cast("fptrunc", F16).cast("bitcast", I16).cast("sext", I32)
    size = value.call("fabs")
    bits = size.cast("bitcast", I32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).cast("bitcast", I32) - 0x3F000000  # fp32 steps by 2^-24 there, as these do
    finite = where(size < 2.0**-14, subnormal, normal)
    unsigned = where(size < 65536.0, finite, where(size == size, 0x7C00, 0x7E00))
    return unsigned | ((value.cast("bitcast", I32) >> 31) << 15)


_PRIMITIVES = {
    "sqrt": lambda x: x.call("sqrt"),
    "div": lambda a, b: a / b,
    "where": where,
    "like": lambda x, value: constant(x, x.element, value, x.lanes),
    "clamp": clamp,
    "at_most": smaller,
    "magnitude": lambda x: x.call("fabs"),
    "as_bits": lambda x: x.cast("bitcast", I32),
    "as_float": lambda x: x.cast("bitcast", F32),
    "from_half": from_half,
    "to_half": to_half,
    "load": load,
    "store": store,
    "pair_numbers": pair_numbers,
    "halves": halves,
    "larger": larger,
    "smaller": smaller,
    "to_float": lambda x: x.cast("sitofp", F32),
    "upper": upper,
    "shortened": upper,
    "lengthened": lengthened,
    "each_block": lambda function, arguments: function(*arguments),
    "by_block": lambda x: x,  # a value for each block is repeated where it meets one for each element
    "by_element": lambda x: x,
    "inside": inside,
    "load_headers": load_headers,
    "store_headers": store_headers,
    "store_if": store_if,
    "load_factors": load_factors,
    "load_along": load_along,
    "zeros": lambda tile: constant(tile.at, F32, 0.0, tile.lanes),
}


def traced(function: Callable[..., Any], result: Any = types.void, **constants: Any) -> Any:
    """Makes a function of one-lane vectors callable from Numba, with a tuple of scalars."""
    bound = Specializer({**_PRIMITIVES, **constants})(function)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        returned = bound(*(Vector(builder, x) for x in cgutils.unpack_tuple(builder, arguments[0])))
        if isinstance(returned, tuple):
            return context.make_tuple(builder, result, [vector.scalar() for vector in returned])
        return context.get_dummy_value() if returned is None else returned.scalar()

    return intrinsic(lambda typing, arguments: (result(arguments), emit))
