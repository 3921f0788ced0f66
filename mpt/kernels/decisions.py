"""The scalar decisions of a step, in float64 and int64: skip, clip factor, and the next loss scale."""

from mpt.kernels.primitives import INF, Lanes, Several, div, magnitude, single, sqrt, where
from mpt.kernels.tables import ALARM_STREAK, OnNonfinite, Status, StepSetting

FP32_MAX = 3.4028234663852886e38

# A chunk's sum of squares that was taken in fp32 may have lost something to underflow if it is below this.
SMALLEST_SUM = 2.0**-100

# From this sum of squares on, a norm rounds to infinity in fp32.
OVERFLOWING_SUM = (2.0**128 - 2.0**103) ** 2


def clip_and_skip(raw: Lanes, clipped: Lanes, settings: Several) -> Several:
    """From the totals of the `Partial`s and the `StepSetting`s: the norm, whether to skip, whether for an overflow,
    and the factors that unscale and clip the gradients."""
    has_norm, given_norm = settings[StepSetting.HAS_NORM] != 0.0, settings[StepSetting.GIVEN_NORM]
    max_norm, on_nonfinite = settings[StepSetting.MAX_NORM], settings[StepSetting.ON_NONFINITE]
    unscale = div(1.0, settings[StepSetting.SCALE])
    norm = single(where(has_norm, given_norm, sqrt(raw) * unscale))
    # Even where the norm is given, `raw` is infinite if another rank has overflowed.
    finite = (magnitude(norm) < INF) & (raw < INF)
    # Clip by the norm rounded to fp32, as the user sees it, so that passing that norm back in gives the same bits.
    exact = where(has_norm, given_norm, sqrt(clipped) * unscale)
    rounded = where(magnitude(single(exact)) < INF, single(exact), exact)
    clips = (rounded > max_norm) & (finite | (on_nonfinite == OnNonfinite.IGNORE))
    overflow = (settings[StepSetting.OVERFLOW] != 0.0) | where(finite, False, on_nonfinite == OnNonfinite.SKIP)
    spike = where(norm <= settings[StepSetting.SKIP_NORM], False, settings[StepSetting.SKIP_NORM] < INF)
    skip = overflow | spike | where(clips, False, on_nonfinite == OnNonfinite.SKIP_UNLESS_CLIPPING)
    return norm, skip, overflow, unscale, where(clips, div(max_norm, rounded), 1.0)


def has_finite_norm(squares: Lanes) -> Lanes:
    """The verdict on one tensor that skips by itself, from its sum of squares."""
    return squares < OVERFLOWING_SUM


def judge_unit(squares: Lanes, weight_squares: Lanes, ratio: Lanes, floor: Lanes, scale: Lanes) -> Several:
    """A unit's clip factor, and its scaled sum of squares once clipped. A norm beyond fp32's range is not clipped."""
    allowed = ratio * scale * ratio * scale * where(weight_squares < floor * floor, floor * floor, weight_squares)
    clips = (squares > allowed) & (squares <= scale * FP32_MAX * scale * FP32_MAX)
    return where(clips, sqrt(div(allowed, squares)), 1.0), where(clips, allowed, squares)


def pack_factor(factor: Lanes) -> Lanes:
    """For `Tables.factors`. A factor that is too small for fp32 is stored enlarged, and marked by its sign."""
    return where(factor < 2.0**-100, factor * -(2.0**80), factor)


def gradient_coefs(unscale: Lanes, factor: Lanes, sign: Lanes, limit: Lanes) -> Several:
    """`Coef.UNSCALE`, LIMIT, COARSE and FACTOR. As a rule, FACTOR alone unscales and clips. But a clamp comes between
    the two, and a clip factor too small for fp32 is applied in two parts."""
    joins = where(limit == INF, unscale * factor, 0.0) >= 2.0**-100
    coarse = where(where(joins, 1.0, factor) < 2.0**-100, 2.0**-80, 1.0)
    return where(joins, 1.0, unscale), limit, coarse, where(joins, unscale * factor, div(factor, coarse)) * sign


def is_at_fault(partial: Lanes, total: Lanes, chunks: Lanes, unscale: Lanes) -> Lanes:
    """Whether a chunk is to blame for a skip: its sum is not finite, or all sums are finite but the norm would
    overflow fp32 if every chunk were as large as this one."""
    overflows = where(total < INF, sqrt(partial * chunks) * unscale, 0.0) >= FP32_MAX
    return where(partial < INF, overflows, True)


def counted_and_fault(total: Lanes, counts: Lanes) -> Several:
    """Two values: `total` if this rank counts it, else zero; and `total` if it is not finite, else zero."""
    return where(counts, total, 0.0), where(magnitude(total) < INF, 0.0, total)


def tally(skip: Lanes, overflow: Lanes, status: Several) -> Several:
    """The new values of `Status.SKIPPED`, SKIPS, STREAK, ALARMS and NONFINITE."""
    streak = where(skip, status[Status.STREAK] + 1, 0)
    alarms = status[Status.ALARMS] + where(streak == ALARM_STREAK, 1, 0)
    return where(skip, 1, 0), status[Status.SKIPS] + where(skip, 1, 0), streak, alarms, where(overflow, 1, 0)


SCALER_COUNTERS, SCALER_SETTINGS = 4, 6  # the lengths of the tuples that `next_scale` takes


def next_scale(scale: Lanes, overflow: Lanes, counters: Several, settings: Several) -> Several:
    """The loss scale and the scaler's counters after one update."""
    clean, overflows, updates, skips = counters
    growth, backoff, interval, hysteresis, lowest, highest = settings
    clean = where(overflow, 0, clean + 1)
    overflows = where(overflow, overflows + 1, 0)
    # If the scale was set outside the limits, growing must not lower it, nor backing off raise it.
    grown = where(scale * growth < highest, scale * growth, where(scale > highest, scale, highest))
    shrunk = where(scale * backoff > lowest, scale * backoff, where(scale < lowest, scale, lowest))
    scale = where(overflows >= hysteresis, shrunk, where(clean >= interval, grown, scale))
    return scale, (where(clean >= interval, 0, clean), overflows, updates + 1, skips + where(overflow, 1, 0))
