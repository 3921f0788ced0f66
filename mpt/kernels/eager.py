"""Shared code on torch tensors: for reading or setting one parameter's master, and for a few long units."""

import torch

from mpt.kernels import decisions, formats
from mpt.kernels.layout import DTYPES, FULL, PLAIN, SPLIT
from mpt.kernels.primitives import Binder

_bind = Binder(
    {
        "where": torch.where,
        "sqrt": torch.sqrt,
        "div": torch.div,
        "magnitude": torch.abs,
        "as_bits": lambda value: value.view(torch.int32),
        "as_float": lambda bits: bits.view(torch.float32),
        "from_half": lambda bits: bits.short().view(torch.float16).float(),
        "to_half": lambda value: value.half().view(torch.int16).int(),
    }
)
_read, _write = _bind(formats.read_master), _bind(formats.write_master)
judge_unit, pack_factor = _bind(decisions.judge_unit), _bind(decisions.pack_factor)


def _format(extra: torch.Tensor | None) -> int:
    return PLAIN if extra is None else SPLIT if extra.dtype == torch.int16 else FULL


def read_master(weight: torch.Tensor, extra: torch.Tensor | None) -> torch.Tensor:
    """A new fp32 tensor from a weight and its int16 remainder or fp32 copy, if it has one."""
    if extra is None:
        return weight.to(torch.float32, copy=True)
    return _read(weight.view(torch.int16).int(), extra, DTYPES[weight.dtype], _format(extra))


def write_master(value: torch.Tensor, weight: torch.Tensor, extra: torch.Tensor | None) -> None:
    if extra is None:
        weight.copy_(value)
        return
    bits, rest = _write(value, DTYPES[weight.dtype], _format(extra))
    weight.copy_(bits.short().view(weight.dtype))
    extra.copy_(rest)
