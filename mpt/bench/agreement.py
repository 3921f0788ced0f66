"""Checks that the contenders compute the same step, before any of them is timed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mpt.bench import cases
from mpt.bench.optimizers import LEARNING_RATE
from mpt.bench.recipes import Recipe
from mpt.kernels.eager import pieces
from mpt.reporting.errors import CheckFailed

_STEPS = 2
# Adam's update hardly depends on the size of the gradients, so only the moments show a missing clip or
# unscale, as a factor of 2 or more. The margin is for torch's norm, which drifts on long tensors.
_MOMENT_TOLERANCE = 0.1
# A weight kept in bf16 may be rounded either way on each step, by up to a quarter of the learning rate.
_INEXACT_TOLERANCE = _STEPS * LEARNING_RATE / 4


def check(recipes: Sequence[Recipe], gradients: cases.Gradients) -> None:
    """Steps fresh recipes on the same gradients, and raises `CheckFailed` unless they end up alike."""
    for recipe in recipes:
        advance(recipe, gradients)
    for other in recipes[1:]:
        compare(recipes[0], other)


def advance(recipe: Recipe, gradients: cases.Gradients) -> None:
    """Takes a fresh recipe to where it can be compared."""
    for _ in range(_STEPS):
        cases.trial("step", recipe, gradients).once()


def compare(first: Recipe, other: Recipe) -> None:
    problem = first.problem
    ulp = torch.finfo(problem.dtype)
    for i in range(len(problem.workload.shapes)):
        algorithm = problem.algorithm_for(i)
        master_tolerance = max(algorithm.tolerance * LEARNING_RATE, 0.0 if other.exact else _INEXACT_TOLERANCE)
        weight_tolerance = master_tolerance + ulp.eps * ulp.smallest_normal
        comparisons: list[tuple[str, Tensor, Tensor, float, float]] = [
            ("master", first.master(i), other.master(i), 0.0, master_tolerance),
            ("weight", first.weights[i].detach(), other.weights[i].detach(), ulp.eps, weight_tolerance),
        ]
        if algorithm.moments:
            moments = [recipe.first_moment(i) for recipe in (first, other)]
            if algorithm.moments[0] not in algorithm.ours.moments:  # it is made of squares
                moments = [moment.float().sqrt() for moment in moments]
            comparisons.append(("first moment", moments[0], moments[1], _MOMENT_TOLERANCE, 0.0))
        for key in algorithm.estimates if i == 0 else ():
            values = [torch.tensor([float(recipe.optimizer.param_groups[0][key])]) for recipe in (first, other)]
            comparisons.append((f"estimate {key}", values[0], values[1], _MOMENT_TOLERANCE, 0.0))
        for what, ours, theirs, rtol, atol in comparisons:
            if not all(_close(a.float(), b.float(), rtol, atol) for a, b in pieces(ours, theirs)):
                raise CheckFailed(
                    f"{first.name} and {other.name} disagree on {problem.workload.name} in "
                    f"{problem.dtype_name}: after {_STEPS} steps the {what} of tensor {i} differs by "
                    f"{(ours.float() - theirs.float()).abs().max():.3g}, so their times cannot be "
                    "compared. Please report this with the output of `mpt info`."
                )


def _close(ours: Tensor, theirs: Tensor, rtol: float, atol: float) -> bool:
    """`torch.allclose` in a fifth of its time, because infinities need not count as equal."""
    return bool((ours - theirs).abs_().sub_(theirs.abs(), alpha=rtol).amax() <= atol)
