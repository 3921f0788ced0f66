"""The contenders: one AdamW step with global-norm clipping, by mpt and by stock PyTorch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import mpt
from mpt.bench.workloads import MAX_GRAD_NORM, Problem

LEARNING_RATE = 1e-3
ADAMW: dict[str, Any] = {"lr": LEARNING_RATE, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
# The benchmark's gradients are scaled once, so the scale must never grow.
_NEVER = 2**30


class Recipe(ABC):
    """One way to take the step, on weights of its own."""

    name: ClassVar[str]
    # What the step reads and writes for each parameter, in each dtype that it can run in.
    bytes_moved: ClassVar[dict[str, int]]
    less_work: ClassVar[dict[str, str]] = {}  # what it saves itself, by dtype
    exact: ClassVar[bool] = True  # else it agrees with mpt only to bf16's rounding
    temporary_bytes: ClassVar[int] = 0  # at most, for each parameter
    package: ClassVar[str | None] = None
    needs_gpu: ClassVar[bool] = False
    on_request: ClassVar[str | None] = None  # why a run leaves it out unless it is asked for
    optimizer: torch.optim.Optimizer

    def __init__(self, problem: Problem, weights: list[nn.Parameter]) -> None:
        self.problem = problem
        self.weights = weights
        self.scaler: Any = None

    @classmethod
    def resident_bytes(cls, problem: Problem) -> int:
        """At most, for each parameter, with weight and gradient."""
        return 16

    def tensors(self) -> Iterator[Tensor]:
        """All that it keeps between steps. Some may share their memory."""
        for tensor in (*self.weights, *self.state()):
            yield tensor
            if tensor.grad is not None:
                yield tensor.grad

    def state(self) -> list[Tensor]:
        values = [value for own in self.optimizer.state.values() for value in own.values()]
        # A quantized moment is an object with tensors in it.
        values += [part for value in values for part in getattr(value, "__dict__", {}).values()]
        return [value for value in (*self.optimizer.param_groups[0]["params"], *values) if torch.is_tensor(value)]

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
    options: ClassVar[dict[str, Any]] = {}
    optimizer: mpt.AdamW

    def __init__(self, problem: Problem, weights: list[nn.Parameter]) -> None:
        super().__init__(problem, weights)
        self.optimizer = mpt.AdamW(weights, max_grad_norm=MAX_GRAD_NORM, **ADAMW, **self.options)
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
        self.optimizer = self.make_optimizer()
        if problem.loss_scale:
            self.scaler = torch.amp.GradScaler(
                problem.device.type, init_scale=problem.loss_scale, growth_interval=_NEVER
            )

    @classmethod
    def resident_bytes(cls, problem: Problem) -> int:
        return 16 if problem.dtype == torch.float32 else 20

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.masters, fused=True, **ADAMW)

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


def configured(suffix: str, bytes_moved: dict[str, int], *, exact: bool = False, **options: Any) -> type[Recipe]:
    """The recipe `mpt-SUFFIX`: `mpt.AdamW` with further options, in the dtypes that `bytes_moved` has."""
    less_work = {} if exact else dict.fromkeys(bytes_moved, ", ".join(f"{k}={v!r}" for k, v in options.items()))
    members = {"bytes_moved": bytes_moved, "exact": exact, "less_work": less_work, "options": options}
    return type(f"Mpt-{suffix}", (Mpt,), {"name": f"mpt-{suffix}", **members})


# These always share their rounds, and must agree. Another configuration of mpt is one more entry.
_MEMBERS: list[type[Recipe]] = [
    Mpt,
    Stock,
    configured("bf16-moments", {"bf16": 20}, state_dtype=torch.bfloat16),
    configured("no-master", {"bf16": 16}, master="none", state_dtype=torch.bfloat16),
]
RECIPES = {recipe.name: recipe for recipe in _MEMBERS}


def build(name: str, problem: Problem) -> Recipe:
    """The recipe of that name, on fresh weights."""
    return RECIPES[name](problem, problem.weights())
