"""`eval()` and `train()`, for optimizers whose weights to evaluate are others than those that they train."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from mpt.engine.distributed import shards
from mpt.optim import declaration
from mpt.optim.groups import Group, ParamRef, param_refs
from mpt.optim.masters import Masters
from mpt.optim.state import formats, master_bits
from mpt.optim.swap import Swap, Weights, or_else

MODE_KEY = "train_mode"  # in every group, where checkpoints keep it


def is_declared(kind: type) -> bool:
    return callable(getattr(kind, "evaluated", None))


def is_saved_evaluating(kind: type, groups: list[Group]) -> bool:
    return is_declared(kind) and not groups[0].get(MODE_KEY, True)


class Evaluation:
    """A view of such an optimizer, for one call."""

    def __init__(self, kind: Any, masters: Masters, swap: Swap) -> None:
        self._kind, self._masters, self._swap = kind, masters, swap
        self._stepped = [ref for ref in param_refs(masters.groups) if "step" in masters.state.get(ref.param, ())]

    def _apply(self, function: Callable[..., Any], ref: ParamRef, weight: torch.Tensor) -> torch.Tensor:
        """A function like `evaluated`, of this rank's shard of the master that goes with that weight."""
        ref.check()
        entry, group = self._masters.state[ref.param], self._masters.groups[ref.group]
        w = master_bits.read(ref._replace(param=shards.wrapped_like(weight.to(ref.weight.device), ref.param)), entry)
        stored = self._masters.groups[0] | formats.decoded(
            formats.without_aliases(entry, ref.param), ref.param, ref.name
        )
        state = SimpleNamespace()
        for slot in declaration.slots(self._kind):
            value = torch.as_tensor(shards.local(stored.get(slot.name, torch.nan if slot.starts_from_weight else 0.0)))
            value = or_else(value, w) if slot.starts_from_weight else value.to(w, copy=True)
            setattr(state, slot.name, value)
        with torch.no_grad():
            found = function(w, state, SimpleNamespace(**{name: group[name] for name in self._kind.hyperparameters}))
        if not isinstance(found, torch.Tensor) or found.shape != w.shape:
            raise TypeError(f"{self._kind.__name__}.evaluated must return a tensor like w, from elementwise operations")
        return found

    def _evaluated(self, ref: ParamRef) -> torch.Tensor:
        return self._apply(self._kind.evaluated, ref, (self._swap.training_weights or {}).get(ref.param, ref.weight))

    def read(self, ref: ParamRef) -> torch.Tensor:
        """While evaluating, the fp32 value of the weight that the model holds."""
        if ref.param in (self._swap.training_weights or ()):
            return shards.wrapped_like(self._evaluated(ref), ref.param)
        return self._masters.get(ref)

    def untouched(self) -> Weights:
        """While evaluating, the training weights of the parameters that nobody has loaded since."""
        kept = self._swap.training_weights or {}
        refs = [ref for ref in self._stepped if ref.param in kept]
        return {r.param: kept[r.param] for r in refs if torch.equal(self._evaluated(r).to(r.weight), r.weight)}

    def _mode(self, trains: bool) -> list[Callable[[], object]]:
        return [partial(group.__setitem__, MODE_KEY, trains) for group in self._masters.groups]

    def begin(self) -> None:
        if not self._swap.is_evaluating:
            self._swap.require_training_weights()
            others = {ref.param: self._evaluated(ref).to(ref.param.dtype) for ref in self._stepped}
            self._swap.begin_evaluating(others, self._mode(trains=False))

    def end(self) -> None:
        if self._swap.is_evaluating:
            # Another package's checkpoint has no training weights. They follow from those that the model has loaded.
            lost = [ref for ref in self._stepped if ref.param not in (self._swap.training_weights or ())]
            found = [(r, shards.wrapped_like(self._apply(self._kind._trained, r, r.weight), r.param)) for r in lost]
            self._swap.end_evaluating([partial(self._masters.set, found), *self._mode(trains=True)])
