"""Notices when the state of some parameters comes to lie in other memory. It keeps none of that alive."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from mpt.engine.distributed.shards import local
from mpt.engine.guard import Guard
from mpt.optim.state.allocation import StateSpec
from mpt.optim.state.formats import is_written
from mpt.optim.state.tensors import ParamState, State, States, edits, origin_of

_address = torch.Tensor.data_ptr


class _Snapshot:
    """Of where and how tensors lie."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._guard, self._addresses = Guard(tensors), list(map(_address, tensors))

    def holds(self, tensors: Sequence[Any]) -> bool:
        return self._guard.holds(tensors) and list(map(_address, tensors)) == self._addresses


class Watch:
    """mpt's own tensors and dicts cost nothing for each while nobody edits them. A user's are checked every time."""

    def __init__(self, state: States, specs: Sequence[StateSpec]) -> None:
        self._specs = specs
        tensors, aliases = self._look(state)
        origins = list(map(origin_of, tensors))
        # While none of them has died, no other tensor can have taken one's id or address.
        self._dead: list[Any] = []
        watched = [*tensors, *aliases, *(origin.memory() for origin in origins if origin)]
        self._weakrefs: list[Any] = [weakref.ref(each, self._dead.append) for each in watched]
        self._ids, self._all = list(map(id, (*tensors, *aliases))), _Snapshot(tensors)
        holders = (origin.version_holder for origin in origins if origin)
        self._version_holders = list({id(holder): holder for holder in holders}.values())
        self._foreign = [ref for ref, origin in zip(self._weakrefs, origins, strict=False) if not origin]
        self._foreign_snapshot = _Snapshot([ref() for ref in self._foreign])
        self._note_checked(state)

    def _look(self, state: States) -> tuple[list[Any], list[Any]]:
        """The tensors that kernels use, and those under the other keys that a user may set."""
        entries = [(spec, state.get(spec.ref.param) or {}) for spec in self._specs]
        tensors = [local(entry.get(key)) for spec, entry in entries for key in spec.fields]
        aliases = [local(entry.get(key)) for spec, entry in entries for key in spec.group.format.aliases]
        return tensors, aliases

    def _counters(self) -> list[int]:
        return [edits[0], *(holder._version for holder in self._version_holders)]

    def _note_checked(self, state: States) -> None:
        reports = isinstance(state, State) and all(isinstance(state[s.ref.param], ParamState) for s in self._specs)
        self._checked = (weakref.ref(state) if reports else None), self._counters()

    def holds(self, state: States) -> bool:
        if self._dead:
            return False
        reporting, counters = self._checked
        if reporting and reporting() is state and self._counters() == counters:
            return not self._foreign or self._foreign_snapshot.holds([ref() for ref in self._foreign])
        tensors, aliases = self._look(state)
        if list(map(id, (*tensors, *aliases))) != self._ids or not self._all.holds(tensors):
            return False
        if any(map(is_written, aliases)):
            return False
        self._note_checked(state)
        return True

    def mark_written(self) -> None:
        """Tells autograd of a step, which is no edit. Call it only while `holds`."""
        torch.autograd.graph.increment_version([*self._version_holders, *(ref() for ref in self._foreign)])
        self._checked = self._checked[0], self._counters()
