"""Moments in 8 bits an element, with a 16-bit header for each block of neighbours. Shared code; see `primitives`.

An outlier must not spoil its block, so no code is linear in the moment itself:

- The **log code** counts up in fp32's own bit patterns, from a base and by a step that the block chooses to span its
  values. Code 0 is zero. Squares use all 8 bits, and a moment that stands alone gives one to its sign.
- The **relative code** is for a moment that has a square beside it, as in Adam. It is linear in the moment over the
  root of that square as it is stored. That ratio is about the element's step, and has no outliers.

Given 16 uniform bits of noise, each rounds up with the probability that makes it unbiased. Given `NEAREST`, it rounds
to nearest. Values are `by_block`, and a header is one value for each block.

What a log code stands for has only bf16's bits. So magnitudes are `shortened` and codes are shorts, and a CPU takes
twice as many of them at a time. No arithmetic on them may overflow 16 bits.
"""

from enum import IntEnum

from mpt.kernels.primitives import (
    INF,
    Const,
    Lanes,
    Several,
    as_bits,
    as_float,
    at_most,
    block_max,
    block_min,
    div,
    larger,
    lengthened,
    like,
    magnitude,
    shortened,
    smaller,
    to_float,
    upper,
    where,
)
from mpt.kernels.slots import Coding

NEAREST = 0x8000
SIGN_BIT, SIZE_BITS, INF_BITS, NAN_BITS = -0x80000000, 0x7FFFFFFF, 0x7F800000, 0x7FC00000
SMALLEST = 1 << 16  # the bits of the smallest bf16. A magnitude below it counts as zero.

# A step of the log code is 2^shift bit patterns: from 128 steps in each binade down to one. Steps never straddle a
# binade, so rounding the bits is unbiased, and a value that does not change stays exact when the base moves.
FINEST, COARSEST = 16, 23
BASE_SHIFT = 18  # the header keeps the base's bits from here up, and then three for the shift
SPARE_STEPS = 8  # which rounding the base down and the peak up may cost
IDLE_SHIFT = 21  # the coarsest step that an element without a gradient can force on its block as it decays


def size_bits(value: Lanes) -> Lanes:
    """As integers, magnitudes keep their order. A NaN counts as infinite."""
    return as_bits(at_most(magnitude(value), INF))


class Split(IntEnum):
    """What the log code needs of an element. All but the first are `shortened`."""

    BITS = 0  # its `size_bits`
    SIZE = 1  # the same
    SIGN = 2  # negative if it is
    BELOW = 3  # SIZE less SMALLEST: negative for zero, which `block_min` then leaves out
    ACTIVE_BELOW = 4  # the same if the element has a gradient, else negative


def split(value: Lanes, grad: Lanes) -> Several:
    bits = size_bits(value)
    size = shortened(bits)
    below = size - shortened(SMALLEST)
    return bits, size, shortened(as_bits(value)), below, below | shortened(where(grad == 0.0, -1, 0))


def log_header(value: Several, signed: Const, finer: Const) -> Lanes:
    """With the finest step that is sure to span the block, or with one whose shift is less by `finer`."""
    top = block_max(value[Split.SIZE]) - SMALLEST
    floor = top - (((128 if signed else 256) - SPARE_STEPS - 1) << IDLE_SHIFT)
    low = smaller(smaller(larger(block_min(value[Split.BELOW]), floor), block_min(value[Split.ACTIVE_BELOW])), top)
    # The exponent of span / steps, rounded up.
    needed = (as_bits(to_float(top - low) * (2.0 / ((128 if signed else 256) - SPARE_STEPS))) >> 23) - 127
    shift = smaller(larger(needed - finer, FINEST), COARSEST)
    if signed:  # even the coarsest step may not span it
        low = larger(low, top - (125 << COARSEST))
    # So that code 1 is not above the lowest value.
    base = larger(low + SMALLEST - (1 << shift), 0) & (-1 << larger(shift, BASE_SHIFT))
    return (base >> (BASE_SHIFT - 3)) | (shift - FINEST)


