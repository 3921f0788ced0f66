"""The shapes that are benchmarked, and seeded weights and gradients for them."""

import math
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mpt.bench import headers
from mpt.bench.optimizers import DEFAULT, OPTIMIZERS, Algorithm
from mpt.reporting.errors import UsageError

Shape = tuple[int, ...]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
MAX_GRAD_NORM = 1.0
# The gradients' norm is between a half and one and a half of this, so every step has to clip.
GRAD_NORM = 4.0
# Keeps fp16 gradients normal and finite for any number of parameters from 1 to 10^15.
FP16_LOSS_SCALE = 1024.0
# Beyond any model, and the list of shapes alone would soon fill the memory.
_MAX_TENSORS = 10**7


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


def _llama_linears(width: int, hidden: int, key_width: int) -> list[Shape]:
    attention = [(width, width), (key_width, width), (key_width, width), (width, width)]
    return [*attention, (hidden, width), (hidden, width), (width, hidden)]


def _llama_stack() -> Workload:
    """Four decoder layers of Llama 3.2 1B."""
    return Workload("llama-stack", (*_llama_linears(2048, 8192, 512), (2048,), (2048,)) * 4)


def _lora(rank: int = 16) -> Workload:
    """Adapters on every linear layer of Llama 2 7B's 32 decoder layers."""
    linears = _llama_linears(4096, 11008, 4096) * 32
    return Workload("lora", tuple(shape for outputs, inputs in linears for shape in ((rank, inputs), (outputs, rank))))


MODELS = {
    workload.name: workload
    for workload in [
        _gpt2("gpt2-small", layers=12, width=768),
        _gpt2("gpt2-medium", layers=24, width=1024),
        _resnet50(),
        _llama_stack(),
        _lora(),
    ]
}


def find(name: str) -> Workload:
    """The model of that name; for "2000x64", 2,000 tensors of 64 elements; or the shapes in a safetensors file."""
    if name in MODELS:
        return MODELS[name]
    if match := re.fullmatch(r"([1-9][0-9]{0,19})x([1-9][0-9]{0,19})", name):
        if int(match[1]) > _MAX_TENSORS:
            raise UsageError(f"{name} has more than {_MAX_TENSORS:,} tensors; choose a smaller --workload")
        return Workload(name, ((int(match[2]),),) * int(match[1]))
    if name.endswith(".safetensors") or os.path.exists(name):
        return Workload(name, tuple(headers.read_shapes(Path(name))))
    raise UsageError(
        f"unknown workload {name!r}; choose {', '.join(MODELS)}, TENSORSxELEMENTS as in 2000x64, or a safetensors file"
    )


def sweep(device: torch.device) -> list[Workload]:
    """Sizes a factor of 4 apart, from where the host's time is all to far beyond the caches."""
    largest = 28 if device.type == "cuda" else 26
    return [find(f"16x{2**power // 16}") for power in range(14, largest + 1, 2)]


@dataclass(frozen=True)
class Problem:
    """A workload in one dtype on one device, for one optimizer. Every call gives the same values in new tensors."""

    workload: Workload
    dtype_name: str
    device: torch.device
    optimizer: str = DEFAULT

    @property
    def algorithm(self) -> Algorithm:
        return OPTIMIZERS[self.optimizer]

    def algorithm_for(self, index: int) -> Algorithm:
        """That of one tensor, which may depend on its shape."""
        return self.algorithm.of(self.workload.shapes[index])

    @property
    def options(self) -> dict[str, Any]:
        return self.algorithm.options(self.workload.parameters)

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
