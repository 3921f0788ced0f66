"""The kernels of mpt's step as timed cases, each alone."""

from mpt.bench import cases
from mpt.bench.recipes import Mpt, Recipe
from mpt.bench.timing import Trial
from mpt.bench.workloads import Problem
from mpt.kernels.launches import Launch, Queue, observed

KERNELS = ("measure", "decide", "update")
ALL_KERNELS = ("measure", "decide", "reduce", "update")


def of(problem: Problem) -> tuple[str, ...]:
    return ALL_KERNELS if problem.algorithm.reduces else KERNELS


def trial(kernel: str, recipe: Recipe, gradients: cases.Gradients) -> Trial:
    """Times one kernel. The host's part of a real step and the earlier kernels run first, untimed."""
    step = cases.trial("step", recipe, gradients)
    queues: dict[str, Queue] = {}

    def prepare() -> None:
        held_back: dict[str, list[Launch]] = {name: [] for name in ALL_KERNELS}

        def hold_back(launch: Launch) -> None:
            if held_back["reduce"] and not held_back["update"] and launch.stage != "update":
                held_back["reduce"].append(launch)  # it turns the sums into the update's coefficients
            elif launch.stage in held_back:
                held_back[launch.stage].append(launch)
            else:
                launch.run()

        step.prepare()
        with observed(hold_back):
            step.run()
        queues.update({name: Queue(launches) for name, launches in held_back.items()})
        for name in ALL_KERNELS[: ALL_KERNELS.index(kernel)]:
            queues[name].run()

    return Trial(prepare, lambda: queues[kernel].run())


def bytes_moved(kernel: str, recipe: Mpt) -> int | None:
    """`decide` touches only tables, so it has no count."""
    problem = recipe.problem
    each = {"reduce": recipe.bytes_reduced[problem.dtype_name], "measure": problem.dtype.itemsize}
    each["update"] = recipe.bytes_moved[problem.dtype_name] - sum(each.values())
    return round(each[kernel] * problem.workload.parameters) if kernel in each else None
