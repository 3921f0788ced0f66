"""Exponentials, logarithms, powers, tanh, sigmoid and atan2 from IEEE arithmetic alone, as shared code.

Every library's differ in the last bits, and CPUs have none for vectors. These give the same bits everywhere. For
fp32 elements, `exp` and `tanh` are within 2 ULPs, `log`, `sigmoid` and `atan2` within 4, and a power within
3 + 2 |exponent|. Those whose names end in 64 are for a rule's float64 coefficients; their relative error is within
3 * 2^-52, times 1 + |ln result| for a power.
"""

from mpt.kernels.primitives import (
    INF,
    Const,
    Lanes,
    Several,
    as_bits,
    as_bits64,
    as_float,
    as_float64,
    div,
    double,
    like,
    magnitude,
    where,
)

SQRT_HALF_BITS, SQRT_HALF_BITS64 = 0x3F3504F3, 0x3FE6A09E667F3BCD
# 1.5 * 2^23 and 1.5 * 2^52: adding one rounds to a whole number, which lands in the low bits.
ROUNDER, ROUNDER64 = 12582912.0, 6755399441055744.0
ROUNDER_BITS, ROUNDER_BITS64 = 0x4B400000, 0x4338000000000000
LOG2_E, LN_2, PI = 1.4426950408889634, 0.6931471805599453, 3.141592653589793
# ln 2 in two parts, the first so short that its product with any exponent is exact.
LN_2_HIGH, LN_2_LOW = 0.693359375, -2.1219444005469057e-4


def log2_parts(size: Lanes) -> Several:
    """The logarithm of a positive value as a whole number and a rest, which one fp32 could not hold exactly."""
    subnormal = size < 2.0**-100
    bits = as_bits(where(subnormal, size * 2.0**64, size))
    exponent = (bits - SQRT_HALF_BITS) >> 23
    mantissa = as_float(bits - (exponent << 23))
    s = div(mantissa - 1.0, mantissa + 1.0)
    z = s * s
    # The series of 2 artanh(s) / ln 2; with |s| < 0.172 the next term is below 2^-29.
    rest = s * (2.88539008 + z * (0.961796694 + z * (0.577078016 + z * (0.412198583 + z * 0.320598898))))
    return as_float(exponent + ROUNDER_BITS) - ROUNDER - where(subnormal, 64.0, 0.0), rest


def exp2_near_zero(f: Lanes) -> Lanes:
    """Taylor's series of 2^f; with |f| <= 0.5 the next term is below 2^-27."""
    tail = 0.00961812911 + f * (0.00133335581 + f * (0.000154035304 + f * 0.0000152527338))
    return 1.0 + f * (0.693147181 + f * (0.240226507 + f * (0.0555041087 + f * tail)))


def relative_power(size: Lanes, peak_log: Several, order: Lanes) -> Lanes:
    """|x / peak| ** p for norms, for 0 <= size <= peak. Results below 2^-100 cannot count, and come out as zero."""
    whole, rest = log2_parts(size)
    peak_whole, peak_rest = peak_log
    t = order * ((whole - peak_whole) + (rest - peak_rest))
    rounded = t + ROUNDER
    power = exp2_near_zero(t - (rounded - ROUNDER))
    return where((size > 0.0) & (t > -100.0), as_float(as_bits(power) + (as_bits(rounded) << 23)), 0.0)


def limited(x: Lanes, bound: Lanes) -> Lanes:
    """To plus or minus the bound; a NaN stays one."""
    return where(x > bound, bound, where(x < 0.0 - bound, 0.0 - bound, x))


def times_power_of_two(x: Lanes, rounded: Lanes) -> Lanes:
    """`rounded` is the exponent plus ROUNDER. Two factors reach both the subnormals and infinity."""
    exponent = as_bits(rounded) - ROUNDER_BITS
    half = exponent >> 1
    return x * as_float((half + 127) << 23) * as_float((exponent - half + 127) << 23)


def exp(x: Lanes) -> Lanes:
    x = limited(x, like(x, 110.0))
    rounded = x * LOG2_E + ROUNDER
    whole = rounded - ROUNDER
    return times_power_of_two(exp2_near_zero((x - whole * LN_2_HIGH - whole * LN_2_LOW) * LOG2_E), rounded)


def with_edges_of_log(x: Lanes, logarithm: Lanes) -> Lanes:
    return where(
        (x > 0.0) & (x < INF), logarithm, where(x == 0.0, like(x, -INF), where(x > 0.0, x, like(x, INF - INF)))
    )


def log(x: Lanes) -> Lanes:
    whole, rest = log2_parts(x)
    return with_edges_of_log(x, whole * LN_2_HIGH + (whole * LN_2_LOW + rest * LN_2))


def is_whole(x: Lanes, spacing_one: Lanes) -> Lanes:
    """For x >= 0. `spacing_one` is where the floats of its type become one apart."""
    return (x >= spacing_one) | ((x + spacing_one) - spacing_one == x)


def with_edges_of_power(base: Lanes, exponent: Lanes, of_size: Lanes, spacing_one: Lanes) -> Lanes:
    """From the power of |base|, which need be right only where both are finite and the base is not zero."""
    size, one = magnitude(base), like(base, 1.0)
    extreme = (size == 0.0) | (size == INF) | (magnitude(exponent) == INF)
    result = where(extreme, where((size > 1.0) == (exponent > 0.0), like(base, INF), like(base, 0.0)), of_size)
    result = where(size == 1.0, one, result)
    whole = is_whole(magnitude(exponent), spacing_one)
    odd = whole & (is_whole(magnitude(exponent) * 0.5, spacing_one) ^ True)
    result = where(odd & ((base < 0.0) | (div(one, base) < 0.0)), result * -1.0, result)
    undefined = (base != base) | (exponent != exponent) | ((base < 0.0) & (size < INF) & (whole ^ True))
    return where((exponent == 0.0) | (base == 1.0), one, where(undefined, like(base, INF - INF), result))


