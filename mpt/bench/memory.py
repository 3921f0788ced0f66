"""Measures what each recipe keeps allocated, and what one step allocates on top.

The figures come from the allocators, not from a list of the tensors that a recipe is known to have.
"""

import gc
import os
import tracemalloc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from mpt.bench import cases, recipes, workloads
from mpt.bench.results import Result
from mpt.bench.workloads import Problem

ALLOCATION = "[memory]"  # the profiler's name for such an event


@dataclass
class Usage:
    """Bytes allocated within a block: those that outlive it, and the most at any one time."""

    kept: int = 0
    peak: int = 0
    python_peak: int = 0  # on a CPU, the part of `peak` that is Python's, NumPy's and Numba's


def measure(problem: Problem, names: Sequence[str]) -> list[Result]:
    gradients = cases.Gradients(problem)
    return [result for name in names for result in _measure_recipe(name, gradients)]


def _measure_recipe(name: str, gradients: cases.Gradients) -> list[Result]:
    problem = gradients.problem
    # Imports and compilation allocate too, so a small problem with the same kernels goes first.
    shapes = dict.fromkeys(tuple(min(length, 64) for length in shape) for shape in problem.workload.shapes)
    _after_one_step(name, cases.Gradients(replace(problem, workload=workloads.Workload("small", tuple(shapes)))))
    with track(problem.device) as resident:
        recipe = _after_one_step(name, gradients)
    trial = cases.trial("step", recipe, gradients)
    trial.prepare()
    with track(problem.device) as step:
        trial.run()
    return [
        Result.of(problem, "memory", name, "resident_bytes", [resident.kept]),
        Result.of(problem, "memory", name, "temporary_bytes", [step.peak]),
    ]


def _after_one_step(name: str, gradients: cases.Gradients) -> recipes.Recipe:
    recipe = recipes.build(name, gradients.problem)
    cases.trial("step", recipe, gradients).once()
    return recipe


@contextmanager
def track(device: torch.device) -> Iterator[Usage]:
    """Counts the block's allocations on `device`. The result is filled in when the block ends."""
    usage = Usage()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]  # whole blocks would count too much
        yield usage
        usage.kept = torch.cuda.memory_stats(device)["requested_bytes.all.current"] - before
        usage.peak = torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before
        return

    # The profiler sees torch's allocator; tracemalloc sees Python's, NumPy's and Numba's. The sum of their
    # two peaks is an upper bound.
    with profiled(device) as events:
        tracemalloc.start()
        try:
            yield usage
            gc.collect()
            python_kept, usage.python_peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    allocated = levels(events, device)
    usage.kept = allocated[-1] + python_kept
    usage.peak = max(allocated) + usage.python_peak


@contextmanager
def profiled(device: torch.device) -> Iterator[list[Any]]:
    """The profiler's events in the order of their start. The list is filled in when the block ends."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else the profiler logs each start and stop to stderr.
    events: list[Any] = []
    gpu = "cuda" if device.type == "cuda" else None
    with torch.autograd.profiler.profile(profile_memory=True, use_device=gpu, use_kineto=bool(gpu)) as profile:
        yield events
    assert profile.kineto_results is not None
    events += sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())


def levels(events: Sequence[Any], device: torch.device) -> list[int]:
    """The bytes that torch has allocated on `device` since the start, from 0 and after each change."""
    changes = (e.nbytes() for e in events if e.name() == ALLOCATION and e.device_type().name == device.type.upper())
    return list(accumulate(changes, initial=0))
