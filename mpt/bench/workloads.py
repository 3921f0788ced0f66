"""The shapes that are benchmarked, and seeded weights and gradients for them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from mpt.bench.errors import UsageError

Shape = tuple[int, ...]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
MAX_GRAD_NORM = 1.0
# The gradients' norm is between a half and one and a half of this, so every step has to clip.
GRAD_NORM = 4.0
# Keeps fp16 gradients normal and finite for any number of parameters from 1 to 10^15.
FP16_LOSS_SCALE = 1024.0


@dataclass(frozen=True)
class Workload:
    """The shapes of a model's parameters."""

    name: str
    shapes: tuple[Shape, ...]

    @cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes))


def _gpt2(name: str, layers: int, width: int) -> Workload:
    norm = [(width,), (width,)]
    block: list[Shape] = [*norm, *norm]
    for outputs, inputs in ((3 * width, width), (width, width), (4 * width, width), (width, 4 * width)):
        block += [(outputs, inputs), (outputs,)]
    return Workload(name, ((50257, width), (1024, width), *block * layers, *norm))


def _resnet50() -> Workload:
    def convolution(outputs: int, inputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]  # with its batch norm

    shapes, inputs = convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(width, inputs, 1) + convolution(width, width, 3) + convolution(4 * width, width, 1)
            if block == 0:
                shapes += convolution(4 * width, inputs, 1)
            inputs = 4 * width
    return Workload("resnet50", (*shapes, (1000, inputs), (1000,)))


MODELS = {
    workload.name: workload
    for workload in [
        _gpt2("gpt2-small", layers=12, width=768),
        _gpt2("gpt2-medium", layers=24, width=1024),
        _resnet50(),
    ]
}


def find(name: str) -> Workload:
    """The model of that name, or for "2000x64", 2,000 tensors of 64 elements."""
    if name in MODELS:
        return MODELS[name]
    if match := re.fullmatch(r"([1-9][0-9]*)x([1-9][0-9]*)", name):
        return Workload(name, ((int(match[2]),),) * int(match[1]))
    raise UsageError(f"unknown workload {name!r}; choose {', '.join(MODELS)}, or TENSORSxELEMENTS as in 2000x64")


@dataclass(frozen=True)
class Problem:
    """A workload in one dtype on one device. Every call gives the same values in new tensors."""

    workload: Workload
    dtype_name: str
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.dtype_name]

    @property
    def loss_scale(self) -> float | None:
        """The factor that the gradients carry, or `None` where no scaler is used."""
        return FP16_LOSS_SCALE if self.dtype == torch.float16 else None

    @property
    def gradient_magnitude(self) -> float:
        return GRAD_NORM / math.sqrt(self.workload.parameters) * (self.loss_scale or 1.0)

    def weights(self) -> list[nn.Parameter]:
        return [nn.Parameter(value) for value in self.noise(self.workload.shapes, 0.02, seed=0)]

    def gradients(self) -> list[Tensor]:
        return self.noise(self.workload.shapes, self.gradient_magnitude, seed=1)

    def noise(self, shapes: tuple[Shape, ...], magnitude: float, seed: int) -> list[Tensor]:
        """Values of either sign, from 0.5 to 1.5 times `magnitude`.

        None is near zero, so that no moment becomes subnormal, which would slow a CPU many times over.
        """
        generator = torch.Generator(self.device).manual_seed(seed)
        tensors = []
        for shape in shapes:
            values = torch.empty(shape, device=self.device).uniform_(-1, 1, generator=generator)
            values += torch.full((), 0.5, device=self.device).copysign(values)
            tensors.append(values.mul_(magnitude).to(self.dtype))
        return tensors
