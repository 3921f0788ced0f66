"""Values for each row or column of a device's tensors: their scratch, and the sums over a dimension that fill it."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from mpt.engine import buffers, layouts, transfer
from mpt.engine.admission import admit
from mpt.engine.distributed import ranks
from mpt.engine.entries import Entry
from mpt.engine.layouts import Layout
from mpt.kernels.backends import Backend
from mpt.kernels.launches import HOST, Launch
from mpt.kernels.slots import Extent
from mpt.kernels.specs import AxisPass, AxisSpec, StorePass
from mpt.kernels.tables import PARTS_WIDTH, Band, Parts, Tables, axis_columns

_SHORTEST_LINE = 32  # elements. Shorter ones are gathered.


def layout_in(domain: Extent, entry: Entry) -> Layout:
    return layouts.reduced(entry.layout, domain.dims)


def _axis(layout: Layout, dim: int) -> tuple[int, int]:
    """Its length and stride. With one element or none, any stride would do, and the longest is the fastest."""
    shape, strides = layout
    length = shape[dim] if -dim <= len(shape) else 1
    return (length, strides[dim]) if length > 1 else (length, min(max(1, shape.numel()), 2**30))


def axes_in(domain: Extent, entry: Entry) -> list[int]:
    """The columns of both `Axis`."""
    axes = [_axis(layout_in(domain, entry), dim) for dim in (-1, -2)]
    if any(stride >= 2**31 for _, stride in axes):
        raise ValueError("a rule with rows or columns needs them shorter than 2^31 elements; reshape the parameter")
    return [column for length, stride in axes for column in axis_columns(max(1, length), stride)]


class _Walk(NamedTuple):
    """How a launch sees a tensor: as `count` matrices of `lines` lines, each of `width` neighbours."""

    down: int  # the dimension that numbers the lines
    across: int | None  # the one that numbers a line's elements; None if the lines of all matrices are gathered
    count: int
    lines: int
    width: int

    @classmethod
    def for_sums(cls, layout: Layout, dims: Sequence[int]) -> list["_Walk"]:
        """One takes the sums over both dimensions, if they make a matrix with long lines in memory."""
        numel = layout[0].numel()
        for across, down in ((-1, -2), (-2, -1)):
            (width, step), (lines, pitch) = _axis(layout, across), _axis(layout, down)
            if step == 1 and width >= _SHORTEST_LINE and (pitch == width or lines == 1):
                return [cls(down, across, numel // max(1, lines * width), lines, width)]
        walks = []
        for down in sorted(set(dims)):
            lines, width = _axis(layout, down)
            width = width if lines > 1 else 1
            walks.append(cls(down, None, numel // max(1, lines * width), lines, width))
        return walks

    def parts(self, dim: int, band_shape: tuple[int, int]) -> int:
        """In how many partial sums it leaves each sum over that dimension."""
        if not self.count * self.lines * self.width:
            return 0
        return math.ceil(self.lines / band_shape[0] if dim == self.down else self.width / band_shape[1])

    def bands(self, owner: int, band_shape: tuple[int, int]) -> np.ndarray:
        count, lines, width = self.count, self.lines, self.width
        matrices, span = (1, count * width) if self.across is None else (count, width)
        starts = np.arange(matrices), np.arange(0, lines, band_shape[0]), np.arange(0, span, band_shape[1])
        matrix, line, first = (each.ravel() for each in np.meshgrid(*starts, indexing="ij"))
        table = np.zeros((len(matrix), Band.COUNT), np.int64)
        table[:, [Band.OWNER, Band.PITCH, Band.GAP]] = owner, width, (lines - 1) * width
        table[:, Band.START] = ((matrix + first // width) * lines + line) * width + first % width
        table[:, Band.WIDTH] = np.minimum(span - first, band_shape[1])
        table[:, Band.LINES] = np.minimum(lines - line, band_shape[0])
        table[:, Band.DOWN] = (line // band_shape[0] * count + matrix) * width + first
        table[:, Band.ACROSS] = (first // band_shape[1] * count + matrix) * lines + line
        table[:, Band.PHASE] = first % width
        return table


class _Room(NamedTuple):
    """Of one of a tensor's values in the scratch. Partial sums follow each other, and are added to the first."""

    start: int
    layout: Layout
    parts: int

    @property
    def end(self) -> int:
        return self.start + max(1, self.parts) * self.layout[0].numel()


class AxisSums(NamedTuple):
    """The tables for one `AxisPass` of several tensors."""

    bands: list[tuple[AxisSpec, torch.Tensor, int]]  # each launch's, and their elements
    parts: torch.Tensor
    spanning: list[tuple[Any, torch.Tensor]]  # each process group, with the places of the sums that it completes


