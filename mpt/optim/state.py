"""Keeps each parameter's state complete, in the right format, and in flat buffers."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mpt.engine import buffers, shards, tensors
from mpt.engine.tensors import Layout
from mpt.kernels import eager
from mpt.kernels.layout import FULL, SPLIT
from mpt.optim.options import Member, Plan
from mpt.optim.watch import ParamState, StateView

Values = dict[str, Any]  # one parameter's state, wherever it comes from

EXTRAS = {SPLIT: ("remainder", torch.int16), FULL: ("master", torch.float32)}
EXTRA_DTYPES = dict(EXTRAS.values())
_SCALAR: Layout = (torch.Size(), ())


class Need(NamedTuple):
    """The state that one parameter should have."""

    member: Member
    dtypes: dict[str, torch.dtype]
    layout: Layout


def check_parameter(member: Member) -> None:
    shards.check(member.param, member.name)
    tensors.check(member.weight, member.name)


def need_of(member: Member, plan: Plan) -> Need:
    dtypes = plan.dtypes()
    if (master := plan.master_format(member.param.dtype, member.name)) in EXTRAS:
        dtypes.update([EXTRAS[master]])
    return Need(member, dtypes, tensors.layout_of(member.weight, plan.by_units))


def narrowed(key: str, value: Any) -> Any:
    """Undoes `checkpoint.exported`. Not only on loading: `ZeroRedundancyOptimizer` puts state in place by itself."""
    return value.short() if key == "remainder" and getattr(value, "dtype", None) == torch.int32 else value


def extra_of(param: torch.Tensor, state: Values) -> torch.Tensor | None:
    """The remainder or master in `state` that can belong to this weight, in whichever format it is."""
    keys = {torch.bfloat16: ("remainder", "master"), torch.float16: ("master",)}.get(param.dtype, ())
    for key in keys:
        # In another dtype it has been through torch's `load_state_dict`, which casts, and means nothing.
        if isinstance(extra := narrowed(key, state.get(key)), torch.Tensor) and extra.dtype == EXTRA_DTYPES[key]:
            return extra
    return None


def local_extra(member: Member, state: Values) -> torch.Tensor | None:
    """`extra_of`, checked, as this rank's shard."""
    if (extra := extra_of(member.param, state)) is None:
        return None
    check_value(member, "master", extra)
    return shards.local(shards.placed_like(extra, member.param))


def read_master(member: Member, state: Values) -> torch.Tensor:
    """Of this rank's shard."""
    weight, extra = member.weight.detach(), local_extra(member, state)
    return eager.read_master(weight, None if extra is None else extra.to(weight.device))


def recover_master(member: Member, state: Values) -> torch.Tensor:
    """The best fp32 value there is. A 16-bit run's checkpoints may have been loaded into an fp32 model."""
    param = member.param.detach()
    if param.itemsize == 2 or shards.is_distributed(param):
        return shards.wrapped_like(read_master(member, state), param)
    for dtype in (torch.bfloat16, torch.float16) if state.keys() & EXTRA_DTYPES.keys() else ():
        weight = param.to(dtype)
        if extra_of(weight, state) is not None and torch.equal(weight.to(param.dtype), param):
            return read_master(member._replace(param=weight), state)
    return param.float()


def check_value(member: Member, key: str, value: Any) -> None:
    """Raises unless `value` can be copied into a parameter's state."""
    if key == "step" and isinstance(value, int | float):
        return
    remedy = "load a checkpoint of this model, or delete the parameter's state to start it afresh"
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta:
        raise ValueError(f"'{key}' of {member.name} is not a dense tensor with data; {remedy}")
    if value.numel() != 1 if key == "step" else value.shape != member.param.shape:
        raise ValueError(
            f"'{key}' of {member.name} has shape {tuple(value.shape)}, "
            f"but the parameter has {tuple(member.param.shape)}; {remedy}"
        )
    if key != "step" and shards.is_distributed(value) and shards.is_distributed(member.param):
        shards.check_partner(value, f"'{key}' of {member.name}", member.param, "the parameter")


