"""Reading and setting the fp32 values of an optimizer's parameters, singly or as a model's state dict."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from mpt.engine import admission
from mpt.engine.distributed import shards
from mpt.kernels import eager
from mpt.kernels.launches import run_atomically
from mpt.optim.groups import Group, GroupSpec, Member, member_at, members, places
from mpt.optim.state import (
    StateSpec,
    check_parameter,
    master_bits,
    materialize,
    pending_master,
    read_master,
    state_spec,
)
from mpt.optim.tensors import ParamState


class Directory:
    """Finds a parameter in the groups without a search, although they may have been edited since the last time."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[int, int, int]] = {}

    def find(self, groups: list[Group], param: torch.Tensor) -> Member:
        with contextlib.suppress(LookupError):
            if (member := member_at(groups, *self._places[id(param)])).param is param:
                return member
        self._places = {id(groups[place[0]]["params"][place[1]]): place for place in places(groups)}
        if id(param) not in self._places:
            raise ValueError("that tensor is not one of this optimizer's parameters; pass one from param_groups")
        return member_at(groups, *self._places[id(param)])


def get(optimizer: torch.optim.Optimizer, member: Member) -> torch.Tensor:
    check_parameter(member)
    return shards.wrapped_like(read_master(member, optimizer.state.get(member.param, {})), member.param)


def best_value(optimizer: torch.optim.Optimizer, member: Member) -> torch.Tensor:
    """As `get`, for any floating-point parameter, and with no copy of one that is at least fp32."""
    param, values = member.param.detach(), optimizer.state.get(member.param, {})
    master = read_master(member, values) if param.itemsize == 2 else pending_master(member, values)
    return param if master is None else shards.wrapped_like(master, param)


def _check_value(value: Any, model: torch.Tensor, name: str) -> None:
    if not isinstance(value, torch.Tensor) or (model.is_floating_point() and not value.is_floating_point()):
        raise TypeError(f"the value for {name} must be a floating-point tensor; pass one in fp32")
    if (value.is_meta and not model.is_meta) or value.layout != model.layout:
        raise ValueError(f"the value for {name} has no data, or another layout; pass a {model.layout} tensor with data")
    if value.shape != model.shape:
        raise ValueError(f"the value for {name} has shape {tuple(value.shape)}; pass one of {tuple(model.shape)}")
    if value.layout == torch.strided and type(shards.local(value)) in (torch.Tensor, torch.nn.Parameter):
        admission.check_plain(shards.local(value), f"the value for {name}")
    if shards.is_distributed(value) and shards.is_distributed(model):
        shards.check_partner(value, f"the value for {name}", model, name)


def set_all(
    optimizer: torch.optim.Optimizer, spec_of: Callable[[int], GroupSpec], pairs: Iterable[tuple[Member, Any]]
) -> None:
    """`spec_of` takes the index of a group."""
    admission.check_not_tracing()
    chosen, specs = list(pairs), {}
    for member, value in chosen:
        check_parameter(member)
        _check_value(value, member.param, member.name)
        if member.param.dtype != torch.float32 or getattr(
            optimizer.state.get(member.param), "has_pending_master", False
        ):
            specs[member.position] = state_spec(member, spec_of(member.group))
    if specs and not optimizer.state:
        # Distributed checkpointing loads only the keys that a non-empty state has: so all, or none.
        specs = _trainable(optimizer, spec_of) | specs
    shards.wait_for_uploads(member.param for member, _ in chosen)
    run_atomically(materialize([specs[position] for position in sorted(specs)], optimizer.state).commit)
    for member, value in chosen:
        own = shards.local(shards.placed_like(value.detach(), member.param))
        eager.write_master(own, member.weight.detach(), master_bits(member, optimizer.state.get(member.param, {})))


def _trainable(optimizer: torch.optim.Optimizer, spec_of: Callable[[int], GroupSpec]) -> dict[int, StateSpec]:
    """By position, for those that have no state and could."""
    specs = {}
    for member in members(optimizer.param_groups):
        with contextlib.suppress(TypeError, ValueError):
            if member.param.requires_grad and member.param not in optimizer.state:
                check_parameter(member)
                specs[member.position] = state_spec(member, spec_of(member.group))
    return specs


def allocate_missing(optimizer: torch.optim.Optimizer, spec_of: Callable[[int], GroupSpec]) -> None:
    run_atomically(materialize(list(_trainable(optimizer, spec_of).values()), optimizer.state).commit)


def load_full(optimizer: Any, saved: Iterable[tuple[Member, torch.Tensor]]) -> None:
    """Copies full masters into the state, and leaves the weights alone: they may be loaded before or after."""
    for member, value in saved:
        own = shards.local(shards.placed_like(value.detach(), member.param))
        entry = optimizer.state.setdefault(member.param, ParamState())
        entry["master"] = shards.wrapped_like(own.to(member.weight.device, torch.float32, copy=True), member.param)
        entry.has_pending_master = member.param.dtype == torch.float32


def _optimized(optimizer: torch.optim.Optimizer, own: Mapping[str, Any]) -> dict[str, Member]:
    everyone = {id(member.param): member for member in members(optimizer.param_groups)}
    found = {key: everyone[id(value)] for key, value in own.items() if id(value) in everyone}
    if everyone and not found:
        raise ValueError("the model has none of this optimizer's parameters; pass the model that it trains")
    return found


def state_dict(
    optimizer: torch.optim.Optimizer, model: torch.nn.Module, get: Callable[..., torch.Tensor] = get
) -> dict[str, Any]:
    state = model.state_dict(keep_vars=True)
    optimized = _optimized(optimizer, state)
    for key, value in state.items():
        if key in optimized:  # a copy for each name of a tied weight, and contiguous: safetensors asks for both
            state[key] = get(optimizer, optimized[key]).contiguous()
        elif isinstance(value, torch.Tensor):
            state[key] = value.detach()
    return state


def load_state_dict(
    optimizer: torch.optim.Optimizer,
    spec_of: Callable[[int], GroupSpec],
    model: torch.nn.Module,
    state: Mapping[str, Any],
) -> None:
    own = model.state_dict(keep_vars=True)
    optimized = _optimized(optimizer, own)
    for keys, problem in ((own.keys() - state.keys(), "lacks"), (state.keys() - own.keys(), "has the unknown")):
        if keys:
            raise ValueError(f"the state {problem} key {min(keys)!r}; pass a state dict of this model")
    tensors = [key for key, value in own.items() if isinstance(value, torch.Tensor)]
    for key in tensors:
        _check_value(state[key], own[key], repr(key))
    placed = {**state, **{key: shards.placed_like(state[key], own[key]) for key in tensors}}
    # A frozen parameter gets no state, and so no master.
    kept = {key: m for key, m in optimized.items() if m.param.requires_grad or m.param in optimizer.state}
    set_all(optimizer, spec_of, [(member, placed[key]) for key, member in kept.items()])
    # Through the model, for its hooks. It finds the weights as they now are: its own rounding differs on ties.
    model.load_state_dict({**placed, **{key: member.param.detach() for key, member in kept.items()}})
