"""The few names that shared code may use beyond operators, and the specializer that gives them meaning.

Shared code (`formats`, `tile`, `decisions`, compiled rules) imports neither compiler. It is written against the
declarations below, and each back end compiles a copy in which its own definitions stand in their place.
So it must keep to what all of them accept: arithmetic, tuples, and `if` on compile-time constants alone.
"""

import dis
import functools
from collections import namedtuple
from collections.abc import Callable, Mapping
from enum import IntEnum
from types import CodeType, FunctionType
from typing import Any

Lanes = Any  # a block in Triton, a vector or a scalar in Numba, a tensor in torch
Several = Any  # a tuple of Lanes
Const = Any  # known at compile time

INF = float("inf")

sqrt: Callable[[Lanes], Lanes]  # correctly rounded
div: Callable[[Lanes, Lanes], Lanes]  # correctly rounded
where: Callable[[Lanes, Lanes, Lanes], Lanes]
magnitude: Callable[[Lanes], Lanes]
clamp: Callable[[Lanes, Lanes], Lanes]  # to plus or minus a limit; a NaN stays one
at_most: Callable[[Lanes, Const], Lanes]  # a NaN becomes the limit
as_bits: Callable[[Lanes], Lanes]  # fp32 reinterpreted as int32
as_float: Callable[[Lanes], Lanes]  # and back
as_bits64: Callable[[Lanes], Lanes]  # the same for float64 and int64, in a rule's `prepare` only
as_float64: Callable[[Lanes], Lanes]
double: Callable[[Lanes], Lanes]  # an integer's value as float64, also there only
like: Callable[[Lanes, Const], Lanes]  # a constant with the type and lanes of a float
from_half: Callable[[Lanes], Lanes]  # fp16 bits to fp32
to_half: Callable[[Lanes], Lanes]  # fp32 to sign-extended fp16 bits, to nearest even
single: Callable[[Lanes], Lanes]  # float64 rounded to the nearest fp32 value, as float64
power: Callable[[Lanes, Lanes], Lanes]  # float64 to a whole power, by squaring: `pow` differs by platform
load: Callable[[Lanes, Const, Any], Lanes]  # (address, element type, tile)
store: Callable[[Lanes, Const, Any, Lanes], None]  # (address, element type, tile, value)
store_if: Callable[[Lanes, Lanes, Const, Any, Lanes], None]  # (condition, ...): may store the other lanes too
pair_numbers: Callable[[Any], Lanes]  # (tile): for each two neighbours, their index within their chunk, as int32
halves: Callable[[Lanes, Any], Lanes]  # (an int32 for each pair, tile): its low 16 bits, then its high ones
load_factors: Callable[[Any, Several, Any], Lanes]  # (`Tables.factors`, row, tile): each element's unit's factor
load_along: Callable[[Lanes, Several, Any], Lanes]  # (address, `Axis`, tile): fp32 values, broadcast along that axis
zeros: Callable[[Any], Lanes]  # (tile): in fp32
larger: Callable[[Lanes, Lanes], Lanes]  # of two integers
smaller: Callable[[Lanes, Lanes], Lanes]
to_float: Callable[[Lanes], Lanes]  # an integer's value as fp32
# For 8-bit moments. A short is an integer that fits in 16 bits, and a back end may keep it in so few. Codes are loaded
# and stored as shorts.
upper: Callable[[Lanes], Lanes]  # the upper half of an int32, `shortened` or not, as a short
shortened: Callable[[Lanes], Lanes]  # an int32 whose upper half alone counts: the CPU keeps that half, others all of it
lengthened: Callable[[Lanes], Lanes]  # and back, for one whose lower half was zero
# What has one value for each block combines with what is `by_block`.
by_block: Callable[[Lanes], Lanes]
by_element: Callable[[Lanes], Lanes]  # and back
block_max: Callable[[Lanes], Lanes]  # of what is `shortened`: an int32 whose lower half is zero
block_min: Callable[[Lanes], Lanes]  # the same without the sign bit, which puts small negatives above inf
each_block: Callable[[Any, Several], Any]  # (function, arguments): a call, which a back end may make block by block
inside: Callable[[Lanes, Any], Lanes]  # (fp32, tile): with zeros past the tensor's end
load_headers: Callable[[Lanes, Any], Lanes]  # (address, tile)
store_headers: Callable[[Lanes, Any, Lanes], None]  # (address, tile, headers)

larger = smaller = to_float = by_block = by_element = block_max = block_min = inside = NotImplemented
upper = shortened = lengthened = each_block = load_headers = store_headers = NotImplemented
sqrt = div = where = magnitude = clamp = as_bits = as_float = from_half = to_half = NotImplemented
as_bits64 = as_float64 = double = like = at_most = NotImplemented
single = power = load = store = store_if = pair_numbers = halves = load_factors = load_along = zeros = NotImplemented

# Stands for a module-level name whose value differs for each compiled variant.
PER_VARIANT: Any = NotImplemented


def _globals_read(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return names.union(*(_globals_read(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


@functools.cache
def _plain_ints(enum: type[IntEnum]) -> tuple[int, ...]:
    """An enum as a named tuple, which both compilers understand, and whose `repr` holds every value."""
    members = {name: int(member) for name, member in enum.__members__.items()}
    return namedtuple(enum.__name__, members)(**members)  # type: ignore[misc, no-any-return]


class Specializer:
    """Copies a function, and every function of ours that it calls, with some global names replaced.

    `compile` wraps each called function, and `constant` each number or `IntEnum` that a function reads from its
    module. An enum becomes a named tuple of plain ints, so a kernel can say `row[Row.GRAD]`.
    """

    def __init__(
        self,
        names: Mapping[str, Any],
        compile: Callable[[Any], Any] = lambda function: function,
        constant: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        self._names, self._compile, self._constant = names, compile, constant
        self._compiled: dict[FunctionType, Any] = {}

    def __call__(self, function: Any) -> Any:
        scope = {**function.__globals__, **self._names}
        for name in _globals_read(function.__code__) & scope.keys():
            scope[name] = self._resolve(scope[name])
        copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
        copy.__annotations__, copy.__kwdefaults__ = function.__annotations__, function.__kwdefaults__
        return copy

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, IntEnum):
            return self._constant(_plain_ints(value))
        if isinstance(value, IntEnum):
            return self._constant(int(value))
        if isinstance(value, int | float):
            return self._constant(value)
        if isinstance(value, FunctionType) and value.__module__.startswith(__package__):
            if value not in self._compiled:
                self._compiled[value] = self._compile(self(value))
            return self._compiled[value]
        return value
