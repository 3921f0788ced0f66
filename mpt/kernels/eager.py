"""Shared code on torch tensors: for reading or setting one parameter's master, and for a few long units."""

from collections.abc import Iterator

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

# A CPU's temporaries should stay in its cache, and a GPU's be worth their launches.
_CPU_PIECE, _GPU_PIECE = 2**18, 2**24


def pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching views of tensors of one shape, so that working on them needs no temporary of their full size."""
    first = tensors[0]
    limit = _CPU_PIECE if first.is_cpu else _GPU_PIECE
    if first.numel() <= limit:
        yield tensors
        return
    dim = max((d for d in range(first.dim()) if first.shape[d] > 1), key=first.stride)
    rows = max(1, limit * first.shape[dim] // first.numel())
    for parts in zip(*(tensor.split(rows, dim) for tensor in tensors), strict=True):
        yield from pieces(*parts)


def _format(extra: torch.Tensor | None) -> int:
    return PLAIN if extra is None else SPLIT if extra.dtype == torch.int16 else FULL


def read_master(weight: torch.Tensor, extra: torch.Tensor | None) -> torch.Tensor:
    """A new fp32 tensor from a weight and its int16 remainder or fp32 copy, if it has one."""
    if extra is None:
        return weight.to(torch.float32, copy=True)
    master = torch.empty_like(weight, dtype=torch.float32)
    for part, bits, rest in pieces(master, weight.view(torch.int16), extra):
        part.copy_(_read(bits.int(), rest, DTYPES[weight.dtype], _format(extra)))
    return master


def write_master(value: torch.Tensor, weight: torch.Tensor, extra: torch.Tensor | None) -> None:
    if extra is None:
        weight.copy_(value)
        return
    bits, rest = _write(value, DTYPES[weight.dtype], _format(extra))
    weight.copy_(bits.short().view(weight.dtype))
    extra.copy_(rest)
