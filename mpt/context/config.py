"""The settings of a `MixedPrecisionContext`."""

from __future__ import annotations

from dataclasses import dataclass, fields

import torch

from mpt.policy import Precision, checked_dtype, config_of, resolve
from mpt.scaler import LossScaler


@dataclass(frozen=True)
class MixedPrecisionConfig:
    """The dtype of the working weights, and the arguments of `LossScaler` with their defaults."""

    dtype: torch.dtype = torch.float16
    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True
    min_scale: float = 1.0
    max_scale: float = 2.0**24
    hysteresis: int = 1
    dynamic: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", checked_dtype(self.dtype, "dtype"))
        new_scaler(self)  # which checks the rest

    @classmethod
    def conservative(cls) -> MixedPrecisionConfig:
        """fp16 with a scale that starts low, grows slowly and backs off far."""
        return cls(init_scale=4096.0, growth_factor=1.5, backoff_factor=0.25, growth_interval=4000)

    @classmethod
    def aggressive(cls) -> MixedPrecisionConfig:
        """fp16 with a scale that starts high and grows often."""
        return cls(init_scale=2.0**17, growth_interval=1000)

    @classmethod
    def for_bf16(cls) -> MixedPrecisionConfig:
        """bf16 has the range of fp32, so the scale is fixed at 1."""
        return cls(torch.bfloat16, init_scale=1.0, dynamic=False)

    @classmethod
    def from_policy(cls, policy: Precision, device: torch.device | str | int) -> MixedPrecisionConfig:
        """The dtype of `select_dtype(device, policy)`, with the scale fixed at 1 unless that is fp16."""
        dtype = resolve(device, config_of(policy), stacklevel=3)
        return cls(dtype) if dtype == torch.float16 else cls(dtype, init_scale=1.0, dynamic=False)


def new_scaler(config: MixedPrecisionConfig) -> LossScaler:
    names = (field.name for field in fields(MixedPrecisionConfig) if field.name != "dtype")
    return LossScaler(**{name: getattr(config, name) for name in names})
