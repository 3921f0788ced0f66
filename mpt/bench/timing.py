"""Times several things in turn, so that whatever slows the machine slows them all."""

from __future__ import annotations

import functools
import gc
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from tqdm import tqdm

Key = TypeVar("Key")

_WARM_UP_ROUNDS = 2
# About 20 ms of a GPU's clock: several times what the host needs to queue a step of some hundred tensors.
_HEAD_START_CYCLES = 2**25
# Several times any GPU's L2, and the size of the cache behind it on an MI300.
_EVICTION_BYTES = 2**28


@dataclass(frozen=True)
class Trial:
    """`run` is timed. `prepare` comes directly before it and is not."""

    prepare: Callable[[], object]
    run: Callable[[], object]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@functools.cache
def _eviction_buffer(device: torch.device) -> torch.Tensor:
    return torch.zeros(_EVICTION_BYTES // 4, device=device)


def evict(device: torch.device) -> None:
    """Empties a GPU's L2 by reading. Writing would leave dirty lines for the timed call to write back."""
    if device.type == "cuda":
        _eviction_buffer(device).sum()


def seconds(run: Callable[[], object], device: torch.device, *, ahead: bool = False) -> float:
    """The time of one call. A GPU starts idle, so the host's time up to the first launch counts too.

    With `ahead`, the GPU is still busy while the call is queued, as in a training loop. Then the host's time
    counts only beyond that head start, or after the call has waited for the device.
    """
    if device.type != "cuda":
        began = time.perf_counter()
        run()
        return time.perf_counter() - began
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(device):
        synchronize(device)
        if ahead:
            torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        run()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def interleave(trials: Mapping[Key, Trial], device: torch.device, repeats: int, label: str) -> dict[Key, list[float]]:
    """`repeats` samples of each trial, one in each round. Each round starts one trial further on."""
    keys = list(trials)
    samples: dict[Key, list[float]] = {key: [] for key in keys}
    collecting = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        for index in tqdm(range(-_WARM_UP_ROUNDS, repeats), label, unit="round", leave=False, disable=None):
            first = index % len(keys)
            for key in keys[first:] + keys[:first]:
                trials[key].prepare()
                evict(device)
                elapsed = seconds(trials[key].run, device, ahead=True)
                if index >= 0:
                    samples[key].append(elapsed)
    finally:
        if collecting:
            gc.enable()
    return samples
