"""Estimates the memory that a run needs, and finds how much there is."""

import contextlib
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from mpt.bench import bandwidth
from mpt.bench.recipes import Recipe
from mpt.bench.workloads import Problem

# Leaves room for fragmentation, the peers' imports and the compilers.
_USABLE = 0.85
# Python objects, table rows and rounded-up allocations, for each tensor of each recipe.
_BYTES_A_TENSOR = 8192
# The check of agreement holds about six fp32 copies of one tensor.
_CHECK_BYTES = 24
# Parameters, gradients, their fresh values, and two results to compare.
_FUNCTION_COPIES = 5
# For versions 2 and 1 of Linux's control groups: the directory, the limit, and the count that cannot be reclaimed.
_CONTAINERS = (("/sys/fs/cgroup", "memory.max", "anon"), ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "rss"))


def needed(problem: Problem, recipes: Sequence[type[Recipe]], *, functions: bool = False) -> int:
    """The bytes that it takes to time these recipes, and perhaps the gradient functions, in the same rounds."""
    workload, itemsize = problem.workload, problem.dtype.itemsize
    each = _FUNCTION_COPIES * itemsize if functions else 0
    # The shared gradients; the first weights, or a second set of gradients while they move; and a step's temporaries.
    each += 2 * itemsize + max([0, *(recipe.temporary_bytes for recipe in recipes)])
    return (
        each * workload.parameters
        + sum(recipe.resident_bytes(problem) for recipe in recipes)
        + _CHECK_BYTES * max(map(math.prod, workload.shapes))
        + _BYTES_A_TENSOR * len(workload.shapes) * (len(recipes) + int(functions))
        + bandwidth.bytes_held(problem)
    )


def available(device: torch.device) -> float:
    """The bytes that a run may take; infinite where the system does not tell."""
    if device.type == "cuda":
        return _USABLE * torch.cuda.mem_get_info(device)[0]
    limits = [math.inf]
    with contextlib.suppress(OSError, ValueError, AttributeError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(1024 * _figure(Path("/proc/meminfo"), "MemAvailable:"))
    for directory, limit, used in _CONTAINERS:
        with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
            limits.append(int(Path(directory, limit).read_text()) - _figure(Path(directory, "memory.stat"), used))
    return _USABLE * min(limits)


def _figure(path: Path, label: str) -> int:
    if match := re.search(rf"^{label}\s+(\d+)", path.read_text(), re.MULTILINE):
        return int(match[1])
    raise ValueError(f"{path} has no {label}")
