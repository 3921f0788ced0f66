"""Counts the launches of one call and the memory at its peak, in runs of their own under the profiler."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import DeviceType

from mpt.bench import memory, timing
from mpt.kernels.launches import HOST, Launch, observed

# Every eighth step on a GPU also copies the skip status to the host. Of two steps in a row, one does not.
CALLS = 2
# Operators that touch no tensor's elements, unless through another operator.
_BOOKKEEPING = (
    *("empty", "new_empty", "detach", "alias", "view", "reshape", "as_strided", "select", "slice", "unbind"),
    *("to", "item", "_local_scalar_dense", "is_nonzero", "result_type", "lift_fresh", "resolve_", "set_"),
)


class Footprint(NamedTuple):
    launches: int | None
    peak_bytes: int


def measure(trial: timing.Trial, held: Iterable[Tensor], device: torch.device, calls: int = CALLS) -> Footprint:
    """Profiles several calls, and reports the one with the fewest launches. The peak is the memory of the tensors
    `held`, plus the most that torch allocates during the call."""
    launches, allocated = min((_profile(trial, device) for _ in range(calls)), key=lambda call: call.launches or 0)
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in held if t.device == device}
    return Footprint(launches, sum(storages.values()) + allocated)


def _profile(trial: timing.Trial, device: torch.device) -> Footprint:
    stages = []

    def note_and_run(launch: Launch) -> None:
        stages.append(launch.stage)
        launch.run()

    trial.prepare()
    timing.synchronize(device)
    with observed(note_and_run), memory.profiled(device) as events:
        trial.run()
    peak = max(memory.levels(events, device))
    if device.type == "cuda":
        return Footprint(_device_launches(events) or None, peak)  # None: this build's profiler sees no GPU
    if any(event.name().startswith("Torch-Compiled Region") for event in events):
        return Footprint(None, peak)  # Its kernels are hidden from the profiler.
    return Footprint(sum(stage != HOST for stage in stages) + _operator_calls(events), peak)


def _device_launches(events: list[Any]) -> int:
    on_device = (event for event in events if event.device_type() == DeviceType.CUDA)
    return sum(event.name() != memory.ALLOCATION and not event.is_user_annotation() for event in on_device)


def _operator_calls(events: list[Any]) -> int:
    """The outermost operators that do some work. A multi-tensor operator counts once."""
    calls, end, counted = 0, 0, False
    for event in events:
        namespace, _, name = event.name().partition("::")
        if namespace != "aten":
            continue
        if event.start_ns() >= end:
            end, counted = event.end_ns(), False
        if not counted and not name.startswith(_BOOKKEEPING):
            calls, counted = calls + 1, True
    return calls
