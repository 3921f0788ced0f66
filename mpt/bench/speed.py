"""Times the step of every recipe, with the memory's bandwidth measured between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from mpt.bench import agreement, cases, recipes, timing
from mpt.bench.results import Result
from mpt.bench.workloads import Problem
from mpt.engine import buffers

BANDWIDTH = "bandwidth"
# Many times the last-level cache of a CPU, or the L2 of a GPU.
BANDWIDTH_BUFFER_BYTES = 2**30
# A smaller model may stay in cache, where the memory's bandwidth is no floor for it.
BANDWIDTH_MIN_PARAMETERS = 2**24


def measure(problem: Problem, case_names: Sequence[str], repeats: int) -> list[Result]:
    """Checks that the recipes agree, then times each in each case, all in turn."""
    gradients = cases.Gradients(problem)
    contenders = [recipes.build(name, problem) for name in recipes.RECIPES]
    agreement.check(contenders, gradients)

    trials, bytes_moved = references(problem)
    for case in case_names:
        for recipe in contenders:
            trials[case, recipe.name] = cases.trial(case, recipe, gradients)
            bytes_moved[case, recipe.name] = recipe.bytes_moved[problem.dtype_name] * problem.workload.parameters

    label = f"{problem.workload.name} {problem.dtype_name}"
    return [
        Result.of(problem, case, name, "seconds", samples, bytes_moved[case, name])
        for (case, name), samples in timing.interleave(trials, problem.device, repeats, label).items()
    ]


def references(problem: Problem) -> tuple[dict[tuple[str, str], timing.Trial], dict[tuple[str, str], int]]:
    """The trial that measures the bandwidth, and its bytes; nothing for a model that may stay in cache."""
    if problem.workload.parameters < BANDWIDTH_MIN_PARAMETERS:
        return {}, {}
    name, stream = _bandwidth_reference(problem.device)
    return {(BANDWIDTH, name): timing.Trial(lambda: None, stream)}, {(BANDWIDTH, name): 2 * BANDWIDTH_BUFFER_BYTES}


def _bandwidth_reference(device: torch.device) -> tuple[str, Callable[[], object]]:
    """The name of an operation that reads and writes one buffer's worth, and the operation."""
    buffer = _bandwidth_buffer(device)
    if device.type == "cuda":
        target = torch.empty_like(buffer)
        return "copy", lambda: target.copy_(buffer)
    # A CPU may read the lines that a copy overwrites, which would move bytes that are not counted.
    return "multiply", lambda: buffer.mul_(-1.0)


def _bandwidth_buffer(device: torch.device) -> torch.Tensor:
    """Allocated as mpt's own state is, on huge pages if possible, or the floor would flatter mpt."""
    layout = (torch.Size([BANDWIDTH_BUFFER_BYTES // 4]), (1,))
    flat, _ = buffers.allocate([layout], torch.float32, device)
    return flat.fill_(1.0)
