"""The tensors that `MasterOptimizer`'s inner optimizer has in place of the model's parameters."""

import copy
import functools
import math
from collections.abc import Callable, Iterable
from operator import is_
from typing import Any

import torch

from mpt.engine.distributed import shards
from mpt.optim import frameworks
from mpt.optim.groups import Group
from mpt.optim.state.tensors import States

_MISSING = object()


class StandIns:
    """One leaf for each parameter, with that parameter's attributes.

    A leaf lies in its master's memory only while the inner optimizer runs. Otherwise it has none, so that it keeps
    nothing alive that has been offloaded.
    """

    def __init__(self, leaves: dict[torch.Tensor, torch.Tensor]) -> None:
        self.leaves = leaves
        self._synced: list[Group] = []  # the groups as they were at the last `pull`
        self._trapped: list[torch.Tensor] = []

    def attach(self, param: torch.Tensor, master: torch.Tensor) -> torch.Tensor:
        """It stays the same object wherever it can, since some optimizers keep a list of their own."""
        leaf = self.leaves.get(param)
        if leaf is None or _kind(leaf) != _kind(master):
            with torch.inference_mode(False):
                blank = shards.wrapped_like(_blank(shards.local(master)).data, master)
                leaf = self.leaves[param] = torch.nn.Parameter(blank, requires_grad=False)
        _set_memory(leaf, shards.local(master))
        if leaf.requires_grad != param.requires_grad:
            leaf.requires_grad_(param.requires_grad)
        leaf.__dict__ = param.__dict__
        return leaf

    def detach_all(self) -> None:
        for leaf in self.leaves.values():
            leaf.grad = None
            _set_memory(leaf, _blank(shards.local(leaf)))

    def substituted(self, given: Any) -> Any:
        """A constructor's `params` with the leaves in it, in the form that the user chose."""
        if isinstance(given, torch.Tensor):
            return self.leaves[given]
        if isinstance(given, torch.nn.Module):
            shared = {id(param): leaf for param, leaf in self.leaves.items()}
            return copy.deepcopy(given, shared | {id(buffer): buffer for buffer in given.buffers()})
        if isinstance(given, dict):
            return {**given, "params": self.substituted(given["params"])}
        if isinstance(given, tuple):
            return given[0], self.leaves[given[1]]
        return list(map(self.substituted, given))

    # Groups and state

    def push(self, groups: list[Group], state: States, inner: Any) -> None:
        """Gives `inner` the state, and what has changed in the groups: a scheduler may also be editing its own."""
        del inner.param_groups[len(groups) :]
        inner.param_groups.extend({} for _ in groups[len(inner.param_groups) :])
        for index, (ours, theirs) in enumerate(zip(groups, inner.param_groups, strict=True)):
            synced = self._synced[index] if theirs and len(groups) == len(self._synced) else {}
            for key in synced.keys() - ours.keys():
                theirs.pop(key, None)
            theirs.update({k: v for k, v in ours.items() if k != "params" and v is not synced.get(k, _MISSING)})
            _set_params(theirs, [self.leaves[param] for param in ours["params"]])
        inner.state.clear()  # in place, since it may share the dict with an optimizer within it
        inner.state.update({self.leaves.get(key, key): entry for key, entry in state.items()})

    def pull(self, groups: list[Group], state: States, inner: Any) -> None:
        """Takes the state back, with what `inner` has made of the groups: some regroup, or keep estimates there."""
        params = {id(leaf): param for param, leaf in self.leaves.items()}
        state.clear()
        state.update({params.get(id(key), key): entry for key, entry in inner.state.items()})
        inner.state.clear()
        if any(id(leaf) not in params for group in inner.param_groups for leaf in group["params"]):
            raise ValueError(
                f"{type(inner).__name__} optimizes tensors that MasterOptimizer did not give it, which have no "
                "masters; build it from the argument that optimizer_class receives"
            )
        del groups[len(inner.param_groups) :]
        groups.extend({} for _ in inner.param_groups[len(groups) :])
        for ours, theirs in zip(groups, inner.param_groups, strict=True):
            is_regrouped = _set_params(ours, [params[id(leaf)] for leaf in theirs["params"]])
            for key in ours.keys() - theirs.keys():
                if key != "param_names" or is_regrouped:  # mpt's messages use the names, even if `inner` does not
                    del ours[key]
            ours.update({key: value for key, value in theirs.items() if key != "params"})
        self._synced = [dict(group) for group in groups]

    def refuse_backward(self) -> None:
        """A backward pass that the inner optimizer starts gives gradients to the parameters, and none to the leaves."""
        if torch._C._current_graph_task_id() != -1:  # called from a gradient hook, whose dict is being walked
            return
        for param in self.leaves:
            if param.requires_grad and param.is_leaf:
                frameworks.post_accumulate_grad_hooks(param)[self] = _refuse_gradient

    def allow_backward(self) -> None:
        for param in self.leaves:
            (param._post_accumulate_grad_hooks or {}).pop(self, None)

    # Gradients on demand

    def on_first_grad_access(self, callback: Callable[[], object]) -> None:
        """Until then, or until `cancel_callback`, the leaves are of a subclass in which `grad` is a property."""
        self.cancel_callback()
        self._callback = callback
        self._trapped = list(self.leaves.values())
        for leaf in self._trapped:
            _OWNERS[id(leaf)] = self
            leaf.__class__ = _with_grad_trap(type(leaf))

    def cancel_callback(self) -> None:
        while self._trapped:
            leaf = self._trapped.pop()
            if _OWNERS.pop(id(leaf), None):
                leaf.__class__ = type(leaf).__bases__[0]
        vars(self).pop("_callback", None)

    def _run_callback(self) -> None:
        callback = self._callback
        self.cancel_callback()
        callback()


