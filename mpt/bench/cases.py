"""The timed cases. They all time the same step, and differ in how its gradients arrive.

Each gives every step new values, outside the timed span: the stock recipe clips fp32 gradients in place.
"""

import time
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mpt.bench.recipes import Recipe
from mpt.bench.timing import Trial
from mpt.bench.workloads import Problem

# OpenMP's workers spin for up to about 10 ms after an operation before they sleep.
_SETTLE_SECONDS = 0.02
# Enough for the backward pass to use matrix products, and cheap where 16-bit products are emulated.
_TOKENS = 4


def settle(device: torch.device) -> None:
    """Lets torch's threads come to rest. It spins, so that the timed call does not start on a core that is idle."""
    if device.type == "cpu":
        deadline = time.perf_counter() + _SETTLE_SECONDS
        while time.perf_counter() < deadline:
            pass


class Gradients:
    """Hands the same gradients to every recipe of one problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.values = problem.gradients()

    def in_place(self, recipe: Recipe) -> None:
        """Copies the values into the existing gradients, then lets torch's threads come to rest."""
        grads: list[Any] = [weight.grad for weight in recipe.weights]
        if grads[0] is None:
            self.at_new_addresses(recipe)
        else:
            torch._foreach_copy_(grads, self.values)
        settle(self.problem.device)

    def at_new_addresses(self, recipe: Recipe) -> None:
        """Allocates all new gradients before any old one is freed, so that no address is used again."""
        for weight, grad in zip(recipe.weights, [value.clone() for value in self.values], strict=True):
            weight.grad = grad

    def from_backward(self, recipe: Recipe) -> None:
        """Runs a backward pass, with each matrix as a linear layer and each other weight as a gain."""
        for weight in recipe.weights:
            weight.grad = None
        inputs, output_grads = self._activations
        outputs = [
            torch.nn.functional.linear(x, weight) if weight.ndim == 2 else x * weight
            for x, weight in zip(inputs, recipe.weights, strict=True)
        ]
        torch.autograd.backward(outputs, output_grads)

    @cached_property
    def _activations(self) -> tuple[list[Tensor], list[Tensor]]:
        shapes = self.problem.workload.shapes
        inputs = tuple((_TOKENS, shape[1]) if len(shape) == 2 else shape for shape in shapes)
        outputs = tuple((_TOKENS, shape[0]) if len(shape) == 2 else shape for shape in shapes)
        # Twice the usual magnitude: products of two such factors must still need clipping.
        return (
            self.problem.noise(inputs, 1.0, seed=2),
            self.problem.noise(outputs, 2 * self.problem.gradient_magnitude, seed=3),
        )


TIMED_CASES = {
    "step": Gradients.in_place,
    "after-backward": Gradients.from_backward,
    "moving-grads": Gradients.at_new_addresses,
}
SWEEP = "sweep"  # the case "step", on workloads of its own


def trial(case: str, recipe: Recipe, gradients: Gradients) -> Trial:
    """One recipe's step in one of `TIMED_CASES`, or in the sweep."""
    arrive = TIMED_CASES["step" if case == SWEEP else case]

    def prepare() -> None:
        recipe.begin_iteration()
        arrive(gradients, recipe)

    return Trial(prepare, recipe.step)
