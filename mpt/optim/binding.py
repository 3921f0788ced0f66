"""Ties an optimizer's parameters, gradients and state to the engine's tables, and notices when they change.

The checks in `holds` and `aim` run on every step, so they are a few C loops over lists. Anything that looks
at tensors one by one in Python runs only after one of them has failed.
"""

import contextlib
from collections.abc import Iterator
from itertools import chain, compress
from operator import is_
from typing import Any

import numpy as np
import torch

from mpt.engine import tensors
from mpt.engine.batch import Batch
from mpt.engine.guard import Guard
from mpt.engine.ledger import Ledger
from mpt.engine.part import Entry
from mpt.engine.units import unit_length
from mpt.kernels.layout import (
    ABSENT,
    DTYPES,
    GRAD,
    MASTER,
    MAX_MOMENTS,
    MOMENT,
    REFERENCE,
    SQUARES,
    STEP,
    UNITS,
    WEIGHT,
    Gauge,
    Variant,
)
from mpt.optim.options import Group, Member, Plan, members
from mpt.optim.state import Store, extra_of, need_of
from mpt.optim.watch import Watch

_address = torch.Tensor.data_ptr


def _listed(groups: list[Group]) -> list[torch.Tensor]:
    return list(chain.from_iterable(group["params"] for group in groups))


def _check_gradient(member: Member, grad: torch.Tensor) -> None:
    name = f"the gradient of {member.name}"
    tensors.check(grad, name)
    tensors.check_partner(grad, name, member.param, "the parameter")


def _select(everyone: list[Member], plans: list[Plan], state: Any, store: Store) -> list[Member]:
    """Those with a gradient, checked; and those that are ready for one, so that its return costs nothing."""
    chosen = []
    for member in everyone:
        if member.param.grad is not None:
            tensors.check(member.param, member.name)
            _check_gradient(member, member.param.grad)
            chosen.append(member)
        elif member.param in state:
            with contextlib.suppress(TypeError, ValueError):
                tensors.check(member.param, member.name)
                if not store.misfits(need_of(member, plans[member.group]), state[member.param]):
                    chosen.append(member)
    tensors.check_disjoint([member.param for member in chosen], lambda index: chosen[index].name)
    return chosen


