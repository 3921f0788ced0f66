"""Times several things in turn, so that whatever slows the machine slows them all."""

import functools
import gc
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from tqdm import tqdm

from mpt.kernels import clock
from mpt.kernels.clock import Key, seconds, synchronize

__all__ = ["Trial", "evict", "interleave", "seconds", "synchronize"]


@dataclass(frozen=True)
class Trial:
    """`run` is timed. `prepare` comes directly before it and is not."""

    prepare: Callable[[], object]
    run: Callable[[], object]
    bytes_moved: int | None = None
    held: Callable[[], Iterable[torch.Tensor]] | None = None  # the tensors that count towards its peak memory

    def once(self) -> None:
        self.prepare()
        self.run()


_evictor = functools.cache(clock.evictor)


def evict(device: torch.device) -> None:
    """Empties a GPU's caches, with a buffer that is kept for the next call."""
    _evictor(device)()


def interleave(trials: Mapping[Key, Trial], device: torch.device, repeats: int, label: str) -> dict[Key, list[float]]:
    """`repeats` samples of each trial, one in each round."""

    def sample(key: Key) -> float:
        trials[key].prepare()
        evict(device)
        return seconds(trials[key].run, device, ahead=True)

    collecting = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        rounds = tqdm(clock.rounds(repeats), label, unit="round", leave=False, disable=None)
        return clock.in_turn(list(trials), sample, rounds)
    finally:
        if collecting:
            gc.enable()
