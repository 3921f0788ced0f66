"""A user's rule: each mistake in it is named, and it gets all that the built-in optimizers have."""

import itertools
import math
import random
import re

import numpy as np
import pytest
import torch

import mpt
from mpt.engine.plan import Plan
from tests.engine.test_plan import Graph
from tests.helpers import (
    FP16,
    INF,
    assert_same_bits,
    cases,
    clones,
    parameter,
    random_parameters,
    set_random_grads,
    snapshot,
)
from tests.rules import Centered, Eager, optimizer_class

# A line of a rule, and the remedy that its error must give.
MISTAKES = {
    "if g > 0: pass": "torch.where",
    "if hp.lr == 0: pass": "branch on a hyperparameter that is a bool",
    "g = max(g.norm(), 1)": "torch.minimum or clamp",
    "g = (g > 0) and (w > 0)": "& | ~",
    "g = 0 < g < 1": "& | ~",
    "g = g > 0 & w": "with the brackets",
    "g = torch.where(g, w, 0)": "need comparisons",
    "g = (g > 0).mean()": "torch.where(condition, 1.0, 0.0)",
    "g = 1 - (g > 0)": "torch.where(condition, 1.0, 0.0)",
    "g = (g > 0).float()": "torch.where(mask, 1.0, 0.0)",
    "g = math.sqrt(1 - hp.lr**step)": "x ** 0.5",
    "g = g * isinstance(g, torch.Tensor)": "torch.is_tensor(x)",
    "g = round(step)": "make a count a constant",
    "for _ in range(hp.lr): pass": "make a count a constant",
    "g = np.sqrt(g)": "a rule may use",
    "g = g.norm().item()": "leave it out",
    "g = g.tanh()": "a rule may use",
    "g = torch.sin(g)": "a rule may use",
    "g = g @ w": "a rule may use",
    "g = step % 2": "a rule may use",
    "g = torch.max(g, w)": "torch.maximum(a, b)",
    "g = torch.linalg.norm(g)": "x.norm()",
    "g = torch.randn_like(g)": "no random numbers",
    "g = torch.zeros_like(g)": "the number itself",
    "g = g.addcmul(g, w)": "x + value * a * b",
    "g = g.add(w, alpha=2)": "a + alpha * b",
    "g = g.mean(dim=0)": "spans the whole parameter",
    "g = g.norm(1)": "spans the whole parameter",
    "g = g / g.numel()": "use mean()",
    "g = g[0]": "cannot index",
    "g[g > 1] = 1": "torch.where(mask, a, b)",
    "g = g * torch.ones(3)": "single numbers",
    "g = g * hp.betas": "Unpack a tuple",
    "g = g * hp.decay": "`is None`",
    "w.add_(g)": "x = x.add(...)",
    "w.data = w - g": "return the new weight",
    "state.m.copy_(g)": "state.exp_avg = value",
    "state.v = g": "add it to `moments` or `squares`",
    "g = state['m']": "write state.m",
    "g = hp.eps": "add it to `hyperparameters`",
    "hp.lr = 1": "local variable",
    "b1, b2, b3 = hp.betas": "not enough values",
}
# Those of the rule as a whole, which are reported at its `def`.
WHOLE_MISTAKES = {
    "return": "return the new weight",
    "return w, state": "return the new weight",
    "return w.norm()": "return the new weight",
    "return w > 0": "return the new weight",
    "return -hp.lr * g": "not the update",
    "g = 0.9 * state.m + g": "write state.m = ...",
    "g = g * random.random()": "use step or a hyperparameter",
    "g = g / next(counter)": "use step or a hyperparameter",
}


def error_of(path, *lines):
    path.write_text("\n    ".join(lines) + "\n")
    scope = {"torch": torch, "math": math, "np": np, "random": random, "counter": itertools.count(1), "kept": []}
    exec(compile(path.read_text(), path, "exec"), scope)
    cls = optimizer_class(scope["rule"], ["m"], lr=0.1, betas=(0.9, 0.99), decay=None)
    with pytest.raises(TypeError) as error:
        cls(random_parameters("cpu"))
    return str(error.value)


HEADER = "def rule(w, g, state, hp, step):"


@pytest.mark.parametrize("line", [*MISTAKES, *WHOLE_MISTAKES])
def test_a_mistake_is_named_with_its_line_and_remedy(tmp_path, line):
    message = error_of(path := tmp_path / "mine.py", HEADER, line, "return w - g")
    assert (MISTAKES | WHOLE_MISTAKES)[line] in message
    number, text = (2, line) if line in MISTAKES else (1, HEADER)
    assert message.endswith(f'File "{path}", line {number}\n    {text}')


def test_a_mistake_in_a_helper_is_named_there(tmp_path):
    message = error_of(tmp_path / "mine.py", HEADER, "def helper(x):", "    return x.tanh()", "return w - helper(g)")
    assert message.endswith("line 3\n    return x.tanh()")


def test_a_value_kept_outside_the_state_is_refused(tmp_path):
    assert "keep what must last in state" in error_of(tmp_path / "a.py", HEADER, "kept.append(g)", "return w - kept[0]")


def test_a_rule_with_self_is_refused(tmp_path):
    assert "@staticmethod" in error_of(tmp_path / "mine.py", "def rule(self, w, g, state, hp, step):", "return w")