_OWNERS: dict[int, StandIns] = {}  # by the id of a leaf that waits for an access to its gradient


@functools.cache
def _with_grad_trap(kind: type) -> Any:
    def read(leaf: torch.Tensor) -> Any:
        _OWNERS[id(leaf)]._run_callback()
        return leaf.grad

    def write(leaf: torch.Tensor, grad: torch.Tensor | None) -> None:
        _OWNERS[id(leaf)]._run_callback()
        leaf.grad = grad

    return type(kind.__name__, (kind,), {"__slots__": (), "grad": property(read, write)})


def _refuse_gradient(param: torch.Tensor) -> None:
    raise RuntimeError(
        "the optimizer within a MasterOptimizer has run a backward pass by itself, as GSAM does after set_closure(), "
        "and those gradients do not reach the masters; pass that function as step(closure)"
    )


def listed(params: Iterable[Any]) -> list[Any]:
    """A constructor's `params` as a list that can be read twice. Its groups are the user's own dicts."""
    found = list(params)
    for group in found:
        if isinstance(group, dict) and not isinstance(group["params"], torch.Tensor | set):
            group["params"] = list(group["params"])
    return found


def _set_params(group: Group, params: list[torch.Tensor]) -> bool:
    """Returns whether they are others than before."""
    old = group.get("params")
    if differs := old is None or len(old) != len(params) or not all(map(is_, old, params)):
        group["params"] = params
    return differs


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What `_set_memory` cannot change."""
    if shards.is_distributed(tensor):
        return shards.shard_spec(tensor), tensor.dtype, tensor.shape, tensor.device
    return (tensor.is_meta,)


def _set_memory(leaf: Any, local: torch.Tensor) -> None:
    if shards.is_distributed(leaf):
        leaf._local_tensor = local.data
    else:
        leaf.data = local


def _blank(like: torch.Tensor) -> torch.Tensor:
    return _nan(like.dtype, like.device).expand(like.shape)


@functools.cache
def _nan(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)
