"""Explicit SIMD for Numba: Python objects whose operators emit LLVM vector instructions.

Numba has no 16-bit floats, and its auto-vectoriser gives up when a source is also a target. Running shared
code on these objects instead gives vector code on every CPU, with the same operations in the same order.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from mpt.kernels.tables import BLOCK

I8, I16, I32, I64 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()


def _arithmetic(on_floats: str, on_ints: str, reflected: bool = False) -> Callable[..., "Vector"]:
    def operator(self: "Vector", other: Any) -> "Vector":
        a, b = _alike(other, self) if reflected else _alike(self, other)
        return a.emit(on_floats if a.is_float else on_ints, b.value)

    return operator


def _comparison(symbol: str) -> Callable[..., Any]:
    def operator(self: "Vector", other: Any) -> "Vector":
        a, b = _alike(self, other)
        on_floats = a.builder.fcmp_unordered if symbol == "!=" else a.builder.fcmp_ordered
        return Vector(a.builder, (on_floats if a.is_float else a.builder.icmp_signed)(symbol, a.value, b.value))

    return operator


class Vector:
    """A SIMD value of one element type. A narrower operand or a Python number is broadcast to the wider one."""

    def __init__(self, builder: Any, value: Any) -> None:
        if not isinstance(value.type, ir.VectorType):
            value = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
        self.builder, self.value = builder, value
        self.lanes, self.element = value.type.count, value.type.element
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", reflected=True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", reflected=True)
    __and__, __or__, __xor__ = _arithmetic("", "and_"), _arithmetic("", "or_"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __rlshift__ = _arithmetic("", "shl", reflected=True)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_comparison, ("==", "!=", "<", "<=", ">", ">="))

    def __bool__(self) -> bool:
        raise TypeError("a vector has no truth value at compile time; use where()")

    def emit(self, instruction: str, *operands: Any) -> "Vector":
        return Vector(self.builder, getattr(self.builder, instruction)(self.value, *operands))

    def cast(self, instruction: str, element: Any) -> "Vector":
        return self.emit(instruction, ir.VectorType(element, self.lanes))

    def call(self, name: str, *others: "Vector") -> "Vector":
        """An LLVM intrinsic whose operands and result all have this vector's type."""
        operands = [self.value, *(other.value for other in others)]
        name = f"llvm.{name}.v{self.lanes}{self.element.intrinsic_name}"
        return Vector(self.builder, _call(self.builder, name, self.value.type, operands))

    def pick(self, lanes: Any, more: "Vector | None" = None) -> "Vector":
        """The lanes of `more` are numbered after its own."""
        second = self if more is None else more
        return self.emit("shuffle_vector", second.value, ir.VectorType(I32, len(lanes))(list(lanes)))

    def joined(self, other: "Vector") -> "Vector":
        return self.pick(range(2 * self.lanes), other)

    def fold(self, combine: Callable[["Vector", "Vector"], "Vector"], lanes: int = 1) -> "Vector":
        """Reduces to so many lanes, by halves."""
        if self.lanes == lanes:
            return self
        half = self.lanes // 2
        return combine(self.pick(range(half)), self.pick(range(half, self.lanes))).fold(combine, lanes)

    def scalar(self) -> Any:
        return self.builder.extract_element(self.value, I32(0))


