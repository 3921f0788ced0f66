"""What the tests of rules share: a maker of optimizers, a rule with chained reductions, and the rule run by torch."""

from types import SimpleNamespace
from typing import ClassVar

import torch

import mpt
from tests.distributed.helpers import spread, whole
from tests.helpers import parameters_of, set_random_grads

# One input that rounds to another bf16 number makes every product of Muon's iteration round otherwise. torch's own
# result then moves by up to about 4%.
MUON_TOLERANCE = 0.04


def optimizer_class(rule, moments=(), squares=(), **hyperparameters):
    declared = {"hyperparameters": hyperparameters, "moments": tuple(moments), "squares": tuple(squares)}
    return type("Custom", (mpt.Optimizer,), {**declared, "rule": staticmethod(rule)})


class Centered(mpt.Optimizer):
    """The norm needs the mean first. The step grows with the gradient, so that a wrong clip or scale shows."""

    hyperparameters: ClassVar = {"lr": 0.1, "beta": 0.5, "center": True}
    moments = ("exp_avg",)

    @staticmethod
    def rule(w, g, state, hp, step):
        state.exp_avg = hp.beta * state.exp_avg + g
        u = state.exp_avg - 0.5 * state.exp_avg.mean() if hp.center else state.exp_avg
        return w - hp.lr * u / (u.norm() + step)


class NormalisedMuon(mpt.Muon):
    """A reduction after the matrix function."""

    @staticmethod
    def rule(w, g, state, hp, step):
        update = mpt.Muon.rule(w, g, state, hp, step) - w
        return w + hp.lr * update / update.norm()


class CoupledMuon(mpt.Muon):
    """The matrix depends on the weight."""

    @staticmethod
    def rule(w, g, state, hp, step):
        return mpt.Muon.rule(w, g + 0.5 * w, state, hp, step)


class DoubleMuon(mpt.Muon):
    """The second matrix depends on the result for the first."""

    @staticmethod
    def rule(w, g, state, hp, step):
        halfway = mpt.Muon.rule(w, g, state, hp, step)
        return mpt.Muon.rule(halfway, g + halfway, state, hp, step)


class BorrowedMuon(mpt.Optimizer):
    """Muon's rule, without its class."""

    hyperparameters: ClassVar = dict(mpt.Muon.hyperparameters)
    moments = mpt.Muon.moments
    rule = staticmethod(mpt.Muon.rule)


MUON_VARIANTS = (NormalisedMuon, CoupledMuon, DoubleMuon, BorrowedMuon)


def assert_steps_as_on_plain_tensors(opt, place=lambda grad, p: grad.to(p.device), whole=torch.Tensor.cpu):
    """For a rule with Muon's iteration, step by step and as a share of the update. With shards, `place` cuts a
    gradient like its parameter, and `whole` gathers a tensor."""
    params, (group,) = parameters_of(opt), opt.param_groups
    states = [SimpleNamespace(momentum_buffer=torch.zeros(p.shape)) for p in params]
    for step in (1, 2):
        starts, grads = [whole(p.detach()).clone() for p in params], [torch.randn(p.shape) for p in params]
        for p, grad in zip(params, grads, strict=True):
            p.grad = place(grad, p)
        opt.step()
        for p, start, grad, state in zip(params, starts, grads, states, strict=True):
            expected = opt.rule(start, grad, state, SimpleNamespace(**group), step)
            assert (whole(p.detach()) - expected).norm() < MUON_TOLERANCE * (expected - start).norm()


def cut_like(tensor, p):
    return spread(tensor, p.device_mesh, *p.placements) if hasattr(p, "placements") else tensor


class PlainRule(torch.optim.Optimizer):
    """A torch optimizer that runs the rule of `kind` on plain tensors, in the parameters' dtype."""

    kind: ClassVar[type[mpt.Optimizer]]

    def __init__(self, params, **options):
        super().__init__(params, {**self.kind.hyperparameters, "maximize": False, **options})

    def rule_of(self, group):
        return self.kind, group

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            kind, options = self.rule_of(group)
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["step"] = state.get("step", torch.zeros(())) + 1
                zeros = torch.zeros_like(whole(p))
                moments = {key: whole(state[key]) if key in state else zeros for key in (*kind.moments, *kind.squares)}
                moments, grad = SimpleNamespace(**moments), -p.grad if group["maximize"] else p.grad
                new = kind.rule(whole(p), whole(grad), moments, SimpleNamespace(**options), int(state["step"]))
                p.copy_(cut_like(new, p))
                state.update({key: cut_like(value, p) for key, value in vars(moments).items() if value is not zeros})


class PlainLamb(PlainRule):
    kind = mpt.Lamb


class PlainLion(PlainRule):
    kind = mpt.Lion


class PlainCentered(PlainRule):
    kind = Centered


class PlainMuon(PlainRule):
    """torch's Muon has no groups under AdamW."""

    kind = mpt.Muon

    def rule_of(self, group):
        return (self.kind, group) if group.get("use_muon", True) else (mpt.AdamW, mpt.AdamW.hyperparameters | group)


def in_plain_torch(kind):
    """The torch optimizer that does what this one of mpt's does: its namesake, or else its rule on plain tensors."""
    plain = {each.kind: each for each in (PlainLamb, PlainLion, PlainCentered, PlainMuon)}
    return plain.get(kind) or getattr(torch.optim, kind.__name__)


class Eager:
    """Runs an optimizer's rule on plain float64 tensors, with the hyperparameters that its groups have."""

    def __init__(self, opt):
        self.opt, self.steps = opt, 0
        self.weights = {p: p.detach().cpu().double() for p in parameters_of(opt)}
        zeros = dict.fromkeys((*opt.moments, *opt.squares))
        self.state = {
            p: SimpleNamespace(**{key: torch.zeros_like(w) for key in zeros}) for p, w in self.weights.items()
        }

    def step(self, grads=None):
        self.steps += 1
        step = torch.tensor(self.steps, dtype=torch.float64)
        for group in self.opt.param_groups:
            hp = SimpleNamespace(**{k: v.item() if torch.is_tensor(v) else v for k, v in group.items()})
            for p in group["params"]:
                g = (grads[p] if grads else p.grad).cpu().double()
                self.weights[p] = self.opt.rule(self.weights[p], g, self.state[p], hp, step)

    def train(self, steps):
        for _ in range(steps):
            set_random_grads(parameters_of(self.opt))
            self.step()
            self.opt.step()

    def check(self):
        for p, w in self.weights.items():
            assert_near(self.opt.master_weights(p), w)
            for key, expected in vars(self.state[p]).items():
                assert_near(self.opt.state[p][key], expected)


def assert_near(actual, expected):
    """Within 16 fp32 roundings of the largest element: a few steps of a few operations, whose terms may cancel."""
    actual, expected = (each.detach().cpu().double() for each in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=16 * 2.0**-24 * expected.abs().max().item())
