"""The arguments of `mpt bench`, and the run that they describe."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from mpt import info
from mpt.bench import memory, report, speed, startup, toolkit, workloads
from mpt.bench.cases import TIMED_CASES
from mpt.bench.errors import UsageError
from mpt.bench.results import Result, write_json
from mpt.bench.workloads import Problem
from mpt.kernels import backends

CASES = {
    "step": "the step alone (the default)",
    "after-backward": "the step directly after a backward pass, beside the step alone",
    "moving-grads": "the step with every gradient at a new address, beside the step alone",
    "functions": "the gradient functions, each beside torch's or timm's where there is one",
    "memory": "resident bytes, with weights and gradients, and the peak of a step's temporaries",
    "startup": "the first step in a fresh process, with a cold and a warm compiler cache",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.description = (
        "Measures AdamW with gradient clipping: mpt beside the stock recipe (copy up,\n"
        "clip_grad_norm_, fused AdamW, copy down). They are timed in turn, after a check\n"
        "that their results agree."
    )
    parser.epilog = "\n".join(["cases:", *(f"  {name:<16}{text}" for name, text in CASES.items())])
    parser.add_argument("cases", nargs="*", metavar="CASE", help="what to measure; see below")
    parser.add_argument(
        "--workload",
        nargs="+",
        default=["gpt2-small"],
        metavar="NAME",
        help=f"{', '.join(workloads.MODELS)}, or TENSORSxELEMENTS as in 2000x64 (default: gpt2-small)",
    )
    parser.add_argument(
        "--dtype",
        nargs="+",
        default=["bf16"],
        choices=list(workloads.DTYPES),
        help="of weights and gradients; fp16 runs with a loss scaler (default: bf16)",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument("--repeats", type=int, default=21, metavar="N", help="samples of each step (default: 21)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the environment and all samples")


def run(arguments: argparse.Namespace) -> None:
    """Checks every argument, then measures and prints one problem after another."""
    case_names = arguments.cases or ["step"]
    for case in case_names:
        if case not in CASES:
            raise UsageError(f"unknown case {case!r}; choose from {', '.join(CASES)}")
    if arguments.repeats < 1:
        raise UsageError(f"--repeats must be at least 1, got {arguments.repeats}")
    device = _device(arguments.device)
    problems = [
        Problem(workloads.find(workload), dtype, device)
        for workload in dict.fromkeys(arguments.workload)
        for dtype in dict.fromkeys(arguments.dtype)
    ]
    if arguments.json:
        check_writable(arguments.json)

    environment = info.environment() | {"device": info.describe_device(device)}
    print(report.heading(environment), flush=True)
    results: list[Result] = []
    for problem in problems:
        measured = _measure(problem, case_names, arguments.repeats)
        print(f"\n{report.tables(measured)}", flush=True)
        results += measured
    if "functions" in case_names:
        for peer, reason in toolkit.missing_peers().items():
            print(f"\n{peer} was left out: {reason}.")
    if any(case in TIMED_CASES or case == "functions" for case in case_names):
        print(f"\n{report.LEGEND}")
    if arguments.json:
        try:
            write_json(arguments.json, environment, results)
        except OSError as error:
            raise UsageError(f"cannot write {arguments.json}: {error.strerror}") from error


def _measure(problem: Problem, case_names: Sequence[str], repeats: int) -> list[Result]:
    results = []
    try:
        if any(case in TIMED_CASES for case in case_names):
            # The step alone is what the other timed cases are read against.
            timed = [case for case in TIMED_CASES if case == "step" or case in case_names]
            results += speed.measure(problem, timed, repeats)
        if "functions" in case_names:
            results += toolkit.measure(problem, repeats)
        if "memory" in case_names:
            results += memory.measure(problem)
    except RuntimeError as error:
        # The CPU allocator raises a plain RuntimeError.
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise UsageError(
            f"{problem.workload.name} does not fit on {problem.device}; choose a smaller --workload"
        ) from error
    if "startup" in case_names:
        results += startup.measure(problem)
    return results


def _device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.empty(0, device=name).device
        backends.choose(device)
    except (RuntimeError, AssertionError, ImportError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"cannot use --device {name} (`mpt info` lists the devices): {cause}") from error
    return device


def check_writable(path: Path) -> None:
    """Fails now rather than after the run, and leaves an existing file as it is."""
    if path.is_dir():
        raise UsageError(f"--json {path} is a directory; name a file")
    if not path.parent.is_dir():
        raise UsageError(f"--json {path}: the directory {path.parent} does not exist; create it first")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"--json {path} cannot be written; choose another place")
