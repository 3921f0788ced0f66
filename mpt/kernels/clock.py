"""The method by which both the autotuner and `mpt bench` time calls: from a cold cache, by events, and in turn."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch

Key = TypeVar("Key")

# About 20 ms of a GPU's clock: several times what the host needs to queue a step of some hundred tensors.
_HEAD_START_CYCLES = 2**25
_LEAST_EVICTION_BYTES = 256 << 20

# AMD's Infinity Cache lies behind the L2, and torch does not report it. MiB, of each architecture's largest card.
_INFINITY_CACHE = {
    **{"gfx942": 256, "gfx950": 256},  # MI300 and MI350 series
    **{"gfx1030": 128, "gfx1031": 96, "gfx1032": 32, "gfx1034": 16},  # RDNA 2
    **{"gfx1100": 96, "gfx1101": 64, "gfx1102": 32, "gfx1151": 32},  # RDNA 3
    **{"gfx1200": 32, "gfx1201": 64},  # RDNA 4
}


def cache_bytes(device: torch.device) -> int:
    """The size of a GPU's last cache level."""
    properties = torch.cuda.get_device_properties(device)
    architecture = properties.gcnArchName.partition(":")[0] if torch.version.hip else ""  # "gfx942:sramecc+:xnack-"
    return max(properties.L2_cache_size, _INFINITY_CACHE.get(architecture, 0) << 20)


def eviction_bytes(device: torch.device) -> int:
    return max(_LEAST_EVICTION_BYTES, 2 * cache_bytes(device))


def evictor(device: torch.device) -> Callable[[], object]:
    """A call that empties a GPU's caches by reading a buffer, which lives as long as the call does.

    Writing would leave dirty lines for the timed call to write back, and so favour evict-first accesses.
    """
    if device.type != "cuda":
        return lambda: None
    return torch.zeros(eviction_bytes(device) // 4, dtype=torch.float32, device=device).sum


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds(
    run: Callable[[], object], device: torch.device, *, ahead: bool = False, cycles: int = _HEAD_START_CYCLES
) -> float:
    """The time of one call. A GPU starts idle, so the host's time up to the first launch counts too.

    With `ahead`, the GPU is still busy for `cycles` while the call is queued, as in a training loop. Then the host's
    time counts only beyond that head start, or after the call has waited for the device.
    """
    if device.type != "cuda":
        began = time.perf_counter()
        run()
        return time.perf_counter() - began
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(device):
        synchronize(device)
        if ahead:
            torch.cuda._sleep(cycles)
        start.record()
        run()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def rounds(repeats: int) -> range:
    """The numbers of the rounds for `in_turn`. The negative ones only warm up."""
    return range(-2, repeats)


def in_turn(keys: Sequence[Key], sample: Callable[[Key], float], numbers: Iterable[int]) -> dict[Key, list[float]]:
    """One sample of each key in each round, so that whatever slows the machine slows them all.

    Each round starts one key further on, and goes outwards from it on both sides (a Williams design). So no key always
    follows the same one: what ran before can change the speed of memory for tens of milliseconds.
    """
    samples: dict[Key, list[float]] = {key: [] for key in keys}
    for number in numbers:
        for place in range(len(keys)):
            offset = (place + 1) // 2 if place % 2 else -place // 2  # 0, 1, -1, 2, -2, ...
            key = keys[(number + offset) % len(keys)]
            elapsed = sample(key)
            if number >= 0:
                samples[key].append(elapsed)
    return samples
