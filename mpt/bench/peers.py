"""The contenders beyond the stock recipe. Each is imported only when it is built."""

import pkgutil
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mpt.bench.compiled import Compiled
from mpt.bench.cpu_adam import CpuAdam
from mpt.bench.optimizers import ADAMW, DEFAULT, OPTIMIZERS
from mpt.bench.recipes import EIGHT_BIT_ON_REQUEST, Recipe, Stock
from mpt.bench.workloads import MAX_GRAD_NORM, Problem


class Foreach(Stock):
    """The stock recipe with torch's default on a GPU: one multi-tensor pass for each operation."""

    name = "foreach"
    temporary_bytes = 4
    on_request_on_cpu = "it is torch's default only on a GPU, and slow on a CPU"

    @classmethod
    def is_foreach(cls, problem: Problem) -> bool:
        return True

    def make_optimizer(self) -> torch.optim.Optimizer:
        return getattr(torch.optim, self.problem.algorithm.ours.__name__)(
            self.masters, foreach=True, **self.problem.options
        )


class Timm(Foreach):
    """The stock recipe with timm's AdamW, which makes the same passes."""

    name = package = "timm"
    on_request = "its AdamW makes the same passes as foreach"

    def make_optimizer(self) -> torch.optim.Optimizer:
        return import_module("timm.optim").AdamWLegacy(self.masters, foreach=True, **ADAMW)


class Apex(Stock):
    """The stock recipe with apex's `FusedAdam`."""

    name = package = "apex"
    needs_gpu = True

    def make_optimizer(self) -> torch.optim.Optimizer:
        return import_module("apex.optimizers").FusedAdam(self.masters, adam_w_mode=True, **ADAMW)


class DeepSpeed(Stock):
    """The stock recipe with DeepSpeed's `FusedAdam`; on a CPU, `CpuAdam`. Either may build an extension at first."""

    name = package = "deepspeed"

    def __new__(cls, problem: Problem, weights: list[nn.Parameter]) -> Any:
        return CpuAdam(problem, weights) if problem.device.type == "cpu" else super().__new__(cls)

    def make_optimizer(self) -> torch.optim.Optimizer:
        return import_module("deepspeed.ops.adam").FusedAdam(self.masters, adam_w_mode=True, **ADAMW)


class Direct(Recipe):
    """`clip_grad_norm_`, then an optimizer that steps the weights themselves.

    There is no fp16: `GradScaler` refuses to unscale such gradients. The bytes are those of one fused pass.
    """

    dtypes = ("bf16", "fp32")
    exact = False
    optimizer_class: ClassVar[str]  # as "module:name"
    options: ClassVar[dict[str, dict[str, Any]]] = {}  # further ones, by dtype

    def __init__(self, problem: Problem, weights: list[nn.Parameter]) -> None:
        super().__init__(problem, weights)
        options = self.options.get(problem.dtype_name, {})
        self.optimizer = pkgutil.resolve_name(self.optimizer_class)(weights, **ADAMW, **options)

    def step(self) -> None:
        nn.utils.clip_grad_norm_(self.weights, MAX_GRAD_NORM, foreach=True)
        super().step()


class Optimi(Direct):
    name = package = "optimi"
    bytes_moved: ClassVar = {"bf16": 24, "fp32": 40}
    less_work: ClassVar = {"bf16": "bf16 moments, and Kahan summation in place of an fp32 master"}
    optimizer_class = "optimi:AdamW"

    def first_moment(self, index: int) -> Tensor:
        """optimi stores the moment with the bias already corrected."""
        steps = int(self.optimizer.param_groups[0]["step"])
        return super().first_moment(index).float() * (1 - ADAMW["betas"][0] ** steps)


class FlashOptim(Direct):
    name = package = "flashoptim"
    needs_gpu = True
    bytes_moved: ClassVar = {"bf16": 18, "fp32": 28}
    less_work: ClassVar = {"bf16": "8-bit moments and a 24-bit master", "fp32": "8-bit moments"}
    optimizer_class = "flashoptim:FlashAdamW"
    options: ClassVar = {"bf16": {"master_weight_bits": 24}, "fp32": {"master_weight_bits": None}}

    def first_moment(self, index: int) -> Tensor:
        return super().first_moment(index).materialize()


class EightBit(Direct):
    """8-bit moments with an fp32 scale for each 256 elements. Tensors below 4,096 elements keep wider moments."""

    bytes_moved: ClassVar = {"bf16": 16 + 1 / 16, "fp32": 28 + 1 / 16}
    less_work: ClassVar = {"bf16": "8-bit moments, and weights rounded to nearest, no master", "fp32": "8-bit moments"}
    on_request = EIGHT_BIT_ON_REQUEST

    @classmethod
    def resident_bytes(cls, problem: Problem) -> int:
        return (2 * problem.dtype.itemsize + 3) * problem.workload.parameters


class BitsAndBytes(EightBit):
    name = package = "bitsandbytes"
    optimizer_class = "bitsandbytes.optim:AdamW8bit"

    def first_moment(self, index: int) -> Tensor:
        state = self.optimizer.state[self.weights[index]]
        if "absmax1" not in state:
            return state["state1"]
        dequantize = import_module("bitsandbytes.functional").dequantize_blockwise
        return dequantize(state["state1"], absmax=state["absmax1"], code=state["qmap1"], blocksize=256)


class TorchAo(EightBit):
    """Without its stochastic rounding of bf16 weights, which is further work. It compiles a step for each shape."""

    name = package = "torchao"
    optimizer_class = "torchao.optim:AdamW8bit"

    def state(self) -> list[Tensor]:
        """A quantized moment is a tensor with no memory but that of its parts."""
        return [tensor for tensor in super().state() if not hasattr(tensor, "codes")]

    def first_moment(self, index: int) -> Tensor:
        moment = super().first_moment(index)
        return moment.dequantize() if hasattr(moment, "codes") else moment


_MEMBERS: list[type[Recipe]] = [Foreach, Compiled, Timm, Apex, DeepSpeed, Optimi, FlashOptim, BitsAndBytes, TorchAo]
PEERS = {peer.name: peer for peer in _MEMBERS}


def of(optimizer: str) -> dict[str, type[Recipe]]:
    """The peers for an optimizer. Only `Foreach` works for others than AdamW."""
    if optimizer == DEFAULT:
        return PEERS
    return {Foreach.name: Foreach} if OPTIMIZERS[optimizer].foreach_bytes else {}