def raised(base: Lanes, exponent: Lanes) -> Lanes:
    base, exponent = base * like(exponent, 1.0), exponent * like(base, 1.0)  # either may be one value for all lanes
    whole, rest = log2_parts(magnitude(base))
    high = as_float(as_bits(exponent) & -0x1000)  # so short that its product with `whole` is exact
    t = exponent * (whole + rest)
    rounded = limited(t, like(t, 160.0)) + ROUNDER
    f = (high * whole - (rounded - ROUNDER)) + ((exponent - high) * whole + exponent * rest)
    of_size = times_power_of_two(exp2_near_zero(where(magnitude(t) < 160.0, f, 0.0)), rounded)
    return with_edges_of_power(base, exponent, of_size, like(base, 2.0**23))


def negated_if(condition: Lanes, x: Lanes) -> Lanes:
    return where(condition, x * -1.0, x)  # Triton's minus subtracts from zero, which loses -0


def tanh(x: Lanes) -> Lanes:
    """1 - 2 / (e^2x + 1) cancels near zero. There it is Lambert's continued fraction, whose rest is below 2^-27."""
    size, z = magnitude(x), x * x
    small = size < 0.75
    numerator = where(small, size * z * (315.0 + 14.0 * z), 2.0)
    denominator = where(small, 945.0 + z * (420.0 + 15.0 * z), exp(size + size) + 1.0)
    return negated_if(as_bits(x) < 0, where(small, size, 1.0) - div(numerator, denominator))


def sigmoid(x: Lanes) -> Lanes:
    decay = exp(magnitude(x) * -1.0)  # which cannot overflow
    return div(where(x < 0.0, decay, 1.0), decay + 1.0)


def upper_angle(y: Lanes, x: Lanes, is_left: Lanes, terms: Const) -> Lanes:
    """atan2(|y|, x). `is_left` is the sign bit of x. Each of the series' `terms` gives two more bits."""
    steep = magnitude(y) > magnitude(x)
    short, long = magnitude(where(steep, x, y)), magnitude(where(steep, y, x))
    slope = where(short == long, where(long == 0.0, long, like(x, 1.0)), div(short, long))  # 0 / 0 and inf / inf too
    turned = slope > 0.5  # by 45 degrees, so that |t| <= 0.5
    t, series = where(turned, div(slope - 1.0, slope + 1.0), slope), like(x, 0.0)
    z = t * t
    for k in range(terms):  # Taylor's, of (t - arctan t) / t^3
        series = 1.0 / (2 * (terms - k) + 1) - series * z
    angle = where(turned, like(x, PI / 4), like(x, 0.0)) + (t - t * z * series)
    angle = where(steep, PI / 2 - angle, angle)
    return where(is_left, PI - angle, angle)


def atan2(y: Lanes, x: Lanes) -> Lanes:
    y, x = y * like(x, 1.0), x * like(y, 1.0)  # either may be one value for all lanes
    return negated_if(as_bits(y) < 0, upper_angle(y, x, as_bits(x) < 0, 10))


def exp64(x: Lanes) -> Lanes:
    x = limited(x, like(x, 750.0))
    rounded = x * LOG2_E + ROUNDER64
    whole = rounded - ROUNDER64
    r, series = x - whole * LN_2_HIGH - whole * LN_2_LOW, like(x, 1.0)
    for k in range(14):  # Taylor's; with |r| < 0.35 the next term is below 2^-62
        series = 1.0 + series * r * (1.0 / (14 - k))
    exponent = as_bits64(rounded) - ROUNDER_BITS64
    half = exponent >> 1
    return series * as_float64((half + 1023) << 52) * as_float64((exponent - half + 1023) << 52)


def log64(x: Lanes) -> Lanes:
    subnormal = x < like(x, 2.0**-1000)
    bits = as_bits64(where(subnormal, x * 2.0**64, x))
    exponent = (bits - SQRT_HALF_BITS64) >> 52
    mantissa = as_float64(bits - (exponent << 52))
    s, series = div(mantissa - 1.0, mantissa + 1.0), like(x, 0.0)
    for k in range(11):  # of 2 artanh(s); with |s| < 0.172 the next term is below 2^-60
        series = series * s * s + 2.0 / (21 - 2 * k)
    whole = double(exponent) - where(subnormal, like(x, 64.0), like(x, 0.0))
    return with_edges_of_log(x, whole * LN_2_HIGH + (whole * LN_2_LOW + s * series))


def raised64(base: Lanes, exponent: Lanes) -> Lanes:
    return with_edges_of_power(base, exponent, exp64(exponent * log64(magnitude(base))), like(base, 2.0**52))


def tanh64(x: Lanes) -> Lanes:
    size, z, fraction = magnitude(x), x * x, like(x, 19.0)
    for k in range(8):  # Lambert's; with |x| < 0.75 the rest is below 2^-60
        fraction = div(z, fraction) + (17.0 - 2 * k)
    near_zero, beyond = size - div(size * z, fraction + z), 1.0 - div(like(x, 2.0), exp64(size + size) + 1.0)
    return negated_if(as_bits64(x) < 0, where(size < 0.75, near_zero, beyond))


def sigmoid64(x: Lanes) -> Lanes:
    decay = exp64(magnitude(x) * -1.0)
    return div(where(x < 0.0, decay, like(x, 1.0)), decay + 1.0)


def atan264(y: Lanes, x: Lanes) -> Lanes:
    return negated_if(as_bits64(y) < 0, upper_angle(y, x, as_bits64(x) < 0, 24))
