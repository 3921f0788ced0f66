"""One measured quantity, and the JSON file that holds a run's."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mpt.bench.optimizers import DEFAULT
from mpt.bench.workloads import Problem
from mpt.reporting.environment import cache_bytes

FORMAT = "mpt-bench"
# Goes up when a field is removed or changes its meaning. Readers ignore fields that they do not know.
VERSION = 1
BANDWIDTH = "bandwidth"
# STREAM's rule: the data must be this many times the cache. Even a call that starts cold ends with its writes there.
CACHE_MULTIPLE = 4


@dataclass(frozen=True)
class LeftOut:
    """A recipe that did not run on a problem."""

    recipe: str
    workload: str
    dtype: str
    reason: str


@dataclass(frozen=True)
class Result:
    """The samples of one metric. The first five fields identify it within a run."""

    case: str
    workload: str
    dtype: str
    recipe: str
    metric: str  # Ends in its unit: "seconds" or "bytes".
    tensors: int
    parameters: int
    samples: list[float]
    bytes_moved: int | None = None
    launches: int | None = None
    peak_bytes: int | None = None
    less_work: str | None = None
    beside_mpt: list[float] | None = None  # for a peer timed in rounds of its own: mpt's samples in those
    optimizer: str = DEFAULT  # one for the whole run
    cache_bytes: int = 0  # the device's last level

    @classmethod
    def of(
        cls,
        problem: Problem,
        case: str,
        recipe: str,
        metric: str,
        samples: Sequence[float],
        bytes_moved: int | None = None,
    ) -> Result:
        workload = problem.workload
        size = len(workload.shapes), workload.parameters
        return cls(
            case,
            workload.name,
            problem.dtype_name,
            recipe,
            metric,
            *size,
            list(samples),
            bytes_moved,
            optimizer=problem.optimizer,
            cache_bytes=cache_bytes(problem.device),
        )

    @property
    def gated(self) -> bool:
        """Whether this is one of mpt's own rows."""
        return self.recipe.partition("-")[0] == "mpt"

    @property
    def label(self) -> str:
        """The recipe's name, with a star if it does less work."""
        return f"{self.recipe} *" if self.less_work else self.recipe

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def rate(self) -> float:
        """Bytes a second."""
        return (self.bytes_moved or 0) / self.median if self.median else math.inf

    @property
    def may_stay_in_cache(self) -> bool | None:
        """If so, `rate` is not the memory's. Several passes over the same tensors need room for them only once."""
        if not self.bytes_moved or self.case == BANDWIDTH:
            return None
        return min(self.bytes_moved, self.peak_bytes or math.inf) < CACHE_MULTIPLE * self.cache_bytes

    @property
    def spread(self) -> float | None:
        """The interquartile range as a share of the median; `None` for a single sample."""
        if len(self.samples) < 2:
            return None
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.median if self.median else None


def against_mpt(result: Result, results: Sequence[Result]) -> float:
    """Its median over mpt's in the same case and the same rounds."""
    key = result.case, result.workload, result.dtype, "mpt"
    ours = result.beside_mpt or next(r.samples for r in results if (r.case, r.workload, r.dtype, r.recipe) == key)
    return result.median / statistics.median(ours)


def reference(result: Result, results: Sequence[Result]) -> tuple[str, str] | None:
    """The case and recipe that a time of mpt's is read against: torch in the same case, else the bandwidth."""
    if not result.gated or not result.metric.endswith("seconds"):
        return None
    alike = [r for r in results if (r.workload, r.dtype, r.metric) == (result.workload, result.dtype, result.metric)]
    candidates = [r for r in alike if r.case == result.case and r.recipe in ("stock", "torch")]
    candidates += [r for r in alike if r.case == BANDWIDTH]
    return (candidates[0].case, candidates[0].recipe) if candidates else None


def write_json(
    path: Path, environment: dict[str, Any], results: Sequence[Result], left_out: Sequence[LeftOut] = ()
) -> None:
    write_rows(path, environment, [row(r, reference(r, results), r.gated) for r in results], left_out)


def row(result: Result, against: tuple[str, str] | None, gated: bool) -> dict[str, Any]:
    """A result as the file holds it."""
    derived = {field: getattr(result, field) for field in ("median", "spread", "may_stay_in_cache")}
    return asdict(result) | derived | {"reference": against, "gated": gated}


def write_rows(
    path: Path, environment: dict[str, Any], rows: Sequence[dict[str, Any]], left_out: Sequence[LeftOut] = ()
) -> None:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "environment": environment,
        "results": rows,
        "left_out": [asdict(entry) for entry in left_out],
    }
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