@cases(
    ("declared", "options", "message"),
    {
        "no rule": ({"rule": None}, {}, "has no rule"),
        "no comma": ({"moments": "exp_avg"}, {}, "with its comma"),
        "no defaults": ({"hyperparameters": ("lr",)}, {}, "map names to defaults"),
        "twice": ({"squares": ("exp_avg",)}, {}, "declares twice"),
        "step": ({"squares": ("step",)}, {}, "mpt keeps by itself"),
        "reserved": ({"hyperparameters": {"maximize": False}}, {}, "mpt keeps by itself"),
        "keyword": ({"hyperparameters": {"lambda": 1}}, {}, "rename it"),
        "misspelt": ({}, {"betas": 0.5}, "no hyperparameter 'betas'"),
        "callable": ({}, {"lr": math.sqrt}, "pass a number"),
    },
)
def test_a_mistake_in_the_declaration_or_the_call_is_named(declared, options, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        type("Mine", (Centered,), declared)(random_parameters("cpu"), **options)


@pytest.mark.backends("cpu", "emulator", "cuda")
def test_the_reductions_see_the_gradient_after_every_clip(device):
    """SGD with the same options shows what gradient that is."""
    options = {"max_grad_norm": 0.2, "clip_value": 1.0, "adaptive_clip": 0.5, "maximize": True}
    params = random_parameters(device)
    twins, eager = clones(params), Eager(opt := Centered(params, **options))
    for each in (params, twins):
        set_random_grads(each, seed=0)
    (sgd := mpt.SGD(twins, lr=0, momentum=0.5, **options)).step()
    eager.step({p: sgd.state[twin]["momentum_buffer"] for p, twin in zip(params, twins, strict=True)})
    opt.step()
    eager.check()


def test_a_scaler_unscales_and_an_overflow_changes_nothing():
    params, scaler = random_parameters("cpu", FP16), mpt.LossScaler(init_scale=8.0)
    eager = Eager(opt := Centered(params))
    for overflows in (False, True, False):
        scaler.scale(torch.ones(()))
        set_random_grads(params)
        before = snapshot(opt)
        if overflows:
            params[1].grad[0] = INF
        else:
            eager.step({p: p.grad.double() / scaler.get_scale() for p in params})
        scaler.step(opt)
        scaler.update()
        if overflows:
            assert_same_bits(snapshot(opt), before)
    eager.check()
    assert (opt.skipped_steps, scaler.get_scale()) == (1, 4)


def test_schedulers_tensor_values_and_groups_with_other_switches():
    first, second = random_parameters("cpu")
    beta = torch.tensor(0.5)
    eager = Eager(opt := Centered([{"params": [first]}, {"params": [second], "center": False}], beta=beta))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
    for _ in range(3):
        eager.train(1)
        scheduler.step()
        beta.mul_(0.5)
    opt.param_groups[1]["center"] = True
    eager.train(1)
    eager.check()


@pytest.mark.backends("cpu", "emulator")
def test_a_captured_step_equals_eager_ones(monkeypatch):
    params, lr, graph = random_parameters("cpu"), torch.tensor(0.1), Graph(monkeypatch)
    eager = Eager(opt := Centered(params, lr=lr))
    eager.train(1)
    with graph.capture():
        opt.step()
    for _ in range(2):
        lr.mul_(0.5)
        for p in params:
            p.grad.normal_()
        eager.step()
        graph.replay()
    eager.check()


def test_parameters_on_several_devices(monkeypatch):
    """`cpu` and `cpu:0` are different keys, so the engine treats them as two devices."""

    def on_two(entries, *rest):
        plan = Plan([entries[0], entries[1]._replace(device=torch.device("cpu", 0))], *rest)
        plan.entries = entries
        return plan

    monkeypatch.setattr("mpt.optim.parameters.Plan", on_two)
    eager = Eager(opt := Centered(random_parameters("cpu")))
    eager.train(2)
    eager.check()
    assert len(opt._status.counts) == 2


def test_empty_tensors_and_those_without_a_gradient_are_left_alone():
    empty, frozen, p = parameter([], "cpu", grad=0.0), parameter([1.0], "cpu"), parameter([1.0], "cpu", grad=2.0)
    Centered([empty, frozen, p], lr=1).step()
    assert (frozen.item(), p.item()) == (1, 0.5)


def test_python_numbers_in_a_rule_behave_as_pythons(device):
    def rule(w, g, state, hp, step):
        decay = 0.5 ** ((step > 1) + (step > 2)) + (1 - (step > 1))
        kinds = isinstance(hp.lr, float) and isinstance(step, int) and torch.is_tensor(g) and not torch.is_tensor(step)
        g = g if hp.clip is False else g.clamp(max=hp.clip)
        return w - kinds * decay * g + torch.where(1 / (g * -0.0) < 0, 0.0, 100.0)

    declared = {"hyperparameters": {"lr": 0.1, "clip": False}, "rule": staticmethod(rule)}
    p = parameter(torch.ones(4), device=device)
    opt = type("Plain", (mpt.Optimizer,), declared)([p], clip=0.25)
    for _ in range(3):
        p.grad = torch.ones_like(p)
        opt.step()
    assert p.tolist() == [1 - 0.25 * (2 + 0.5 + 0.25)] * 4


def test_one_number_kept_in_state_is_averaged_and_never_summed():
    def build(read):
        def rule(w, g, state, hp, step):
            last, state.size = read(state.size), g.norm()
            return w - g * last

        return type("Last", (mpt.Optimizer,), {"squares": ("size",), "rule": staticmethod(rule)})([torch.ones(4)])

    build(torch.mean)
    for read in (torch.sum, torch.norm):
        with pytest.raises(TypeError, match=r"read it back with mean\(\)"):
            build(read)
