"""What a plan knows of each of its tensors."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from mpt.engine.distributed.ranks import Replication
from mpt.engine.layouts import Layout
from mpt.engine.units import UnitShape
from mpt.kernels.specs import TORCH_DTYPES, Dtype, NormSpec, UpdateSpec


class Entry(NamedTuple):
    """What does not change about a row of a plan from call to call."""

    device: torch.device
    layout: Layout  # in which kernels walk all of its tensors
    update: UpdateSpec
    norm: NormSpec
    position: int  # by which the status and the other ranks know it
    group: int = 0
    units: UnitShape = UnitShape()  # if it is clipped by units
    replication: Replication = Replication()
    noise: int = 0  # see `Row.NOISE`
    facts: tuple[float, ...] = ()  # the values of its rule's
    batch: int | None = None  # if its rule has matrix passes: its number among the plan's `Batches`
    # By address column, that of each tensor of its state. Their owner has laid them out as the entry says, and must
    # keep them alive, apart and unchanged.
    state: Mapping[int, int] = {}

    def dtype(self, column: int) -> torch.dtype:
        """Of its tensor in an operand's address column."""
        return TORCH_DTYPES[_streams(self.update, self.norm)[column]]


@functools.cache
def _streams(update: UpdateSpec, norm: NormSpec) -> Mapping[int, Dtype]:
    return update.streams | norm.streams
