"""The settings of a call, and how they are laid out for the kernels."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mpt.engine.admission import DeviceScalar, admit
from mpt.kernels.tables import SETTING_SIZE, GroupSetting, OnNonfinite, StepSetting

Scalar = float | DeviceScalar


class StepSettings(NamedTuple):
    """What holds for all groups: the fields of `StepSetting`."""

    scale: Scalar = 1.0
    overflow: Scalar = 0.0
    on_nonfinite: int = OnNonfinite.IGNORE
    has_norm: bool = False
    given_norm: Scalar = 0.0
    max_norm: Scalar = math.inf
    order: float = 2.0
    skip_norm: float = math.inf


class GroupSettings(NamedTuple):
    """The fields of `GroupSetting`."""

    sign: float = 1.0
    clip_value: float = math.inf
    ratio: float = math.inf
    floor: float = 1.0
    hypers: tuple[Scalar, ...] = ()  # what the rule's `prepare` takes


class Settings(NamedTuple):
    step: StepSettings = StepSettings()
    groups: tuple[GroupSettings, ...] = (GroupSettings(),)


def group_offsets(hypers: Sequence[int]) -> list[int]:
    """Where each group's settings begin in the table, given how many hyperparameters each has; then its end."""
    counts = (StepSetting.COUNT, *(GroupSetting.HYPER + count for count in hypers))
    return [SETTING_SIZE * count for count in itertools.accumulate(counts)]


def encode(settings: Settings, device: torch.device, capturing: bool) -> tuple[np.ndarray, list[torch.Tensor]]:
    """The content of `Tables.settings`, and the tensors it points at, which must live until the kernels are queued."""
    values: list[Any] = [*settings.step, *(each for group in settings.groups for each in (*group[:-1], *group.hypers))]
    table, live = np.zeros((len(values), SETTING_SIZE), np.int64), []
    for index, value in enumerate(values):
        if not isinstance(value, DeviceScalar):
            continue
        if value.tensor.is_cpu and (device.type != "cpu" or value.tensor.dtype != torch.float32):
            if capturing:
                raise RuntimeError(
                    f"{value.name} is a CPU tensor, which a CUDA graph cannot read again; create it on {device}"
                )
            values[index] = value.tensor.item()
        else:
            live.append(value.on(device))
            values[index], table[index, 1] = 0.0, admit(live[-1], value.name)
    table.view(np.float64)[:, 0] = values
    return table.reshape(-1), live
