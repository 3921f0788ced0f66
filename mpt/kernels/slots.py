"""The state that a rule keeps between steps, as typed slots.

A slot says all that the rest of mpt needs: kernels read how it is stored, and `optim.state` allocates, converts and
saves it by that. Neither knows a slot by its name.
"""

from enum import IntEnum
from typing import NamedTuple

import torch


class Extent(IntEnum):
    """What a slot or a value has one number for. Each bit is something that has been summed over, so `&` gives the
    extent of a result that two values are broadcast to."""

    ELEMENT = 0
    ROW = 1  # the last dimension is gone
    COLUMN = 2  # the one before it is gone
    MATRIX = 3
    TENSOR = 7
    GLOBAL = 15  # the optimizer

    @property
    def dims(self) -> list[int]:
        """Those of the last two dimensions that are gone."""
        return [dim for dim in (-1, -2) if self & -dim]

    def shape(self, param_shape: torch.Size) -> torch.Size:
        sizes = enumerate(param_shape if self < Extent.TENSOR else (), -len(param_shape))
        return torch.Size([1 if dim in self.dims else size for dim, size in sizes])


class Form(NamedTuple):
    """What of a parameter's shape is compiled into its rule."""

    ndim: int = 2
    is_pointwise: bool = False  # its matrices are 1 x 1, so each element is its own row and column

    @classmethod
    def of(cls, shape: torch.Size) -> "Form":
        return cls(len(shape), shape[-2:].numel() == 1)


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
    changes_often: bool = True  # if not, an update stores it only where it has changed

    def coding(self, state_dtype: torch.dtype) -> int:
        """What the user has asked for, unless that is too narrow."""
        if state_dtype == torch.float32 or self.narrowest == Coding.FP32:
            return Coding.FP32
        return Coding.BF16 if state_dtype == torch.bfloat16 else self.narrowest
