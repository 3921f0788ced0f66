"""The instructions that compute a value from registers.

Each entry is a pattern for the whole opcode, so a modifier that no pattern names is refused. Its function takes
the pattern's groups and returns an `Operation`. Operands broadcast, and may have a leading axis (see `poison`).
"""

import functools
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.emulator import floats

INT = r"([su](?:16|32|64))"
BITS = r"(b(?:16|32|64))"
FLOAT = r"(f32|f64|b?f16(?:x2)?)"
ANY = r"([bsu](?:16|32|64)|f32|f64|pred)"
FTZ = r"(\.ftz(?=.*\.f32))?"


class Operation(NamedTuple):
    function: Callable[..., np.ndarray]
    result: str
    sources: tuple[str, ...]


class Table(list):
    def entry(self, pattern):
        def add(build):
            self.append((re.compile(pattern), build))
            return build

        return add

    def find(self, opcode):
        """The entry's function with the groups filled in, or None."""
        for pattern, build in self:
            if match := pattern.fullmatch(opcode):
                return functools.partial(build, *match.groups())
        return None


OPERATIONS = Table()
operation = OPERATIONS.entry


@functools.cache
def dtype_of(kind):
    """How an operand of this PTX type is handed over: signed integers as such, all else as bit patterns."""
    if kind == "pred":
        return np.dtype(bool)
    bits = 32 if kind.endswith("x2") else int(kind.lstrip("bsuf"))
    return np.dtype(f"{'i' if kind[0] == 's' else 'u'}{bits // 8}")


def _uniform(function, kind, count):
    return Operation(function, kind, (kind,) * count)


# Moves and logic


@operation(rf"mov\.{ANY}")
@operation(r"cvta\.(?:to\.)?global\.(u64)")
def move(kind):
    return _uniform(lambda a: a, kind, 1)


@operation(rf"selp\.{ANY}")
def select(kind):
    return Operation(lambda a, b, condition: np.where(condition, a, b), kind, (kind, kind, "pred"))


LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}


@operation(r"(and|or|xor|not)\.(pred|b16|b32|b64)")
def logic(name, kind):
    return _uniform(LOGIC[name], kind, LOGIC[name].nin)


@operation(r"lop3\.b32")
def truth_table():
    def function(a, b, c, table):
        terms = (
            (a if k & 4 else ~a) & (b if k & 2 else ~b) & (c if k & 1 else ~c) * (table >> k & 1) for k in range(8)
        )
        return functools.reduce(operator.or_, terms)

    return _uniform(function, "b32", 4)


@operation(r"(shl(?=\.b)|shr)\.([bsu](?:16|32|64))")
def shift(name, kind):
    # Like PTX, and unlike C, NumPy shifts everything out when the count reaches the width.
    function, dtype = np.left_shift if name == "shl" else np.right_shift, dtype_of(kind)
    return Operation(lambda a, count: function(a, np.minimum(count, 64).astype(dtype)), kind, (kind, "u32"))


def _joined(low, high):
    return high.astype("u8") << 32 | low


@operation(r"shf\.([lr])\.(wrap|clamp)\.b32")
def funnel_shift(direction, mode):
    def function(low, high, count):
        count = count & 31 if mode == "wrap" else np.minimum(count, 32)
        return (_joined(low, high) >> (32 - count if direction == "l" else count)).astype("u4")

    return _uniform(function, "b32", 3)


@operation(r"bfe\.([su](?:32|64))")
def extract_field(kind):
    dtype, width = dtype_of(kind), int(kind[1:])

    def function(a, start, length):
        start, length = (start & 255).astype(dtype), (length & 255).astype(dtype)
        spare = width - np.minimum(length, width)
        return np.where(length == 0, 0, a >> start << spare >> spare)

    return Operation(function, kind, (kind, "u32", "u32"))


@operation(r"bfi\.(b32|b64)")
def insert_field(kind):
    def function(field, base, start, length):
        mask = ((np.ones_like(base) << (length & 255)) - 1) << (start & 255)
        return base & ~mask | field << (start & 255) & mask

    return Operation(function, kind, (kind, kind, "u32", "u32"))


@operation(r"prmt\.b32")
def permute_bytes():
    def function(low, high, selectors):
        both, result = _joined(low, high), 0
        for k in range(4):
            selector = selectors >> 4 * k
            byte = (both >> (selector & 7) * 8).astype("u4") & 255
            result = result | np.where(selector & 8, (byte >> 7) * 255, byte) << 8 * k
        return result

    return _uniform(function, "b32", 3)