def _call(builder: Any, name: str, result: Any, operands: list[Any]) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _alike(*operands: Any, lanes: int = 1) -> list[Vector]:
    vectors = [x for x in operands if isinstance(x, Vector)]
    lanes = max(lanes, *(x.lanes for x in vectors))
    vectors = [x if isinstance(x, Vector) else constant(vectors[0], vectors[0].element, x) for x in operands]
    if any(x.element == I16 for x in vectors):  # such as a block's shift, beside its shorts
        vectors = [x.cast("trunc", I16) for x in vectors]
    return [x if x.lanes == lanes else x.pick([k * x.lanes // lanes for k in range(lanes)]) for x in vectors]


def constant(beside: Vector, element: Any, value: float, lanes: int = 1) -> Vector:
    return Vector(beside.builder, ir.VectorType(element, lanes)([element(value)] * lanes))


def lane_numbers(beside: Vector, element: Any, lanes: int) -> Vector:
    return Vector(beside.builder, ir.VectorType(element, lanes)(list(range(lanes))))


def where(condition: Vector, a: Any, b: Any) -> Vector:
    if not isinstance(a, Vector) and not isinstance(b, Vector):
        a = constant(condition, F32 if isinstance(a, float) else I32, a)
    a, b = _alike(a, b, lanes=condition.lanes)
    return _alike(condition, lanes=a.lanes)[0].emit("select", a.value, b.value)


def clamp(x: Vector, limit: Vector) -> Vector:
    x = where(limit < x, limit, x)  # each line is one instruction on x86
    return where(0.0 - limit > x, 0.0 - limit, x)


def add_square(total: Vector, value: Vector) -> Vector:
    # In float64 the square of any fp32 value is exact, so a fused multiply-add gives the same bits.
    wide = value.cast("fpext", F64)
    return wide.call("fmuladd", wide, total)


class Variable:
    """A vector that a loop carries."""

    def __init__(self, initial: Vector) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once_value(initial.builder, initial.value)

    def get(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._slot))

    def set(self, vector: Vector) -> None:
        self._builder.store(vector.value, self._slot)


class VectorTile(NamedTuple):
    at: Vector  # the first element's index; or each element's, which are then gathered
    lanes: int
    ahead: int = 0  # prefetch this many elements ahead of each load
    bypasses: bool = False  # stores go around the cache; their address must be a multiple of 64
    existing: Vector | None = None  # how many of its elements exist, if not all do


def whole_tiles(
    start: Vector, stop: Vector, lanes: int, ahead: int = 0, bypasses: bool = False
) -> Iterator[VectorTile]:
    """Emits the caller's loop body, in a loop."""
    with cgutils.for_range_slice(start.builder, start.scalar(), stop.scalar(), I64(lanes)) as (at, _):
        yield VectorTile(Vector(start.builder, at), lanes, ahead, bypasses)


def tiles(start: Vector, stop: Vector, lanes: int, ahead: int) -> Iterator[VectorTile]:
    """Emits it twice: for whole vectors, then for single elements."""
    middle = stop - ((stop - start) & (lanes - 1))
    yield from whole_tiles(start, middle, lanes, ahead)
    yield from whole_tiles(middle, stop, 1)


def ragged_blocks(start: Vector, stop: Vector) -> Iterator[VectorTile]:
    """Emits it for single blocks of 8-bit moments, the last perhaps a short one."""
    for tile in whole_tiles(start, stop, BLOCK):
        yield tile._replace(existing=where(stop - tile.at < BLOCK, stop - tile.at, BLOCK))


@contextlib.contextmanager
def only_if(condition: Vector) -> Iterator[None]:
    """Runs the block if the condition holds in any lane."""
    mask = condition.builder.bitcast(condition.value, ir.IntType(condition.lanes))
    with condition.builder.if_then(condition.builder.icmp_unsigned("!=", mask, mask.type(0))):
        yield


def _size(element: Any) -> int:
    return {I8: 1, I16: 2, I32: 4, F32: 4, I64: 8, F64: 8}[element]


def _pointer(address: Vector, element: Any, tile: VectorTile) -> Any:
    target = ir.VectorType(element, tile.lanes).as_pointer()
    return address.builder.inttoptr((address + tile.at * _size(element)).scalar(), target)


def read(address: Vector, element: Any, tile: VectorTile) -> Vector:
    builder, size = address.builder, _size(element)
    if tile.at.lanes > 1:
        gathered = ir.VectorType(element, tile.lanes)(None)
        for lane in range(tile.lanes):
            value = builder.load(
                builder.inttoptr((address + tile.at.pick([lane]) * size).scalar(), element.as_pointer())
            )
            gathered = builder.insert_element(gathered, value, I32(lane))
        return Vector(builder, gathered)
    for line in range(0, tile.lanes * size if tile.ahead else 0, 64):
        wanted = builder.inttoptr((address + (tile.at + tile.ahead) * size + line).scalar(), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [wanted, I32(0), I32(3), I32(1)])
    if tile.existing is not None:
        spare = cgutils.alloca_once_value(builder, ir.VectorType(element, tile.lanes)(None))
        cgutils.raw_memcpy(builder, spare, _pointer(address, element, tile), tile.existing.scalar(), size)
        return Vector(builder, builder.load(spare))
    return Vector(builder, builder.load(_pointer(address, element, tile), align=1))


def read_tuple(address: Vector, element: Any, count: int) -> tuple[Vector, ...]:
    return tuple(read(address, element, VectorTile(constant(address, I64, k), 1)) for k in range(count))


def write(address: Vector, tile: VectorTile, vector: Vector) -> None:
    vector = _alike(vector, lanes=tile.lanes)[0]
    builder = address.builder
    if tile.existing is not None:
        spare, target = cgutils.alloca_once_value(builder, vector.value), _pointer(address, vector.element, tile)
        cgutils.raw_memcpy(builder, target, spare, tile.existing.scalar(), _size(vector.element))
        return
    stored = builder.store(vector.value, _pointer(address, vector.element, tile), align=64 if tile.bypasses else 1)
    if tile.bypasses:
        stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))
