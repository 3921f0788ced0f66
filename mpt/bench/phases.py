"""The three kernels of mpt's step as timed cases, each alone."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from mpt.bench import cases
from mpt.bench.recipes import Recipe
from mpt.bench.timing import Trial
from mpt.engine.batch import Batch

KERNELS = ("measure", "decide", "update")


def trial(kernel: str, recipe: Recipe, gradients: cases.Gradients) -> Trial:
    """The host's part of a real step and the kernels before this one are its preparation."""
    step = cases.trial("step", recipe, gradients)
    launches: dict[str, Callable[[], object]] = {}

    def held_back(name: str) -> Callable[..., None]:
        method = getattr(Batch, name)

        def record(*arguments: Any, **keywords: Any) -> None:
            launches[name] = partial(method, *arguments, **keywords)

        return record

    def prepare() -> None:
        step.prepare()
        stand_ins: dict[str, Any] = {name: held_back(name) for name in KERNELS}
        with mock.patch.multiple(Batch, **stand_ins):
            step.run()
        for name in KERNELS[: KERNELS.index(kernel)]:
            launches[name]()

    return Trial(prepare, lambda: launches[kernel]())


def bytes_moved(kernel: str, recipe: Recipe) -> int | None:
    """`decide` touches only tables, so it has no count."""
    problem = recipe.problem
    gradient = problem.dtype.itemsize
    each = {"measure": gradient, "update": recipe.bytes_moved[problem.dtype_name] - gradient}
    return each[kernel] * problem.workload.parameters if kernel in each else None
