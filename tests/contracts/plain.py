"""Rules with `slots`, run by torch. Their namesakes count by the group and take one `lr`, so they cannot follow every
sequence of calls; `tests/optim/test_namesakes.py` holds the rules to those."""

import copy
from types import SimpleNamespace
from unittest import mock

import torch


def globals_of(kind, group):
    names = [name for name, extent in kind.slots.items() if extent == "global"]
    return {name: torch.tensor(float(group.get(name, 0.0)), dtype=torch.float64) for name in names}


class PlainSlots(torch.optim.Optimizer):
    kind = None

    def __init__(self, params, **options):
        super().__init__(params, {**self.kind.hyperparameters, "maximize": False, **options})

    def add_param_group(self, param_group):
        shared = globals_of(self.kind, self.param_groups[0]) if self.param_groups else {}
        super().add_param_group(param_group | shared)

    def _run(self, p, group, shared, total):
        """The new weight and the state that the rule touches, with nothing written."""
        w, extents = p.detach().clone(), dict.fromkeys((*self.kind.moments, *self.kind.squares)) | self.kind.slots
        zeros = torch.zeros_like(w)
        starts = {None: zeros, "weight": w, "tensor": zeros.sum(), "global": None}
        starts |= {"row": zeros.sum(-1, keepdim=True), "column": zeros.sum(-2, keepdim=True)} if w.ndim > 1 else {}
        old = {name: starts[extent] for name, extent in extents.items() if extent in starts}
        old |= copy.deepcopy(self.state.get(p, {})) | shared
        state, step = SimpleNamespace(**old), old.get("step", torch.zeros(())) + 1
        with mock.patch("mpt.optim.rules.prodigy.total", total):
            new = self.kind.rule(
                w, -p.grad if group["maximize"] else p.grad, state, SimpleNamespace(**group), int(step)
            )
        touched = {name: value for name, value in vars(state).items() if value is not zeros}
        return new, touched | {"step": step}

    @torch.no_grad()
    def step(self, closure=None):
        """A first run of the rule finds the operands of its totals, and a second gets their sums."""
        pairs = [(p, group) for group in self.param_groups for p in group["params"] if p.grad is not None]
        shared, operands = globals_of(self.kind, self.param_groups[0]), []
        for p, group in pairs:
            operands.append([])
            self._run(p, group, shared, lambda x: operands[-1].append(x) or x)
        for p, group in pairs:
            totals = map(sum, zip(*operands, strict=True))
            new, state = self._run(p, group, shared, lambda _, totals=totals: next(totals))
            p.copy_(new)
            self.state[p].update({key: value for key, value in state.items() if key not in shared})
            for each in self.param_groups:
                each.update({key: float(state[key]) for key in shared})


def with_slots(kind):
    return type("Plain", (PlainSlots,), {"kind": kind})
