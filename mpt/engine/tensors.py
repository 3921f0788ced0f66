"""What the kernels can take: checks on single tensors, and their layouts."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from mpt.kernels.backends import choose
from mpt.kernels.layout import DTYPES

Layout = tuple[torch.Size, tuple[int, ...]]  # shape and strides

_LARGEST_OFFSET = 1 << 40  # bytes. Most real addresses are higher, and need no second look.


def check(tensor: torch.Tensor, name: str) -> None:
    """Raises unless kernels can reach `tensor`, directly or through a copy."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tensor")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(
            f"{name} is sparse or nested; use dense tensors (sparse=False in an embedding), "
            "or give it to a torch optimizer such as SparseAdam"
        )
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} is {tensor.dtype}; cast it to float32, bfloat16 or float16, or leave it to torch")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(tensor).__name__}, whose memory mpt cannot read; use a plain tensor")
    try:
        choose(tensor.device)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if not has_memory(tensor):
        raise ValueError(f"{name} has had its storage freed; restore or gather it before this call")


def has_memory(tensor: torch.Tensor) -> bool:
    if tensor.numel() == 0:
        return True
    last = tensor.storage_offset() + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() != 0 and int(last + 1) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def maybe_freed(listed: Sequence[torch.Tensor], addresses: Sequence[int] | np.ndarray) -> list[int]:
    """Cheaply finds the tensors that have their offset for an address, as one does whose storage was freed."""
    low = np.flatnonzero(np.asarray(addresses) < _LARGEST_OFFSET).tolist()
    return [k for k in low if addresses[k] in (0, listed[k].storage_offset() * listed[k].itemsize)]


def check_partner(tensor: torch.Tensor, name: str, partner: torch.Tensor, partner_name: str) -> None:
    """Raises unless two tensors can be combined element by element."""
    if tensor.shape != partner.shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but {partner_name} has {tuple(partner.shape)}; "
            "give them the same shape"
        )
    if tensor.device != partner.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but {partner_name} is on {partner.device}; move them to one device"
        )


def _axes(tensor: torch.Tensor) -> list[tuple[int, int]]:
    return sorted((s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order."""
    if tensor.is_neg():
        return False
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in _axes(tensor):
        if stride != expected:
            return False
        expected *= size
    return True


def layout_of(tensor: torch.Tensor, by_units: bool = False) -> Layout:
    """The dense layout in which kernels see a tensor: its own, or else that of a contiguous copy.

    `by_units` asks that each index of dimension 0 be one run of memory, as it is in channels-last too.
    """
    in_runs = not by_units or tensor.ndim < 2 or len(tensor) < 2 or tensor.stride(0) == tensor.shape[1:].numel()
    dense = tensor if in_runs and is_dense(tensor) else torch.empty(tensor.shape, device="meta")
    return tensor.shape, dense.stride()


def has_layout(tensor: torch.Tensor, layout: Layout) -> bool:
    shape, strides = layout
    if tensor.shape != shape or tensor.is_neg():
        return False
    own = tensor.stride()
    return own == strides or 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, own, strides, strict=True))


def copy_as(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    return tensor.new_empty_strided(*layout).copy_(tensor.detach())


def _offsets(tensor: torch.Tensor) -> torch.Tensor:
    """Every element's address. Only for the rare layouts that strides alone cannot settle."""
    addresses = torch.tensor(tensor.data_ptr(), device="cpu")
    for stride, size in _axes(tensor):
        addresses = addresses[..., None] + torch.arange(size, device="cpu") * (stride * tensor.itemsize)
    return addresses.flatten()


def _reach(tensor: torch.Tensor) -> tuple[int, bool]:
    """The bytes from the first element to the end of the last, and whether strides prove them all distinct."""
    if tensor.is_contiguous():
        return tensor.nbytes, True
    reach, distinct = 1, True
    for stride, size in _axes(tensor):
        distinct &= stride >= reach
        reach += stride * (size - 1)
    return reach * tensor.itemsize, distinct


def check_disjoint(targets: Sequence[torch.Tensor], name: Callable[[int], str], written: int | None = None) -> None:
    """Raises if memory that is about to be written appears twice. By default all tensors are, else the first few."""
    written = len(targets) if written is None else written
    ranges = []
    for index, tensor in enumerate(targets):
        reach, distinct = _reach(tensor)
        if not distinct and index < written and _offsets(tensor).unique().numel() < tensor.numel():
            raise ValueError(f"{name(index)} has elements that share memory (it is expanded); clone it")
        if reach:
            ranges.append((tensor.data_ptr(), tensor.data_ptr() + reach, index))
    open_ranges: list[tuple[int, int]] = []
    for start, end, index in sorted(ranges):
        open_ranges = [(stop, other) for stop, other in open_ranges if stop > start]
        for _, other in open_ranges:
            if min(index, other) < written and _share_elements(targets[other], targets[index]):
                raise ValueError(
                    f"{name(min(index, other))} and {name(max(index, other))} overlap in memory; "
                    "to tie them, use the same tensor object for both, and otherwise clone one"
                )
        open_ranges.append((end, index))


def _share_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.device != b.device:
        return False
    return (is_dense(a) and is_dense(b)) or bool(torch.isin(_offsets(a), _offsets(b)).any())
