"""Settles before any work which recipes run on a problem, which of them together, and why the others do not."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass

from mpt.bench import capacity, peers
from mpt.bench.optimizers import DEFAULT
from mpt.bench.peers import PEERS
from mpt.bench.recipes import BY_OPTIMIZER, RECIPES, Recipe
from mpt.bench.workloads import Problem
from mpt.reporting.errors import UsageError

ALL = "all"


class DoesNotFit(UsageError):
    """A problem needs more memory than there is."""


@dataclass(frozen=True)
class BenchPlan:
    """Each group is timed in rounds of its own, and starts with mpt. The first has all the gated rows."""

    problem: Problem
    cases: Sequence[str]
    groups: list[list[type[Recipe]]]
    left_out: dict[str, str]  # the reason, by recipe
    function_peers: set[str]


def known(optimizer: str = DEFAULT) -> dict[str, type[Recipe]]:
    return BY_OPTIMIZER[optimizer] | peers.of(optimizer)


def plan(problem: Problem, case_names: Sequence[str], chosen: Sequence[str] | None, room: float) -> BenchPlan:
    """`chosen` is the argument of `--recipe`, and `room` the bytes of memory that are available."""
    if problem.algorithm.others_group and not any(map(problem.algorithm.takes, problem.workload.shapes)):
        raise UsageError(
            f"{problem.workload.name} has no matrix for {problem.optimizer}; "
            "choose a model as the --workload, and leave out the case sweep"
        )
    offered = known(problem.optimizer)
    wanted = [r for name, r in offered.items() if not chosen or ALL in chosen or name in ("mpt", *chosen)]
    # timm has the only peer of some functions.
    requested = offered if chosen else ["timm"] if "functions" in case_names else []
    left_out = {r.name: reason for r in wanted if (reason := _obstacle(r, problem, r.name in requested))}
    left_out |= {name: f"there is none for {problem.optimizer}" for name in chosen or () if name not in (ALL, *offered)}
    runnable = [recipe for recipe in wanted if recipe.name not in left_out]
    function_peers = {"torch" if recipe.name == "stock" else recipe.name for recipe in runnable}
    if set(case_names) == {"functions"}:
        runnable, left_out = [], {name: reason for name, reason in left_out.items() if name == "timm"}
    elif set(case_names) <= {"functions", "memory", "startup"}:
        runnable = [recipe for recipe in runnable if recipe.name in RECIPES]
        left_out = {name: reason for name, reason in left_out.items() if name in RECIPES}

    groups = [[recipe for recipe in runnable if recipe.name in RECIPES]]
    functions = "functions" in case_names
    if (least := capacity.needed(problem, groups[0], functions=functions)) > room:
        raise DoesNotFit(
            f"{problem.workload.name} in {problem.dtype_name} needs about {least / 2**30:,.1f} GiB on "
            f"{problem.device}, and {room / 2**30:,.1f} GiB can be had; choose a smaller --workload, or fewer recipes"
        )
    for peer in (recipe for recipe in runnable if recipe.name in PEERS):
        for group in [*groups, [offered["mpt"]]]:
            if capacity.needed(problem, [*group, peer], functions=functions and group is groups[0]) <= room:
                if all(group is not other for other in groups):
                    groups.append(group)
                group.append(peer)
                break
        else:
            left_out[peer.name] = "it does not fit in the memory beside mpt"
    return BenchPlan(problem, case_names, groups, left_out, function_peers)


def _obstacle(recipe: type[Recipe], problem: Problem, requested: bool) -> str | None:
    if recipe.package and not importlib.util.find_spec(recipe.package):
        return f"{'it' if recipe.package == recipe.name else recipe.package} is not installed"
    if recipe.needs_gpu and problem.device.type != "cuda":
        return "it runs only on a GPU"
    if problem.dtype_name not in recipe.dtypes:
        return f"it does not apply to {problem.dtype_name}"
    reason = recipe.on_request or (problem.device.type == "cpu" and recipe.on_request_on_cpu)
    if reason and not requested:
        return f"{reason}; ask for it with --recipe {ALL}"
    return None