class Binding:
    def __init__(self, groups: list[Group], plans: list[Plan], state: Any, store: Store, ledger: Ledger) -> None:
        """Checks everything first, then gives state to the parameters that have a gradient."""
        everyone = list(members(groups))
        self._members = _select(everyone, plans, state, store)
        self._params = [member.param for member in self._members]
        needs = [need_of(member, plans[member.group]) for member in self._members]
        clamps = any(plan.clamps for plan in plans)  # then all do, with no limit if need be, in one launch
        entries = [_entry(member, plans[member.group], clamps) for member in self._members]
        home = everyone[0].param.device if everyone else torch.device("cpu")
        with torch.inference_mode(False):
            self.batch = Batch(entries, len(groups), ledger, home)
        store.settle(needs, state)

        self._plans, self._sizes, self._listed = (
            plans,
            [len(group["params"]) for group in groups],
            _listed(groups),
        )
        bound = set(map(id, self._params))
        self._unbound = [member.param for member in everyone if id(member.param) not in bound]
        self._param_guard, self._weights = Guard(self._params), list(map(_address, self._params))
        self._layouts = [need.layout for need in needs]
        self._scattered = [
            row for row, param in enumerate(self._params) if not tensors.has_layout(param, needs[row].layout)
        ]
        self._grad_dtypes = [entry.variant.grad for entry in entries]
        self._present: list[bool] | None = None
        self._addresses: list[int] | None = None
        self._point_at_state([state[param] for param in self._params])
        self._state = Watch(state, [state[need.member.param][key] for need in needs for key in need.dtypes])

    def _point_at_weights(self, addresses: list[int]) -> None:
        self.batch.point(WEIGHT, addresses)
        self.batch.point(REFERENCE, addresses)

    def _point_at_state(self, states: list[dict[str, Any]]) -> None:
        self._point_at_weights(self._weights)
        self.batch.point(STEP, [_address(state["step"]) for state in states])
        extras = map(extra_of, self._params, states)
        self.batch.point(MASTER, [0 if extra is None else _address(extra) for extra in extras])
        keys = [self._plans[member.group].moments for member in self._members]
        for k in range(MAX_MOMENTS):
            column = [_address(s[own[k]]) if k < len(own) else 0 for s, own in zip(states, keys, strict=True)]
            self.batch.point(MOMENT + k, column)

    def holds(self, groups: list[Group], plans: list[Plan], state: Any) -> bool:
        """Whether the parameters and their state are still those that were bound."""
        return (
            plans == self._plans
            and [len(group["params"]) for group in groups] == self._sizes
            and all(map(is_, _listed(groups), self._listed))
            and self._param_guard.holds(self._params)
            and list(map(_address, self._params)) == self._weights
            and self._state.holds(state)
            and all(param.grad is None for param in self._unbound)
        )

    def gradients(self) -> list[torch.Tensor] | None:
        """This step's gradients, checked; or None if one has a dtype that the tables were not made for."""
        grads: list[Any] = [param.grad for param in self._params]
        present = [grad is not None for grad in grads]
        grads = list(compress(grads, present))
        if present != self._present or not self._grad_guard.holds(grads):
            rows = list(compress(range(len(present)), present))
            for row, grad in zip(rows, grads, strict=True):
                _check_gradient(self._members[row], grad)
            if any(DTYPES[grad.dtype] != self._grad_dtypes[row] for row, grad in zip(rows, grads, strict=True)):
                return None
            self._rows, self._updated = np.array(rows, np.int64), list(compress(self._params, present))
            self._restrided = [k for k, row in enumerate(rows) if not tensors.has_layout(grads[k], self._layouts[row])]
            self._grad_guard: Guard = Guard(grads)
            self._present, self._addresses = present, None
        return grads

    @contextlib.contextmanager
    def aimed_at(self, grads: list[torch.Tensor]) -> Iterator[Batch]:
        """The batch, pointing at these gradients. Layouts that kernels cannot walk go through copies."""
        for k in self._restrided:
            _check_gradient(self._members[self._rows[k]], grads[k])
            grads[k] = tensors.copy_as(grads[k], self._layouts[self._rows[k]])
        if (addresses := list(map(_address, grads))) != self._addresses:
            column = np.full(len(self._params), ABSENT, np.int64)
            column[self._rows] = addresses
            for k in tensors.maybe_freed(grads, addresses):
                _check_gradient(self._members[self._rows[k]], grads[k])
            self.batch.point(GRAD, column)
            self._addresses = addresses
        copies = {
            row: tensors.copy_as(self._params[row], self._layouts[row])
            for row in self._scattered
            if self._params[row].grad is not None
        }
        if copies:
            self._point_at_weights([_address(copies.get(row, p)) for row, p in enumerate(self._params)])

        yield self.batch

        for row, copy in copies.items():
            self._params[row].detach().copy_(copy)
        torch.autograd.graph.increment_version(self._updated)
        self._state.mark_written()


def _entry(member: Member, plan: Plan, clamps: bool) -> Entry:
    param = member.param
    grad_dtype = param.grad.dtype if param.grad is not None else param.grad_dtype or param.dtype
    weight = DTYPES[param.dtype]
    grad = DTYPES.get(grad_dtype, weight)
    variant = Variant(plan.rule, grad, weight, plan.master_format(param.dtype, member.name), plan.by_units)
    gauge = Gauge(grad, UNITS, clamps, weight) if plan.by_units else Gauge(grad, SQUARES, clamps)
    unit = unit_length(param) if plan.by_units else 0
    return Entry(param.device, variant, gauge, param.numel(), member.group, member.position, unit)
