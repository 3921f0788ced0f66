"""Shared code on torch tensors: for reading or setting one parameter's master, and for a few long units."""

from collections.abc import Iterator

import torch

from mpt.kernels import decisions, formats
from mpt.kernels.primitives import Specializer
from mpt.kernels.specs import DTYPES, Master

specialize = Specializer(
    {
        "where": torch.where,
        "sqrt": torch.sqrt,
        "div": torch.div,
        "magnitude": torch.abs,
        "as_bits": lambda value: value.view(torch.int32),
        "as_float": lambda bits: bits.view(torch.float32),
        "from_half": lambda bits: bits.short().view(torch.float16).float(),
        "to_half": lambda value: value.half().view(torch.int16).int(),
        "at_most": lambda x, limit: torch.where(x < limit, x, limit),
        "like": torch.full_like,
        "larger": lambda a, b: a.clamp(min=b),
        "smaller": lambda a, b: a.clamp(max=b),
        "to_float": torch.Tensor.float,
        "upper": lambda bits: bits >> 16,
        "shortened": lambda bits: bits,
        "lengthened": lambda bits: bits,
        "block_max": lambda blocks: blocks.amax(1, keepdim=True) & -0x10000,
        "block_min": lambda blocks: (blocks & 0x7FFF0000).amin(1, keepdim=True).int(),
    }
)
_read, _write = specialize(formats.read_master), specialize(formats.write_master)
tally = specialize(decisions.tally)
judge_unit, pack_factor = specialize(decisions.judge_unit), specialize(decisions.pack_factor)

# Elements in a piece: few enough to stay in a CPU's cache, and enough to outweigh the cost of a GPU's launches.
_CPU_PIECE, _GPU_PIECE = 2**18, 2**24


def piece_size(tensor: torch.Tensor) -> int:
    return _CPU_PIECE if tensor.is_cpu else _GPU_PIECE


def pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching views of tensors of one shape, so that working on them needs no temporary of their full size."""
    first = tensors[0]
    limit = piece_size(first)
    if first.numel() <= limit:
        yield tensors
        return
    dim = max((d for d in range(first.dim()) if first.shape[d] > 1), key=first.stride)
    rows = max(1, limit * first.shape[dim] // first.numel())
    for parts in zip(*(tensor.split(rows, dim) for tensor in tensors), strict=True):
        yield from pieces(*parts)


def _format(master_bits: torch.Tensor | None) -> Master:
    return Master.PLAIN if master_bits is None else Master.SPLIT if master_bits.dtype == torch.int16 else Master.FULL


def read_master(weight: torch.Tensor, master_bits: torch.Tensor | None) -> torch.Tensor:
    """A new fp32 tensor from a weight and its int16 remainder or fp32 copy, if it has one."""
    if master_bits is None:
        return weight.to(torch.float32, copy=True)
    master = torch.empty_like(weight, dtype=torch.float32)
    for part, bits, rest in pieces(master, weight.view(torch.int16), master_bits):
        part.copy_(_read(bits.int(), rest, DTYPES[weight.dtype], _format(master_bits)))
    return master


def write_master(value: torch.Tensor, weight: torch.Tensor, master_bits: torch.Tensor | None) -> None:
    """Stores `value`, rounded to fp32 first. It has the weight's shape, and any float dtype, device and strides."""
    targets = (weight,) if master_bits is None else (weight, master_bits)
    if any(_is_other_view(value, target) for target in targets):
        value = value.clone()  # or writing one piece could change a later one
    for weight_part, *master_parts, value_part in pieces(*targets, value):
        exact = value_part.to(weight.device, torch.float32)
        if master_bits is None:
            weight_part.copy_(exact)
        else:
            bits, rest = _write(exact, DTYPES[weight.dtype], _format(master_bits))
            weight_part.copy_(bits.short().view(weight.dtype))
            master_parts[0].copy_(rest)


def _is_other_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether they share a storage without matching element for element."""
    shared = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    return shared and (a.data_ptr(), a.stride(), a.itemsize) != (b.data_ptr(), b.stride(), b.itemsize)
