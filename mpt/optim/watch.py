"""Notices when `optimizer.state` comes to hold other memory, at no cost for each tensor.

Asking every state tensor for its address would double the host time of a step. So the state's dicts and
tensors count the calls that could change it, and addresses are compared only after the count has moved.
"""

import weakref
from collections import OrderedDict, defaultdict
from typing import Any, TypeVar

import torch

from mpt.engine.buffers import with_own_storage
from mpt.engine.shards import local

DictType = TypeVar("DictType", bound=type)

_edits = 0  # of any optimizer's state


def _note_edit() -> None:
    global _edits
    _edits += 1


def _counting_edits(cls: DictType) -> DictType:
    def counting(method: Any) -> Any:
        def edit(*args: Any, **kwargs: Any) -> Any:
            _note_edit()
            return method(*args, **kwargs)

        return edit

    for name in ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update"):
        setattr(cls, name, counting(getattr(cls, name)))
    return cls


@_counting_edits
class ParamState(dict[str, Any]):
    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())  # `torch.load` admits this class by default


class _Unborn(ParamState):
    """The state of a parameter that has none. It joins the optimizer's when something is put into it."""

    def __init__(self, owner: "State", param: torch.Tensor) -> None:
        self._owner, self._param = owner, param

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._owner.setdefault(self._param, self)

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
        return _Unborn(self, param)


class StateView(torch.Tensor):
    """A plain tensor in all but one thing: it counts `view.data = ...`, which no version counter does.

    Whatever is made from it, by an operation, a copy or pickling, is a `torch.Tensor`.
    """

    __torch_function__ = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        _note_edit()
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Without the rest of its buffer, which `pickle` would write once for every view.
        return with_own_storage(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.detach())


class Watch:
    """Keeps none of the memory alive."""

    def __init__(self, state: Any, views: list[torch.Tensor]) -> None:
        self._ours, self._state_id = set(map(id, views)), id(state)
        self._facts = self._inspect(state)
        # While none of them has died, no other tensor can have taken one's id or address.
        self._dead: list[Any] = []
        self._references = [weakref.ref(view, self._dead.append) for view in views]
        # Views of one buffer share its storage and its version counter, so one speaks for all.
        heads = {id(view.untyped_storage()): view for view in views if view.numel()}
        self._heads = [weakref.ref(view) for view in heads.values()]
        self._seen = self._glance()

    def _buffers(self) -> list[Any]:
        return [head() for head in self._heads]

    def _glance(self) -> list[Any]:
        return [_edits, *((view._version, view.data_ptr()) for view in self._buffers())]

    def _inspect(self, state: Any) -> list[Any]:
        self._counts_edits = isinstance(state, State) and all(isinstance(own, ParamState) for own in state.values())
        return [
            (id(param), key, id(view), view.data_ptr(), view.dtype, view.shape, view.stride())
            for param, own in state.items()
            for key, value in own.items()
            if id(view := local(value)) in self._ours
        ]

    def holds(self, state: Any) -> bool:
        if self._dead or id(state) != self._state_id:
            return False
        return (self._counts_edits and self._glance() == self._seen) or self._inspect(state) == self._facts

    def mark_written(self) -> None:
        """Bumps the buffers' versions after a step, which is no edit."""
        torch.autograd.graph.increment_version(self._buffers())
        self._seen = self._glance()
