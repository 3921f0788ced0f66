"""`eval()` and `train()`, for optimizers whose weights to evaluate are others than those that they train."""

import warnings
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

    def __init__(self, kind: Any, defaults: Group, masters: Masters, swap: Swap) -> None:
        self._kind, self._defaults, self._masters, self._swap = kind, defaults, masters, swap
        self._kept = swap.training_weights or {}

    def _stepped(self) -> list[ParamRef]:
        return [ref for ref in param_refs(self._masters.groups) if "step" in self._masters.state.get(ref.param, ())]

    def _apply(self, function: Callable[..., Any], ref: ParamRef) -> torch.Tensor:
        """A function like `evaluated`, of this rank's shard of the master."""
        ref.check()
        entry, groups = self._masters.state.get(ref.param, {}), self._masters.groups
        weight = self._kept.get(ref.param, ref.weight).to(ref.weight)
        w = master_bits.read(ref._replace(param=shards.wrapped_like(weight, ref.param)), entry)
        if "step" not in entry:
            return w
        stored = groups[0] | formats.decoded(formats.without_aliases(entry, ref.param), ref.param, ref.name)
        state = SimpleNamespace()
        for slot in declaration.slots(self._kind):
            value = shards.local(stored.get(slot.name, torch.nan if slot.starts_from_weight else 0.0))
            value = torch.as_tensor(value, dtype=w.dtype, device=w.device)
            setattr(state, slot.name, or_else(value, w) if slot.starts_from_weight else value.clone())
        options = self._defaults | groups[ref.group]
        with torch.no_grad():
            return function(w, state, SimpleNamespace(**{name: options[name] for name in self._kind.hyperparameters}))

    def evaluated(self, ref: ParamRef) -> torch.Tensor:
        """This rank's shard, in fp32. Where it is NaN, as for an infinite weight, the weight stays."""
        found = self._apply(self._kind.evaluated, ref)
        return or_else(found, self._kept.get(ref.param, ref.weight.detach()).to(found.device, torch.float32))

    def read(self, ref: ParamRef) -> torch.Tensor:
        """While evaluating, the fp32 value of the weight that the model holds. As ever, an outside write counts."""
        if ref.param not in self._kept:
            return self._masters.get(ref)
        value, weight = self.evaluated(ref), ref.weight.detach()
        return shards.wrapped_like(torch.where(value.to(weight.dtype) == weight, value, weight.float()), ref.param)

    def untouched(self) -> Weights:
        """While evaluating, the training weights of the parameters that nobody has loaded since."""
        refs = [ref for ref in self._stepped() if ref.param in self._kept and not self._swap.was_written(ref.param)]
        return {r.param: self._kept[r.param] for r in refs if torch.equal(self.evaluated(r).to(r.weight), r.weight)}

    def _mode(self, trains: bool) -> list[Callable[[], object]]:
        return [partial(group.__setitem__, MODE_KEY, trains) for group in self._masters.groups]

    def begin(self) -> None:
        if not self._swap.is_evaluating:
            self._swap.require_training_weights()
            others = {ref.param: self.evaluated(ref).to(ref.param.dtype) for ref in self._stepped()}
            self._swap.begin_evaluating(others, self._mode(trains=False))

    def end(self) -> None:
        if any(map(self._swap.was_written, self._kept)):
            warnings.warn(
                "the model's weights were written after eval(), and train() puts the training weights back over them; "
                "write them after train(), or load the optimizer's part of the checkpoint before it",
                stacklevel=3,
            )
        # Another package's checkpoint has no training weights. They follow from those that the model has loaded.
        lost = [ref for ref in self._stepped() if ref.param not in self._kept and hasattr(self._kind, "_trained")]
        found = [(ref, shards.wrapped_like(self._apply(self._kind._trained, ref), ref.param)) for ref in lost]
        self._swap.end_evaluating([partial(self._masters.set, found), *self._mode(trains=True)])
