"""Times the first step in fresh processes, with the compilers' caches empty and then filled."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection

import torch
from tqdm import tqdm

from mpt.bench import cases, recipes, timing, workloads
from mpt.bench.results import Result
from mpt.bench.workloads import Problem
from mpt.reporting.errors import CheckFailed

# The first process fills the cache that the second finds. The stock recipe compiles nothing.
_PROCESSES = (("startup-cold", "mpt"), ("startup-warm", "mpt"), ("startup-warm", "stock"))


def measure(problem: Problem, left_out: Collection[str] = ()) -> list[Result]:
    results = []
    processes = [(case, name) for case, name in _PROCESSES if name not in left_out]
    with tempfile.TemporaryDirectory(prefix="mpt-bench-") as cache:
        for case, name in tqdm(processes, "start-up", unit="process", leave=False, disable=None):
            times = _in_fresh_process(name, problem, cache)
            results += [Result.of(problem, case, name, metric, [value]) for metric, value in times.items()]
    return results


def _in_fresh_process(name: str, problem: Problem, cache: str) -> dict[str, float]:
    variables = {
        "NUMBA_CACHE_DIR": os.path.join(cache, "numba"),
        "TRITON_CACHE_DIR": os.path.join(cache, "triton"),
        "XDG_CACHE_HOME": cache,
        "PYTHONPATH": os.pathsep.join(sys.path),  # The child must import this copy of mpt.
    }
    arguments = [name, problem.workload.name, problem.dtype_name, str(problem.device), problem.optimizer]
    child = subprocess.run(
        [sys.executable, "-m", "mpt.bench.startup", *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    if child.returncode:
        raise CheckFailed(
            f"the first step of {name} in a new process ended with status {child.returncode}:\n{child.stderr}"
        )
    return json.loads(child.stdout.splitlines()[-1])


def first_step(name: str, workload: str, dtype: str, device: str, optimizer: str) -> dict[str, float]:
    """Runs in the child process. Construction is timed apart, because torch imports many modules during it."""
    problem = Problem(workloads.find(workload), dtype, torch.device(device), optimizer)
    weights, gradients = problem.weights(), cases.Gradients(problem)
    began = time.perf_counter()
    recipe = recipes.BY_OPTIMIZER[optimizer][name](problem, weights)
    constructed = time.perf_counter() - began
    trial = cases.trial("step", recipe, gradients)
    trial.prepare()
    return {"construct_seconds": constructed, "first_step_seconds": timing.seconds(trial.run, problem.device)}


if __name__ == "__main__":
    print(json.dumps(first_step(*sys.argv[1:])))
