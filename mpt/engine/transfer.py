"""Moves small tables to and from a GPU without waiting for it."""

from collections.abc import Callable

import numpy as np
import torch


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def send(host: np.ndarray, target: torch.Tensor) -> torch.Tensor:
    """Queues a copy of `host` as it is now. Returns the staging buffer, which a captured graph reads again."""
    staged = torch.from_numpy(host)
    if target.is_cuda:
        # A new pinned block each time: torch hands one out again only after its copy has run.
        with torch.cuda.device(target.device):  # or pinning would create a context on the current one
            staged = staged.pin_memory()
    target.copy_(staged, non_blocking=True)
    return staged


def to_device(host: np.ndarray, device: torch.device) -> torch.Tensor:
    target = torch.empty_like(torch.from_numpy(host), device=device)
    send(host, target)
    return target


class Mirror:
    """A host array and its copy on a device, sent again only when it has changed."""

    def __init__(self, host: np.ndarray, device: torch.device) -> None:
        self.host = host
        self.tensor = torch.empty_like(torch.from_numpy(host), device=device)
        self._sent: bytes | None = None
        self._captured: list[torch.Tensor] = []

    def send(self, capturing: bool) -> None:
        content = self.host.tobytes()
        # A graph carries its own copy and repeats it on every replay, so from then on the device's is unknown.
        if capturing or self._captured or content != self._sent:
            staged = send(self.host, self.tensor)
            self._sent = content
            if capturing:
                self._captured.append(staged)


def fetch(source: torch.Tensor) -> Callable[[], torch.Tensor | None]:
    """Queues a copy to the host. The returned function gives it, or None while it has not arrived."""
    with torch.cuda.device(source.device):
        target = torch.empty_like(source, device="cpu", pin_memory=True).copy_(source, non_blocking=True)
        arrived = torch.cuda.current_stream().record_event()
    return lambda: target if arrived.query() else None
