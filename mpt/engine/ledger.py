"""What the steps so far have come to: the last norm, the skips, and which tensors caused them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mpt.engine import transfer
from mpt.kernels.layout import ALARMS, BLAME, NONFINITE, SKIPPED, SKIPS

_POLL_INTERVAL = 8  # steps between two looks at a GPU's status


class Ledger:
    """Holds `Table.status` and `Table.norm` for each device. All devices decide alike; the first one speaks."""

    def __init__(self) -> None:
        self.status: dict[torch.device, torch.Tensor] = {}
        self.norm: dict[torch.device, torch.Tensor] = {}
        self._alarms_seen = self._polls = 0
        self._arriving: list[Callable[[], torch.Tensor | None]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_arriving": []}

    def open(self, devices: Sequence[torch.device], entries: int) -> None:
        """Makes room for `entries` tensors on these devices, and carries the record over."""
        if list(self.status) == list(devices) and len(self._first(self.status)) >= BLAME + entries:
            return
        old = _merge(list(self.status.values())) if self.status else None
        size = max(BLAME + entries, 0 if old is None else len(old))
        self.status = {device: torch.zeros(size, dtype=torch.int64, device=device) for device in devices}
        norm = self._first(self.norm) if self.norm else None
        self.norm = {
            device: torch.zeros((), dtype=torch.float32, device=device) if norm is None else norm.to(device, copy=True)
            for device in devices
        }
        if old is not None:
            for status in self.status.values():
                status[: len(old)] = old

    @staticmethod
    def _first(tensors: dict[torch.device, torch.Tensor]) -> torch.Tensor:
        return next(iter(tensors.values()))

    def last_norm(self) -> torch.Tensor:
        return self._first(self.norm).clone()

    def skipped(self) -> torch.Tensor:
        return self._first(self.status)[SKIPPED] != 0

    def wrote_nonfinite(self) -> torch.Tensor:
        return _merge(list(self.status.values()))[NONFINITE] != 0

    def skips(self) -> int:
        return int(self._first(self.status)[SKIPS]) if self.status else 0

    def at_fault(self) -> list[int]:
        """The INDEX of each tensor that caused the last skip."""
        return _at_fault(_merge(list(self.status.values()))) if self.status else []

    def new_alarm(self) -> list[int] | None:
        """Once for each long run of skips: the tensors at fault. It never waits, so on a GPU it comes late."""
        statuses = self._poll()
        if statuses is None or (alarms := int(statuses[0].numpy()[ALARMS])) <= self._alarms_seen:
            return None
        self._alarms_seen = alarms
        return _at_fault(_merge(statuses))

    def _poll(self) -> list[torch.Tensor] | None:
        if all(device.type == "cpu" for device in self.status):
            return list(self.status.values())
        self._polls += 1
        if self._arriving:
            arrived = [status for get in self._arriving if (status := get()) is not None]
            if len(arrived) == len(self._arriving):
                self._arriving = []
                return arrived
        elif self._polls % _POLL_INTERVAL == 0:
            self._arriving = [transfer.fetch(s) if s.is_cuda else s.clone().detach for s in self.status.values()]
        return None


def _merge(statuses: list[torch.Tensor]) -> torch.Tensor:
    merged = statuses[0]
    for status in statuses[1:]:
        merged = torch.maximum(merged, status.to(merged.device))
    return merged


def _at_fault(status: torch.Tensor) -> list[int]:
    values = status.tolist()
    return [index for index, skip in enumerate(values[BLAME:]) if skip and skip == values[SKIPS]]
