"""`MixedPrecisionContext(optimizer=...)`, options by name, and the warnings about misuse."""

import warnings

import pytest
import torch

import mpt
from tests.helpers import BF16, FP16, INF, assert_equal, assert_same_bits, cases, parameter, set_grad, through_a_file
from tests.processes import ROOT
from tests.rules import Centered
from tests.test_context import SCALE, context_of, each_workflow, half, weights

SHAPES = {"a": (8192 + 37,), "b": (2, 3)}


def tensors(seed, device="cpu", dtype=BF16):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).to(device, dtype) for name, shape in SHAPES.items()}


def context_with(optimizer=mpt.AdamW, device="cpu", seed=100, **options):
    config = mpt.MixedPrecisionConfig(BF16, init_scale=SCALE)
    context = mpt.MixedPrecisionContext(config, optimizer=optimizer, **options)
    context.initialize(tensors(seed, device, torch.float32))
    return context


@each_workflow
def test_adamw_with_options_by_name_gives_the_bits_of_mpt_adamw(device, step):
    options, rates = {"betas": (0.8, 0.9), "eps": 0.01, "max_grad_norm": 0.5}, {"a": 0.1, "b": 0.3}
    context = context_with(device=device, weight_decay={"b": 0.5}, **options)
    a, b = params = [parameter(context.get_master_weights(name), device) for name in SHAPES]
    opt = mpt.AdamW([{"params": [a], "lr": 0.1}, {"params": [b], "lr": 0.3, "weight_decay": 0.5}], **options)
    assert context.grad_norm is None
    for seed, absent in enumerate((None, "a", None)):
        grads = {name: grad for name, grad in tensors(seed, device).items() if name != absent}
        assert step(context, grads, rates)
        opt.zero_grad()
        for name, p in zip(SHAPES, params, strict=True):
            if name != absent:
                set_grad(p, grads[name] / SCALE, BF16 if step is mpt.MixedPrecisionContext.step else None)
        opt.step()
        assert_equal(context.grad_norm, opt.grad_norm)
    for name, p in zip(SHAPES, params, strict=True):
        assert_equal(context.get_master_weights(name), p)
        assert_equal(context.get_working_weights(name), p.bfloat16())


def test_a_checkpoint_is_a_copy():
    context = context_with()
    context.step(tensors(0), 0.1)
    saved = context.state_dict()
    context.step(tensors(1), 0.1)
    assert saved["optimizer"]["state"]["a"]["step"] == 1


def test_a_released_checkpoint_loads_and_the_moments_start_afresh():
    context = mpt.MixedPrecisionContext(mpt.MixedPrecisionConfig(FP16), optimizer=mpt.AdamW)
    context.initialize({"a": torch.ones(2), "b": torch.ones(3)})
    context.update_master_weights({"a": torch.ones(2)}, 0.1)
    context.load_state_dict(torch.load(ROOT / "tests/data/context-format-1.pt", weights_only=True))
    assert context.get_master_weights("a").tolist() == [1 + 2**-20, -2]
    assert context.state_dict()["optimizer"]["state"] == {}
    assert context_of().state_dict()["mpt_format"] == 1  # which the release reads


@cases(
    ("optimizer", "damage", "message"),
    {
        "no-optimizer": (None, dict, "same optimizer="),
        "another": (mpt.Lion, dict, "but Lion keeps"),
        "name": (mpt.AdamW, lambda saved: saved["state"].update(c={}), "unknown 'c'"),
        "moment": (mpt.AdamW, lambda saved: saved["state"]["b"].pop("exp_avg"), "no 'exp_avg' for parameter 'b'"),
        "state": (mpt.AdamW, lambda saved: saved.pop("state"), "no valid 'optimizer'"),
    },
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(optimizer, damage, message):
    source, context = context_with(), context_with(optimizer, seed=101)
    source.step(tensors(0), 0.1)
    saved, before = source.state_dict(), weights(context)
    damage(saved["optimizer"])
    with pytest.raises(ValueError, match=message):
        context.load_state_dict(saved)
    assert_same_bits(weights(context), before)


@cases(
    ("call", "error", "message"),
    {
        "torch's": (lambda: context_with(torch.optim.AdamW), TypeError, "elementwise optimizers"),
        "muon": (lambda: context_with(mpt.Muon), TypeError, "elementwise optimizers"),
        "no-optimizer": (lambda: context_with(None, momentum=0.9), TypeError, "pass optimizer="),
        "lr": (lambda: context_with(lr=0.1), TypeError, "pass learning_rate"),
        "value": (lambda: context_with(weight_decay={"a": -1}), ValueError, "Invalid weight_decay"),
        "name": (lambda: context_with(weight_decay={"c": 0.1}), KeyError, "no tensor has that name"),
        "scope": (lambda: context_with(max_grad_norm={"a": 1.0}), TypeError, "cannot differ by name"),
        "no-rate": (lambda: context_with().step(tensors(0), {"a": 0.1}), KeyError, "no rate for 'b'"),
        "rate": (lambda: context_with().step({}, {"c": 0.1}), KeyError, "no tensor is named 'c'"),
    },
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@each_workflow
def test_a_call_for_each_name_of_one_backward_pass_warns(step):
    context = context_of()
    step(context, {"a": half(1, 1)}, 0.1)
    with pytest.warns(UserWarning, match="mapping of names to rates") as caught:
        step(context, {"b": half(1, 1, 1)}, 0.1)
    assert "test_context" in caught[0].filename
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        context.loss_scaler.scale(torch.ones(()))  # the networks of a GAN take turns like this
        step(context, {"a": half(1, 1)}, 0.1)
    assert not caught


def test_saving_warns_if_an_optimizer_has_trained_the_working_weights():
    context = context_of()
    context.step({"a": half(1, 1)}, 0.1)
    weight = context.get_working_weights("a").requires_grad_()
    weight.grad = half(1, 1)
    torch.optim.SGD([weight], lr=0.5).step()
    with pytest.warns(UserWarning, match="working weight 'a'.*optimizer="):
        context.state_dict()


@pytest.mark.filterwarnings("error")
@cases("grads", {"no-gradients": {}, "skipped": {"a": half(INF, 1)}})
def test_saving_a_master_that_is_not_cast_yet_does_not_warn(grads):
    context = context_of()
    context.get_master_weights("a").fill_(5.0)
    context.step(grads, 0.1)
    assert_equal(context.state_dict()["masters"]["a"], 5.0)


@pytest.mark.slow
@cases(
    ("optimizer", "options"),
    {"users-rule": (Centered, {}), "8-bit-and-average": (mpt.AdamW, {"state_dtype": torch.int8, "ema_decay": 0.5})},
)
def test_other_rules_and_formats_match_their_optimizer_across_a_resume(optimizer, options):
    context = context_with(optimizer, **options)
    params = [parameter(context.get_master_weights(name), "cpu") for name in SHAPES]
    opt = optimizer(params, lr=0.1, **options)
    for seed in range(3):
        context.step(grads := tensors(seed), 0.1)
        saved, context = through_a_file(context.state_dict()), context_with(optimizer, seed=101, **options)
        context.load_state_dict(saved)
        for p, grad in zip(params, grads.values(), strict=True):
            set_grad(p, grad / SCALE, BF16)
        opt.step()
    for name, p in zip(SHAPES, params, strict=True):
        assert_equal(context.get_master_weights(name), p)
        assert_same_bits(saved["optimizer"]["state"][name], opt.state[p])
