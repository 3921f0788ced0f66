"""The contenders: one optimizer step with global-norm clipping, by mpt and by stock PyTorch."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import mpt
from mpt.bench import counts
from mpt.bench.optimizers import DEFAULT, OPTIMIZERS, Algorithm
from mpt.bench.workloads import DTYPES, MAX_GRAD_NORM, Problem
from mpt.kernels.slots import Extent

# The benchmark's gradients are scaled once, so the scale must never grow.
_NEVER = 2**30
EIGHT_BIT_ON_REQUEST = "the 8-bit recipes lengthen a run"
# Bytes moved for each parameter: 12 for the clip, 12 for the two copies, and 8 to unscale.
_AROUND_STOCK_STEP = {"bf16": 24, "fp16": 32, "fp32": 12}


class Recipe:
    """One way to take the step, on weights of its own."""

    name: ClassVar[str]
    dtypes: ClassVar[Collection[str]] = DTYPES  # those that it can run in
    # What the step reads and writes for each parameter, by dtype, unless it has its own count.
    bytes_moved: ClassVar[dict[str, float]] = {}
    less_work: ClassVar[dict[str, str]] = {}  # by dtype, the work of mpt's default step that it leaves out
    exact: ClassVar[bool] = True  # else it agrees with mpt only to bf16's rounding
    temporary_bytes: ClassVar[int] = 0  # at most, for each parameter
    package: ClassVar[str | None] = None
    needs_gpu: ClassVar[bool] = False
    on_request: ClassVar[str | None] = None  # why a run leaves it out unless it is asked for
    on_request_on_cpu: ClassVar[str | None] = None  # the same, but only there
    optimizer: torch.optim.Optimizer

    def __init__(self, problem: Problem, weights: list[nn.Parameter]) -> None:
        self.problem = problem
        self.weights = weights
        self.masters: list[Tensor] = list(weights)  # what its optimizer steps
        self.scaler: Any = None

    @classmethod
    def total_moved(cls, problem: Problem) -> int:
        """The bytes that one step reads and writes."""
        return round(cls.bytes_moved[problem.dtype_name] * problem.workload.parameters)

    @classmethod
    def resident_bytes(cls, problem: Problem) -> int:
        """The most bytes that it keeps, including weights and gradients. By default, as many as mpt in fp32."""
        return counts.held(replace(problem, dtype_name="fp32"))

    def tensors(self) -> Iterator[Tensor]:
        """All tensors that it keeps between steps. Some may share their memory."""
        for tensor in (*self.weights, *self.state()):
            yield tensor
            if tensor.grad is not None:
                yield tensor.grad

    def state(self) -> list[Tensor]:
        values = [value for state in self.optimizer.state.values() for value in state.values()]
        # A quantized moment is an object with tensors in it.
        values += [part for value in values for part in getattr(value, "__dict__", {}).values()]
        params = [param for group in self.optimizer.param_groups for param in group["params"]]
        tensors = filter(torch.is_tensor, (*params, *values))
        return [tensor for tensor in tensors if tensor.nbytes]  # mpt's 8-bit moments have theirs under other keys

    def begin_iteration(self) -> None:
        """Scales a loss, as a training loop does before its backward pass."""
        if self.scaler is not None:
            self.scaler.scale(torch.ones((), device=self.problem.device))

    def step(self) -> None:
        """Everything between the backward pass and the next forward pass."""
        if self.scaler is None:
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()

    def master(self, index: int) -> Tensor:
        """The fp32 value of a weight."""
        return self.masters[index].detach()

    def first_moment(self, index: int) -> Any:
        """The first of the algorithm's `moments`, which is made of a weight's unscaled and clipped gradients."""
        return self.optimizer.state[self.masters[index]][self.problem.algorithm_for(index).moments[0]]


class Mpt(Recipe):
    """mpt's optimizer with `max_grad_norm`, and `mpt.LossScaler` in fp16."""

    name = "mpt"
    options: ClassVar[dict[str, Any]] = {}
    optimizer: mpt.Optimizer

    def __init__(self, problem: Problem, weights: list[nn.Parameter]) -> None:
        super().__init__(problem, weights)
        groups = problem.algorithm.groups(weights)
        self.optimizer = problem.algorithm.ours(groups, max_grad_norm=MAX_GRAD_NORM, **problem.options, **self.options)
        if problem.loss_scale:
            self.scaler = mpt.LossScaler(init_scale=problem.loss_scale, growth_interval=_NEVER)

    @classmethod
    def moved_by_phase(cls, problem: Problem) -> dict[str, int]:
        return counts.moved(problem, **cls.options)

    @classmethod
    def total_moved(cls, problem: Problem) -> int:
        return sum(cls.moved_by_phase(problem).values())

    @classmethod
    def resident_bytes(cls, problem: Problem) -> int:
        return counts.held(problem, **cls.options)

    def master(self, index: int) -> Tensor:
        return self.optimizer.master_weights(self.weights[index])