class Axes:
    def __init__(
        self,
        entries: Sequence[Entry],
        rows: np.ndarray,
        backend: Backend,
        device: torch.device,
        scratch: buffers.Scratch,
    ) -> None:
        """Fills in the `rows`' axes and their addresses in the scratch."""
        self._entries, self._backend, self._device, self._width = entries, backend, device, rows.shape[1]
        self._rooms: dict[tuple[int, int], _Room] = {}  # by row and address column
        size = 0
        for row, entry in enumerate(entries):
            if (rule := entry.update.rule).has_axes:
                rows[row, rule.axis_column : rule.columns] = axes_in(Extent.ELEMENT, entry)
                for column, layout, parts in self._values(entry):
                    self._rooms[row, column] = room = _Room(size, layout, parts)
                    size = buffers.aligned(room.end)
        self._scratch = buffers.at_least(scratch, size, torch.float32, device)
        # Every address in a table is that of a live tensor, by which the emulator checks the kernels' accesses.
        self._views = {place: self._scratch[room.start : room.end] for place, room in self._rooms.items()}
        for place, view in self._views.items():
            rows[place] = admit(view, "the scratch of rows and columns")

    def _values(self, entry: Entry) -> Iterator[tuple[int, Layout, int]]:
        """What its passes write: the address column, the layout and the number of parts."""
        for each in entry.update.rule.passes:
            if isinstance(each, StorePass):
                yield from ((column, layout_in(each.domain, entry), 1) for column in each.writes)
            elif isinstance(each, AxisPass):
                walks = _Walk.for_sums(layout := layout_in(each.domain, entry), each.dims)
                for column, dim in zip(each.writes, each.dims, strict=True):
                    walk = next(walk for walk in walks if dim in (walk.down, walk.across))
                    yield column, layouts.reduced(layout, [dim]), walk.parts(dim, self._backend.BAND_SHAPE)

    def sums(self, passes: Sequence[tuple[int, int]]) -> AxisSums:
        """For these rows, each with the index of an `AxisPass` of its rule."""
        bands: dict[AxisSpec, list[np.ndarray]] = {}
        parts: list[tuple[int, int, int, int]] = []
        spanning: dict[Any, list[np.ndarray]] = {}
        for row, index in passes:
            entry = self._entries[row]
            spec: Any = entry.update.for_pass(index)
            layout, shard = layout_in(spec.domain, entry), entry.replication.shard
            for walk in _Walk.for_sums(layout, spec.emitted.dims) if layout[0].numel() else ():
                table = walk.bands(row * self._width, self._backend.BAND_SHAPE)
                bands.setdefault(AxisSpec(spec, walk.down, walk.across), []).append(table)
            for column, dim in zip(spec.emitted.writes, spec.emitted.dims, strict=True):
                start, (shape, strides), count = self._rooms[row, column]
                for first in range(0, shape.numel(), PARTS_WIDTH) if count != 1 else ():
                    parts.append((start + first, min(shape.numel() - first, PARTS_WIDTH), count, shape.numel()))
                for group in shard.groups(cut == dim + len(shape) for cut in shard.cuts) if shard else ():
                    # In the order of their indices, since that in memory may differ among the ranks.
                    places = np.tensordot(np.array(strides), np.indices(shape), 1).ravel()
                    spanning.setdefault(group, []).append(start + places)
        send = partial(transfer.to_device, device=self._device)
        joined = {spec: np.concatenate(tables) for spec, tables in bands.items()}
        return AxisSums(
            [(spec, send(each), int(each[:, Band.LINES] @ each[:, Band.WIDTH])) for spec, each in joined.items()],
            send(np.array(parts, np.int64).reshape(-1, Parts.COUNT)),
            [(group, send(np.concatenate(places))) for group, places in spanning.items() if sum(map(len, places))],
        )

    def launches(self, sums: AxisSums, tables: dict[Extent, Tables]) -> Iterator[Launch]:
        for spec, bands, elements in sums.bands:
            yield self._backend.sum_bands(tables[spec.update.domain], spec, bands, elements)
        if len(sums.parts):
            yield self._backend.add_parts(self._scratch, sums.parts)
        if sums.spanning:
            yield Launch(HOST, (partial(self._reduce_shards, sums.spanning),))

    def _reduce_shards(self, spanning: list[tuple[Any, torch.Tensor]]) -> None:
        for group, places in spanning:
            self._scratch.index_copy_(0, places, ranks.all_reduce_(self._scratch[places], group))