@operation(r"(popc|clz)\.(b32|b64)")
def count_bits(name, kind):
    count = int.bit_count if name == "popc" else lambda a: int(kind[1:]) - a.bit_length()
    return Operation(np.vectorize(lambda a: count(int(a)), otypes=["u4"]), "u32", (kind,))


# Integers

_INTEGER = {
    "add": np.add,
    "sub": np.subtract,
    "mul.lo": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.absolute,
    "rem": np.fmod,
}


@operation(rf"(add|sub|mul\.lo|min|max|neg|abs|rem)\.{INT}")
def integer(name, kind):
    return _uniform(_INTEGER[name], kind, _INTEGER[name].nin)


@operation(r"(min|max)\.relu\.s32")
def rectified(name):
    return _uniform(lambda a, b: np.maximum(_INTEGER[name](a, b), 0), "s32", 2)


@operation(rf"div\.{INT}")
def integer_division(kind):
    return _uniform(lambda a, b: (a - np.fmod(a, b)) // b, kind, 2)


@operation(rf"mad\.lo\.{INT}")
def multiply_add(kind):
    return _uniform(lambda a, b, c: a * b + c, kind, 3)


@operation(r"(mul|mad)\.wide\.([su](?:16|32))")
def wide_product(name, kind):
    wide = f"{kind[0]}{2 * int(kind[1:])}"
    sources = (kind, kind, wide) if name == "mad" else (kind, kind)
    return Operation(lambda a, b, c=0: a.astype(dtype_of(wide)) * b + c, wide, sources)


@operation(rf"(mul|mad)\.hi\.{INT}")
def high_product(name, kind):
    width = int(kind[1:])
    wide = object if width == 64 else dtype_of(f"{kind[0]}64")

    def function(a, b, c=0):
        return (a.astype(wide) * b.astype(wide) >> width).astype(a.dtype) + c

    return _uniform(function, kind, 3 if name == "mad" else 2)


# Floats


def _halves(function):
    """Applies a function of 16-bit patterns to both halves of 32-bit ones."""

    def packed(*operands):
        low, high = (function(*((x >> by).astype("u2") for x in operands)) for by in (0, 16))
        return high.astype("u4") << 16 | low

    return packed


def _floating(function, kind, count, ftz=None, mode=None):
    """The operation that decodes its operands, applies `function` and rounds."""
    element = kind.removesuffix("x2")

    def on_bits(*operands):
        return floats.encode(function(*[floats.decode(x, element) for x in operands]), element, mode or "rn")

    def flushing(*operands):
        return floats.flushed(on_bits(*map(floats.flushed, operands)))

    return _uniform(flushing if ftz else on_bits if element == kind else _halves(on_bits), kind, count)


_IEEE = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
}


# bf16 is computed in float32, which has over twice its precision: rounding twice then does no harm.
@operation(rf"(add|sub|mul)(?:\.rn)?{FTZ}\.{FLOAT}")
@operation(rf"(div|sqrt|rcp)\.rn{FTZ}\.(f32|f64)")
def arithmetic(name, ftz, kind):
    return _floating(_IEEE[name], kind, _IEEE[name].nin, ftz)


@operation(rf"(add|sub|mul)\.(r[zmp]){FTZ}\.f32")
def directed_arithmetic(name, mode, ftz):
    def function(a, b):
        a, b = a.astype("f8"), b.astype("f8")
        return a * b if name == "mul" else floats.sticky_sum(a, b if name == "add" else -b, mode)

    return _floating(function, "f32", 2, ftz, mode)


@operation(rf"fma\.(rn|r[zmp](?=.*f32)){FTZ}\.{FLOAT}")
def fused_multiply_add(mode, ftz, kind):
    def narrow(a, b, c):
        return floats.sticky_sum(a.astype("f8") * b, c.astype("f8"), mode)

    return _floating(floats.fma64 if kind == "f64" else narrow, kind, 3, ftz, mode)


_APPROXIMATE = {
    **_IEEE,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda a: 1 / np.sqrt(a),
}


@operation(rf"(ex2|lg2|sin|cos|tanh|rsqrt|sqrt|rcp|div)\.approx{FTZ}\.f32")
@operation(rf"(div)\.full{FTZ}\.f32")
def approximation(name, ftz):
    """PTX bounds the error of these and leaves their bits open. Here they are rounded from float64."""
    function = _APPROXIMATE[name]
    return _floating(lambda *operands: function(*(x.astype("f8") for x in operands)), "f32", 1 + (name == "div"), ftz)


