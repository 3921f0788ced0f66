"""The scalar decisions of a step, in float64 and int64: skip, clip factor, and the next loss scale."""

from mpt.kernels.layout import (
    ALARM_STREAK,
    ALARMS,
    CHECKS,
    GIVEN_NORM,
    HAS_NORM,
    MAX_NORM,
    OVERFLOW,
    SCALE,
    SKIPS,
    STREAK,
)
from mpt.kernels.primitives import INF, Lanes, Several, div, magnitude, single, sqrt, where

FP32_MAX = 3.4028234663852886e38


def judge(total: Lanes, s: Several) -> Several:
    """From the scaled gradients' sum of squares and the step's settings: norm, skip, unscale, clip factor."""
    unscale = div(1.0, s[SCALE])
    exact = where(s[HAS_NORM] != 0.0, s[GIVEN_NORM], sqrt(total) * unscale)
    norm = single(exact)
    finite = magnitude(norm) < INF
    skip = (s[OVERFLOW] != 0.0) | where(finite, False, s[CHECKS] != 0.0)
    # The clip uses the norm as the user sees it, so that handing that norm back in gives the same bits.
    seen = where(finite, norm, exact)
    return norm, skip, unscale, where(seen > s[MAX_NORM], div(s[MAX_NORM], seen), 1.0)


def gradient_coefs(unscale: Lanes, factor: Lanes, sign: Lanes) -> Several:
    """UNSCALE, COARSE and FACTOR. A clip factor too small for fp32 is applied in two parts."""
    coarse = where(factor < 2.0**-100, 2.0**-80, 1.0)
    return unscale, coarse, div(factor, coarse) * sign


def is_at_fault(partial: Lanes, total: Lanes, chunks: Lanes, unscale: Lanes) -> Lanes:
    """Whether a chunk is not finite or, if all are, holds at least its share of a norm that overflowed."""
    overflows = where(total < INF, sqrt(partial * chunks) * unscale, 0.0) >= FP32_MAX
    return where(partial < INF, overflows, True)


def tally(skip: Lanes, status: Several) -> Several:
    """The new values of SKIPPED, SKIPS, STREAK, ALARMS and NONFINITE."""
    streak = where(skip, status[STREAK] + 1, 0)
    alarms = status[ALARMS] + where(streak == ALARM_STREAK, 1, 0)
    return where(skip, 1, 0), status[SKIPS] + where(skip, 1, 0), streak, alarms, 0


SCALER_COUNTERS, SCALER_SETTINGS = 4, 6


def next_scale(scale: Lanes, overflow: Lanes, counters: Several, s: Several) -> Several:
    """The loss scale and the scaler's counters after one update."""
    clean, overflows, updates, skips = counters[0], counters[1], counters[2], counters[3]
    growth, backoff, interval, hysteresis, lowest, highest = s[0], s[1], s[2], s[3], s[4], s[5]
    clean = where(overflow, 0, clean + 1)
    overflows = where(overflow, overflows + 1, 0)
    # A scale that was set outside the limits is never pushed the wrong way by them.
    grown = where(scale * growth < highest, scale * growth, where(scale > highest, scale, highest))
    shrunk = where(scale * backoff > lowest, scale * backoff, where(scale < lowest, scale, lowest))
    scale = where(overflows >= hysteresis, shrunk, where(clean >= interval, grown, scale))
    return scale, (where(clean >= interval, 0, clean), overflows, updates + 1, skips + where(overflow, 1, 0))