class Stock(Recipe):
    """Copy up, unscale in fp16, `clip_grad_norm_`, the stock optimizer, copy down. fp32 needs neither copy.

    This is the recipe at its fastest: the fp32 gradients are allocated once, and every pass is one
    multi-tensor call.
    """

    name = "stock"

    def __init__(self, problem: Problem, weights: list[nn.Parameter]) -> None:
        super().__init__(problem, weights)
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
    def is_foreach(cls, problem: Problem) -> bool:
        return problem.algorithm.foreach_on_gpu and problem.device.type == "cuda"

    @classmethod
    def total_moved(cls, problem: Problem) -> int:
        total = _AROUND_STOCK_STEP[problem.dtype_name] * problem.workload.parameters
        for shape in problem.workload.shapes:
            algorithm = problem.algorithm.of(shape)
            each = (cls.is_foreach(problem) and algorithm.foreach_bytes) or algorithm.stock_bytes
            by_extent = {Extent.ELEMENT: each, **algorithm.stock_axis_bytes}
            total += sum(moved * counts.size(shape, extent) for extent, moved in by_extent.items())
        return total

    @classmethod
    def resident_bytes(cls, problem: Problem) -> int:
        return super().resident_bytes(problem) + (problem.dtype != torch.float32) * 4 * problem.workload.parameters

    def make_optimizer(self) -> torch.optim.Optimizer:
        algorithm = self.problem.algorithm
        form = {"foreach": self.is_foreach(self.problem)} if algorithm.foreach_on_gpu else {}
        return algorithm.stock(algorithm.groups(self.masters), **self.problem.options, **form)

    @torch.no_grad()
    def step(self) -> None:
        weights: list[Any] = self.weights
        if self.master_grads:
            torch._foreach_copy_(self.master_grads, [weight.grad for weight in weights])
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.masters, MAX_GRAD_NORM, foreach=True)
        super().step()
        if self.master_grads:
            torch._foreach_copy_(weights, self.masters)


class ManualAdam(Recipe):
    """Keeps AdamW's fp32 masters and moments in lists, without a torch optimizer, and steps in two passes."""

    # The gradient twice, master and moments in and out, and a 16-bit weight out. What is still in cache is not counted.
    bytes_moved: ClassVar = {"bf16": 30, "fp16": 30, "fp32": 32}

    def __init__(self, problem: Problem, weights: list[nn.Parameter]) -> None:
        super().__init__(problem, weights)
        self.masters = [weight.detach().float() for weight in weights]
        self.firsts, self.seconds = ([torch.zeros_like(master) for master in self.masters] for _ in range(2))

    def first_moment(self, index: int) -> Tensor:
        return self.firsts[index]

    def state(self) -> list[Tensor]:
        return [*self.masters, *self.firsts, *self.seconds]


def variant(base: type[Recipe], **members: Any) -> type[Recipe]:
    return type(base.__name__, (base,), members)


def configured(name: str, dtypes: Collection[str], **options: Any) -> type[Recipe]:
    """mpt's optimizer with further options, for weights of these dtypes."""
    less_work = dict.fromkeys(dtypes if options else (), ", ".join(f"{k}={v!r}" for k, v in options.items()))
    return variant(Mpt, name=name, dtypes=dtypes, exact=not options, less_work=less_work, options=options)


def _members(algorithm: Algorithm) -> dict[str, type[Recipe]]:
    """The recipes that every run of this optimizer offers: mpt's configurations and the stock recipe."""
    stock = variant(Stock, temporary_bytes=algorithm.stock_temporary_bytes, package=algorithm.stock_package)
    members: list[type[Recipe]] = [Mpt, stock]
    if algorithm.moments:
        members.append(configured("mpt-bf16-moments", ["bf16"], state_dtype=torch.bfloat16))
    members.append(configured("mpt-no-master", ["bf16"], master="none", state_dtype=torch.bfloat16))
    if algorithm.moments:
        eight_bit = [
            configured("mpt-8bit", ["bf16"], state_dtype=torch.int8),
            configured("mpt-8bit-no-master", ["bf16"], master="none", state_dtype=torch.int8),
        ]
        members += [variant(recipe, on_request=EIGHT_BIT_ON_REQUEST) for recipe in eight_bit]
    return {recipe.name: recipe for recipe in members}


# By optimizer. These always share their rounds, and must agree.
BY_OPTIMIZER = {name: _members(algorithm) for name, algorithm in OPTIMIZERS.items()}
RECIPES = BY_OPTIMIZER[DEFAULT]


def build(name: str, problem: Problem) -> Recipe:
    """The recipe of that name, on fresh weights."""
    return BY_OPTIMIZER[problem.optimizer][name](problem, problem.weights())
