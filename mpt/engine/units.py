"""Unit-wise clipping: lays out the units' factors, and finishes the units that span several chunks or shards."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mpt.engine import transfer
from mpt.engine.distributed import ranks, shards
from mpt.kernels import eager
from mpt.kernels.tables import ABSENT, BLOCK, CHUNK, SETTING_SIZE, GroupSetting, Partial, Piece, Row, Tables


class UnitShape(NamedTuple):
    """The units of a tensor, or of this rank's shard of it."""

    number: int = 0
    length: int = 0
    groups: tuple[Any, ...] = ()  # the process groups whose ranks hold the rest of each unit


def cut_into_units(tensor: torch.Tensor, unitwise: bool = True) -> UnitShape:
    """A unit is one index of dimension 0, or the whole of a tensor that has at most one dimension."""
    first_dim = int(unitwise and tensor.ndim > 1)
    shape, shard = shards.local(tensor).shape, shards.shard_spec(tensor)
    return UnitShape(
        shape[:first_dim].numel(), shape[first_dim:].numel(), tuple(shard.cutting(first_dim) if shard else ())
    )


def segment_reduce(values: torch.Tensor, how: str, offsets: torch.Tensor) -> torch.Tensor:
    """Reduces segments of non-negative values. In one dimension, torch does so in a fixed order and with no sync."""
    if not len(values):
        return values.new_zeros(len(offsets) - 1)
    return torch.segment_reduce(values.contiguous(), how, offsets=offsets, unsafe=True, initial=0)


def starts(counts: np.ndarray) -> np.ndarray:
    """Where each run begins, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


class Units:
    """Fills in Row.FIRST_UNIT and Row.FIRST_PIECE of the rows. Units that span shards count as long ones."""

    def __init__(self, rows: np.ndarray, shapes: Sequence[UnitShape], device: torch.device) -> None:
        counts = np.array([shape.number if shape.length or shape.groups else 0 for shape in shapes], np.int64)
        rows[:, Row.FIRST_UNIT], rows[:, Row.FIRST_PIECE] = starts(counts)[:-1], ABSENT
        self.factors = transfer.to_device(np.ones(counts.sum() + BLOCK, np.float32), device)

        long = np.flatnonzero(
            np.array([shape.length > CHUNK or bool(shape.groups) for shape in shapes], bool) & (counts > 0)
        )
        counts = counts[long]
        first_pieces = starts(-(-rows[long, Row.NUMEL] // CHUNK) + counts)
        rows[long, Row.FIRST_PIECE], piece_count = first_pieces[:-1], int(first_pieces[-1])
        self.pieces = torch.empty((piece_count, Piece.COUNT), dtype=torch.float64, device=device)
        self.has_long = len(long) > 0
        if self.has_long:
            owners = np.repeat(long, counts)
            unit_rows, unit = rows[owners], np.arange(len(owners)) - np.repeat(starts(counts)[:-1], counts)
            begins = unit_rows[:, Row.FIRST_PIECE] + unit * unit_rows[:, Row.UNIT] // CHUNK + unit
            segments = np.concatenate(
                [*(begins + k * piece_count for k in range(Piece.COUNT)), [Piece.COUNT * piece_count]]
            )
            filled = np.flatnonzero(rows[long, Row.NUMEL])  # an empty shard has no chunk, and nothing left of its norm
            row_segments = np.append(starts(counts)[filled], len(owners))
            tables = (
                segments,
                unit_rows[:, Row.GROUP],
                unit_rows[:, Row.FIRST_UNIT] + unit,
                row_segments,
                rows[long[filled], Row.FIRST_CHUNK],
            )
            self._tables = [transfer.to_device(np.ascontiguousarray(table), device) for table in tables]
            # Every rank must take the groups in one order, so this includes tensors that have no unit on this rank.
            order = (group for shape in shapes for group in shape.groups)
            self._spanning = ranks.memberships([shapes[row].groups for row in owners.tolist()], device, order)

    def finish(self, tables: Tables, scale: float | torch.Tensor) -> None:
        """Adds up the long units' pieces, and writes their factors and their sums of squares after clipping."""
        segments, groups, places, row_segments, first_chunks = self._tables
        local = whole = segment_reduce(tables.pieces.T.flatten(), "sum", segments).view(Piece.COUNT, -1)[1:]
        for group, units in self._spanning:
            whole = whole.index_copy(1, units, ranks.all_reduce_(whole[:, units], group))
        settings = tables.settings.view(torch.float64)
        ratio, floor = (settings[SETTING_SIZE * which :][groups] for which in (GroupSetting.RATIO, GroupSetting.FLOOR))
        if isinstance(scale, torch.Tensor):
            scale = scale.detach().reshape(()).to(local.device, torch.float64)
        factors, _ = eager.judge_unit(whole[0], whole[1], ratio, floor, scale)
        tables.factors.index_copy_(0, places, eager.pack_factor(factors).float())
        if len(first_chunks):
            left = segment_reduce(factors * factors * local[0], "sum", row_segments)
            tables.partials[:, Partial.CLIPPED].index_copy_(0, first_chunks, left)
