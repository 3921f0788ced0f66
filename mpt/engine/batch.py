"""A list of tensors as kernel tables, one for each device, and the three phases that run on them."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from mpt.engine import transfer
from mpt.engine.ledger import Ledger
from mpt.engine.settings import GroupSettings, StepSettings, write_settings
from mpt.kernels.backends import backend_for
from mpt.kernels.layout import (
    CHUNK,
    COEFS,
    COLUMNS,
    FIRST_CHUNK,
    GROUP,
    INDEX,
    NUMEL,
    SETTINGS,
    Span,
    Table,
    Variant,
)

Key = TypeVar("Key", bound=Hashable)


class Entry(NamedTuple):
    """What does not change about a tensor from step to step."""

    device: torch.device
    variant: Variant
    numel: int
    group: int
    position: int  # by which the ledger knows it


class _Part:
    """One device's entries. Rows keep the caller's order; chunks are sorted so that a variant is one launch."""

    def __init__(self, device: torch.device, entries: list[Entry], groups: int, ledger: Ledger) -> None:
        self.device, self.backend = device, backend_for(device)
        members: dict[Variant, list[int]] = {}
        for row, entry in enumerate(entries):
            members.setdefault(entry.variant, []).append(row)
        variants = sorted(members, key=lambda variant: (variant.grad, variant.name))
        order = np.array([row for variant in variants for row in members[variant]], np.int32)

        host = np.zeros((len(entries), COLUMNS), np.int64)
        host[:, NUMEL] = [entry.numel for entry in entries]
        host[:, GROUP] = [entry.group for entry in entries]
        host[:, INDEX] = [entry.position for entry in entries]
        chunks = -(-host[order, NUMEL] // CHUNK)
        host[order, FIRST_CHUNK] = np.cumsum(chunks) - chunks
        self.rows = transfer.Mirror(host, device)
        self.settings = transfer.Mirror(np.zeros((groups, 2 * SETTINGS), np.int64), device)
        self.live_settings: list[torch.Tensor] = []

        owners = np.repeat(order, chunks)
        self.table = Table(
            rows=self.rows.tensor,
            owners=transfer.to_device(owners, device),
            settings=self.settings.tensor,
            partials=torch.empty(len(owners), dtype=torch.float64, device=device),
            coefs=torch.zeros((len(entries), COEFS), dtype=torch.float32, device=device),
            status=ledger.status[device],
            norm=ledger.norm[device],
        )
        sizes = [host[members[variant], NUMEL] for variant in variants]
        self.updates = _spans(variants, sizes)
        self.measures = _spans([variant.grad for variant in variants], sizes)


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


class Batch:
    """Call `point` for the addresses, then `configure`, `measure` (if wanted), `decide` and `update`."""

    def __init__(self, entries: Sequence[Entry], groups: int, ledger: Ledger, home: torch.device) -> None:
        """`home` is where the decision is made if there are no entries."""
        members: dict[torch.device, list[int]] = {} if entries else {home: []}
        for index, entry in enumerate(entries):
            members.setdefault(entry.device, []).append(index)
        ledger.open(list(members), max((entry.position + 1 for entry in entries), default=0))
        self._parts = [_Part(device, [entries[i] for i in own], groups, ledger) for device, own in members.items()]
        self._members = [np.array(own, np.int64) for own in members.values()]
        self._measures: bool | None = None

    def is_capturing(self) -> bool:
        return any(transfer.is_capturing(part.device) for part in self._parts)

    def point(self, column: int, addresses: Sequence[int] | np.ndarray) -> None:
        """Sets an address column: one value for each entry."""
        values = np.asarray(addresses, np.int64)
        for part, members in zip(self._parts, self._members, strict=True):
            part.rows.host[:, column] = values[members]

    def configure(self, step: StepSettings, groups: Sequence[GroupSettings], measures: bool, capturing: bool) -> None:
        """Sends whatever has changed to the devices. `measures` says whether `measure` will be called."""
        if capturing and len(self._parts) > 1:
            raise RuntimeError("a CUDA graph cannot capture work on several devices; capture one call for each")
        for part in self._parts:
            if measures != self._measures:
                part.backend.warm_up(part.table, part.measures if measures else (), part.updates, capturing)
            part.live_settings = write_settings(part.settings.host, part.device, step, groups, capturing)
            part.settings.send(capturing)
            part.rows.send(capturing)
        self._measures = measures

    def measure(self) -> None:
        for part in self._parts:
            for dtype, span in part.measures:
                part.backend.measure(part.table, dtype, span)

    def decide(self, prepare: Callable[..., Any]) -> None:
        for part, totals in zip(self._parts, self._totals(), strict=True):
            part.backend.decide(part.table, prepare, totals)

    def _totals(self) -> list[torch.Tensor]:
        """For each device, the float64 values whose sum is the global sum of squares."""
        partials = [part.table.partials for part in self._parts]
        if not self._measures:
            return [own[:0] for own in partials]
        if len(partials) == 1:
            return partials
        total = torch.stack([own.sum().to(partials[0].device) for own in partials]).sum(0, keepdim=True)
        return [total.to(part.device) for part in self._parts]

    def update(self) -> None:
        for part in self._parts:
            for variant, span in part.updates:
                part.backend.update(part.table, variant, span)
