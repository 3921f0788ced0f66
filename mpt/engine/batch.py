"""A list of tensors as kernel tables, one for each device, and the three phases that run on them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mpt.engine import transfer
from mpt.engine.ledger import Ledger
from mpt.engine.part import Entry, Part
from mpt.engine.settings import GroupSettings, StepSettings, write_settings
from mpt.kernels.layout import CLIPPED, COEFS, LIMIT, RAW, UNITS, Gauge, Span


class Phases(NamedTuple):
    """Which passes a call makes. Units are measured in any case, since their factors come from that."""

    measures: bool = True
    updates: bool = True


class Batch:
    """Call `point` for the addresses and `configure`; then `measure`, `decide` (or `preset`) and `update`."""

    def __init__(self, entries: Sequence[Entry], groups: int, ledger: Ledger, home: torch.device) -> None:
        """`home` is where the decision is made if there are no entries."""
        members: dict[torch.device, list[int]] = {} if entries else {home: []}
        for index, entry in enumerate(entries):
            members.setdefault(entry.device, []).append(index)
        ledger.open(list(members), max((entry.position + 1 for entry in entries), default=0))
        self.devices = list(members)
        self._parts = [Part(device, [entries[i] for i in own], groups, ledger) for device, own in members.items()]
        self._members = [np.array(own, np.int64) for own in members.values()]
        self._phases: Phases | None = None
        self._preset_limit: float | None = None

    def is_capturing(self) -> bool:
        return any(map(transfer.is_capturing, self.devices))

    def point(self, column: int, addresses: Sequence[int] | np.ndarray) -> None:
        """Sets an address column: one value for each entry."""
        values = np.asarray(addresses, np.int64)
        for part, members in zip(self._parts, self._members, strict=True):
            part.rows.host[:, column] = values[members]

    def configure(self, step: StepSettings, groups: Sequence[GroupSettings], phases: Phases, capturing: bool) -> None:
        """Sends whatever has changed to the devices."""
        if capturing and len(self._parts) > 1:
            raise RuntimeError("a CUDA graph cannot capture work on several devices; capture one call for each")
        for part in self._parts:
            if phases != self._phases:
                updates = part.updates if phases.updates else ()
                part.backend.warm_up(part.table, _measures(part, phases.measures), updates, capturing)
            part.live_settings = write_settings(part.settings.host, part.device, step, groups, capturing)
            part.settings.send(capturing)
            part.rows.send(capturing)
        self._phases, self._measures, self._scale = phases, phases.measures, step.scale

    def measure(self) -> None:
        for part in self._parts:
            if part.units.has_long:
                part.table.pieces.zero_()
            for gauge, span in _measures(part, self._measures):
                part.backend.measure(part.table, gauge, span)
            if part.units.has_long:
                part.units.finish(part.table, self._scale)

    def decide(self, prepare: Callable[..., Any]) -> None:
        for part, totals in zip(self._parts, self._totals(), strict=True):
            part.backend.decide(part.table, prepare, totals)

    def _totals(self) -> list[torch.Tensor]:
        """For each device, the rows of RAW and CLIPPED whose sums are the global ones."""
        if not self._measures:
            return [part.table.partials[:0] for part in self._parts]
        if len(self._parts) == 1:
            return [self._parts[0].table.partials]
        total = torch.stack([self.sums(RAW).sum(), self.sums(CLIPPED).sum()])[None]
        return [total.to(device) for device in self.devices]

    def preset(self, limit: float) -> None:
        """Saves the launch of `decide` where nothing is to be decided: all is active, and only clamped."""
        if limit != self._preset_limit:
            for part in self._parts:
                coefs = np.ones((len(part.rows.host), COEFS), np.float32)
                with np.errstate(over="ignore"):
                    coefs[:, LIMIT] = limit
                transfer.send(coefs, part.table.coefs)
            self._preset_limit = limit

    def update(self) -> None:
        for part in self._parts:
            for variant, span in part.updates:
                part.backend.update(part.table, variant, span)

    # What `measure` found, on the first device

    def sums(self, column: int) -> torch.Tensor:
        """Each entry's sum of squares."""
        return self._gather([part.reduce_rows(part.table.partials[:, column], "sum") for part in self._parts])

    def norms(self, order: float) -> torch.Tensor:
        """Each entry's norm, in float64."""
        if order == 2:
            return self.sums(RAW).sqrt()
        return self._gather([_row_norms(part, order) for part in self._parts])

    def any_unit_clipped(self) -> torch.Tensor:
        return torch.stack([part.table.factors.min().to(self.devices[0]) for part in self._parts]).min() < 1

    def _gather(self, by_part: list[torch.Tensor]) -> torch.Tensor:
        if len(by_part) == 1:
            return by_part[0]
        places = transfer.to_device(np.argsort(np.concatenate(self._members)), self.devices[0])
        return torch.cat([values.to(self.devices[0]) for values in by_part])[places]


def _measures(part: Part, everything: bool) -> list[tuple[Gauge, Span]]:
    return [(gauge, span) for gauge, span in part.measures if everything or gauge.kind == UNITS]


def _root(peak: torch.Tensor, total: torch.Tensor, order: float) -> torch.Tensor:
    return torch.where(peak.isfinite() & (peak > 0), peak * total ** (1 / order), peak)


def _row_norms(part: Part, order: float) -> torch.Tensor:
    # Powers are taken relative to the peak, so that none overflows, whatever the order.
    peaks, sums = part.table.partials[:, RAW], part.table.partials[:, CLIPPED]
    top = part.reduce_rows(peaks, "max")
    shares = torch.where(peaks > 0, sums * (peaks / top[part.table.owners]) ** order, 0.0)
    return _root(top, part.reduce_rows(shares, "sum"), order)


def joint_norm(norms: torch.Tensor, order: float) -> torch.Tensor:
    """The norm of everything, from the norms of its parts."""
    top = norms.max() if len(norms) else norms.sum()
    return _root(top, ((norms / top) ** order).sum(), order)
