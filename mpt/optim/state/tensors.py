"""The tensors that mpt allocates for `optimizer.state`, and the dicts that hold them.

Asking every state tensor for its address would double the host time of a step. So these dicts and tensors report
whatever could change it, and addresses are compared only after such a report; see `watch`.
"""

import ctypes
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeVar

import torch
from torch.multiprocessing.reductions import reduce_tensor

from mpt.engine import buffers
from mpt.engine.layouts import Layout
from mpt.kernels import forks

DictType = TypeVar("DictType", bound=type)

edits = [0]  # how many there have been, of any optimizer's state


def _counting_edits(cls: DictType) -> DictType:
    def counting(method: Any) -> Any:
        def edit(*args: Any, **kwargs: Any) -> Any:
            edits[0] += 1
            return method(*args, **kwargs)

        return edit

    for name in ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update"):
        setattr(cls, name, counting(getattr(cls, name)))
    return cls


@_counting_edits
class ParamState(dict[str, Any]):
    # Loaded from a 16-bit run's checkpoint while the parameter was fp32, so its master is yet to be applied.
    has_pending_master = False

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())  # `torch.load` admits this class by default


class LazyParamState(ParamState):
    """The state of a parameter that has none. It joins the optimizer's when something is put into it."""

    def __init__(self, owner: "State", param: torch.Tensor) -> None:
        self._owner, self._param = weakref.ref(owner), param

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if (owner := self._owner()) is not None:
            owner.setdefault(self._param, self)

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *others: Any, **named: Any) -> None:
        for key, value in dict(*others, **named).items():
            self[key] = value


@_counting_edits
class State(defaultdict[torch.Tensor, Any]):
    """`optimizer.state`. Reading leaves no empty entry behind: checkpointers take any entry for a full state."""

    def __missing__(self, param: torch.Tensor) -> ParamState:
        return LazyParamState(self, param)

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())


States = dict[torch.Tensor, Any]  # a `State`, or whatever a user has put in its place


class Origin(NamedTuple):
    version_holder: torch.Tensor  # empty. Tensors that were allocated together share its version counter.
    memory: "weakref.ref[torch.UntypedStorage]"  # dies when the tensor's storage gives that memory up


class StateTensor(torch.Tensor):
    """A plain tensor with memory of its own, of which no change goes unnoticed.

    An in-place operation shows in its shared version, and `tensor.data = ...` is counted here. Its storage is a slice
    of a base storage, so torch refuses to resize it, and the base dies if it moves to shared memory.
    Whatever is made from it, by an operation, a copy or pickling, is a `torch.Tensor`.
    """

    __torch_function__ = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]
    _origin: Origin

    def __setattr__(self, name: str, value: Any) -> None:
        edits[0] += 1
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.detach())

    def record_stream(self, stream: Any) -> None:  # type: ignore[override]
        """Records the stream on the base allocation: CUDA's allocator does not track this slice of it."""
        origin = origin_of(self)
        owner = self.new_empty(0).set_(origin.memory()) if origin else self  # type: ignore[arg-type]
        torch.Tensor.record_stream(owner, stream)


# Processes share a GPU's tensors only through torch's own reducer, which is found by the exact type.
ForkingPickler.register(StateTensor, lambda tensor: reduce_tensor(tensor.detach()))


def origin_of(tensor: Any) -> Origin | None:
    """None unless it is one of `allocate`'s, and still lies in the memory that it was given."""
    origin = getattr(tensor, "_origin", None) if type(tensor) is StateTensor else None
    memory = origin and origin.memory()
    return origin if memory is not None and memory.data_ptr() == tensor.data_ptr() else None


def allocate(layouts: Sequence[Layout], dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """Uninitialised."""
    base_tensors = [torch.empty_strided(*layout, dtype=dtype, device=device) for layout in layouts]
    buffers.ask_for_huge_pages(base_tensors)
    version_holder, allocated = torch.empty(0, dtype=dtype, device=device), []
    for base, layout in zip(base_tensors, layouts, strict=True):
        memory = base.untyped_storage()
        tensor = torch.Tensor._make_subclass(StateTensor, version_holder)
        tensor.data = base.set_(memory[0 : memory.nbytes()], 0, *layout) if base.numel() else base
        tensor._origin = Origin(version_holder, weakref.ref(memory))
        allocated.append(tensor)
    return allocated  # type: ignore[return-value]


def zero_(tensor: torch.Tensor) -> None:
    """One of `allocate`'s."""
    if tensor.is_cpu and forks.is_forked():  # where torch's threads would hang
        ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)
    else:
        tensor.zero_()
