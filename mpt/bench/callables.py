"""`mpt.benchmark`: times a user's functions by the method of `mpt bench`."""

from __future__ import annotations

import math
import numbers
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mpt.bench import bandwidth, cases, plot, report, results, timing
from mpt.bench.results import Result
from mpt.reporting.environment import cache_bytes, environment

_CALL = "call"  # the case of every function
_NO_DTYPE = "-"
# Fields of the file that describe an optimizer's step.
_STEP_FIELDS = ("optimizer", "tensors", "parameters")
# Read before each call on a CPU. Else the function after the bandwidth's row would be the only one to start cold.
_CPU_EVICTION_BYTES = 256 << 20
# What this process has put into each file, by name.
_written: dict[Path, dict[str, Benchmark]] = {}


@dataclass(frozen=True, repr=False)
class Benchmark:
    """What `mpt.benchmark` measured. It prints as a table."""

    name: str
    _functions: list[Result]
    _bandwidth: Result | None
    _reference: Result | None
    _environment: dict[str, Any]

    @property
    def samples(self) -> dict[str, list[float]]:
        """Each function's seconds, round by round."""
        return {result.recipe: list(result.samples) for result in self._functions}

    def __repr__(self) -> str:
        table = report.calls(self._functions, self._bandwidth, self._reference)
        return f"{self.name} on {report.hardware(self._environment)}\n\n{table}"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON for `mpt gate`. Results that this process has saved there stay; an earlier run's do not."""

        def write(file: Path, together: list[Benchmark]) -> None:
            results.write_rows(file, self._environment, [row for each in together for row in each._rows()])

        self._add_to(path, write)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the times with matplotlib, below those that this process has drawn into the same file."""
        if Path(path).suffix.lower() not in plot.SUFFIXES:
            raise ValueError(f"cannot plot to {path}: the name must end in {', '.join(plot.SUFFIXES)}")

        def write(file: Path, together: list[Benchmark]) -> None:
            groups = [(each._functions, each._bandwidth) for each in together]
            plot.write_calls(file, report.hardware(self._environment), groups)

        self._add_to(path, write)

    def _add_to(self, path: str | os.PathLike[str], write: Callable[[Path, list[Benchmark]], None]) -> None:
        file = Path(path).resolve()
        earlier = _written.get(file, {}) if file.exists() else {}
        together = earlier | {self.name: self}
        if len(found := {report.hardware(each._environment) for each in together.values()}) > 1:
            raise ValueError(f"{path} would mix results from {' and '.join(sorted(found))}; use a file for each")
        if earlier.get(self.name, self) is not self:
            if "MPT_GATE_SIDE" in os.environ:  # under `mpt gate --against`, where nobody would see a warning
                raise ValueError(f"two results are named {self.name!r}; name them apart, so that both are gated")
            warnings.warn(f"replacing {self.name!r} in {path}; to keep both, give each its own name=", stacklevel=3)
        write(file, list(together.values()))
        _written[file] = together

    def _rows(self) -> list[dict[str, Any]]:
        """All but the reference are gated. Without one they are read against the bandwidth, if it was measured."""
        yardstick = self._reference or self._bandwidth
        against = (yardstick.case, yardstick.recipe) if yardstick else None
        rows = [results.row(result, against, True) for result in self._functions if result is not self._reference]
        rows += [results.row(result, None, False) for result in (self._reference, self._bandwidth) if result]
        return [{field: value for field, value in row.items() if field not in _STEP_FIELDS} for row in rows]


def benchmark(
    functions: Mapping[str, Callable[[], object]],
    *,
    reference: str | None = None,
    bytes_moved: float | Mapping[str, float] | None = None,
    name: str = "benchmark",
    setup: Callable[[], object] | None = None,
    device: torch.device | str | None = None,
    repeats: int = 11,
) -> Benchmark:
    """Times functions in turn, one call of each in every round, from cold caches.

    Args:
        functions: By name. Each is called with no arguments. Its first three calls are not timed.
        reference: The name of the one that the others are read against. `mpt gate` judges all but this one.
        bytes_moved: What a call reads and writes: one count, or counts by name. With it, the memory's bandwidth is
            measured in the same rounds, on 1 GiB of a CPU or 2 GiB of a GPU. A function that moves less than four
            times the last-level cache gets no share of it.
        name: Tells this result from others in the same file.
        setup: Runs before every call, and is not timed.
        device: Where the functions work. By default that of the tensor that they return, else the GPU if it is in use.
            Name it for CPU work that returns no tensor, which a GPU's events would miss.
        repeats: The number of samples of each function.
    """
    _check(functions, reference, name, setup, repeats)
    moved = _byte_counts(bytes_moved, functions)
    prepare = setup or (lambda: None)
    where = _device(device, functions, prepare)
    cache = cache_bytes(where)
    ballast_bytes = max(_CPU_EVICTION_BYTES, 2 * cache) if where.type == "cpu" else 0
    ballast = torch.ones(ballast_bytes // 4, dtype=torch.float32, device="cpu")

    def prepare_cold() -> None:
        prepare()
        ballast.sum()  # `interleave` empties a GPU's caches.
        cases.settle(where)

    trials = {(_CALL, key): timing.Trial(prepare_cold, call, moved.get(key)) for key, call in functions.items()}
    trials |= bandwidth.row(where) if moved else {}
    rows = [
        Result(case, name, _NO_DTYPE, key, "seconds", 0, 0, samples, trials[case, key].bytes_moved, cache_bytes=cache)
        for (case, key), samples in timing.interleave(trials, where, repeats, name).items()
    ]
    floor = rows.pop() if moved else None
    against = next((row for row in rows if row.recipe == reference), None)
    return Benchmark(name, rows, floor, against, environment(where))


def _check(functions: object, reference: object, name: object, setup: object, repeats: object) -> None:
    if not isinstance(functions, Mapping) or not all(isinstance(key, str) for key in functions):
        raise TypeError('functions must be a dict from names to functions, as in {"mine": f, "torch": g}')
    if not functions:
        raise ValueError("functions is empty; give at least one to time")
    for key, function in functions.items():
        if not callable(function):
            raise TypeError(f"functions[{key!r}] is a {type(function).__name__}; pass `lambda: f(x)`, not `f(x)`")
    if reference not in (None, *functions):
        raise ValueError(f"reference is {reference!r}; it must be one of the names {list(functions)}")
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a string that is not empty, got {name!r}")
    if setup is not None and not callable(setup):
        raise TypeError(f"setup must be a function with no arguments, got a {type(setup).__name__}")
    if isinstance(repeats, bool) or not isinstance(repeats, numbers.Integral) or int(repeats) < 1:
        raise ValueError(f"repeats must be an integer of at least 1, got {repeats!r}")


def _byte_counts(given: float | Mapping[str, float] | None, functions: Mapping[str, object]) -> dict[str, int]:
    if given is None:
        return {}
    counts = given if isinstance(given, Mapping) else dict.fromkeys(functions, given)
    for key, count in counts.items():
        if key not in functions:
            raise ValueError(f"bytes_moved names {key!r}, which is not among the functions {list(functions)}")
        if isinstance(count, bool) or not isinstance(count, numbers.Real) or not 1 <= float(count) < math.inf:
            raise ValueError(f"bytes_moved must be a positive number of bytes, got {count!r}")
    return {key: round(float(count)) for key, count in counts.items()}


def _device(
    given: torch.device | str | None, functions: Mapping[str, Callable[[], object]], prepare: Callable[[], object]
) -> torch.device:
    """Calls each function once. A CPU's clock misses a GPU's work, and a GPU's events miss a CPU's."""
    device = None if given is None else _timeable(torch.device(given))
    for key, function in functions.items():
        prepare()
        if (output := _first_tensor(function())) is not None:
            device = device or _timeable(output.device)
            # A function that works on a GPU may well copy its result to the host.
            if output.device != device and not (given is not None and output.device.type == "cpu"):
                raise ValueError(
                    f"{key!r} returns a tensor on {output.device}, but the clock is that of {device}; "
                    "time each device's functions apart, and name it in device="
                )
    return device or _timeable(torch.device("cuda" if torch.cuda.is_initialized() else "cpu"))


def _first_tensor(output: object) -> torch.Tensor | None:
    parts = output if isinstance(output, tuple | list) else [output]
    return next((part for part in parts if isinstance(part, torch.Tensor)), None)


def _timeable(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"mpt.benchmark has no clock for device '{device}'; use the CPU, or a CUDA or ROCm GPU")
    if not torch.cuda.is_available():
        raise ValueError(f"device is '{device}', but torch sees no GPU; use device='cpu'")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
