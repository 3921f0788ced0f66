"""One device's share of a plan: its tables, and which launches cover them."""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from mpt.engine import transfer
from mpt.engine.admission import admit
from mpt.engine.distributed.ranks import Replication, Totals
from mpt.engine.layouts import Layout
from mpt.engine.status import StepStatus
from mpt.engine.units import Units, UnitShape, segment_reduce, starts
from mpt.kernels.backends import backend_for
from mpt.kernels.specs import TORCH_DTYPES, Dtype, NormSpec, Rule, UpdateSpec
from mpt.kernels.tables import CHUNK, Coef, Fact, Partial, Row, Segment, Span, Tables, Verdict

Key = TypeVar("Key", bound=Hashable)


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
    facts: tuple[int, float] = (0, 1.0)  # see `Fact`
    batch: int | None = None  # if its rule has matrix passes: its number among the plan's `Batches`

    def dtype(self, column: int) -> torch.dtype:
        """Of its tensor in an operand's address column."""
        return TORCH_DTYPES[_streams(self.update, self.norm)[column]]


@functools.cache
def _streams(update: UpdateSpec, norm: NormSpec) -> Mapping[int, Dtype]:
    return update.streams | norm.streams


class DeviceTable:
    """Rows keep the caller's order; chunks are sorted so that each kernel variant is one launch."""

    def __init__(
        self,
        device: torch.device,
        entries: list[Entry],
        rules: Sequence[Rule],
        offsets: list[int],
        status: StepStatus,
        reductions: Totals | None,
    ) -> None:
        """`rules` are those of the groups, and `offsets` their `settings.group_offsets`.

        `reductions` lays out the sums that the rules take, if any do.
        """
        self.device, self.backend = device, backend_for(device)
        members: dict[tuple[NormSpec, UpdateSpec, int | None], list[int]] = {}
        for row, entry in enumerate(entries):
            members.setdefault((entry.norm, entry.update, entry.batch), []).append(row)
        kinds = sorted(members, key=lambda kind: (kind[0], kind[1].name, kind[2] or 0))
        self._order = order = np.array([row for kind in kinds for row in members[kind]], np.int32)
        # Without rows, one launch must still reach the verdict.
        self.rules = list(dict.fromkeys(update.rule for _, update, _ in kinds)) or [rules[0]]
        self.width = max((update.width for _, update, _ in kinds), default=Row.STATE)

        self._fixed_rows = host = np.zeros((len(entries), self.width), np.int64)
        places = [(e.layout[0].numel(), offsets[e.group], e.position, e.units.length, e.noise) for e in entries]
        host[:, [Row.NUMEL, Row.GROUP, Row.POSITION, Row.UNIT, Row.NOISE]] = np.array(places, np.int64).reshape(-1, 5)
        known = np.array([entry.facts for entry in entries], np.float64).reshape(-1, Fact.COUNT)
        host[:, Row.FACTS : Row.FACTS + Fact.COUNT] = known
        host[:, Row.FACTS + Fact.GAIN] = known[:, Fact.GAIN].view(np.int64)
        for kind, rows in members.items():
            host[rows, Row.RULE] = self.rules.index(kind[1].rule)
        self._chunks = chunks = -(-host[order, Row.NUMEL] // CHUNK)
        host[order, Row.FIRST_CHUNK] = starts(chunks)[:-1]
        # What `Backend.sum_segments` fills in, of which the first half is `Tables.sums`.
        self.rule_sums = reductions.local.to(device) if reductions else transfer.to_device(np.zeros((2, 1, 0)), device)
        if reductions:
            host[:, Row.SUMS] = [reductions.slots[entry.position] * self.rule_sums.shape[2] for entry in entries]
        self.units = Units(host, [entry.units for entry in entries], device)
        self.rows = transfer.Mirror(host.shape, torch.int64, device)
        self.settings = transfer.Mirror((offsets[-1],), torch.int64, device)
        self.coefs = transfer.Mirror(host.shape, torch.float32, device)
        self.coefs.send(np.zeros(host.shape, np.float32), capturing=False)

        owners = np.repeat(order * np.int32(self.width), chunks)
        self.tables = Tables(
            rows=self.rows.tensor,
            coefs=self.coefs.tensor,
            owners=transfer.to_device(owners, device),
            settings=self.settings.tensor,
            partials=torch.empty((len(owners), Partial.COUNT), dtype=torch.float64, device=device),
            pieces=self.units.pieces,
            factors=self.units.factors,
            reduced=transfer.to_device(np.zeros((len(owners), self.rule_sums.shape[2])), device),
            sums=self.rule_sums[0],
            verdict=torch.empty((Verdict.COUNT,), dtype=torch.float64, device=device),
            status=status.counts[device],
            norm=status.norms[device],
        )
        for name, table in vars(self.tables).items():
            admit(table, f"the table of {name}", [table.dtype])
        sizes = [host[members[kind], Row.NUMEL] for kind in kinds]
        self.measures = _spans([norm for norm, _, _ in kinds], sizes)
        self.pairs = _spans([kind[:2] for kind in kinds], sizes)
        self._batches: dict[int | None, list[tuple[UpdateSpec, Span]]] = {}
        for (update, batch), span in _spans([kind[1:] for kind in kinds], sizes):
            self._batches.setdefault(batch, []).append((update, span))
        self.updates = [each for batch in self._batches.values() for each in batch]

    def updates_of(self, batch: int | None) -> list[tuple[UpdateSpec, Span]]:
        return self._batches.get(batch, [])

    def passes_of(self, batch: int | None, index: int) -> list[tuple[Any, Span]]:
        """That one of the rules' passes. Without a batch: for all rows for which it comes before any matrix pass."""
        if batch is None:
            return [(spec.for_pass(index), span) for spec, span in self.updates if index < spec.rule.first_matrix_pass]
        return [(spec.for_pass(index), span) for spec, span in self.updates_of(batch)]

    def rows_with(self, addresses: Mapping[int, np.ndarray]) -> np.ndarray:
        """The content of `Tables.rows`, given its address columns."""
        rows = self._fixed_rows.copy()
        for column, values in addresses.items():
            if column < self.width:  # or only another device's rules have so many slots
                rows[:, column] = values
        return rows

    def neutral_coefs(self, limit: float) -> np.ndarray:
        """What `decide` would write where there is nothing to decide: every row is active, and only clamped."""
        coefs = np.ones(self._fixed_rows.shape, np.float32)
        with np.errstate(over="ignore"):
            coefs[:, Coef.LIMIT] = limit
        return coefs

    def segments(self, totals: Totals) -> torch.Tensor:
        """The chunks that belong to each slot; none for a tensor that is not here."""
        rows, table = self._fixed_rows, np.zeros((len(totals.counted), Segment.COUNT), np.int64)
        slots = [totals.slots[position] for position in rows[:, Row.POSITION].tolist()]
        table[slots, Segment.FIRST] = rows[:, Row.FIRST_CHUNK]
        table[slots, Segment.END] = rows[:, Row.FIRST_CHUNK] - (-rows[:, Row.NUMEL] // CHUNK)
        table[:, Segment.COUNTED] = totals.counted
        return transfer.to_device(table, self.device)

    @functools.cached_property
    def _row_segments(self) -> tuple[torch.Tensor, torch.Tensor]:
        offsets, places = starts(self._chunks), np.argsort(self._order)
        return transfer.to_device(offsets, self.device), transfer.to_device(places, self.device)

    def reduce_rows(self, values: torch.Tensor, how: str) -> torch.Tensor:
        """From one value for each chunk to one for each row, in a fixed order."""
        offsets, places = self._row_segments
        return segment_reduce(values, how, offsets).index_select(0, places)


def _spans(keys: list[Key], sizes: list[np.ndarray]) -> list[tuple[Key, Span]]:
    """Joins neighbours with equal keys, and leaves out what has no elements."""
    spans, first = [], 0
    for key, run in itertools.groupby(zip(keys, sizes, strict=True), lambda pair: pair[0]):
        numels = np.concatenate([size for _, size in run])
        end = first + int((-(-numels // CHUNK)).sum())
        if end > first:
            spans.append((key, Span(first, end, int(numels.sum()))))
        first = end
    return spans
