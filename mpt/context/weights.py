"""A context's masters and working weights: two flat buffers, and the leaf tensors that users hold."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from mpt.context.flat import FlatBuffer, unknown_name
from mpt.engine import admission, layouts
from mpt.engine.admission import Operand
from mpt.engine.arguments import TensorArgs

Named = Mapping[str, torch.Tensor | None]


class NamedWeights:
    """A flat buffer, and the leaf tensors through which the user sees it."""

    def __init__(self, buffer: FlatBuffer, kind: str) -> None:
        self.buffer, self._kind = buffer, kind
        self._views = dict(self.buffer)
        # A buffer's views share one version counter, and `.data` gives each its own. Otherwise an update of one
        # name would spoil the pending backward passes of all the others.
        with torch.inference_mode(False):
            self.leaves = {name: view.data for name, view in self._views.items()}
        self._versions_when_cast: dict[str, int] = {}

    def note_cast(self, names: Iterable[str]) -> None:
        self._versions_when_cast.update((name, self.leaves[name]._version) for name in names)

    def is_as_cast(self, name: str) -> bool:
        """Whether nothing has written this master since it was last cast to its working weight."""
        return self._versions_when_cast.get(name) == self.leaves[name]._version

    def leaf(self, name: str) -> torch.Tensor:
        if name not in self.leaves:
            raise unknown_name(name, self.leaves)
        return self.leaves[name]

    def operand(self, names: Sequence[str]) -> Operand:
        """Known names' leaves. Each must still lie in the buffer, which is what checkpoints and pickles hold."""
        operand = Operand([self.leaves[name] for name in names], lambda k: f"the {self._kind} {names[k]!r}")
        found = list(map(torch.Tensor.data_ptr, operand.tensors))
        expected = [self._views[name].data_ptr() for name in names]
        if found != expected:
            index = next(k for k, address in enumerate(found) if address != expected[k])
            raise RuntimeError(
                f"{operand.name(index)} has left its flat buffer, as after `tensor.data = value`; "
                "reset() and initialize() again, and write in place with copy_()"
            )
        return operand

    def as_data(self) -> dict[str, Any]:
        """Without the leaves, each of which `pickle` would give a copy of the whole buffer."""
        self.operand(list(self.leaves))
        autograd = {name: (leaf.requires_grad, leaf.grad) for name, leaf in self.leaves.items()}
        return {"buffer": self.buffer, "kind": self._kind, "autograd": autograd}

    @classmethod
    def from_data(cls, data: Any) -> NamedWeights:
        if not isinstance(data, dict):  # release 0.1.0's object; see `legacy`
            weights = cls(data.buffer, data._kind)
            for name, leaf in data.leaves.items():
                leaf.data, weights.leaves[name] = weights.leaves[name], leaf
            return weights
        weights = cls(data["buffer"], data["kind"])
        for name, (requires_grad, grad) in data["autograd"].items():
            weights.leaves[name].requires_grad_(requires_grad).grad = grad
        return weights


class FlatWeights(NamedTuple):
    masters: NamedWeights
    working: NamedWeights

    @property
    def device(self) -> torch.device:
        return self.masters.buffer.flat.device

    def match(self, grads: Named) -> tuple[list[str], Operand]:
        """The names that have a gradient, and those gradients. One tensor may serve two names, and counts for both."""
        if not grads.keys() <= self.masters.leaves.keys():
            raise unknown_name(next(name for name in grads if name not in self.masters.leaves), self.masters.leaves)
        given = TensorArgs(grads, "grads")
        names, present = list(grads), not_none(given)
        return [names[index] for index in present], given.operand(present)

    def checked(self, grads: Named) -> dict[str, torch.Tensor]:
        """Those that are not None, once each is known to fit its master."""
        names, given = self.match(grads)
        masters = self.masters.operand(names)
        for k, (grad, master) in enumerate(zip(given.tensors, masters.tensors, strict=True)):
            admission.check(grad, given.name(k))
            layouts.check_partner(grad, given.name(k), master, masters.name(k))
        return dict(zip(names, given.tensors, strict=True))


def not_none(given: TensorArgs) -> list[int]:
    return [index for index, value in enumerate(given.values) if value is not None]
