"""Moves small tables to and from a GPU without waiting for it."""

from collections.abc import Callable

import numpy as np
import torch


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def send(host: np.ndarray, target: torch.Tensor) -> object:
    """Queues a copy of `host` as it is now. Returns the staging buffer, which a captured graph reads again."""
    if target.is_cpu:  # not through torch, whose threads hang in a forked child
        target.numpy()[...] = host
        return None
    # A new pinned block each time: torch hands one out again only after its copy has run.
    with torch.cuda.device(target.device):  # or pinning would create a context on the current one
        staged = torch.from_numpy(host).pin_memory()
    target.copy_(staged, non_blocking=True)
    return staged


def to_device(host: np.ndarray, device: torch.device) -> torch.Tensor:
    target = torch.empty_like(torch.from_numpy(host), device=device)
    send(host, target)
    return target


class Mirror:
    """A table on a device, sent again only when its content has changed. Arrays that it is given must not change."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.empty(shape, dtype=dtype, device=device)
        self._sent: np.ndarray | None = None
        self._captured: list[object] = []

    def send(self, host: np.ndarray, capturing: bool) -> None:
        # A CUDA graph repeats its copy on every replay, so after a capture the content on the device is unknown.
        if capturing:
            self._captured.append(send(host, self.tensor))
        elif self._captured:
            send(host, self.tensor)
        elif host is not self._sent:
            sent, self._sent = self._sent, None  # unknown, if this call is interrupted
            if sent is None or host.tobytes() != sent.tobytes():
                send(host, self.tensor)
            self._sent = host


def fetch(source: torch.Tensor) -> Callable[[], torch.Tensor | None]:
    """Queues a copy to the host. The returned function gives it, or None while it has not arrived."""
    with torch.cuda.device(source.device):
        target = torch.empty_like(source, device="cpu", pin_memory=True).copy_(source, non_blocking=True)
        arrived = torch.cuda.current_stream().record_event()
    return lambda: target if arrived.query() else None
