"""A user's rule does what it does on plain tensors, and gets all that the built-in optimizers have."""

from types import SimpleNamespace

import pytest
import torch

import mpt
from mpt.engine.plan import Plan
from tests.engine.test_plan import Graph
from tests.helpers import (
    FP16,
    INF,
    assert_equal,
    assert_same_bits,
    clones,
    parameter,
    random_parameters,
    set_random_grads,
    snapshot,
    train,
)
from tests.rules import Centered, Eager, optimizer_class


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
    assert len(opt._stepper.status.counts) == 2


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


def rule_without_source(result):
    """As in a notebook or a generated module, where no file has its lines."""
    scope = {"torch": torch}
    exec(f"def rule(w, g, state, hp, step):\n    return {result}", scope)
    return optimizer_class(scope["rule"], lr=0.5)


@pytest.mark.parametrize(
    "condition",
    [
        "isinstance(hp.lr, float)",
        "isinstance(step, int)",
        "not isinstance(hp.lr, torch.Tensor)",
        "not isinstance(step, float)",
        "isinstance(g, torch.Tensor)",
        "isinstance(g.norm(), torch.Tensor)",
    ],
)
def test_a_rule_without_source_sees_numbers_as_numbers_and_tensors_as_tensors(condition):
    p = parameter([1.0], "cpu", grad=1.0)
    rule_without_source(f"w - hp.lr * g if {condition} else w + hp.lr * g")([p]).step()
    assert_equal(p, 0.5)


@pytest.mark.parametrize(
    ("factor", "value"),
    [("(1 - 0.75**step).sqrt()", 0.5), ("(0.5 * step).clamp(max=0.25)", 0.25), ("(1 * ~(0.5 * step > 2))", 1.0)],
)
def test_arithmetic_on_the_step_keeps_a_tensors_methods_in_the_plain_run(factor, value):
    p = parameter([0.0], "cpu", grad=1.0)
    rule_without_source(f"w - {factor} * g")([p]).step()
    assert_equal(p, -value)
    with pytest.raises(TypeError, match="computes something else"):  # so it was compared, and not just let through
        rule_without_source(f"w - {factor} * g * (type(g) is torch.Tensor)")([p])


def test_a_muon_that_drops_the_groups_options_is_refused():
    class Dropping(mpt.Muon):
        @staticmethod
        def rule(w, g, state, hp, step):
            return mpt.Muon.rule(w, g, state, SimpleNamespace(lr=hp.lr, weight_decay=0, momentum=0.5, nesterov=1), step)

    Dropping(params := random_parameters("cpu", shapes=[(2, 3)]))
    with pytest.raises(TypeError, match="pass the rule's own hp"):
        Dropping(params, adjust_lr_fn="match_rms_adamw")


def test_a_rule_may_treat_numbers_as_tensors_and_tensors_as_numbers():
    """Plain torch would refuse each of these factors."""
    factors = "step.clamp(max=2) * hp.lr.square() * torch.where(step > 1, 2.0, 1.0) * g.maximum(0.0)"
    p = parameter([0.0, 0.0], "cpu", grad=[1.0, -1.0])
    opt = rule_without_source(f"w - {factors}")([p])
    for _ in range(3):
        opt.step()
    assert_equal(p, [-0.25 * (1 + 4 + 4), 0.0])


@pytest.mark.parametrize("base", [mpt.SGD, mpt.Adam, mpt.AdamW, mpt.Lamb, mpt.Lion, mpt.RMSprop, mpt.Muon])
def test_a_subclass_of_a_built_in_optimizer_may_declare_other_defaults(base):
    kind = type("Bold", (base,), {"hyperparameters": base.hyperparameters | {"lr": 0.5, "weight_decay": 0.25}})
    params = random_parameters("cpu", shapes=[(5, 7)])
    opt, expected = kind(params), base(clones(params), lr=0.5, weight_decay=0.25)
    for each in (opt, expected):
        train(each, 0)
    assert_same_bits(snapshot(opt), snapshot(expected))
    for rate in (0.125, base.hyperparameters["lr"]):  # an argument wins, even if it is the base's default
        assert [kind(params, rate).defaults["lr"], kind(params, lr=rate).defaults["lr"]] == [rate, rate]
