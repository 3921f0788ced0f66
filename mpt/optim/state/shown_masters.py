"""`MasterOptimizer`'s masters, as they appear beside the inner optimizer's state and in its checkpoints."""

import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from mpt.engine.distributed import shards
from mpt.optim.state import master_bits
from mpt.optim.state.tensors import States, StateTensor, origin_of

# The master's key in an entry where the inner optimizer uses "master" itself. An empty tensor stands for no master.
_OTHER_KEY = "mpt_master"


def key_of(entry: Any) -> str | None:
    """The key that `add` has used, if any."""
    return next((key for key in (_OTHER_KEY, "master") if key in entry), None) if isinstance(entry, dict) else None


def add(entry: dict[str, Any], master: torch.Tensor | None) -> None:
    if "master" in entry:
        entry[_OTHER_KEY] = torch.empty(0) if master is None else master
    elif master is not None:
        entry["master"] = master


def get(entry: Any) -> Any:
    if (key := key_of(entry)) is None or (key == _OTHER_KEY and getattr(entry[key], "shape", None) == (0,)):
        return None
    return entry[key]


def is_shared(entry: Any) -> bool:
    """Whether the inner optimizer has a "master" of its own in this entry."""
    return key_of(entry) == _OTHER_KEY


def kept(widened: States) -> dict[torch.Tensor, torch.Tensor]:
    return {p: entry["master"] for p, entry in widened.items() if master_bits.key_in(entry, p.dtype, p.shape)}


class _Alias(NamedTuple):
    master: "weakref.ref[torch.Tensor]"
    storage: "weakref.ref[torch.UntypedStorage]"  # dies when the alias is dropped, or gets other memory


class ShownMasters:
    """Shows each master in `state`, where loaders and offloaders look, through an alias with a storage of its own.

    When an offloader replaces the alias or its `.data`, that storage dies, and the master and the fp32 gradient are
    released. When a user only deletes the state, the master stays, as an fp32 weight would.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._aliases: dict[torch.Tensor, _Alias] = {}
        self._hidden: dict[torch.Tensor, torch.Tensor] = {}  # keeps the aliases alive from `hide` until `show`
        self._moments: list[weakref.ref[torch.UntypedStorage]] = []  # watched in place of a master, for fp32 weights

    def replaced(self, state: States) -> dict[torch.Tensor, Any]:
        """The masters that something else has put into `state`."""
        found = ((param, get(entry)) for param, entry in state.items() if isinstance(param, torch.Tensor))
        return {param: value for param, value in found if value is not None and not self._is_alias(param, value)}

    def _is_alias(self, param: torch.Tensor, value: Any) -> bool:
        alias, local = self._aliases.get(param), value if type(value) is StateTensor else shards.local(value)
        return alias is not None and type(local) is StateTensor and local.untyped_storage() is alias.storage()

    def hide(self, state: States) -> None:
        self._moments.clear()
        for param, entry in list(state.items()):
            if isinstance(param, torch.Tensor) and (key := key_of(entry)):
                self._hidden[param] = entry.pop(key)
                if not entry:
                    del state[param]

    def show(self, state: States, masters: Mapping[torch.Tensor, torch.Tensor]) -> None:
        for param in masters:
            state.setdefault(param, {})
        for param, entry in state.items():
            if not isinstance(param, torch.Tensor) or not isinstance(entry, dict):
                continue
            if (master := masters.get(param)) is not None:
                add(entry, self._alias(param, master))
                continue
            if (moment := next((v for v in entry.values() if _is_dense(v) and v.ndim), None)) is not None:
                self._moments.append(self._watch(param, moment))
            add(entry, None)
        self._hidden.clear()

    def _alias(self, param: torch.Tensor, master: torch.Tensor) -> torch.Tensor:
        alias, hidden = self._aliases.get(param), self._hidden.get(param)
        if hidden is not None and alias and alias.master() is master and self._is_alias(param, hidden):
            return hidden
        local = shards.local(master)
        shown: Any = torch.Tensor._make_subclass(StateTensor, local)
        if local.numel() and not local.is_meta:
            memory = local.untyped_storage()
            shown.data = local.new_empty(0).set_(
                memory[0 : memory.nbytes()], local.storage_offset(), local.shape, local.stride()
            )
        shown._origin = origin_of(local)
        self._aliases[param] = _Alias(weakref.ref(master), self._watch(param, shown))
        return shards.wrapped_like(shown, master)

    def _watch(self, param: torch.Tensor, tensor: torch.Tensor) -> "weakref.ref[torch.UntypedStorage]":
        return weakref.ref(_storage(tensor), partial(_release, self._optimizer, param))


def _release(optimizer_ref: Any, param: torch.Tensor, _: Any) -> None:
    if (optimizer := optimizer_ref()) is not None and param in optimizer._widened and not optimizer._is_inside:
        optimizer._widened[param].pop("grad", None)
        if get(optimizer.state.get(param)) is not None:
            optimizer._widened[param].pop("master", None)


def _is_dense(value: Any) -> bool:
    """Whether it is a tensor with memory of its own, or a DTensor of one."""
    local = shards.local(value)
    return type(local) in (torch.Tensor, torch.nn.Parameter, StateTensor) and local.layout == torch.strided


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    return shards.local(tensor).untyped_storage()
