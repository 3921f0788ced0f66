"""One device's share of a plan: its tables, and which launches cover them."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from mpt.engine import transfer
from mpt.engine.admission import admit
from mpt.engine.axes import Axes, AxisSums, axes_in, layout_in
from mpt.engine.buffers import Scratch
from mpt.engine.distributed.ranks import Totals
from mpt.engine.entries import Entry
from mpt.engine.joint import Joint
from mpt.engine.status import StepStatus
from mpt.engine.units import Units, segment_reduce, starts
from mpt.kernels.backends import backend_for
from mpt.kernels.launches import Launch
from mpt.kernels.slots import Extent
from mpt.kernels.specs import AxisPass, MatrixPass, NormSpec, PassSpec, ReducePass, ReduceSpec, Rule, UpdateSpec
from mpt.kernels.tables import CHUNK, Coef, Partial, Row, Segment, Span, Tables, Verdict

Key = TypeVar("Key", bound=Hashable)
Round = Mapping[Rule, int]  # passes that are made together: for some rules, the index of one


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
        joint: Joint | None,
        scratch: Scratch,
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
        for row, entry in enumerate(entries):
            if entry.state:
                _fill_rules_columns(host[row], entry, joint)
        for kind, rows in members.items():
            host[rows, Row.RULE] = self.rules.index(kind[1].rule)
        self._chunks = chunks = -(-host[order, Row.NUMEL] // CHUNK)
        host[order, Row.FIRST_CHUNK] = starts(chunks)[:-1]
        # What `Backend.sum_segments` fills in, of which the first half is `Tables.sums`.
        self.rule_sums = reductions.local.to(device) if reductions else transfer.to_device(np.zeros((2, 1, 0)), device)
        if reductions:
            host[:, Row.SUMS] = [reductions.slots[entry.position] * self.rule_sums.shape[2] for entry in entries]
        self.units = Units(host, [entry.units for entry in entries], device)
        has_axes = any(rule.has_axes for rule in self.rules)
        self._axes = Axes(entries, host, self.backend, device, scratch) if has_axes else None
        self._axis_sums: dict[tuple[tuple[int, int], ...], AxisSums] = {}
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
        self._members = [(kind[1:], members[kind]) for kind in kinds]
        self._tables = {Extent.ELEMENT: self.tables}
        self._spans = {Extent.ELEMENT: _spans([kind[1:] for kind in kinds], sizes)}
        for domain in (Extent.ROW, Extent.COLUMN) if has_axes else ():
            self._add_domain(domain, entries)

    def _add_domain(self, domain: Extent, entries: list[Entry]) -> None:
        """Tables in which each tensor's rows, or its columns, stand for its elements. They share the coefficients."""
        host = self._fixed_rows.copy()
        host[:, Row.NUMEL] = 0
        for row, entry in zip(host, entries, strict=True):
            if domain in (rule := entry.update.rule).streams:
                row[Row.NUMEL] = layout_in(domain, entry)[0].numel()
                row[rule.axis_column : rule.columns] = axes_in(domain, entry)
        chunks = -(-host[self._order, Row.NUMEL] // CHUNK)
        host[self._order, Row.FIRST_CHUNK] = starts(chunks)[:-1]
        owners = transfer.to_device(np.repeat(self._order * np.int32(self.width), chunks), self.device)
        rows = transfer.to_device(host, self.device)
        self._tables[domain] = dataclasses.replace(self.tables, rows=rows, owners=owners)
        keys, sizes = [key for key, _ in self._members], [host[rows, Row.NUMEL] for _, rows in self._members]
        self._spans[domain] = _spans(keys, sizes)

    def walks(self, updates: bool) -> Iterator[tuple[PassSpec, Span]]:
        """The launches of the rules that may be tuned."""
        for (spec, _), span in self._spans[Extent.ELEMENT]:
            yield from [(spec, span)] if updates else ()
            for index, each in enumerate(spec.rule.passes):
                if isinstance(each, ReducePass | MatrixPass):
                    yield spec.for_pass(index), span

    def update_launches(self, batch: int | None) -> Iterator[Launch]:
        """Those that change the weights and the state of one batch, or of all that is in none."""
        for domain, spans in self._spans.items():
            for (spec, number), span in spans:
                if number == batch and domain == Extent.ELEMENT:
                    yield self.backend.update(self.tables, spec, span)
                for index, commit in enumerate(spec.rule.commits, len(spec.rule.passes)):
                    if number == batch and commit.domain == domain:
                        yield self.backend.update(self._tables[domain], spec.for_pass(index), span)  # type: ignore[arg-type]

    def pass_launches(self, batch: int | None, passes: Round) -> Iterator[Launch]:
        """For one batch, or without one for all rows."""
        for domain, spans in self._spans.items():
            for (spec, number), span in spans:
                if spec.rule in passes and batch in (None, number):
                    each: Any = spec.rule.passes[passes[spec.rule]]
                    if isinstance(found := spec.for_pass(passes[spec.rule]), ReduceSpec):
                        yield from [self.backend.reduce(self.tables, found, span)] if domain == Extent.ELEMENT else ()
                    elif each.domain == domain and not isinstance(each, AxisPass):
                        yield self.backend.update(self._tables[domain], found, span)
        summing = {rule: index for rule, index in passes.items() if isinstance(rule.passes[index], AxisPass)}
        chosen = [(spec, rows) for (spec, number), rows in self._members if batch in (None, number)]
        key = tuple(sorted((row, summing[spec.rule]) for spec, rows in chosen if spec.rule in summing for row in rows))
        if self._axes and key:
            if key not in self._axis_sums:  # a CUDA graph's queue must find them there
                self._axis_sums[key] = self._axes.sums(key)
            yield from self._axes.launches(self._axis_sums[key], self._tables)

    def rows_with(self, addresses: Mapping[int, np.ndarray]) -> np.ndarray:
        """The content of `Tables.rows`, given the address columns that may change."""
        rows = self._fixed_rows.copy()
        for column, values in addresses.items():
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


def _fill_rules_columns(row: np.ndarray, entry: Entry, joint: Joint | None) -> None:
    rule = entry.update.rule
    row[list(entry.state)] = list(entry.state.values())
    for column, scalar in enumerate(rule.scalars, rule.scalar_column):
        if joint and scalar.kind != "slot":
            row[column] = joint.address(scalar, entry.device, entry.position)
    if entry.facts:
        row[rule.fact_column : rule.axis_column] = np.array(entry.facts, np.float64).view(np.int64)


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
