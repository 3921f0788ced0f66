"""The record of the steps so far: the last norm, the skips, and which tensors caused them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from mpt.engine import transfer
from mpt.kernels import eager
from mpt.kernels.tables import Status

_POLL_INTERVAL = 8  # steps between two copies of a GPU's status to the host


class StepStatus:
    """Holds `Tables.status` and `Tables.norm` for each device. Every device holds the same verdict, so read the
    first; but each knows only which of its own tensors were at fault."""

    def __init__(self, counts: dict[torch.device, torch.Tensor], norms: dict[torch.device, torch.Tensor]) -> None:
        self.counts, self.norms = counts, norms
        self.has_norm, self.alarms_seen = False, 0
        self._polls = 0
        self._arriving: list[Callable[[], torch.Tensor | None]] = []

    def moved_to(self, devices: Sequence[torch.device], positions: int) -> "StepStatus":
        """This record, with room for so many tensors on these devices: itself if it has that, else a copy."""
        size = max([Status.BLAME + positions, *map(len, self.counts.values())])
        if list(self.counts) == list(devices) and len(_first(self.counts)) == size:
            return self
        moved = StepStatus(
            {device: transfer.to_device(np.zeros(size, np.int64), device) for device in devices},
            {device: transfer.to_device(np.zeros((), np.float32), device) for device in devices},
        )
        moved.has_norm, moved.alarms_seen = self.has_norm, self.alarms_seen
        if self.counts:
            old = self._merged()
            for device in devices:
                moved.counts[device][: len(old)] = old
                moved.norms[device].copy_(_first(self.norms))
        return moved

    @property
    def positions(self) -> int:
        return len(_first(self.counts)) - Status.BLAME

    def as_data(self) -> dict[str, Any]:
        """For pickles."""
        tensors = {"counts": list(self.counts.values()), "norms": list(self.norms.values())}
        return {**tensors, "has_norm": self.has_norm, "alarms_seen": self.alarms_seen}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "StepStatus":
        """Clones the tensors, so that a shallow copy or another process does not share them."""
        status = cls(*({tensor.device: tensor.clone() for tensor in data[key]} for key in ("counts", "norms")))
        status.has_norm, status.alarms_seen = data["has_norm"], data["alarms_seen"]
        return status

    def _merged(self) -> torch.Tensor:
        return _merge(list(self.counts.values()))

    def record(self, norm: torch.Tensor, skip: torch.Tensor, positions: torch.Tensor, faulty: torch.Tensor) -> None:
        """Records a step that was not decided by a single launch. `faulty` has a bool for each of the `positions`."""
        for device, counts in self.counts.items():
            counts[: Status.BLAME] = torch.stack(eager.tally(skip.to(device), skip.to(device), counts))
            blame, at = counts[Status.BLAME :], positions.to(device)
            blame.index_copy_(0, at, torch.where(faulty.to(device), counts[Status.SKIPS], blame[at]))
            self.norms[device].copy_(norm)

    @property
    def live_norm(self) -> torch.Tensor:
        return _first(self.norms)

    def last_norm(self) -> torch.Tensor:
        return self.live_norm.clone()

    @functools.cached_property
    def live_skipped(self) -> torch.Tensor:
        """A 0-dim bool view, which the next step overwrites."""
        return self._flag(Status.SKIPPED)

    @functools.cached_property
    def live_nonfinite(self) -> torch.Tensor:
        """Like `live_skipped`, for whether the last step overflowed."""
        return self._flag(Status.NONFINITE)

    def _flag(self, which: int) -> torch.Tensor:
        return _first(self.counts)[which : which + 1].view(torch.bool)[0]  # the low byte of a 0 or a 1

    def skipped(self) -> torch.Tensor:
        return self.live_skipped.clone()

    def wrote_nonfinite(self) -> torch.Tensor:
        return self.live_nonfinite.clone() if len(self.counts) == 1 else self._merged()[Status.NONFINITE].bool()

    def skips(self) -> int:
        return int(_first(self.counts)[Status.SKIPS]) if self.counts else 0

    def at_fault(self) -> list[int]:
        """The position of each tensor that caused the last skip."""
        return _at_fault(self._merged()) if self.counts else []

    def new_alarm(self) -> list[int] | None:
        """The tensors at fault, once for each long run of skips. It never syncs, so on a GPU it reports late."""
        counts = self._poll()
        if counts is None or (alarms := counts[0].numpy().item(Status.ALARMS)) <= self.alarms_seen:
            return None
        self.alarms_seen = alarms
        return _at_fault(_merge(counts))

    def _poll(self) -> list[torch.Tensor] | None:
        if all(device.type == "cpu" for device in self.counts):
            return list(self.counts.values())
        self._polls += 1
        if self._arriving:
            arrived = [counts for get in self._arriving if (counts := get()) is not None]
            if len(arrived) == len(self._arriving):
                self._arriving = []
                return arrived
        elif self._polls % _POLL_INTERVAL == 0:
            self._arriving = [transfer.fetch(c) if c.is_cuda else c.clone().detach for c in self.counts.values()]
        return None


def _first(tensors: dict[torch.device, torch.Tensor]) -> torch.Tensor:
    return next(iter(tensors.values()))


def _merge(counts: list[torch.Tensor]) -> torch.Tensor:
    merged = counts[0]
    for other in counts[1:]:
        merged = torch.maximum(merged, other.to(merged.device))
    return merged


def _at_fault(counts: torch.Tensor) -> list[int]:
    values = counts.tolist()
    return [index for index, skip in enumerate(values[Status.BLAME :]) if skip and skip == values[Status.SKIPS]]
