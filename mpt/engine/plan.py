"""The driver: from a list of entries to kernel tables, one set for each device, and the launches that run on them."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from mpt.engine import transfer
from mpt.engine.admission import DeviceScalar
from mpt.engine.buffers import Scratch
from mpt.engine.device_table import DeviceTable, Round
from mpt.engine.distributed.ranks import Ranks, Totals
from mpt.engine.entries import Entry
from mpt.engine.joint import Joint
from mpt.engine.matrices import Batches
from mpt.engine.settings import Settings, encode, group_offsets
from mpt.engine.status import StepStatus
from mpt.kernels.launches import HOST, Launch, Queue
from mpt.kernels.specs import MatrixPass, Norm, NormSpec, ReducePass, Rule, TotalPass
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
        variants: Mapping[int, tuple[int, Rule]] = {},
        scratch: Scratch | None = None,
    ) -> None:
        """`rules` has one for each group. `variants` has the group and the rule of each of the `ranks.tensors` that may
        get a gradient. `home` is where the verdict is reached if there are no entries.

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
            # Not by the entries' rules, so that every rank makes the same collectives.
            possible = list(dict.fromkeys([*enumerate(rules), *variants.values()]))
            self._rules = list(dict.fromkeys(rule for _, rule in possible))
            self._sharded_rules = {rule for position, (_, rule) in variants.items() if ranks.tensors[position].shard}
            sums = max(rule.sums for rule in self._rules)
            self._reductions = Totals(ranks, sums, self.devices[0]) if sums else None
            sharing = [(group, rule) for group, rule in possible if rule.total_passes or rule.of_globals]
            self.joint = Joint(sharing, entries, self.devices, ranks.shard_group) if sharing else None
            shared = self.status, self._reductions, self.joint, {} if scratch is None else scratch
            self.parts = [
                DeviceTable(device, [entries[k] for k in indices], rules, offsets, *shared)
                for device, indices in members.items()
            ]
            if self.joint:
                self.joint.attach(self.parts[0].tables, offsets)
            self._joins = self.spans_ranks or len(self.parts) > 1
            self.totals = Totals(ranks, Partial.COUNT, self.devices[0]) if self._joins or skips_rows else None
            if self.totals:
                assert not skips_rows or all(position == slot for position, slot in self.totals.slots.items())
                self._results = [self.totals.result.to(device) for device in self.devices]
            if slots := self.totals or self._reductions:  # which have the same
                self._segments = [part.segments(slots) for part in self.parts]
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
            part.backend.tune(part.tables, [*_measures(part, stages), *part.walks(stages.update)], capturing)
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
            yield from self._decided(stages, totals)
        elif stages.update:
            yield from self._updates(None)

    def _decided(self, stages: Stages, totals: Sequence[torch.Tensor]) -> Iterator[Launch]:
        """The verdict, the rules' passes and the updates. Totals divide the passes into phases.

        From its first matrix pass on, a batch goes through the rest of a phase before the next takes the scratch.
        Running out of memory must change nothing. So the workspace is claimed first, and the largest batch's matrix
        function runs before anything is written.
        """
        joint, batches = self.joint, self._batches
        phases = {phase: _rounds(self._rules, phase) for phase in range(-joint.phases if joint else -1, 0)}
        # Each decide works from the old step counts, so the last one advances them.
        left = (
            math.inf if batches else len(phases) + sum(_reduces(each) for rounds in phases.values() for each in rounds)
        )

        def decide(totals: Sequence[torch.Tensor] = ()) -> Iterator[Launch]:
            nonlocal left
            left -= 1
            return self._decisions(stages, left == 0, totals)

        def make(batch: int | None, passes: Round) -> Iterator[Launch]:
            yield from (launch for part in self.parts for launch in part.pass_launches(batch, passes))
            for rule, index in passes.items():
                if isinstance(matrix_pass := rule.passes[index], MatrixPass):
                    yield _on_host(partial(batches.apply, batch, matrix_pass))  # type: ignore[union-attr, arg-type]
            if _reduces(passes):
                yield from self._rule_sums(batch, passes)
                yield from decide()

        yield from joint.begin() if joint else ()
        yield from decide(totals)
        yield from [_on_host(batches.claim_workspace)] if batches else ()
        for phase, rounds in phases.items():
            if joint and phase > -joint.phases:
                yield from joint.add_up()
                yield from decide()
            for passes in rounds:
                yield from make(None, passes)
            for number, rule in enumerate(batches.rules if batches else ()):
                for index in _phase(rule, phase):
                    yield from make(number, {rule: index}) if index >= rule.first_matrix_pass else ()
                if phase == -1:
                    yield from self._updates(number)
        if stages.update:
            yield from self._updates(None)
        if batches:
            yield _on_host(batches.free_workspace)
            yield from self._decisions(stages, counts=True)
        yield from joint.end() if joint else ()

    def _updates(self, batch: int | None) -> Iterator[Launch]:
        for part in self.parts:
            yield from part.update_launches(batch)

    def _decisions(self, stages: Stages, counts: bool, totals: Sequence[torch.Tensor] = ()) -> Iterator[Launch]:
        """With `totals`, one for each device, they reach the verdict first. Later ones only renew coefficients."""
        for index, part in enumerate(self.parts):
            by_row = self._results[index] if self._skips_rows and stages.measure else part.tables.partials[:0]
            for number, rule in enumerate(part.rules):
                if totals or counts or rule.sums or rule.scalars:
                    total = totals[index] if totals and not number else None
                    yield part.backend.decide(part.tables, rule, number, total, counts, by_row)

    def _rule_sums(self, batch: int | None, passes: Round) -> Iterator[Launch]:
        """Leaves the rules' sums up to these passes, over whole tensors, in each device's `Tables.sums`."""
        # Plain tensors may exist on this rank alone, so their passes make no collective, and keep the shards' sums.
        spans_shards = _reduces({rule: index for rule, index in passes.items() if rule in self._sharded_rules})
        spans_shards = spans_shards and (batch is None or self._batches.is_sharded(batch))  # type: ignore[union-attr]
        is_local = bool(self._sharded_rules) and not spans_shards
        for part, segments in zip(self.parts, self._segments, strict=True):
            sums, faults = torch.empty_like(part.rule_sums) if is_local else part.rule_sums
            yield part.backend.sum_segments(part.tables.reduced, segments, sums, faults)
            if is_local:
                is_plain = self._reductions.is_plain.to(part.device)  # type: ignore[union-attr]
                yield _on_host(partial(torch.where, is_plain, sums, part.tables.sums, out=part.tables.sums))
        if spans_shards:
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


def _phase(rule: Rule, number: int) -> range:
    """The indices of its passes between two totals. Phases are counted from the end, so -1 is the last."""
    ends = [-1, *(k for k, each in enumerate(rule.passes) if isinstance(each, TotalPass)), len(rule.passes)]
    return range(ends[number - 1] + 1, ends[number]) if -number < len(ends) else range(0)


def _rounds(rules: Collection[Rule], phase: int) -> list[Round]:
    """The passes of a phase that can cover all parameters at once. The rules' last ones, mostly sums, share a round."""
    indices = {rule: [k for k in _phase(rule, phase) if k < rule.first_matrix_pass] for rule in rules}
    count = max(map(len, indices.values()))
    return [{rule: each[k] for rule, each in indices.items() if -k <= len(each)} for k in range(-count, 0)]


def _reduces(passes: Round) -> bool:
    return any(isinstance(rule.passes[index], ReducePass) for rule, index in passes.items())


def _measures(part: DeviceTable, stages: Stages) -> list[tuple[NormSpec, Span]]:
    return [(spec, span) for spec, span in part.measures if stages.measure or spec.kind == Norm.UNITS]
