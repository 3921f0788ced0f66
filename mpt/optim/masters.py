"""Reading and setting the fp32 values of an optimizer's parameters, singly or as a model's state dict."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from mpt.engine import admission
from mpt.engine.distributed import shards
from mpt.kernels import eager
from mpt.kernels.launches import run_atomically
from mpt.optim.groups import Group, GroupSpec, ParamRef, param_refs
from mpt.optim.state import master_bits
from mpt.optim.state.allocation import StateSpec, materialize, state_spec
from mpt.optim.state.tensors import ParamState, States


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


class Masters(NamedTuple):
    """A view of an optimizer, for one call."""

    groups: list[Group]
    state: States
    spec_of: Callable[[int], GroupSpec]  # takes the index of a group

    def get(self, ref: ParamRef) -> torch.Tensor:
        ref.check()
        return shards.wrapped_like(master_bits.read(ref, self.state.get(ref.param, {})), ref.param)

    def best_value(self, ref: ParamRef) -> torch.Tensor:
        """As `get`, for any floating-point parameter, and with no copy of one that is at least fp32."""
        param, values = ref.param.detach(), self.state.get(ref.param, {})
        master = master_bits.read(ref, values) if param.itemsize == 2 else master_bits.pending(ref, values)
        return param if master is None else shards.wrapped_like(master, param)

    def is_kept(self, param: torch.Tensor) -> bool:
        """A frozen parameter gets no state, and so no master. One that has been trained keeps both."""
        return param.requires_grad or param in self.state

    def set(self, pairs: Iterable[tuple[ParamRef, Any]]) -> None:
        admission.check_not_tracing()
        chosen, specs = list(pairs), {}
        for ref, value in chosen:
            ref.check()
            _check_value(value, ref.param, ref.name)
            values = self.state.get(ref.param, {})
            if ref.param.dtype != torch.float32 or values.keys() & master_bits.FIELDS.keys():
                specs[ref.position] = state_spec(ref, self.spec_of(ref.group))
        if specs and not self.state:
            # Distributed checkpointing loads only the keys that a non-empty state has: so all, or none.
            specs = self._missing() | specs
        shards.wait_for_uploads(ref.param for ref, _ in chosen)
        run_atomically(materialize([specs[position] for position in sorted(specs)], self.state).commit)
        for ref, value in chosen:
            shard = shards.local(shards.placed_like(value.detach(), ref.param))
            eager.write_master(shard, ref.weight.detach(), master_bits.stored(ref, self.state.get(ref.param, {})))

    def _missing(self) -> dict[int, StateSpec]:
        """By position, for those that have no state and could."""
        specs = {}
        for ref in param_refs(self.groups):
            with contextlib.suppress(TypeError, ValueError):
                if ref.param.requires_grad and ref.param not in self.state:
                    ref.check()
                    specs[ref.position] = state_spec(ref, self.spec_of(ref.group))
        return specs

    def allocate_missing(self) -> None:
        run_atomically(materialize(list(self._missing().values()), self.state).commit)

    def load_full(self, saved: Iterable[tuple[ParamRef, torch.Tensor]]) -> None:
        """Copies full masters into the state, and leaves the weights alone: they may be loaded before or after."""
        for ref, value in saved:
            master = ref.shard_of("master", value.detach()).to(ref.weight.device, torch.float32, copy=True)
            entry = self.state.setdefault(ref.param, ParamState())
            entry["master"] = shards.wrapped_like(master, ref.param)
            entry.has_pending_master = ref.param.dtype == torch.float32

    def _optimized(self, model_state: Mapping[str, Any]) -> dict[str, ParamRef]:
        refs = {id(ref.param): ref for ref in param_refs(self.groups)}
        found = {key: refs[id(value)] for key, value in model_state.items() if id(value) in refs}
        if refs and not found:
            raise ValueError("the model has none of this optimizer's parameters; pass the model that it trains")
        return found

    def state_dict(self, model: torch.nn.Module, read: Callable[[ParamRef], torch.Tensor]) -> dict[str, Any]:
        state = model.state_dict(keep_vars=True)
        optimized = self._optimized(state)
        for key, value in state.items():
            if key in optimized:  # a copy for each name of a tied weight, and contiguous: safetensors asks for both
                state[key] = read(optimized[key]).contiguous()
            elif isinstance(value, torch.Tensor):
                state[key] = value.detach()
        return state

    def load_state_dict(self, model: torch.nn.Module, state: Mapping[str, Any]) -> None:
        live = model.state_dict(keep_vars=True)
        optimized = self._optimized(live)
        for keys, problem in ((live.keys() - state.keys(), "lacks"), (state.keys() - live.keys(), "has the unknown")):
            if keys:
                raise ValueError(f"the state {problem} key {min(keys)!r}; pass a state dict of this model")
        tensors = [key for key, value in live.items() if isinstance(value, torch.Tensor)]
        for key in tensors:
            _check_value(state[key], live[key], repr(key))
        placed = {**state, **{key: shards.placed_like(state[key], live[key]) for key in tensors}}
        kept = {key: ref for key, ref in optimized.items() if self.is_kept(ref.param)}
        self.set([(ref, placed[key]) for key, ref in kept.items()])
        # Through the model, for its hooks. It finds the weights as they now are: its own rounding differs on ties.
        model.load_state_dict({**placed, **{key: ref.param.detach() for key, ref in kept.items()}})
