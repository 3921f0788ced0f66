"""The kernels of mpt's step as timed cases, each alone.

"reduce" is all that a rule's sums take before the update. Muon's "update" includes Newton-Schulz, since they alternate.
"""

from mpt.bench import cases
from mpt.bench.recipes import Mpt, Recipe
from mpt.bench.timing import Trial
from mpt.kernels.launches import Launch, Queue, observed

KERNELS = ("measure", "decide", "update")
ALL_KERNELS = ("measure", "decide", "reduce", "update")


def rows(recipe: Mpt, gradients: cases.Gradients) -> dict[tuple[str, str], Trial]:
    """By kernel and recipe. `decide` touches only tables, so it has no count of bytes."""
    moved = recipe.moved_by_phase(recipe.problem)
    kernels = ALL_KERNELS if "reduce" in moved else KERNELS
    return {(kernel, recipe.name): trial(kernel, recipe, gradients, moved.get(kernel)) for kernel in kernels}


def trial(kernel: str, recipe: Recipe, gradients: cases.Gradients, bytes_moved: int | None = None) -> Trial:
    """Times one kernel. The host's part of a real step and the earlier kernels run first, untimed."""
    step = cases.trial("step", recipe, gradients)
    queues: dict[str, Queue] = {}

    def prepare() -> None:
        held_back: list[Launch] = []
        step.prepare()
        with observed(lambda launch: launch.run() if launch.stage == "update_scale" else held_back.append(launch)):
            step.run()
        queues.update(zip(ALL_KERNELS, map(Queue, _split(held_back)), strict=True))
        for name in ALL_KERNELS[: ALL_KERNELS.index(kernel)]:
            queues[name].run()

    return Trial(prepare, lambda: queues[kernel].run(), bytes_moved, recipe.tensors)


def _split(launches: list[Launch]) -> list[list[Launch]]:
    """Cuts a step into `ALL_KERNELS`, and keeps its order."""
    stages = [launch.stage for launch in launches]

    def after_last(stage: str, before: int) -> int:
        return max((index + 1 for index in range(before) if stages[index] == stage), default=0)

    first_pass = next(index for index, stage in enumerate(stages) if stage in ("reduce", "update"))
    decide, reduce = after_last("measure", first_pass), after_last("decide", first_pass)
    last_sum = after_last("reduce", len(stages))
    update = stages.index("update", last_sum) if last_sum else reduce
    return [launches[:decide], launches[decide:reduce], launches[reduce:update], launches[update:]]
