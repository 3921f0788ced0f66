"""The contenders: one AdamW step with global-norm clipping, by mpt and by stock PyTorch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import mpt
from mpt.bench.workloads import MAX_GRAD_NORM, Problem

LEARNING_RATE = 1e-3
_ADAMW: dict[str, Any] = {"lr": LEARNING_RATE, "weight_decay": 0.1}
# The benchmark's gradients are scaled once, so the scale must never grow.
_NEVER = 2**30


class Recipe(ABC):
    """One way to take the step, on weights of its own."""

    name: ClassVar[str]
    # What the step reads and writes for each parameter, by dtype.
    bytes_moved: ClassVar[dict[str, int]]
    optimizer: torch.optim.Optimizer

    def __init__(self, problem: Problem, weights: list[nn.Parameter]) -> None:
        self.problem = problem
        self.weights = weights
        self.scaler: Any = None

    def begin_iteration(self) -> None:
        """Scales a loss, as a training loop does before its backward pass."""
        if self.scaler is not None:
            self.scaler.scale(torch.ones((), device=self.problem.device))

    @abstractmethod
    def step(self) -> None:
        """Everything between the backward pass and the next forward pass."""

    @abstractmethod
    def master(self, index: int) -> Tensor:
        """The fp32 value of a weight."""

    @abstractmethod
    def first_moment(self, index: int) -> Tensor:
        """Adam's average of a weight's unscaled and clipped gradients."""


class Mpt(Recipe):
    """`mpt.AdamW(max_grad_norm=...)`, with `mpt.LossScaler` in fp16."""

    name = "mpt"
    bytes_moved: ClassVar = {"bf16": 28, "fp16": 32, "fp32": 32}
    optimizer: mpt.AdamW

    def __init__(self, problem: Problem, weights: list[nn.Parameter]) -> None:
        super().__init__(problem, weights)
        self.optimizer = mpt.AdamW(weights, max_grad_norm=MAX_GRAD_NORM, **_ADAMW)
        if problem.loss_scale:
            self.scaler = mpt.LossScaler(init_scale=problem.loss_scale, growth_interval=_NEVER)

    def step(self) -> None:
        if self.scaler is None:
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()

    def master(self, index: int) -> Tensor:
        return self.optimizer.master_weights(self.weights[index])

    def first_moment(self, index: int) -> Tensor:
        return self.optimizer.state[self.weights[index]]["exp_avg"]


class Stock(Recipe):
    """Copy up, unscale in fp16, `clip_grad_norm_`, fused AdamW, copy down. fp32 needs neither copy.

    This is the recipe at its fastest: the fp32 gradients are allocated once, and every pass is one
    multi-tensor call.
    """

    name = "stock"
    bytes_moved: ClassVar = {"bf16": 52, "fp16": 60, "fp32": 40}

    def __init__(self, problem: Problem, weights: list[nn.Parameter]) -> None:
        super().__init__(problem, weights)
        self.masters: list[Tensor] = list(weights)
        self.master_grads: list[Tensor] = []
        if problem.dtype != torch.float32:
            self.masters = [weight.detach().float() for weight in weights]
            self.master_grads = [torch.zeros_like(master) for master in self.masters]
            for master, grad in zip(self.masters, self.master_grads, strict=True):
                master.grad = grad
        self.optimizer = torch.optim.AdamW(self.masters, fused=True, **_ADAMW)
        if problem.loss_scale:
            self.scaler = torch.amp.GradScaler(
                problem.device.type, init_scale=problem.loss_scale, growth_interval=_NEVER
            )

    @torch.no_grad()
    def step(self) -> None:
        weights: list[Any] = self.weights
        if self.master_grads:
            torch._foreach_copy_(self.master_grads, [weight.grad for weight in weights])
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.masters, MAX_GRAD_NORM, foreach=True)
        if self.scaler is None:
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        if self.master_grads:
            torch._foreach_copy_(weights, self.masters)

    def master(self, index: int) -> Tensor:
        return self.masters[index].detach()

    def first_moment(self, index: int) -> Tensor:
        return self.optimizer.state[self.masters[index]]["exp_avg"]


RECIPES: dict[str, type[Recipe]] = {Mpt.name: Mpt, Stock.name: Stock}


def build(name: str, problem: Problem) -> Recipe:
    """The recipe of that name, on fresh weights."""
    return RECIPES[name](problem, problem.weights())
