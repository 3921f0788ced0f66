"""Moments in 8 bits an element, with a 16-bit header for each block of neighbours. Shared code; see `primitives`.

An outlier must not spoil its block, so no code is linear in the moment itself:

- The **log code** counts up in fp32's own bit patterns, from a base and by a step that the block chooses to span its
  values. Code 0 is zero. Squares use all 8 bits, and a moment that stands alone gives one to its sign.
- The **relative code** is for a moment that has a square beside it, as in Adam. It is linear in the moment over the
  root of that square as it is stored. That ratio is about the element's step, and has no outliers.

Given 16 uniform bits of noise, each rounds up with the probability that makes it unbiased. Given `NEAREST`, it rounds
to nearest. Values are `by_block`, and a header is one value for each block.
"""

from mpt.kernels.primitives import (
    Const,
    Lanes,
    Several,
    as_bits,
    as_float,
    block_max,
    block_min,
    div,
    larger,
    like,
    smaller,
    to_float,
    where,
)
from mpt.kernels.slots import Coding

NEAREST = 0x8000
SIZE_BITS, INF_BITS, NAN_BITS = 0x7FFFFFFF, 0x7F800000, 0x7FC00000

# A step of the log code is 2^shift bit patterns: from 128 steps in each binade down to one. Steps never straddle a
# binade, so rounding the bits is unbiased, and a value that does not change stays exact when the base moves.
FINEST, COARSEST = 16, 23
BASE_SHIFT = 18  # the header keeps the base's bits from here up, and then three for the shift
SPARE_STEPS = 8  # which rounding the base down and the peak up may cost
IDLE_SHIFT = 21  # the coarsest step that an element without a gradient can force on its block as it decays


def size_bits(value: Lanes) -> Lanes:
    """As integers, magnitudes keep their order. A NaN counts as infinite."""
    return smaller(as_bits(value) & SIZE_BITS, INF_BITS)


def log_header(value: Lanes, is_idle: Lanes, signed: Const, finer: Const) -> Lanes:
    """With the finest step that is sure to span the block, or with one whose shift is less by `finer`."""
    bits = size_bits(value)
    top = block_max(bits)
    floor = top - (((128 if signed else 256) - SPARE_STEPS - 1) << IDLE_SHIFT)
    low = smaller(block_min(where(bits == 0, INF_BITS, where(is_idle, larger(bits, floor), bits))), top)
    # The exponent of span / steps, rounded up.
    needed = (as_bits(to_float(top - low) * (2.0 / ((128 if signed else 256) - SPARE_STEPS))) >> 23) - 127
    shift = smaller(larger(needed - finer, FINEST), COARSEST)
    if signed:  # even the coarsest step may not span it
        low = larger(low, top - (125 << COARSEST))
    base = larger(low - (1 << shift), 0) & (-1 << larger(shift, BASE_SHIFT))  # so that code 1 is not above `low`
    return (base >> (BASE_SHIFT - 3)) | (shift - FINEST)


def log_base(header: Lanes) -> Lanes:
    return (header & 0xFFF8) << (BASE_SHIFT - 3)


def encode_log(value: Lanes, header: Lanes, noise: Lanes, signed: Const) -> Lanes:
    """A square that is too small for code 1 is rounded up to it, so that only a true zero is stored as zero."""
    bits = size_bits(value)
    code = (((bits - log_base(header)) >> (header & 7)) + noise) >> FINEST
    if signed:
        return where(value < 0.0, 0 - larger(code, 0), larger(code, 0))
    else:
        return larger(code, smaller(bits, 1))


def log_bits(steps: Lanes, header: Lanes) -> Lanes:
    """The value of a code other than 0."""
    return log_base(header) + (steps << ((header & 7) + FINEST))


def decode_log(code: Lanes, header: Lanes, signed: Const) -> Lanes:
    steps = larger(code, 0 - code) if signed else code & 0xFF
    size = as_float(where(steps == 0, 0, log_bits(steps, header)))
    if signed:
        return where(code < 0, size * -1.0, size)
    else:
        return size


def half_exponent(square: Lanes) -> Lanes:
    """In the place of an fp32's exponent."""
    return (as_bits(square) >> 1) & 0x3F800000


def over_root(value: Lanes, square: Lanes, stored_square: Lanes) -> Lanes:
    """The root is rounded to a power of two, so this is exact. Beside a square of 0 or inf, a moment is dropped."""
    size = as_float(size_bits(square))
    return where(size < size + size, value * as_float((190 << 23) - half_exponent(stored_square)), 0.0)


def relative_header(ratio: Lanes) -> Lanes:
    """The size of a step, as a bf16 with two bits of mantissa. So it seldom changes, which spares a slow average
    from being rounded anew at every step."""
    step = as_bits(as_float(block_max(as_bits(ratio) & SIZE_BITS)) * (1.0 / 126.5)) & SIZE_BITS
    return ((larger(smaller(step, NAN_BITS), 8 << 23) + 0x1FFFFF) >> 21) << 5


def encode_relative(ratio: Lanes, header: Lanes, noise: Lanes) -> Lanes:
    # From 256 to 512, fp32 has 15 bits below the point.
    step = as_float(header << 16)
    fixed = as_bits(ratio * div(like(step, 1.0), step) + 384.0)
    return (fixed + (noise >> 1) - 0x43C00000) >> 15


def decode_relative(code: Lanes, header: Lanes, square: Lanes) -> Lanes:
    return to_float(code) * as_float(header << 16) * as_float(half_exponent(square) + (64 << 23))


def decode(codes: Several, headers: Several, k: Const, coding: Const) -> Lanes:
    """Moment k of a rule's. `coding` is a `Coding`, or the index of its square."""
    if coding >= Coding.SQUARE:
        return decode_log(codes[k], headers[k], coding == Coding.SIGNED)
    else:
        return decode_relative(codes[k], headers[k], decode_log(codes[coding], headers[coding], False))


def encode(values: Several, noises: Several, is_idle: Lanes, k: Const, coding: Const) -> Several:
    """Its codes and its header. The compilers encode a square only once, however many moments refer to it."""
    if coding >= Coding.SQUARE:
        header = log_header(values[k], is_idle, coding == Coding.SIGNED, 0)
        return encode_log(values[k], header, noises[k], coding == Coding.SIGNED), header
    else:
        beside = log_header(values[coding], is_idle, False, 0)
        stored = as_float(log_bits(encode_log(values[coding], beside, noises[coding], False), beside))
        ratio = over_root(values[k], values[coding], stored)
        header = relative_header(ratio)
        return encode_relative(ratio, header, noises[k]), header
