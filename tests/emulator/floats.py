"""PTX's float formats, and the IEEE operations that NumPy lacks."""

import ctypes.util
import functools

import numpy as np

TO_INTEGER = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}

# Bits of precision, and the exponent of the smallest normal number.
_FORMATS = {"f16": (11, -14), "bf16": (8, -126), "f32": (24, -126)}

# A GPU's only NaN, below float64. Rounding by integer addition carries it into the sign, unlike a CPU's.
_NAN = {"f16": np.uint16(0x7FFF), "bf16": np.uint16(0x7FFF), "f32": np.uint32(0x7FFFFFFF)}


def decode(bits, kind):
    """The values of these bit patterns, in a NumPy type that holds them exactly."""
    if kind == "bf16":
        return (bits.astype("u4") << 16).view("f4")
    return bits.view(f"f{bits.itemsize}")


def encode(value, kind, mode="rn"):
    """Rounds once, and returns the bit patterns."""
    if kind == "f64":
        return value.astype("f8", copy=False).view("u8")
    if mode != "rn" or kind == "bf16":
        value = _rounded(value.astype("f8"), kind, mode)
    if kind == "bf16":
        bits = (value.astype("f4").view("u4") >> 16).astype("u2")
    else:
        bits = value.astype("f4" if kind == "f32" else "f2", copy=False).view(_NAN[kind].dtype)
    nan = value != value
    return np.where(nan, _NAN[kind], bits) if np.count_nonzero(nan) else bits


def _rounded(value, kind, mode):
    precision, lowest = _FORMATS[kind]
    ulp = np.ldexp(1.0, np.maximum(np.frexp(value)[1], lowest + 1) - precision)
    rounded = TO_INTEGER[mode](value / ulp) * ulp
    largest = (2 - 2.0 ** (1 - precision)) * 2.0 ** (1 - lowest)
    inward = {"rn": False, "rz": True, "rm": value > 0, "rp": value < 0}[mode]
    return np.where(inward & np.isfinite(value), rounded.clip(-largest, largest), rounded)


def flushed(bits):
    """float32 patterns, with subnormal numbers as zero."""
    return np.where(bits & 0x7F800000, bits, bits & 0x80000000)


def sticky_sum(a, b, mode):
    """The float64 sum, rounded to odd: rounding that to a narrower format is as good as rounding once."""
    total = -(-a - b) if mode == "rm" else a + b  # downwards, x - x is -0
    b_part = total - a
    error = (a - (total - b_part)) + (b - b_part)
    inexact_and_even = np.isfinite(total) & (error != 0) & (total.view("u8") & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, error)), total)


@functools.cache
def _c_fma():
    """The C library's, which rounds once. Python has one only from 3.13 on."""
    signature = ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)
    return np.frompyfunc(signature(("fma", ctypes.CDLL(ctypes.util.find_library("m")))), 3, 1)


def fma64(a, b, c):
    return _c_fma()(a, b, c).astype("f8")


def minimum(a, b):
    """Ignores one NaN, and takes -0 for less than +0."""
    return np.where(a == b, np.where(np.signbit(a), a, b), np.where((a < b) | (b != b), a, b))


def maximum(a, b):
    return -minimum(-a, -b)
