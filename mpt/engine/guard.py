"""Tells cheaply whether tensors still have the type, dtype, device, shape and strides that were checked."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

_is_nested = operator.attrgetter("is_nested")


def _describe(tensor: Any) -> tuple[Any, ...] | None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return None
    lazy = tensor.is_neg(), tensor._is_zerotensor(), torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), lazy


def _native_guard(tensors: Sequence[torch.Tensor]) -> Any:
    """torch.compile's guard, ten times as fast as `_describe`. It is private API, so None if it is missing."""
    try:
        guards = torch._C._dynamo.guards  # type: ignore[attr-defined]
        guard = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return guard if guard.check(*tensors) else None  # it refuses a tensor that is listed twice
    except (AttributeError, TypeError):
        return None


def any_nested(tensors: Sequence[torch.Tensor]) -> bool:
    """A nested tensor aborts the process in the native guard. Check any list from a user with this first.

    A parameter, its gradient or its state cannot turn into one in place.
    """
    return any(map(_is_nested, tensors))


class Guard:
    """Remembers the metadata of some tensors, without keeping them alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._native, self._described = _native_guard(tensors), list(map(_describe, tensors))

    def holds(self, tensors: Sequence[torch.Tensor | None]) -> bool:
        if len(tensors) != len(self._described):
            return False
        if self._native and self._native.check(*tensors):
            return True
        # The native guard also fails on changes that kernels ignore: autocast, inference mode and `requires_grad`.
        if not all(map(operator.eq, map(_describe, tensors), self._described)):
            return False
        self._native = self._native and _native_guard(tensors)  # type: ignore[arg-type]
        return True
