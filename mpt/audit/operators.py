"""Runs torch's operators on the CPU for code that believes it has a GPU, and records them.

Integers and small inputs are computed, since grids and branches depend on them. Floats that follow from a kernel's
result are zeros instead, so any difference from a reference is zero too, and a test goes on to its backward pass.
"""

import contextlib
import mmap
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import flop_registry

from mpt.audit.work import LARGE, ON_GPU, UNCOMPUTED, Recorder, has, set_mark, tensors_in

aten = torch.ops.aten
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_LAUNCH_NOTHING = {*_ALLOCATIONS, "_unsafe_view", "set_", "resize_", "is_same_size", "_local_scalar_dense"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_MAP_NORESERVE = 0x4000  # Lets a tensor be larger than the host's memory. `mmap` names it only since Python 3.13.


def _zeros_like(meta: torch.Tensor) -> torch.Tensor:
    if meta.numel() < LARGE:
        return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="cpu").zero_()
    # These pages take no memory until they are written.
    untouched = mmap.mmap(-1, meta.untyped_storage().nbytes(), flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    storage = torch.frombuffer(untouched, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=meta.dtype, device="cpu").set_(storage, 0, meta.shape, meta.stride())


def _shapes_of_result(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result as meta tensors, except that a returned argument is itself. None if the shapes depend on values."""
    originals = {}

    def as_meta(tensor: torch.Tensor) -> torch.Tensor:
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(meta)] = tensor
        return meta

    def as_original(meta: torch.Tensor) -> torch.Tensor:
        tensor = originals.get(id(meta), meta)
        return tensor if tensor.shape == meta.shape else tensor.resize_(meta.shape)  # an empty `out=`

    kwargs = kwargs | ({"device": "meta"} if "device" in kwargs else {})
    with contextlib.suppress(NotImplementedError):
        args, kwargs = tree_map_only(torch.Tensor, as_meta, (args, kwargs))
        return tree_map_only(torch.Tensor, as_original, op(*args, **kwargs))


def _waits(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the host needs a value, if only to know the size of the result."""
    if op.overloadpacket.__name__ in _INDEXING:
        is_fill = len(args) > 2 and not args[2].ndim and not has(args[2], ON_GPU)  # as in `x[mask] = 0`
        return any(index.dtype == torch.bool for index in tensors_in(args[1])) and not is_fill
    needs_size = torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    return needs_size or torch.Tag.data_dependent_output in op.tags or op is aten._linalg_check_errors.default


class Operators(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._destination: bool | None = None  # within `copying_to`
        self._has_gpu_tensors = False

    @contextlib.contextmanager
    def copying_to(self, gpu: bool) -> Iterator[None]:
        """Tells the mode where `Tensor.to` is copying to. torch sees only a copy from the CPU to the CPU."""
        self._destination = gpu
        try:
            yield
        finally:
            self._destination = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = dict(kwargs or {})
        given = tensors_in(args, kwargs)
        if any(type(each).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for each in given):
            return NotImplemented  # The subclass calls operators on its plain tensors, and those come back here.
        on_gpu = any(has(each, ON_GPU) for each in given)
        if op._can_decompose():  # as `contiguous` does, which comes here whole under `inference_mode`
            with self:
                return op.decompose(*args, **kwargs)
        if op.namespace != "aten":
            if not given or op.namespace in ("prim", "profiler", "c10d"):
                return op(*args, **kwargs)
            with self:  # a custom operator, which launches kernels and calls other operators
                return op.redispatch(DispatchKeySet(DispatchKey.CUDA if on_gpu else DispatchKey.CPU), *args, **kwargs)
        if op.is_view or (torch.Tag.inplace_view in op.tags and op.overloadpacket not in (aten.set_, aten.resize_)):
            return op(*args, **kwargs)
        return self._run(op, args, kwargs, given, on_gpu)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor], is_from_gpu: bool) -> Any:
        name, device = op.overloadpacket.__name__, getattr(kwargs.get("device"), "type", None)
        if device == "meta" or (any(each.is_meta for each in given) and device is None):
            return op(*args, **kwargs)
        is_to_gpu = self._is_to_gpu(name, given, is_from_gpu, device) and not kwargs.pop("pin_memory", False)
        kwargs.pop("pin_memory", None)
        kwargs |= {"device": torch.device("cpu")} if device else {}
        on_gpu = is_from_gpu or is_to_gpu
        self._has_gpu_tensors |= on_gpu
        read = [] if name.endswith("_like") or name.startswith("new_") else given

        if name in ("_to_copy", "copy_"):
            source, is_blocking = args[name == "copy_"], not (kwargs.get("non_blocking") or args[2:] == (True,))
            if has(source, ON_GPU) != is_to_gpu and is_blocking and (name == "_to_copy" or source.ndim):
                self._recorder.wait("upload" if is_to_gpu else "download")
        elif name in _INDEXING and on_gpu and any(each.ndim and not has(each, ON_GPU) for each in tensors_in(args[1])):
            self._recorder.wait("upload")  # of the indices, as in `x[[0, 2]]`
        elif _waits(op, args, kwargs):
            is_comparison = name in ("equal", "allclose")
            self._recorder.wait(name.replace("_local_scalar_dense", "item"), on_gpu, () if is_comparison else read)
            if is_comparison and any(has(each, UNCOMPUTED) for each in read):
                return True

        result, is_computed = self._result(op, args, kwargs, read, on_gpu)
        made = tensors_in(result)
        set_mark(made, ON_GPU, is_to_gpu)
        if not is_computed:
            set_mark(tensors_in(args[0]) if result is None and op._schema.is_mutable else made, UNCOMPUTED)
        if name not in _LAUNCH_NOTHING:
            self._recorder.operator(name, tensors_in(read, made), on_gpu)
        return result

    def _is_to_gpu(self, name: str, given: list[torch.Tensor], is_from_gpu: bool, device: str | None) -> bool:
        if self._destination is not None:
            return self._destination
        if name == "copy_":
            return has(given[0], ON_GPU)
        # Autograd asks for its zeros on the gradients' real device, the CPU. They belong on the GPU.
        is_autograds = not given and self._has_gpu_tensors and torch._C._current_graph_task_id() != -1
        return is_from_gpu or is_autograds or device == "cuda"

    def _result(self, op: Any, args: Any, kwargs: Any, read: list[torch.Tensor], on_gpu: bool) -> tuple[Any, bool]:
        """The operator's result, and whether its values are the true ones."""
        is_allocation = op.overloadpacket.__name__ in _ALLOCATIONS  # gets zeros, so that every run is the same
        is_known = not any(has(each, UNCOMPUTED) for each in read)
        is_slow = op.overloadpacket in flop_registry or any(each.numel() >= LARGE for each in read)
        may_skip = not is_known or (on_gpu and (is_slow or not read))
        if is_allocation or (
            may_skip and not _waits(op, args, kwargs) and op.overloadpacket.__name__ not in _LAUNCH_NOTHING
        ):
            shapes = _shapes_of_result(op, args, kwargs)
            made = tensors_in(shapes)
            is_slow |= any(each.numel() >= LARGE for each in made)
            if is_allocation or (made and made[0].is_floating_point() and (is_slow or not is_known)):
                zeros = tree_map_only(torch.Tensor, lambda each: _zeros_like(each) if each.is_meta else each, shapes)
                return zeros, is_allocation
        return op(*args, **kwargs), is_known
