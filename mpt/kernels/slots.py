"""The state that a rule keeps between steps, as typed slots.

A slot says all that the rest of mpt needs: kernels read how it is stored, and `optim.state` allocates, converts and
saves it by that. Neither knows a slot by its name.
"""

from enum import IntEnum
from typing import NamedTuple

import torch


class Extent(IntEnum):
    """What a slot has one value for. Rules have ELEMENT slots only, so far; the step count is a TENSOR one."""

    ELEMENT = 0
    ROW = 1
    COLUMN = 2
    TENSOR = 3
    GLOBAL = 4  # the optimizer

    def shape(self, param_shape: torch.Size) -> torch.Size:
        sizes = list(param_shape) if self < Extent.TENSOR else []
        if self in (Extent.ROW, Extent.COLUMN):
            sizes[-1 if self == Extent.ROW else -2] = 1
        return torch.Size(sizes)


class Coding(IntEnum):
    """How a slot's values are stored. The last two are the 8-bit log codes of `quantization`. A number below all of
    these stands for its relative code, and is the index of the slot that holds the square."""

    FP32 = 252
    BF16 = 253
    SQUARE = 254
    SIGNED = 255


class Slot(NamedTuple):
    name: str
    narrowest: int = Coding.FP32  # the coding with the fewest bits that is sound for it; see `compiler.codings`
    # Otherwise it starts from zero. State may be made long before the first step, and the weight be loaded in between.
    # So such a slot is allocated as NaN, and an update reads the weight wherever it finds one.
    starts_from_weight: bool = False
    extent: Extent = Extent.ELEMENT

    def coding(self, state_dtype: torch.dtype) -> int:
        """What the user has asked for, unless that is too narrow."""
        if state_dtype == torch.float32 or self.narrowest == Coding.FP32:
            return Coding.FP32
        return Coding.BF16 if state_dtype == torch.bfloat16 else self.narrowest
