"""Checks a tensor before a kernel gets its address. Kernels bypass torch, so torch's checks are repeated here."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mpt.engine import layouts
from mpt.engine.distributed import shards
from mpt.kernels.backends import choose
from mpt.kernels.specs import DTYPES

_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())  # fake, proxy and functional tensors
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


class Operand(NamedTuple):
    """One tensor, or None, for each row of a plan."""

    tensors: Sequence[Any]
    name: Callable[[int], str]  # of one tensor, for errors


def check_not_tracing() -> None:
    """Refuses tracing modes, which would miss the kernels' work and fake their tables. Other modes are allowed."""
    if (
        (torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)))
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        raise RuntimeError(
            "mpt's kernels need real memory, and cannot run under FakeTensorMode, make_fx, torch.export, "
            "torch.jit.trace or a torch.func transform; make this call outside it"
        )


def check_plain(tensor: Any, name: str) -> None:
    """Raises unless `tensor` is a strided tensor with real memory, and not a wrapper around another tensor."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tensor")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(
            f"{name} is sparse or nested; use dense tensors (sparse=False in an embedding), "
            "or give it to a torch optimizer such as SparseAdam"
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{name} is a {type(tensor).__name__}, whose memory mpt cannot read; use a plain tensor")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        raise TypeError(f"{name} has escaped from a torch.func transform, and has no memory; use a plain tensor")
    if not tensor.is_meta and not tensor._is_zerotensor() and not layouts.has_memory(tensor):
        raise ValueError(f"{name} has had its storage freed or shrunk; restore or gather it before this call")


def check(tensor: Any, name: str, dtypes: Collection[torch.dtype] = DTYPES) -> None:
    """Raises unless `admit` takes `tensor`, or a copy of it."""
    check_plain(tensor, name)
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}; cast it to float32, bfloat16 or float16, or leave it to torch")
    if not tensor.is_cpu and not tensor.is_cuda:
        try:
            choose(tensor.device)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None


def admit(tensor: torch.Tensor, name: str, dtypes: Collection[torch.dtype] = DTYPES) -> int:
    """The address from which a kernel may walk all of the tensor's elements, as one run of memory."""
    check_not_tracing()
    check(tensor, name, dtypes)
    if not layouts.is_dense(tensor):
        raise ValueError(f"{name} has gaps between its elements, or a pending negation; clone it")
    return tensor.data_ptr()


def readmit(operand: Operand, ends: np.ndarray, itemsizes: np.ndarray) -> None:
    """A fast `admit` for tensors that differ from admitted ones only in address. `ends` are their sizes in bytes."""
    count, tensors = len(ends), operand.tensors
    held = np.fromiter(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors)), np.int64, count)
    offsets = np.fromiter(map(torch.Tensor.storage_offset, tensors), np.int64, count)
    for index in (offsets * itemsizes + ends > held).nonzero()[0].tolist():
        check_plain(tensors[index], operand.name(index))


class DeviceScalar:
    """A setting given as a tensor, which the kernels read when they run. It compares by identity, not by value."""

    def __init__(self, tensor: torch.Tensor, name: str) -> None:
        check_not_tracing()
        self.tensor, self.name = shards.scalar(tensor, name), name
        check_plain(self.tensor, name)
        if self.tensor.numel() != 1 or self.tensor.is_complex() or self.tensor.is_meta:
            raise ValueError(
                f"Tensor {name} must be 1-element and real, with data; got {self.tensor.dtype} of shape "
                f"{tuple(self.tensor.shape)} on {self.tensor.device}"
            )

    def on(self, device: torch.device) -> torch.Tensor:
        """The value as an fp32 tensor on `device`: the tensor itself if possible, else a copy."""
        tensor = self.tensor
        if (tensor.device, tensor.dtype) == (device, torch.float32) and layouts.is_dense(tensor):
            return tensor
        return torch.empty((), dtype=torch.float32, device=device).copy_(tensor.detach().reshape(()))