@operation(r"(rcp|rsqrt)\.approx\.ftz\.f64")
def first_guess(name):
    """Reads and writes only the upper word. Triton's float64 library refines it."""

    def upper_word(bits):
        return np.where(bits & 0x7FF << 52, bits >> 32 << 32, bits & 1 << 63)

    return _uniform(lambda a: upper_word(_APPROXIMATE[name](upper_word(a).view("f8")).view("u8")), "f64", 1)


@operation(rf"(abs|neg){FTZ}\.{FLOAT}")
def sign(name, ftz, kind):
    return _floating(_INTEGER[name], kind, 1, ftz)


@operation(r"copysign\.(f32|f64)")
def copy_sign(kind):
    top = 1 << int(kind[1:]) - 1
    return _uniform(lambda a, b: a & top | b & top - 1, kind, 2)


@operation(rf"(min|max){FTZ}(\.NaN)?\.{FLOAT}")
def extremum(name, ftz, propagates, kind):
    pick = floats.minimum if name == "min" else floats.maximum

    def propagating(a, b):
        return np.where((a != a) | (b != b), np.nan, pick(a, b))

    return _floating(propagating if propagates else pick, kind, 2, ftz)


# Comparisons

_ORDER = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_UNSIGNED_ORDER = {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
_FLOAT_ORDER = {
    **_ORDER,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


@operation(rf"setp\.(eq|ne)\.{BITS}")
@operation(rf"setp\.(eq|ne|lt|le|gt|ge|(?:lo|ls|hi|hs)(?=\.u))\.{INT}")
def compare_integers(name, kind):
    return Operation((_ORDER | _UNSIGNED_ORDER)[name], "pred", (kind, kind))


@operation(rf"setp\.({'|'.join(_FLOAT_ORDER)}){FTZ}\.(f32|f64|b?f16)")
def compare_floats(name, ftz, kind):
    def function(*operands):
        return _FLOAT_ORDER[name](*[floats.decode(floats.flushed(x) if ftz else x, kind) for x in operands])

    return Operation(function, "pred", (kind, kind))


# Conversions

_INT = r"([su](?:8|16|32|64))"
_FLOAT = r"(f32|f64|b?f16)"


@operation(rf"cvt\.{_INT}\.{_INT}")
def resize(target, source):
    return Operation(lambda a: a.astype(dtype_of(target)), target, (source,))


@operation(rf"cvt\.(rn)\.(f32|f64|f16)\.{_INT}")
@operation(r"cvt\.(r[nzmp])\.(f32|b?f16)\.([su](?:8|16|32))")
def integer_to_float(mode, target, source):
    # Straight to float32 where that is the target: by way of float64, an int64 would be rounded twice.
    through = "f4" if (mode, target) == ("rn", "f32") else "f8"
    return Operation(lambda a: floats.encode(a.astype(through), target, mode), target, (source,))


@operation(rf"cvt\.(r[nzmp])i{FTZ}\.{_INT}\.{_FLOAT}")
def float_to_integer(mode, ftz, target, source):
    dtype = dtype_of(target)
    limits = np.iinfo(dtype)
    from_nan = np.array(1 << limits.bits - 1 if source == "f64" or limits.bits == 64 else 0, "u8").astype(dtype)

    def function(a):
        whole = floats.TO_INTEGER[mode](floats.decode(floats.flushed(a) if ftz else a, source).astype("f8"))
        saturated = np.where(whole >= limits.max, dtype.type(limits.max), whole.clip(min=limits.min).astype(dtype))
        return np.where(whole != whole, from_nan, saturated)

    return Operation(function, target, (source,))


@operation(rf"cvt\.(r[nzmp])i{FTZ}\.{_FLOAT}\.\3")
def round_to_whole(mode, ftz, kind):
    return _floating(floats.TO_INTEGER[mode], kind, 1, ftz)


@operation(rf"cvt{FTZ}\.sat\.f32\.f32")
def saturate(ftz):
    return _floating(lambda a: np.where(a > 0, np.minimum(a, 1), 0), "f32", 1, ftz)


@operation(r"cvt()\.(f32|f64)\.(f32|b?f16)")
@operation(rf"cvt\.(r[nzmp])\.(f32|b?f16)\.{_FLOAT}")
def float_to_float(mode, target, source):
    return Operation(lambda a: floats.encode(floats.decode(a, source), target, mode or "rn"), target, (source,))


@operation(r"cvt\.(rn|rz)\.(b?f16)x2\.f32")
def float_to_pair(mode, target):
    half = float_to_float(mode, target, "f32").function
    return Operation(lambda high, low: half(high).astype("u4") << 16 | half(low), "b32", ("f32", "f32"))
