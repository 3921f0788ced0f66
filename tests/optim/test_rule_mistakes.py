"""Each mistake in a user's rule is named, with its line and a remedy."""

import itertools
import math
import random
import re

import numpy as np
import pytest
import torch

import mpt
from tests.helpers import (
    cases,
    random_parameters,
)
from tests.rules import Centered, optimizer_class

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
    "g = round(step)": "make a count a constant",
    "for _ in range(hp.lr): pass": "make a count a constant",
    "g = np.sqrt(g)": "a rule may use",
    "g = g.norm().item()": "leave it out",
    "g = g.sinh()": "a rule may use",
    "g = torch.sin(g)": "a rule may use",
    "g = g @ w": "a rule may use",
    "g = step % 2": "a rule may use",
    "g = torch.max(g, w)": "torch.maximum(a, b)",
    "g = torch.linalg.norm(g)": "x.norm()",
    "g = torch.randn_like(g)": "no random numbers",
    "g = torch.zeros_like(g)": "the number itself",
    "g = g.addcmul(g, w)": "x + value * a * b",
    "g = g.add(w, alpha=2)": "a + alpha * b",
    "g = g.mean(dim=-3, keepdim=True)": "dim=-1 or dim=-2",
    "g = g.mean(dim=-1)": "keepdim=True",
    "g = g.mean(-1, True).unsqueeze(0)": "results broadcast",
    "g = g.T": "the other dimension",
    "g = g.norm(1)": "x.abs().sum()",
    "g = max(w.shape)": "torch.minimum or clamp",
    "g = mpt.total(g)": "mpt.total(x.sum())",
    "state.row = g": "is given one for each element",
    "state.number = g": "reduce the value",
    "state.joint = g.sum()": "put mpt.total() around",
    "state.joint = step": "count the steps in another global",
    "state.m = g.sum(-1, keepdim=True)": "another kind in `slots`",
    "g = g[0]": "cannot index",
    "g[g > 1] = 1": "torch.where(mask, a, b)",
    "g = g * torch.ones(3)": "single numbers",
    "g = g * hp.betas": "Unpack a tuple",
    "g = g * hp.decay": "`is None`",
    "w.add_(g)": "x = x.add(...)",
    "w.data = w - g": "return the new weight",
    "state.m.copy_(g)": "state.exp_avg = value",
    "state.v = g": "add it to `moments`, `squares` or `slots`",
    "g = state['m']": "write state.m",
    "g = hp.eps": "add it to `hyperparameters`",
    "hp.lr = 1": "local variable",
    "b1, b2, b3 = hp.betas": "not enough values",
}
# Those of the rule as a whole, which are reported at its `def`.
WHOLE_MISTAKES = {
    "g = g * (type(g) is torch.Tensor)": "torch.is_tensor(x)",
    "g = g * (type(hp.lr) is float)": "isinstance(x, float)",
    "state.joint = state.joint + 1; state.joint = 2 * state.joint": "assigned twice",
    "return": "return the new weight",
    "return w, state": "return the new weight",
    "return w.norm()": "return the new weight",
    "return w > 0": "return the new weight",
    "return -hp.lr * g": "not the update",
    "g = g * random.random()": "use step or a hyperparameter",
    "g = g / next(counter)": "use step or a hyperparameter",
}


def error_of(path, *lines):
    path.write_text("\n    ".join(lines) + "\n")
    scope = {"torch": torch, "math": math, "np": np, "random": random, "counter": itertools.count(1), "kept": []}
    scope["mpt"] = mpt
    exec(compile(path.read_text(), path, "exec"), scope)
    cls = optimizer_class(scope["rule"], ["m"], lr=0.1, betas=(0.9, 0.99), decay=None)
    cls.slots = {"row": "row", "number": "tensor", "joint": "global"}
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
    message = error_of(tmp_path / "mine.py", HEADER, "def helper(x):", "    return x.sinh()", "return w - helper(g)")
    assert message.endswith("line 3\n    return x.sinh()")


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
        "kind": ({"slots": {"rows": "rows"}}, {}, "one of ['row', 'column'"),
        "global": ({"slots": {"lr": "global"}}, {}, "declares twice"),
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
