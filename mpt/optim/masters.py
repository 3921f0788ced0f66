"""Reading and setting the fp32 values of an optimizer's parameters, singly or as a model's state dict."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from mpt.engine import shards
from mpt.kernels import eager
from mpt.optim.options import Member, Plan, members
from mpt.optim.state import Store, check_parameter, local_extra, need_of, read_master


def member_of(optimizer: torch.optim.Optimizer, param: torch.Tensor) -> Member:
    for member in members(optimizer.param_groups):
        if member.param is param:
            return member
    raise ValueError("that tensor is not one of this optimizer's parameters; pass one from param_groups")


def get(optimizer: torch.optim.Optimizer, member: Member) -> torch.Tensor:
    check_parameter(member)
    return shards.wrapped_like(read_master(member, optimizer.state.get(member.param, {})), member.param)


def _check_value(value: Any, model: torch.Tensor, name: str) -> None:
    if not isinstance(value, torch.Tensor) or (model.is_floating_point() and not value.is_floating_point()):
        raise TypeError(f"the value for {name} must be a floating-point tensor; pass one in fp32")
    if (value.is_meta and not model.is_meta) or value.layout != model.layout:
        raise ValueError(f"the value for {name} has no data, or another layout; pass a {model.layout} tensor with data")
    if value.shape != model.shape:
        raise ValueError(f"the value for {name} has shape {tuple(value.shape)}; pass one of {tuple(model.shape)}")
    if shards.is_distributed(value) and shards.is_distributed(model):
        shards.check_partner(value, f"the value for {name}", model, name)


def set_all(
    optimizer: torch.optim.Optimizer, store: Store, plans: list[Plan], pairs: Iterable[tuple[torch.Tensor, Any]]
) -> None:
    everyone = {id(member.param): member for member in members(optimizer.param_groups)}
    chosen = [(everyone.get(id(param)) or member_of(optimizer, param), value) for param, value in pairs]
    needs = {}
    for member, value in chosen:
        check_parameter(member)
        _check_value(value, member.param, member.name)
        if member.param.dtype != torch.float32:
            needs[member.position] = need_of(member, plans[member.group])
    if needs and not optimizer.state:
        # Distributed checkpointing loads only the keys that a non-empty state has: so all, or none.
        for member in everyone.values():
            with contextlib.suppress(TypeError, ValueError):
                check_parameter(member)
                if member.param.requires_grad:
                    needs.setdefault(member.position, need_of(member, plans[member.group]))
    store.settle([needs[position] for position in sorted(needs)], optimizer.state)
    for member, value in chosen:
        weight, extra = member.weight.detach(), local_extra(member, optimizer.state.get(member.param, {}))
        own = shards.local(shards.placed_like(value.detach(), member.param))
        eager.write_master(own.to(weight.device, torch.float32), weight, extra)


def _optimized(optimizer: torch.optim.Optimizer, own: Mapping[str, Any]) -> dict[str, Member]:
    everyone = {id(member.param): member for member in members(optimizer.param_groups)}
    found = {key: everyone[id(value)] for key, value in own.items() if id(value) in everyone}
    if everyone and not found:
        raise ValueError("the model has none of this optimizer's parameters; pass the model that it trains")
    return found


def state_dict(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> dict[str, Any]:
    state = model.state_dict(keep_vars=True)
    optimized = _optimized(optimizer, state)
    for key, value in state.items():
        if key in optimized:  # a copy for each name of a tied weight, and contiguous: safetensors asks for both
            state[key] = get(optimizer, optimized[key]).contiguous()
        elif isinstance(value, torch.Tensor):
            state[key] = value.detach()
    return state


def load_state_dict(
    optimizer: torch.optim.Optimizer, store: Store, plans: list[Plan], model: torch.nn.Module, state: Mapping[str, Any]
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
    kept = {key: m.param for key, m in optimized.items() if m.param.requires_grad or m.param in optimizer.state}
    set_all(optimizer, store, plans, [(param, placed[key]) for key, param in kept.items()])
    # Through the model, for its hooks. It finds the weights as they now are: its own rounding differs on ties.
    model.load_state_dict({**placed, **{key: param.detach() for key, param in kept.items()}})
