"""The driver: from a list of entries to kernel tables, one set for each device, and the launches that run on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from mpt.engine import transfer
from mpt.engine.admission import DeviceScalar
from mpt.engine.device_table import DeviceTable, Entry
from mpt.engine.distributed.ranks import Ranks, Totals
from mpt.engine.matrices import Batches
from mpt.engine.settings import Settings, encode, group_offsets
from mpt.engine.status import StepStatus
from mpt.kernels.launches import HOST, Launch, Queue
from mpt.kernels.specs import MatrixPass, Norm, NormSpec, PassSpec, Rule
from mpt.kernels.tables import Partial, Span

Rows = tuple[np.ndarray, ...]  # the content of `Tables.rows`, for each device


class Stages(NamedTuple):
    """Which a call runs. Units are measured in any case, since their factors come from that."""

    measure: bool = True
    decide: bool = True
    update: bool = True


def _on_host(call: Callable[[], object]) -> Launch:
    return Launch(HOST, (call,))


class Plan:
    """It holds no tensor of a user's, but for the last call's scalars."""

    def __init__(
        self,
        entries: Sequence[Entry],
        rules: Sequence[Rule],
        ranks: Ranks,
        status: StepStatus,
        home: torch.device,
        batches: Batches | None = None,
        skips_rows: bool = False,
    ) -> None:
        """`rules` has one for each group. `home` is where the verdict is reached if there are no entries.

        With `skips_rows`, a call that measures leaves out each entry whose own norm is not finite.
        """
        self._batches, self._skips_rows = batches, skips_rows
        members: dict[torch.device, list[int]] = {} if entries else {home: []}
        for index, entry in enumerate(entries):
            members.setdefault(entry.device, []).append(index)
        self.entries, self.devices = entries, list(members)
        self.on_gpu = any(device.type == "cuda" for device in self.devices)
        self.members = [np.array(indices, np.int64) for indices in members.values()]
        self._hypers = [rule.hypers for rule in rules]
        offsets = group_offsets(self._hypers)
        self.spans_ranks = ranks.shard_group is not None or any(each.shard for each in ranks.tensors.values())
        with torch.inference_mode(False):
            self.status = status.moved_to(self.devices, max((entry.position + 1 for entry in entries), default=0))
            # By the groups' rules and not the entries', so that every rank makes the same collectives.
            self._levels, sums = max(rule.first_matrix_pass for rule in rules), max(rule.sums for rule in rules)
            self._reductions = Totals(ranks, sums, self.devices[0]) if sums else None
            self.parts = [
                DeviceTable(device, [entries[k] for k in indices], rules, offsets, self.status, self._reductions)
                for device, indices in members.items()
            ]
            self._joins = self.spans_ranks or len(self.parts) > 1
            self.totals = Totals(ranks, Partial.COUNT, self.devices[0]) if self._joins or skips_rows else None
            if self.totals:
                assert not skips_rows or all(position == slot for position, slot in self.totals.slots.items())
                self._results = [self.totals.result.to(device) for device in self.devices]
            if slots := self.totals or self._reductions:  # which have the same
                self._segments = [part.segments(slots) for part in self.parts]
        self._has_shards = any(each.shard for each in ranks.tensors.values())
        self._queues: dict[tuple[object, ...], Queue] = {}
        self._settings = Settings()
        self._encoded: tuple[Settings | None, list[tuple[np.ndarray, np.ndarray | None, object]]] = None, []

    def is_capturing(self) -> bool:
        for device in self.devices:  # noqa: SIM110  (twice as fast)
            if transfer.is_capturing(device):
                return True
        return False

    def launch_context(self) -> list[object]:
        return [part.backend.launch_context(part.device) for part in self.parts]

    def rows(self, addresses: Mapping[int, np.ndarray]) -> Rows:
        """From address columns with a value for each entry."""
        if len(self.parts) == 1:
            return (self.parts[0].rows_with(addresses),)
        by_device = ({column: values[members] for column, values in addresses.items()} for members in self.members)
        return tuple(map(DeviceTable.rows_with, self.parts, by_device))

    def prepare(self, rows: Rows, settings: Settings, stages: Stages) -> Queue:
        """Compiles what is missing, and sends what has changed to the devices. The queue does all the rest."""
        capturing = self.is_capturing()
        if capturing and len(self.parts) > 1:
            raise RuntimeError("a CUDA graph cannot capture work on several devices; capture one call for each")
        shares_overflow = self.spans_ranks and isinstance(settings.step.overflow, DeviceScalar)
        key = (stages, shares_overflow, *self.launch_context())
        if (queue := self._queues.get(key)) is None:
            with torch.inference_mode(False):
                queue = self._queues[key] = Queue(list(self._launches(stages, shares_overflow, capturing)))
        if settings != self._encoded[0]:
            self._encoded = settings, [self._encode(part, settings, stages, capturing) for part in self.parts]
        for part, part_rows, (table, coefs, _) in zip(self.parts, rows, self._encoded[1], strict=True):
            part.rows.send(part_rows, capturing)
            part.settings.send(table, capturing)
            if coefs is not None:
                part.coefs.send(coefs, capturing)
        self._settings = settings
        return queue

    def _encode(
        self, part: DeviceTable, settings: Settings, stages: Stages, capturing: bool
    ) -> tuple[np.ndarray, np.ndarray | None, object]:
        """The table of settings; the coefficients, if no launch writes them; and the scalars to keep alive."""
        if [len(group.hypers) for group in settings.groups] != self._hypers:
            raise ValueError("the settings do not have the hyperparameters that the rules take")
        table, live = encode(settings, part.device, capturing)
        presets = stages.update and not stages.decide
        return table, part.neutral_coefs(settings.groups[0].clip_value) if presets else None, live

    def _launches(self, stages: Stages, shares_overflow: bool, capturing: bool) -> Iterator[Launch]:
        for part in self.parts:
            passes: list[tuple[PassSpec, Span]] = [*_measures(part, stages), *(part.updates if stages.update else ())]
            passes += [(spec.for_pass(k), span) for spec, span in part.updates for k in range(len(spec.rule.passes))]
            part.backend.tune(part.tables, passes, capturing)
        if fused := self._fused_clips(stages):
            yield from fused
            return
        for part in self.parts:
            if part.units.has_long:
                yield _on_host(part.tables.pieces.zero_)
            yield from (part.backend.measure(part.tables, *each) for each in _measures(part, stages))
            if part.units.has_long:
                yield _on_host(partial(self._finish_units, part))
        if stages.decide:
            totals = [part.tables.partials[: None if stages.measure else 0] for part in self.parts]
            if self.totals and (shares_overflow or stages.measure):
                totals = self._results
                yield from self._joint_totals(self.totals, stages)
            # Each decide works from the old step counts, so the last one advances them.
            yield from self._decisions(stages, not self._levels and not self._batches, totals)
            for level in range(self._levels):
                yield from self._reduce_pass(None, level)
                yield from self._decisions(stages, level + 1 == self._levels and not self._batches)
        if self._batches:
            yield from self._batch_by_batch(self._batches, stages)
        if stages.update:
            yield from self._updates(None)
        if self._batches:
            yield from self._decisions(stages, counts=True)

    def _batch_by_batch(self, batches: Batches, stages: Stages) -> Iterator[Launch]:
        """From its first matrix pass on, a batch goes through the rest of its rule before the next takes the scratch.

        Running out of memory must change nothing. So the workspace is claimed first, and the largest batch's matrix
        function runs before anything is written.
        """
        yield _on_host(batches.claim_workspace)
        for number, rule in enumerate(batches.rules):
            for index in range(rule.first_matrix_pass, len(rule.passes)):
                if isinstance(matrix_pass := rule.passes[index], MatrixPass):
                    for part in self.parts:
                        yield from (part.backend.update(part.tables, *each) for each in part.passes_of(number, index))
                    yield _on_host(partial(batches.apply, number, matrix_pass))
                else:
                    yield from self._reduce_pass(number, index)
                    yield from self._decisions(stages, counts=False)
            yield from self._updates(number)
        yield _on_host(batches.free_workspace)

    def _updates(self, batch: int | None) -> Iterator[Launch]:
        for part in self.parts:
            yield from (part.backend.update(part.tables, *each) for each in part.updates_of(batch))

    def _decisions(self, stages: Stages, counts: bool, totals: Sequence[torch.Tensor] = ()) -> Iterator[Launch]:
        """With `totals`, one for each device, they reach the verdict first. Later ones only renew coefficients."""
        for index, part in enumerate(self.parts):
            by_row = self._results[index] if self._skips_rows and stages.measure else part.tables.partials[:0]
            for number, rule in enumerate(part.rules):
                if totals or counts or rule.sums:
                    total = totals[index] if totals and not number else None
                    yield part.backend.decide(part.tables, rule, number, total, counts, by_row)

    def _reduce_pass(self, batch: int | None, index: int) -> Iterator[Launch]:
        """Leaves the rules' sums up to this pass, over whole tensors, in each device's `Tables.sums`."""
        # A batch of plain tensors may exist on this rank alone, so it makes no collective, and keeps the shards' sums.
        is_local = self._has_shards and batch is not None and not self._batches.is_sharded(batch)  # type: ignore[union-attr]
        for part, segments in zip(self.parts, self._segments, strict=True):
            yield from (part.backend.reduce(part.tables, *each) for each in part.passes_of(batch, index))
            sums, faults = torch.empty_like(part.rule_sums) if is_local else part.rule_sums
            yield part.backend.sum_segments(part.tables.reduced, segments, sums, faults)
            if is_local:
                is_plain = self._reductions.is_plain.to(part.device)  # type: ignore[union-attr]
                yield _on_host(partial(torch.where, is_plain, sums, part.tables.sums, out=part.tables.sums))
        if self._has_shards and not is_local:
            yield _on_host(self._reduce_shards)

    def _reduce_shards(self) -> None:
        assert self._reductions
        joint = self._reductions.sums
        for part in self.parts[1:]:
            joint += part.tables.sums.to(joint.device)
        self._reductions.reduce_shards()
        for part in self.parts[1:]:
            part.tables.sums.copy_(joint)

    def _fused_clips(self, stages: Stages) -> list[Launch]:
        """Measuring and updating units in one pass, where the back end and the units allow it."""
        clips = [getattr(part.backend, "clip_units", None) for part in self.parts]
        if stages != (True, False, True) or not all(clips) or any(part.units.has_long for part in self.parts):
            return []
        both = zip(self.parts, filter(None, clips), strict=True)
        return [clip(part.tables, *specs, span) for part, clip in both for specs, span in part.pairs]

    def _finish_units(self, part: DeviceTable) -> None:
        scale = self._settings.step.scale
        part.units.finish(part.tables, scale.tensor if isinstance(scale, DeviceScalar) else scale)

    def _joint_totals(self, joint: Totals, stages: Stages) -> Iterator[Launch]:
        """Fills each device's `_results` with rows that add up to the sums over all devices and ranks."""
        others: list[torch.Tensor] = []
        for part, segments in zip(self.parts, self._segments, strict=True):
            if not stages.measure:  # only an overflow is shared, and no stale sum must take the blame for it
                yield _on_host(part.tables.partials.zero_)
            found = joint.local if part is self.parts[0] else torch.empty_like(joint.local, device=part.device)
            if found is not joint.local:
                others.append(found)
            yield part.backend.sum_segments(part.tables.partials, segments, found[0], found[1])

        def reduce() -> None:
            for found in others:
                joint.local += found.to(joint.local.device)
            overflow = self._settings.step.overflow
            if self._skips_rows:
                joint.reduce_each()
            else:
                joint.reduce(overflow.tensor if self.spans_ranks and isinstance(overflow, DeviceScalar) else None)
            for total in self._results:
                if total is not joint.result:
                    total.copy_(joint.result)

        if self._joins:
            yield _on_host(reduce)

    def on_any_rank(self, flag: torch.Tensor) -> torch.Tensor:
        return self.totals.on_any_rank(flag) if self.totals and self.spans_ranks else flag


def _measures(part: DeviceTable, stages: Stages) -> list[tuple[NormSpec, Span]]:
    return [(spec, span) for spec, span in part.measures if stages.measure or spec.kind == Norm.UNITS]
