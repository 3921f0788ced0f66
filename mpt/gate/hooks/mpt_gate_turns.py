"""Makes a benchmark give way to the other side between its rounds; `mpt.gate.turns` lets it go on.

It wraps the timing loops from outside, so that it also works in a revision that knows nothing of turns.
It is a pytest plugin too.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

# Far shorter than a shared machine keeps its pace, and long enough for most rounds of a fast case to run warm.
_TURN_SECONDS = 0.01
_turn = ("", 0.0)  # the benchmark that this process is in, and when its turn ends


def give_way(benchmark: str) -> None:
    """If the turn is over or a new benchmark begins, waits for the next turn."""
    global _turn
    if benchmark == _turn[0] and time.monotonic() < _turn[1]:
        return
    side = os.environ["MPT_GATE_SIDE"]
    with open(f"{side}/waiting", "wb", buffering=0) as waiting, open(f"{side}/go", "rb", buffering=0) as go:
        waiting.write(f"{benchmark!a}\n".encode())
        go.read(1)
    _turn = benchmark, time.monotonic() + _TURN_SECONDS


def in_turn(interleave: Callable[..., Any]) -> Callable[..., Any]:
    """`mpt.bench.timing.interleave`, giving way before a round and never within one."""
    seen: dict[str, int] = {}

    def wrapper(trials: Any, device: Any, repeats: int, label: str, *more: Any, **options: Any) -> Any:
        seen[label] = seen.get(label, 0) + 1
        name, calls = f"{label} {seen[label]}", itertools.count()

        def prepare(original: Callable[[], object]) -> None:
            if next(calls) % len(trials) == 0:
                give_way(name)
            original()

        waiting = {
            key: dataclasses.replace(trial, prepare=functools.partial(prepare, trial.prepare))
            for key, trial in trials.items()
        }
        return interleave(waiting, device, repeats, label, *more, **options)

    return wrapper


def pytest_sessionstart() -> None:
    """pytest-benchmark records each round with `Metadata.update`, outside the time that it measures."""
    stats = sys.modules.get("pytest_benchmark.stats")
    if stats:
        record = stats.Metadata.update

        def update(self: Any, duration: float) -> None:
            record(self, duration)
            give_way(self.fullname)

        stats.Metadata.update = update


def pytest_load_initial_conftests(early_config: Any, args: list[str]) -> None:
    """Keeps pytest-benchmark's folder out of the working tree."""
    side = os.environ["MPT_GATE_SIDE"]
    if hasattr(early_config.known_args_namespace, "benchmark_storage"):
        args.insert(0, f"--benchmark-storage={side}/benchmarks")
