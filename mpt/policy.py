"""Which dtype to train in, by kind of device. See docs/policy.md."""

from __future__ import annotations

import enum
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from mpt.optim.text import as_dtype, as_flag

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DTYPE_NAMES = "torch.float32, torch.bfloat16 or torch.float16"
_GPU_TYPES = ("cuda", "mps", "xpu")


def checked_dtype(given: Any, name: str) -> torch.dtype:
    """From a dtype or its name."""
    if not isinstance(dtype := as_dtype(given), torch.dtype) or dtype not in DTYPES:
        kind = ValueError if isinstance(dtype, torch.dtype) else TypeError
        raise kind(f"Invalid {name}: {given!r}; use {DTYPE_NAMES}, or its name")
    return dtype


@dataclass(frozen=True)
class PrecisionConfig:
    """A dtype for the CPU and one for GPUs, and whether `select_dtype` may be given another."""

    cpu_dtype: torch.dtype = torch.float32
    gpu_dtype: torch.dtype = torch.bfloat16
    allow_override: bool = True

    def __post_init__(self) -> None:
        for name in ("cpu_dtype", "gpu_dtype"):
            object.__setattr__(self, name, checked_dtype(getattr(self, name), name))
        as_flag(self.allow_override, "allow_override")

    @classmethod
    def memory_efficient(cls) -> PrecisionConfig:
        """fp16 on a GPU. That takes no less memory than bf16, and needs loss scaling."""
        return cls(gpu_dtype=torch.float16)

    @classmethod
    def maximum_precision(cls) -> PrecisionConfig:
        """fp32 everywhere."""
        return cls(gpu_dtype=torch.float32)


class PrecisionPolicy(enum.Enum):
    """Names for the three usual configs: fp32 on the CPU, and bf16, fp16 or fp32 on a GPU."""

    DEFAULT = "Default"
    MEMORY_EFFICIENT = "MemoryEfficient"
    MAXIMUM_PRECISION = "MaximumPrecision"

    @property
    def config(self) -> PrecisionConfig:
        return _CONFIGS[self]

    @classmethod
    def parse(cls, value: PrecisionPolicy | str | Mapping[str, None]) -> PrecisionPolicy:
        """Takes a policy, its name in any case and with any separators, or what `to_dict` gives."""
        if isinstance(value, PrecisionPolicy):
            return value
        if isinstance(value, Mapping):
            if len(value) != 1 or next(iter(value.values())) is not None:
                raise ValueError(f"Invalid policy: {value!r}; map one name to None, as in {cls.DEFAULT.to_dict()}")
            (value,) = value
        if not isinstance(value, str):
            raise TypeError(f"Invalid policy: {value!r}; pass a PrecisionPolicy or one of {POLICY_NAMES}")
        for policy in cls:
            if re.sub(r"[-_\s]", "", value).lower() == policy.value.lower():
                return policy
        raise ValueError(f"Unknown policy: {value!r}; use one of {POLICY_NAMES}")

    def to_dict(self) -> dict[str, None]:
        """The form in which front ends send an enum as JSON: `{"MemoryEfficient": None}`."""
        return {self.value: None}


_CONFIGS = {
    PrecisionPolicy.DEFAULT: PrecisionConfig(),
    PrecisionPolicy.MEMORY_EFFICIENT: PrecisionConfig.memory_efficient(),
    PrecisionPolicy.MAXIMUM_PRECISION: PrecisionConfig.maximum_precision(),
}
POLICY_NAMES = ", ".join(repr(policy.name.lower()) for policy in PrecisionPolicy)

Precision = PrecisionPolicy | PrecisionConfig | str | Mapping[str, None]


def select_dtype(
    device: torch.device | str | int,
    precision: Precision = PrecisionPolicy.DEFAULT,
    override: torch.dtype | str | None = None,
) -> torch.dtype:
    """The dtype that a policy, its name or a config gives on `device`, which need not be present.

    `override` replaces that dtype, if the config allows it. On a GPU that is present and has no native bf16,
    bf16 becomes fp16 with a warning.
    """
    config = config_of(precision)
    if override is not None:
        override = checked_dtype(override, "override")
        if not config.allow_override:
            raise ValueError(f"override={override} is refused, since the config has allow_override=False; leave it out")
    return resolve(device, config, override, stacklevel=3)


def config_of(precision: Precision) -> PrecisionConfig:
    return precision if isinstance(precision, PrecisionConfig) else PrecisionPolicy.parse(precision).config


def resolve(
    device: torch.device | str | int, config: PrecisionConfig, override: torch.dtype | None = None, *, stacklevel: int
) -> torch.dtype:
    device = _parse_device(device)
    dtype = override or (config.gpu_dtype if device.type in _GPU_TYPES else config.cpu_dtype)
    if dtype == torch.bfloat16 and _lacks_bf16(device):
        warnings.warn(
            f"{device} has no native bfloat16, so float16 is used; train with an mpt.LossScaler, "
            "or small gradients will be lost",
            stacklevel=stacklevel,
        )
        return torch.float16
    return dtype


def _parse_device(device: torch.device | str | int) -> torch.device:
    try:
        if isinstance(device, int) and not torch.accelerator.is_available():
            return torch.device("cuda", device)  # torch reads a bare index only if there is an accelerator
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Invalid device: {device!r}; pass a torch.device or a name such as 'cpu' or 'cuda:0'") from error


def _lacks_bf16(device: torch.device) -> bool:
    """Whether a device has no native bf16. False for one that is absent, since it cannot be asked."""
    if device.type == "cuda" and torch.cuda.is_available() and (device.index or 0) < torch.cuda.device_count():
        return not torch.version.hip and torch.cuda.get_device_capability(device)[0] < 8  # before Ampere
    if device.type == "xpu" and torch.xpu.is_available() and (device.index or 0) < torch.xpu.device_count():
        with torch.xpu.device(device):
            return not torch.xpu.is_bf16_supported(including_emulation=False)
    if device.type == "mps" and torch.backends.mps.is_available():
        return not torch.backends.mps.is_macos_or_newer(14, 0)
    return False
