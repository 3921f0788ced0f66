"""A benchmark run, whichever tool wrote it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}
# Of a time that is not 0, in seconds. Within these, no product of ratios overflows.
_SHORTEST, _LONGEST = 1e-30, 1e30


def check_types(value: Any, schema: Any, where: str = "") -> None:
    """Raises `ValueError` at the first field of the wrong type. A missing field is left to whoever reads it.

    `schema` is a type, `float` for any number, `[schema]` for a list, or a dict of schemas by field. A field whose name
    ends in "?" may be null.
    """
    kind = schema if isinstance(schema, type) else type(schema)
    if type(value) is not kind and (kind, type(value)) not in ((float, int), (bool, int)):
        raise ValueError(f"{where} has the wrong type: {value!r:.40} is not {_KINDS.get(kind, 'a number')}")
    for index, item in enumerate(value) if isinstance(schema, list) else ():
        check_types(item, schema[0], f"{where}[{index}]")
    for key, inner in schema.items() if isinstance(schema, dict) else ():
        if (name := key.removesuffix("?")) in value and (value[name] is not None or name == key):
            check_types(value[name], inner, f"{where}.{name}".removeprefix("."))


def number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{value!r:.40} stands where a finite number belongs")
    return value


@dataclass(frozen=True)
class Sample:
    """Repeated measurements of one quantity. `values` is empty where a file has only their statistics."""

    count: int
    low_quartile: float
    median: float
    high_quartile: float
    values: tuple[float, ...] = ()

    @classmethod
    def of(cls, values: Sequence[float]) -> Sample:
        values = tuple(map(number, values))
        if not values:
            raise ValueError("a result has no samples")
        low, median, high = statistics.quantiles(values, n=4) if len(values) > 1 else values * 3
        return cls(len(values), low, median, high, values)


@dataclass(frozen=True)
class Case:
    sample: Sample
    gated: bool
    reference: str | None  # the name of the case of the same run to read this one against
    is_time: bool = True  # else bytes

    def __post_init__(self) -> None:
        for time in (self.sample.values or [self.sample.median]) if self.is_time else ():
            if time and not _SHORTEST < time < _LONGEST:
                raise ValueError("a time is negative" if time < 0 else f"no clock gives a time of {time:g} seconds")


@dataclass(frozen=True)
class Run:
    cases: dict[str, Case]
    device: dict[str, object]
    software: dict[str, object]
    in_rounds: bool  # whether sample i of a case and of its reference were taken in the same round


def pooled(runs: Sequence[Run]) -> Run:
    """One run with the samples of all, in order, so that a case's samples still pair with its reference's."""
    cases: dict[str, Case] = {}
    for run in runs:
        for name, case in run.cases.items():
            if name not in cases:
                cases[name] = case
            elif case.sample.values:  # Statistics alone cannot be pooled, so there the first run stands.
                cases[name] = replace(case, sample=Sample.of(cases[name].sample.values + case.sample.values))
    return replace(runs[0], cases=cases)
