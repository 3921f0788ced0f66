"""Times all the rows of one problem in turn, with the memory's bandwidth measured between them."""

import gc
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from tqdm import tqdm

from mpt.bench import agreement, bandwidth, cases, footprint, phases, timing, toolkit
from mpt.bench.planning import BenchPlan
from mpt.bench.recipes import RECIPES, Mpt, Recipe
from mpt.bench.results import Result


def measure(plan: BenchPlan, repeats: int) -> list[Result]:
    """Checks and times one group after another. A peer that fails is added to `plan.left_out`."""
    results = _measure_group(plan, 0, repeats)
    for index in range(1, len(plan.groups) if step_cases(plan.cases) else 0):
        gc.collect()  # The last group's memory is needed.
        if plan.problem.device.type == "cuda":
            torch.cuda.empty_cache()
        later = _measure_group(plan, index, repeats)
        ours = {result.case: result.samples for result in later if result.gated}
        results += [replace(result, beside_mpt=ours[result.case]) for result in later if not result.gated]
    return results


def step_cases(case_names: Sequence[str]) -> list[str]:
    """The cases in which the whole step is timed. The step alone is what the others are read against."""
    if cases.SWEEP in case_names:
        return [cases.SWEEP]
    if not any(case in cases.TIMED_CASES or case == "kernels" for case in case_names):
        return []
    return [case for case in cases.TIMED_CASES if case == "step" or case in case_names]


def _measure_group(plan: BenchPlan, index: int, repeats: int) -> list[Result]:
    problem, first = plan.problem, index == 0
    label = f"{problem.workload.name} {problem.dtype_name}"
    rows: dict[tuple[str, str], timing.Trial] = {}  # by case and recipe
    less_work: dict[tuple[str, str], str | None] = {}
    if timed := step_cases(plan.cases):
        gradients = cases.Gradients(problem)
        contenders = _contenders(tqdm(plan.groups[index], label, leave=False, disable=None), gradients, plan.left_out)
        for case, recipe in itertools.product(timed, contenders):
            trial = cases.trial(case, recipe, gradients)
            rows[case, recipe.name] = replace(trial, bytes_moved=recipe.total_moved(problem), held=recipe.tensors)
            less_work[case, recipe.name] = recipe.less_work.get(problem.dtype_name)
        if first and "kernels" in plan.cases:
            for recipe in contenders:
                rows |= phases.rows(recipe, gradients) if isinstance(recipe, Mpt) else {}
    if first and "functions" in plan.cases:
        inputs, peers = toolkit.Inputs(problem), plan.function_peers - plan.left_out.keys()
        for name in toolkit.FUNCTIONS:
            rows |= {(name, by): trial for by, trial in toolkit.trials(name, inputs, peers).items()}
    if not rows:
        return []
    if first and bandwidth.applies(problem):
        rows |= bandwidth.row(problem.device)

    samples = timing.interleave(rows, problem.device, repeats, label)
    results = []
    calls = footprint.CALLS if problem.device.type == "cuda" else 1
    for key, row in rows.items():  # Only now, because a profiler that has run may slow later launches.
        launches, peak = footprint.measure(row, row.held(), problem.device, calls) if row.held else (None, None)
        result = Result.of(problem, *key, "seconds", samples[key], row.bytes_moved)
        results.append(replace(result, launches=launches, peak_bytes=peak, less_work=less_work.get(key)))
    return results


def _contenders(kinds: Iterable[type[Recipe]], gradients: cases.Gradients, left_out: dict[str, str]) -> list[Recipe]:
    """The recipes that run and agree with the first. A peer that fails is left out; any other failure raises."""
    contenders: list[Recipe] = []
    weights = gradients.problem.weights()  # Copying them is far faster than drawing them again.
    for kind in kinds:
        try:
            contenders.append(_checked(kind, weights, gradients, contenders[:1]))
        except Exception as error:  # Other people's imports, builds and kernels fail in any way.
            if kind.name in RECIPES:
                raise
            cause = str(error).strip().partition("\n")[0]
            left_out[kind.name] = f"it failed with {type(error).__name__}: {cause}"
    return contenders


def _checked(
    kind: type[Recipe], weights: Sequence[Tensor], gradients: cases.Gradients, against: list[Recipe]
) -> Recipe:
    recipe = kind(gradients.problem, [nn.Parameter(weight.detach().clone()) for weight in weights])
    agreement.advance(recipe, gradients)
    for ours in against:
        agreement.compare(ours, recipe)
    return recipe
