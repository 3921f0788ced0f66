"""The tables through which the host talks to the kernels. Both back ends use these names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

# Tensors are cut into chunks: the unit of work, and of the fixed reduction tree. Changing the size changes
# the last bits of norms. At 8192, table look-ups and the final reduction are a small part of a chunk's cost.
CHUNK = 8192

# Element types. Kernels hold 16-bit values as sign-extended integers; `formats` gives them meaning.
FP32, BF16, FP16, INT16 = range(4)
DTYPES = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}
SIZES = (4, 2, 2, 2)
DTYPE_NAMES = ("fp32", "bf16", "fp16")

# Where a weight's fp32 value lives: in the weight alone, in weight plus remainder, or in a full copy.
PLAIN, SPLIT, FULL = range(3)
MASTER_NAMES = ("plain", "split", "full")

# `Table.rows`, int64, one row for each tensor. The first seven columns are addresses.
MAX_MOMENTS = 3
GRAD, WEIGHT, MASTER, MOMENT = range(4)
STEP, NUMEL, FIRST_CHUNK, GROUP, INDEX, COLUMNS = range(MOMENT + MAX_MOMENTS, MOMENT + MAX_MOMENTS + 6)
ABSENT = -1  # in the GRAD column: leave this tensor alone. Zero will not do: empty tensors have that address.

# `Table.settings`, int64, one row for each group: SETTINGS float64 values, then as many addresses. An address
# other than zero points at an fp32 value that is read in place of its setting, on the device. The settings
# before SIGN hold for the whole step and are read from the first group.
SCALE, OVERFLOW, CHECKS, HAS_NORM, GIVEN_NORM, MAX_NORM, SIGN, HYPER = range(8)
MAX_HYPERS = 6
SETTINGS = HYPER + MAX_HYPERS

# `Table.coefs`, fp32, one row for each tensor: all that decide tells update.
ACTIVE, UNSCALE, COARSE, FACTOR, RULE_COEF = range(5)
COEFS = 16

# `Table.status`, int64. From BLAME on, one entry for each INDEX: the value of SKIPS when it last caused one.
SKIPPED, SKIPS, STREAK, ALARMS, NONFINITE, BLAME = range(6)
ALARM_STREAK = 32  # A scaler falls from its highest scale to its lowest in 24 skips, so more is a fault.


class Rule(NamedTuple):
    """An elementwise update; see `rules`."""

    apply: Callable[..., Any]
    prepare: Callable[..., Any]
    moments: int = 0
    reports: bool = False  # sets NONFINITE in the status if a result is not finite


class Variant(NamedTuple):
    """All that an update kernel is specialised for."""

    rule: Rule
    grad: int
    weight: int
    master: int = PLAIN

    @property
    def name(self) -> str:
        formats = (DTYPE_NAMES[self.grad], DTYPE_NAMES[self.weight], MASTER_NAMES[self.master])
        return "_".join((self.rule.apply.__name__, *formats))

    @property
    def streams(self) -> dict[int, int]:
        """The element type behind each address column that the kernel uses."""
        extra = {} if self.master == PLAIN else {MASTER: INT16 if self.master == SPLIT else FP32}
        return {GRAD: self.grad, WEIGHT: self.weight, **extra, **{MOMENT + k: FP32 for k in range(self.rule.moments)}}

    @property
    def bytes_moved(self) -> int:
        """For each element. All but the gradient is read and written."""
        return 2 * sum(SIZES[dtype] for dtype in self.streams.values()) - SIZES[self.grad]


class Span(NamedTuple):
    """The chunks from `first` up to `end`, which one launch covers."""

    first: int
    end: int
    elements: int


@dataclass
class Table:
    """One device's share of a step."""

    rows: torch.Tensor
    owners: torch.Tensor  # int32: each chunk's row
    settings: torch.Tensor
    partials: torch.Tensor  # float64: each chunk's sum of squares
    coefs: torch.Tensor
    status: torch.Tensor
    norm: torch.Tensor  # fp32, 0-dim
