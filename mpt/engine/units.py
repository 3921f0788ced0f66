"""The units of unit-wise clipping: where their factors go, and finishing those too long for one program."""

import numpy as np
import torch

from mpt.engine import transfer
from mpt.engine.settings import Scalar
from mpt.kernels import eager
from mpt.kernels.layout import (
    ABSENT,
    CHUNK,
    CLIPPED,
    FIRST_CHUNK,
    FIRST_PIECE,
    FIRST_UNIT,
    FLOOR,
    GROUP,
    NUMEL,
    PIECES,
    RATIO,
    UNIT,
    Table,
)


def unit_length(tensor: torch.Tensor, unitwise: bool = True) -> int:
    """A unit is one index of dimension 0, or the whole of a tensor that has at most one dimension."""
    return tensor.shape[1:].numel() if unitwise and tensor.ndim > 1 else tensor.numel()


def segment_reduce(values: torch.Tensor, how: str, offsets: torch.Tensor) -> torch.Tensor:
    """Of values that are not negative. In one dimension, this has a fixed order and does not wait for a GPU."""
    if not len(values):
        return values.new_zeros(len(offsets) - 1)
    return torch.segment_reduce(values.contiguous(), how, offsets=offsets, unsafe=True, initial=0)


def _starts(counts: np.ndarray) -> np.ndarray:
    """Where each run begins, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


class Units:
    """Fills in FIRST_UNIT and FIRST_PIECE of the rows, from UNIT."""

    def __init__(self, rows: np.ndarray, device: torch.device) -> None:
        counts = np.where(rows[:, UNIT] > 0, rows[:, NUMEL] // np.maximum(rows[:, UNIT], 1), 0)
        rows[:, FIRST_UNIT], rows[:, FIRST_PIECE] = _starts(counts)[:-1], ABSENT
        self.factors = torch.ones(counts.sum() + 1, dtype=torch.float32, device=device)

        long = np.flatnonzero((rows[:, UNIT] > CHUNK) & (counts > 0))
        counts = counts[long]
        first_pieces = _starts(-(-rows[long, NUMEL] // CHUNK) + counts)
        rows[long, FIRST_PIECE], piece_count = first_pieces[:-1], int(first_pieces[-1])
        self.pieces = torch.empty((piece_count, PIECES), dtype=torch.float64, device=device)
        self.has_long = len(long) > 0
        if self.has_long:
            own = rows[np.repeat(long, counts)]  # each long unit's row
            unit = np.arange(len(own)) - np.repeat(_starts(counts)[:-1], counts)
            begins = own[:, FIRST_PIECE] + unit * own[:, UNIT] // CHUNK + unit
            segments = np.concatenate([*(begins + k * piece_count for k in range(PIECES)), [PIECES * piece_count]])
            tables = (segments, own[:, GROUP], own[:, FIRST_UNIT] + unit, _starts(counts), rows[long, FIRST_CHUNK])
            self._tables = [transfer.to_device(np.ascontiguousarray(table), device) for table in tables]

    def finish(self, table: Table, scale: Scalar) -> None:
        """Adds up the long units' pieces, and writes their factors and what is left of their norms."""
        segments, groups, places, row_segments, first_chunks = self._tables
        _, squares, weights = segment_reduce(table.pieces.T.flatten(), "sum", segments).view(PIECES, -1)
        settings = table.settings.view(torch.float64)[groups]
        if isinstance(scale, torch.Tensor):
            scale = scale.detach().to(squares.device, torch.float64)
        factors, left = eager.judge_unit(squares, weights, settings[:, RATIO], settings[:, FLOOR], scale)
        table.factors.index_copy_(0, places, factors.float())
        table.partials[:, CLIPPED].index_copy_(0, first_chunks, segment_reduce(left, "sum", row_segments))
