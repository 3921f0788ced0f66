"""How a tensor's elements lie in memory."""

from collections.abc import Collection

import torch

Layout = tuple[torch.Size, tuple[int, ...]]  # shape and strides


def axes(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """Stride and size of each dimension that has several elements, the shortest stride first."""
    return sorted((s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)


def reach(tensor: torch.Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    return (1 + sum(stride * (size - 1) for stride, size in axes(tensor))) * tensor.itemsize


def has_memory(tensor: torch.Tensor) -> bool:
    if not tensor.numel():
        return True
    end = int(tensor.storage_offset()) * tensor.itemsize + reach(tensor)
    return tensor.data_ptr() != 0 and end <= tensor.untyped_storage().nbytes()


def _is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values: torch negates them on reading, or knows that all are zero."""
    return tensor.is_neg() or tensor._is_zerotensor()


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order."""
    if _is_lazy(tensor):
        return False
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in axes(tensor):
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


def reduced(layout: Layout, dims: Collection[int]) -> Layout:
    """That of a sum over these dimensions with `keepdim`, whose others keep their order in memory."""
    shape, strides = layout
    sizes = [1 if dim in dims else size for dim, size in enumerate(shape, -len(shape))]
    order, dense, stride = sorted(range(len(shape)), key=lambda dim: (strides[dim], -dim)), [0] * len(shape), 1
    for dim in order:
        dense[dim], stride = stride, stride * max(1, sizes[dim])
    return torch.Size(sizes), tuple(dense)


def has_layout(tensor: torch.Tensor, layout: Layout) -> bool:
    shape, strides = layout
    if tensor.shape != shape or _is_lazy(tensor):
        return False
    actual = tensor.stride()
    if actual == strides or 0 in shape:
        return True
    return all(size == 1 or a == b for size, a, b in zip(shape, actual, strides, strict=True))


def copy_as(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    return torch.empty_strided(*layout, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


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