def log_base(header: Lanes) -> Lanes:
    return (header & 0xFFF8) << (BASE_SHIFT - 3)


def round_size(value: Several, header: Lanes, noise: Lanes, least: Const) -> Lanes:
    """The magnitude, `shortened`, plus noise of up to one step, and no less than that of the code `least`.
    Cutting it down to a whole step, which changes no exponent, gives what is stored."""
    size = shortened(value[Split.BITS] + (noise << (header & 7)))
    return larger(size, shortened(log_base(header) + (least << (FINEST + (header & 7)))))


def encode_log(value: Several, header: Lanes, noise: Lanes, signed: Const) -> Lanes:
    """A square that is too small for code 1 is rounded up to it, so that only zero is stored as zero."""
    size = round_size(value, header, noise, 0 if signed else 1)
    steps = upper((size - shortened(log_base(header))) >> (header & 7))
    if signed:
        return where(value[Split.SIGN] < 0, 0 - steps, steps)
    else:
        return where(value[Split.BELOW] < 0, 0, steps)


def decoded_size(steps: Lanes, header: Lanes) -> Lanes:
    """`shortened`"""
    return where(steps == 0, 0, shortened(log_base(header)) + steps * shortened(1 << (FINEST + (header & 7))))


def decode_log(code: Lanes, header: Lanes, signed: Const) -> Lanes:
    if signed:
        size = decoded_size(larger(code, 0 - code), header)
        return as_float(lengthened(where(code < 0, size | shortened(SIGN_BIT), size)))
    else:
        return as_float(lengthened(decoded_size(code & 0xFF, header)))


def root(square_size: Lanes) -> Lanes:
    """Of a `shortened` square, rounded to a power of two, so that multiplying by it is exact."""
    return as_float(lengthened(((square_size >> 1) + shortened(64 << 23)) & shortened(INF_BITS)))


def inverse_root(square_size: Lanes) -> Lanes:
    return as_float(lengthened((shortened((191 << 23) - 1) - (square_size >> 1)) & shortened(INF_BITS)))


def beside_square(value: Lanes, square: Lanes) -> Lanes:
    """Beside a square of 0 or inf, a moment is dropped."""
    bits = size_bits(square)
    return where((bits >= SMALLEST) & (bits < INF_BITS), value, 0.0)


def ratio_size(ratio: Lanes) -> Lanes:
    return shortened(as_bits(ratio)) & shortened(SIZE_BITS)


def relative_header(sizes: Lanes) -> Lanes:
    """The size of a step, as a bf16 with two bits of mantissa. So it seldom changes, which spares a slow average
    from being rounded anew at every step."""
    peak = as_float(block_max(sizes) | 0xFFFF)
    step = as_bits(peak * (1.0 / 126.5)) & SIZE_BITS
    return ((larger(smaller(step, NAN_BITS), 8 << 23) + 0x1FFFFF) >> 21) << 5


def inverse_step(header: Lanes) -> Lanes:
    step = as_float(header << 16)
    return div(like(step, 1.0), step)


def encode_relative(ratio: Lanes, inverse: Lanes, noise: Lanes) -> Lanes:
    """Only the low byte is the code."""
    # From 512 to 1024, fp32 has 14 bits below the point.
    return upper((as_bits(ratio * inverse + 768.0) << 2) + noise)


def decode_relative(code: Lanes, header: Lanes, square_size: Lanes) -> Lanes:
    return to_float(code) * as_float(header << 16) * root(square_size)


def decode(codes: Several, headers: Several, k: Const, coding: Const) -> Lanes:
    """Moment k of a rule's. `coding` is a `Coding`, or the index of its square."""
    if coding >= Coding.SQUARE:
        return decode_log(codes[k], headers[k], coding == Coding.SIGNED)
    else:
        return decode_relative(codes[k], headers[k], decoded_size(codes[coding] & 0xFF, headers[coding]))
