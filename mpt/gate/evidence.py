"""How strongly samples support a slowdown beyond a threshold. Nothing here is random."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from mpt.gate.runs import Sample

# The chance of any false alarm in a file, were every case slower by exactly the threshold.
LEVEL = 0.05
_FEWEST_FOR_QUARTILES = 5
# For a normal distribution: the median's standard error is sqrt(pi / 2) sigma / sqrt(n), and the IQR is 1.349 sigma.
_MEDIAN_ERROR_PER_IQR = math.sqrt(math.pi / 2) / 1.349
_MOST_FOR_PAIRS = 1000


@dataclass(frozen=True)
class Evidence:
    ratio: float  # new over base
    p_slower: float  # one-sided, against "slower by no more than the threshold"
    least_p: float  # the smallest p-value that this number of samples can give


def by_ranks(base: Sequence[float], new: Sequence[float], threshold: float) -> Evidence:
    """The Mann-Whitney test of `new` against `base * (1 + threshold)`, and the Hodges-Lehmann estimate.

    The normal approximation errs towards passing in the far tail, as does leaving out the correction for ties.
    """
    before, after = (np.sort(np.log(np.maximum(values, 1e-300))) for values in (base, new))
    limits = before + math.log1p(threshold)
    wins = sum(int(np.searchsorted(limits, after, side).sum()) for side in ("left", "right")) / 2
    pairs = len(base) * len(new)
    null = NormalDist(pairs / 2, math.sqrt(pairs * (len(base) + len(new) + 1) / 12))
    shift = np.median(np.subtract.outer(_thinned(after), _thinned(before)))
    # The test's exact least value is 1 / comb(n + m, n), which the approximation undercuts for the smallest samples.
    is_tiny = min(len(base), len(new)) < 3
    least_p = 1.0 if is_tiny else 1 - null.cdf(pairs - 0.5)
    return Evidence(math.exp(shift), max(least_p, 1 - null.cdf(wins - 0.5)), least_p)


def _thinned(ordered: np.ndarray) -> np.ndarray:
    step = math.ceil(len(ordered) / _MOST_FOR_PAIRS)
    return ordered[step // 2 :: step]


def by_quartiles(above: Sequence[Sample], below: Sequence[Sample], threshold: float) -> Evidence:
    """A z-test of the product of the medians `above` over that of those `below`, all measured independently."""
    ratio = math.prod(sample.median for sample in above) / math.prod(sample.median for sample in below)
    samples = [*above, *below]
    if min(sample.count for sample in samples) < _FEWEST_FOR_QUARTILES:
        return Evidence(ratio, 1.0, 1.0)
    # Three fewer than the count, because the quartiles of a short sample are uncertain themselves.
    errors = (
        _MEDIAN_ERROR_PER_IQR * (sample.high_quartile - sample.low_quartile) / sample.median / (sample.count - 3) ** 0.5
        for sample in samples
    )
    null = NormalDist(math.log1p(threshold), max(math.hypot(*errors), 1e-9))
    return Evidence(ratio, 1 - null.cdf(math.log(ratio)), 0.0)


def supported(p_values: Mapping[str, float]) -> set[str]:
    """The cases that Holm's procedure finds slower."""
    found: set[str] = set()
    for name in sorted(p_values, key=p_values.__getitem__):
        if p_values[name] > LEVEL / (len(p_values) - len(found)):
            break
        found.add(name)
    return found
