"""Compiles a kernel with Numba, once for each variant, and keeps it on disk."""

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable, Hashable
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from mpt.kernels.cpu.threads import Arg, Kernel
from mpt.kernels.primitives import Specializer
from mpt.kernels.tables import CHUNK, SETTING_SIZE, Row

Pointer = Any
_SIGNATURE = types.void(types.CPointer(types.int64))


def _pointer_to(element: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return intrinsic(lambda typing, address: (types.CPointer(element)(types.int64), emit))


# Each turns an address into a pointer.
bools, int32s, int64s = map(_pointer_to, (types.uint8, types.int32, types.int64))
floats, doubles = map(_pointer_to, (types.float32, types.float64))


@intrinsic
def _fetch_add(typing: Any, pointer: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", *arguments, "monotonic")

    return types.int64(pointer, types.int64), emit


@intrinsic(prefer_literal=True)
def take(typing: Any, pointer: Any, count: Any) -> Any:
    """The first values at a pointer as a tuple, which can be unpacked. `count` must be a constant."""
    result = types.UniTuple(pointer.dtype, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.bitcast(arguments[0], context.get_value_type(result).as_pointer()))

    return result(pointer, count), emit


def claim(shared: Pointer) -> tuple[int, int]:
    """This thread's next run of chunks, empty when none is left."""
    first = _fetch_add(shared, shared[Arg.CLAIM])  # `Arg.NEXT` comes first, so `shared` points at it
    return first, min(first + shared[Arg.CLAIM], shared[Arg.END])


def extent(row: Pointer, chunk: int) -> tuple[int, int]:
    """The elements of a tensor that one of its chunks covers."""
    start = (chunk - row[Row.FIRST_CHUNK]) * CHUNK
    return start, min(start + CHUNK, row[Row.NUMEL])


def group_settings(settings: int, row: Pointer) -> int:
    """The address of a tensor's `GroupSetting`s. The `StepSetting`s are at the table's own."""
    return settings + 8 * row[Row.GROUP]


def setting(settings: int, which: int) -> float:
    # Index the pointer, and never add `which` to the address: LLVM may take the offset for the pointer, and once
    # this is inlined with an offset of 0, drop the load as one through a null pointer.
    at = SETTING_SIZE * which
    address = int64s(settings)[at + 1]
    return doubles(settings)[at] if address == 0 else np.float64(floats(address)[0])


def _power(base: float, exponent: int) -> float:
    result = 1.0
    while exponent > 0:
        if exponent & 1:
            result *= base
        base *= base
        exponent >>= 1
    return result


@intrinsic
def _where(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    result = typing.unify_types(types.unliteral(a), types.unliteral(b))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(*arguments)

    return result(types.boolean, result, result), emit


def _inline(signature: Any, instructions: Callable[..., Any]) -> Any:
    """A primitive of one or two operands that is a few LLVM instructions. Numba takes a tenth of a second to compile
    even the smallest function."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return instructions(builder, *arguments)

    unary = len(signature.args) == 1
    return intrinsic((lambda typing, a: (signature, emit)) if unary else (lambda typing, a, b: (signature, emit)))


_F64, _I64 = types.float64, types.int64
_SCALAR_PRIMITIVES = {
    "sqrt": math.sqrt,
    "div": _inline(_F64(_F64, _F64), lambda builder, a, b: builder.fdiv(a, b)),
    "where": _where,
    "magnitude": abs,
    "single": _inline(_F64(types.float32), lambda builder, x: builder.fpext(x, ir.DoubleType())),
    "power": _power,
    "as_bits64": _inline(_I64(_F64), lambda builder, x: builder.bitcast(x, ir.IntType(64))),
    "as_float64": _inline(_F64(_I64), lambda builder, bits: builder.bitcast(bits, ir.DoubleType())),
    "double": _inline(_F64(_F64), lambda builder, x: x),  # the signature converts it
    "like": _inline(_F64(_F64, _F64), lambda builder, x, value: value),
}


@functools.cache
def _fingerprint() -> str:
    """A hash of the CPU and all kernel sources. Numba's cache would not notice a change in a kernel's helpers."""
    digest = hashlib.sha256(repr(cpu_target.target_context.codegen().magic_tuple()).encode())
    for path in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


# Most helpers read none of a variant's constants, so what one variant has compiled serves the next.
_helpers: dict[Hashable, Any] = {}


def _helper_key(function: FunctionType) -> Hashable:
    """Equal for two copies of a function only if they compile to the same code."""
    code, scope = function.__code__, function.__globals__
    if function.__closure__ or any(isinstance(inner, CodeType) for inner in code.co_consts):
        return function  # it may read more than its own names
    values = [*(scope.get(name) for name in code.co_names), *(function.__defaults__ or ())]
    # Numbers by their text, since 1 == 1.0 == True. `_helpers` keeps the rest alive, so no id is used again.
    return code, *(repr(value) if isinstance(value, int | float) else id(value) for value in values)


def compile_kernel(function: Callable[[Pointer], None], variant: str, **constants: Any) -> Kernel:
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise RuntimeError(
            "NUMBA_DISABLE_JIT is set, but mpt's CPU kernels run only when compiled; unset it, or set it to 0"
        )

    def helper(called: Any) -> Any:
        # Numba numbers same-named functions by a counter that restarts in each process. Without a unique name, a
        # cached kernel's helper is linked to that of another variant, which another process has compiled.
        called.__qualname__ += f"_in_{function.__name__}_{variant}_{_fingerprint()}"
        lazy = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(called)
        return _helpers.setdefault(_helper_key(called), lazy)

    bound = Specializer({**_SCALAR_PRIMITIVES, **constants}, helper)(function)
    # The name is the cache's file name. With one entry to a file, processes that compile different
    # variants at the same moment cannot mix them up, as they can in an index that they share.
    bound.__qualname__ = f"{variant}_{_fingerprint()}"
    try:
        compiled = numba.cfunc(_SIGNATURE, error_model="numpy", cache=True)(bound)
    except Exception:  # A cache that is damaged, or has no folder to write to, fails in many ways.
        with contextlib.suppress(OSError, RuntimeError):
            FunctionCache(bound).flush()
        compiled = numba.cfunc(_SIGNATURE, error_model="numpy")(bound)
    kernel = compiled.ctypes
    kernel.owner = compiled  # keeps the machine code alive
    return kernel
