"""The arguments of `mpt bench`, and the run that they describe."""

import argparse
import gc
from collections.abc import Sequence
from pathlib import Path

import torch

from mpt.bench import capacity, memory, planning, plot, recipes, report, speed, startup, workloads
from mpt.bench.cases import SWEEP
from mpt.bench.optimizers import DEFAULT, OPTIMIZERS
from mpt.bench.planning import BenchPlan
from mpt.bench.results import LeftOut, Result, write_json
from mpt.bench.workloads import Problem
from mpt.cli.outputs import check_writable, writing
from mpt.kernels import backends
from mpt.reporting.environment import environment
from mpt.reporting.errors import UsageError

CASES = {
    "step": "the whole step",
    "kernels": "measure, decide, reduce (if the rule takes sums) and update, each alone, beside the step",
    SWEEP: "the step at sizes from 16 thousand parameters up, whatever the --workload",
    "after-backward": "the step directly after a backward pass, beside the step alone",
    "moving-grads": "the step with every gradient at a new address, beside the step alone",
    "functions": "the gradient functions, each beside torch's or timm's where there is one",
    "memory": "resident bytes, with weights and gradients, and the peak of a step's temporaries",
    "startup": "the first step in a fresh process, with a cold and a warm compiler cache",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.description = (
        "Measures an optimizer with gradient clipping: mpt beside the stock recipe (copy up,\n"
        "clip_grad_norm_, the optimizer's namesake, copy down) and other peers. They are\n"
        "timed in turn, after a check that their results agree."
    )
    parser.epilog = "\n".join(["cases:", *(f"  {name:<16}{text}" for name, text in CASES.items())])
    parser.add_argument("cases", nargs="*", metavar="CASE", help="what to measure; see below (default: step kernels)")
    parser.add_argument(
        "--optimizer",
        default=DEFAULT,
        choices=list(OPTIMIZERS),
        metavar="NAME",
        help=f"{', '.join(OPTIMIZERS)} (default: {DEFAULT})",
    )
    parser.add_argument(
        "--workload",
        nargs="+",
        default=["gpt2-small"],
        metavar="NAME",
        help=f"{', '.join(workloads.MODELS)}, TENSORSxELEMENTS as in 2000x64, or a safetensors file or a directory "
        "of them (default: gpt2-small)",
    )
    parser.add_argument(
        "--dtype",
        nargs="+",
        default=["bf16"],
        choices=list(workloads.DTYPES),
        help="of weights and gradients; fp16 runs with a loss scaler (default: bf16)",
    )
    parser.add_argument(
        "--recipe",
        nargs="+",
        choices=[*planning.known(), planning.ALL],
        metavar="NAME",
        help=f"what to time beside mpt: {', '.join(planning.known())}, or all "
        "(default: all but compile, timm, mpt's 8-bit modes, bitsandbytes, torchao and, on a CPU, foreach)",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument("--repeats", type=int, default=11, metavar="N", help="samples of each step (default: 11)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the environment and all samples")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw step and sweep, as .png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> None:
    """Checks every argument, then measures and prints one problem after another."""
    case_names = arguments.cases or ["step", "kernels"]
    for case in case_names:
        if case not in CASES:
            raise UsageError(f"unknown case {case!r}; choose from {', '.join(CASES)}")
    if "functions" in case_names and arguments.optimizer != DEFAULT:
        raise UsageError("the case functions uses no optimizer; run it without --optimizer")
    if arguments.repeats < 1:
        raise UsageError(f"--repeats must be at least 1, got {arguments.repeats}")
    device = _device(arguments.device)
    if arguments.json:
        check_writable(arguments.json)
    if arguments.plot:
        check_writable(arguments.plot, "--plot")
        plot.check(arguments.plot)
        if not speed.step_cases(case_names):
            raise UsageError("--plot draws the cases step and sweep; add one of them")
    sections, left_out = _plan(arguments, case_names, device)

    facts = environment(device)
    heading = report.heading(OPTIMIZERS[arguments.optimizer].title, facts)
    print(heading, flush=True)
    results: list[Result] = []
    for plans in sections:
        measured = [result for plan in plans for result in _measure(plan, arguments.repeats)]
        print(f"\n{report.sweep(measured) if SWEEP in plans[0].cases else report.tables(measured)}", flush=True)
        results += measured
        left_out += [entry for plan in plans for entry in _left_out(plan.problem, plan.left_out)]
    if notes := report.notes(results, left_out):
        print(f"\n{notes}")
    if any(result.metric == "seconds" for result in results):
        print(f"\n{report.LEGEND}")
    if arguments.json:
        with writing(arguments.json):
            write_json(arguments.json, facts, results, left_out)
    if arguments.plot:
        with writing(arguments.plot):
            plot.write(arguments.plot, heading, results)


def _plan(
    arguments: argparse.Namespace, case_names: Sequence[str], device: torch.device
) -> tuple[list[list[BenchPlan]], list[LeftOut]]:
    """The plans that are printed together, and the sizes at which a sweep runs out of memory."""
    room, dtypes = capacity.available(device), dict.fromkeys(arguments.dtype)
    sections: list[list[BenchPlan]] = []
    left_out: list[LeftOut] = []
    models = [workloads.find(name) for name in dict.fromkeys(arguments.workload)]
    if others := [case for case in case_names if case != SWEEP]:
        problems = [Problem(model, dtype, device, arguments.optimizer) for model in models for dtype in dtypes]
        sections += [[planning.plan(problem, others, arguments.recipe, room)] for problem in problems]
    if SWEEP not in case_names:
        return sections, left_out
    for dtype in dtypes:
        sections.append([])
        for workload in workloads.sweep(device):
            problem = Problem(workload, dtype, device, arguments.optimizer)
            try:
                sections[-1].append(planning.plan(problem, [SWEEP], arguments.recipe, room))
            except planning.DoesNotFit:
                if not sections[-1]:
                    raise
                left_out += _left_out(problem, {"mpt": "that size of the sweep does not fit in the memory"})
    return sections, left_out


def _left_out(problem: Problem, reasons: dict[str, str]) -> list[LeftOut]:
    return [LeftOut(name, problem.workload.name, problem.dtype_name, reason) for name, reason in reasons.items()]


def _measure(plan: BenchPlan, repeats: int) -> list[Result]:
    problem = plan.problem
    gc.collect()  # Optimizers are in reference cycles, and the last problem's memory is needed.
    try:
        results = speed.measure(plan, repeats)
        if "memory" in plan.cases:
            results += memory.measure(problem, [r.name for r in plan.groups[0] if r.name in recipes.RECIPES])
    except RuntimeError as error:
        # The CPU allocator raises a plain RuntimeError.
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise UsageError(
            f"{problem.workload.name} does not fit on {problem.device}; choose a smaller --workload"
        ) from error
    if "startup" in plan.cases:
        results += startup.measure(problem, plan.left_out)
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