class Store:
    """Allocates state. It never writes into a tensor that was replaced, which its owner may still be using,
    and holds none itself, so a buffer is freed once `optimizer.state` has let go of its views."""

    def __init__(self) -> None:
        self._views: weakref.WeakValueDictionary[tuple[int, str], torch.Tensor] = weakref.WeakValueDictionary()
        self._addresses: dict[tuple[int, str], int] = {}

    def own(self, param: torch.Tensor, key: str) -> torch.Tensor | None:
        """The view that was last allocated for this, if it still is one."""
        view = self._views.get((id(param), key))
        return view if view is not None and view.data_ptr() == self._addresses[id(param), key] else None

    def misfits(self, need: Need, state: Values) -> list[str]:
        """The keys for which `state` holds nothing that kernels can use as it is."""
        param = need.member.param

        def fits(key: str, view: torch.Tensor | None) -> bool:
            return (
                view is not None
                and id(view) == id(shards.local(state.get(key)))
                and (view.dtype, view.device) == (need.dtypes[key], need.member.weight.device)
                and tensors.has_layout(view, _SCALAR if key == "step" else need.layout)
                and tensors.has_memory(view)
            )

        return [key for key in need.dtypes if not fits(key, self.own(param, key))]

    def rehouse(self, needs: Sequence[Need], states: Sequence[Values]) -> list[ParamState]:
        """New state dicts that meet the needs, with the values of the old and zeros for what they lack.

        Nothing that exists is changed, so a failure on the way loses nothing.
        """
        wanted: dict[tuple[str, torch.dtype, torch.device], list[int]] = {}
        for index, (need, state) in enumerate(zip(needs, states, strict=True)):
            for key in self.misfits(need, state):
                if state.get(key) is not None:
                    check_value(need.member, key, state[key])
                wanted.setdefault((key, need.dtypes[key], need.member.weight.device), []).append(index)

        housed, placed = [ParamState(state) for state in states], []
        with torch.inference_mode(False), torch.no_grad():
            for (key, dtype, device), indices in wanted.items():
                params = [needs[index].member.param for index in indices]
                layouts = [_SCALAR if key == "step" else needs[index].layout for index in indices]
                for index, param, view in zip(
                    indices, params, buffers.allocate(layouts, dtype, device)[1], strict=True
                ):
                    _fill(view, key, param, states[index].get(key))
                    view.__class__ = StateView
                    housed[index][key] = view if key == "step" else shards.wrapped_like(view, param)
                    placed.append(((id(param), key), view))
        for place, view in placed:
            self._views[place], self._addresses[place] = view, view.data_ptr()
        return housed

    def settle(self, needs: Sequence[Need], state: dict[torch.Tensor, Any]) -> None:
        """Brings the optimizer's `state` to what the needs say, keeping every fp32 value."""
        old = [state.get(need.member.param, {}) for need in needs]
        for need, before in zip(needs, old, strict=True):
            local_extra(need.member, before)
        for need, before, after in zip(needs, old, self.rehouse(needs, old), strict=True):
            param = need.member.param
            for key in EXTRA_DTYPES.keys() - need.dtypes.keys():
                after.pop(key, None)
            was, now = extra_of(param, before), extra_of(param, after)
            if was is not None and now is not None and was.dtype != now.dtype:
                # The formats round ties differently, so the weight is written too.
                eager.write_master(read_master(need.member, before), need.member.weight.detach(), shards.local(now))
            if "momentum_buffer" in after:  # SGD knows a new buffer by a count of zero
                if before.get("momentum_buffer") is None:
                    after["step"].zero_()
                elif before.get("step") is None:
                    after["step"].fill_(1)
            entry = state.setdefault(param, ParamState())
            entry.clear()
            entry.update(after)


def _fill(view: torch.Tensor, key: str, param: torch.Tensor, value: Any) -> None:
    value = narrowed(key, value)
    if key in EXTRA_DTYPES and getattr(value, "dtype", None) != view.dtype:
        value = param if key == "master" else None
    if isinstance(value, torch.Tensor):
        own = shards.local(value if key == "step" else shards.placed_like(value, param))
        view.copy_(own.reshape(view.shape))
    elif value is not None:
        view.fill_(value)
