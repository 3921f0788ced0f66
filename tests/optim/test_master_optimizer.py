"""`MasterOptimizer` gives the bits that its inner optimizer gives on fp32 weights."""

import copy
import functools

import pytest
import timm.optim
import torch
from torch.optim import LBFGS, Adafactor

import mpt
from tests.helpers import (
    BF16,
    FP16,
    FP32,
    INF,
    NORM_ULPS,
    assert_equal,
    assert_ulps,
    cases,
    clones,
    parameter,
    parameters_of,
    random_parameters,
    set_grad,
    set_random_grads,
    through_a_file,
    train,
    true_norm,
)


class Rebinding(torch.optim.Optimizer):
    """In the old style, which gives a parameter new memory at each step."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for p in parameters_of(self):
            p.data = p.data - self.param_groups[0]["lr"] * p.grad


class Estimating(torch.optim.SGD):
    """Keeps an estimate in its groups, as Prodigy does."""

    def step(self):
        for group in self.param_groups:
            group["lr"] *= 1.5
        super().step()


def in_fp32(params):
    return [parameter(p, p.device) for p in params]


def twins(inner=Adafactor, dtype=BF16, device="cpu", **ours):
    params = random_parameters(device, dtype)
    return mpt.MasterOptimizer(inner, params, lr=0.01, **ours), inner(in_fp32(params), lr=0.01)


def give_same_grads(opt, reference, factor=1.0):
    for p, twin in zip(parameters_of(opt), parameters_of(reference), strict=True):
        twin.grad = None if p.grad is None else p.grad.float() * factor


def train_both(opt, reference, *seeds):
    for seed in seeds:
        train(opt, seed)
        give_same_grads(opt, reference)
        reference.step()


def assert_follows(opt, reference):
    for p, twin in zip(parameters_of(opt), parameters_of(reference), strict=True):
        assert_equal(opt.master_weights(p), twin)
        assert_equal(p, twin.to(p.dtype))


@cases("inner", {"lamb": timm.optim.Lamb, "adafactor": Adafactor})
def test_it_gives_the_results_of_fp32_weights(device, inner):
    params = [*random_parameters(device, BF16, [(83, 101), (3,)]), parameter(torch.randn(4, 2), device)]
    opt, reference = mpt.MasterOptimizer(inner, params, lr=1e-3), inner(in_fp32(params), lr=1e-3)
    train_both(opt, reference, *range(3))
    assert_follows(opt, reference)
    assert not torch.equal(opt.master_weights(params[0]), params[0].float())
    inner_state = [{key: value for key, value in opt.state[p].items() if key != "master"} for p in params]
    torch.testing.assert_close(inner_state, list(reference.state.values()), rtol=0, atol=0)


@cases("dtype", {"bf16": BF16, "fp32": FP32})
@cases("inner", {"keeps-the-gradient": timm.optim.Mars, "assigns-data": Rebinding, "edits-groups": Estimating})
def test_optimizers_with_unusual_habits(inner, dtype):
    opt, reference = twins(inner, dtype)
    train_both(opt, reference, *range(4))
    assert_follows(opt, reference)
    assert opt.param_groups[0]["lr"] == reference.param_groups[0]["lr"]


def test_it_clips_and_reports_norms_and_leaves_gradients_alone():
    opt, reference = twins(torch.optim.SGD, max_grad_norm=2.5)
    params = parameters_of(opt)
    set_grad(params[0], torch.eye(5, 7).mul(torch.tensor([6.0, 0, 0, 0, 0, 0, 0])))
    set_grad(params[1], [0.0, 8.0, 0.0])
    opt.step()
    give_same_grads(opt, reference, 0.25)
    reference.step()
    assert_follows(opt, reference)
    assert (opt.grad_norm.item(), opt.grad_norms.tolist(), true_norm(params)) == (10, [6, 8], 10)


def test_a_parameter_without_a_gradient_is_left_alone():
    opt, reference = twins()
    train_both(opt, reference, 0)
    parameters_of(opt)[0].grad = None
    opt.step()
    give_same_grads(opt, reference)
    reference.step()
    assert_follows(opt, reference)


def test_the_weight_is_the_truth():
    opt, reference = twins()
    train_both(opt, reference, 0)
    for each in (opt, reference):
        parameters_of(each)[0].data[0] = 7.0
    train_both(opt, reference, 1)
    assert_follows(opt, reference)


def test_lbfgs_evaluates_the_model_at_its_masters_also_after_a_load_and_a_write():
    p = parameter([3.0, -2.0], "cpu", BF16)
    twin, curvature = parameter(p, "cpu"), torch.tensor([1.0, 3.0])
    opt, reference = mpt.MasterOptimizer(LBFGS, [p], lr=0.3, max_iter=3), LBFGS([twin], lr=0.3, max_iter=3)

    def closure(weight):
        weight.grad = None
        (loss := (weight.bfloat16().float().square() * curvature).sum()).backward()
        return loss

    for written in (5.0, -9.0):
        opt.load_state_dict(copy.deepcopy(opt.state_dict()))
        p.data[0] = twin.data[0] = written
        assert opt.step(functools.partial(closure, p)) == reference.step(functools.partial(closure, twin))
        assert_follows(opt, reference)


def test_schedulers_and_new_groups_reach_the_inner_optimizer():
    opt, reference = twins(torch.optim.AdamW)
    train_both(opt, reference, 0)
    late = random_parameters("cpu", BF16)
    opt.add_param_group({"params": late, "weight_decay": 0.5})
    reference.add_param_group({"params": in_fp32(late), "weight_decay": 0.5})
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, [0.1, 0.2], total_steps=9) for each in (opt, reference)]
    for seed in range(4):
        train_both(opt, reference, seed)
        for scheduler in schedulers:
            scheduler.step()
    assert_follows(opt, reference)


@cases("kind", {"mpt": mpt.LossScaler, "torch": torch.amp.GradScaler})
def test_scalers_unscale_skip_and_back_off(kind):
    opt, reference = twins(torch.optim.SGD, FP16)
    params, scaler = parameters_of(opt), kind("cpu", init_scale=8.0)
    for seed, scale in enumerate((8, 8, 4)):
        assert scaler.scale(torch.ones(())) == scale
        set_random_grads(params, seed)
        if seed == 1:
            params[0].grad[0, 0] = INF
        else:
            give_same_grads(opt, reference, 1 / scale)
            reference.step()
        scaler.step(opt)
        scaler.update()
        assert_follows(opt, reference)
    assert_ulps(opt.grad_norm, true_norm(params) / 4, NORM_ULPS)


@cases("steps_in_fp32", {"at-once": (), "later": (5,)})
def test_cast_model_keeps_every_bit(steps_in_fp32):
    model = torch.nn.Linear(5, 3)
    opt, reference = mpt.MasterOptimizer(Adafactor, model.parameters()), Adafactor(clones(model.parameters()))
    train_both(opt, reference, *steps_in_fp32)
    mpt.cast_model(model, BF16, optimizer=opt)
    train_both(opt, reference, 0, 1)
    assert model.weight.dtype == BF16
    assert_follows(opt, reference)
    assert_equal(opt.master_state_dict(model)["weight"], parameters_of(reference)[0])


@cases("inner", {"lamb": timm.optim.Lamb, "adafactor": Adafactor})
def test_state_that_is_loaded_while_a_parameter_is_frozen_keeps_its_bits(inner):
    opt, reference = twins(inner)
    train_both(opt, reference, 0, 1)
    saved, params = through_a_file(opt.state_dict()), random_parameters("cpu", BF16)
    params[0].requires_grad_(False)
    resumed = mpt.MasterOptimizer(inner, params, lr=0.5)
    for p, old in zip(params, parameters_of(opt), strict=True):
        p.data.copy_(old)
    resumed.load_state_dict(saved)
    params[0].requires_grad_()
    train_both(resumed, reference, 2, 3)
    assert_follows(resumed, reference)


def test_it_takes_over_a_run_of_the_inner_optimizer_in_fp32():
    model = torch.nn.Linear(5, 3)
    reference = Adafactor(model.parameters())
    train(reference, 0)
    narrow = copy.deepcopy(model).bfloat16()
    opt = mpt.MasterOptimizer(Adafactor, narrow.parameters())
    opt.load_master_state_dict(narrow, model.state_dict())
    opt.load_state_dict(through_a_file(reference.state_dict()))
    train_both(opt, reference, 1)
    assert_follows(opt, reference)


def test_refusals():
    opt, reference = twins()
    with pytest.raises(TypeError, match="pass the class"):
        mpt.MasterOptimizer(reference, parameters_of(opt))
    with pytest.raises(ValueError, match="ema_decay, which neither"):
        mpt.MasterOptimizer(Adafactor, [{"params": parameters_of(opt), "ema_decay": 0.9}])
    with pytest.raises(ValueError, match="clip_value, which neither"):
        opt.add_param_group({"params": random_parameters("cpu"), "clip_value": 1.0})
    with pytest.raises(ValueError, match="max_grad_norm holds for the whole optimizer"):
        opt.add_param_group({"params": random_parameters("cpu"), "max_grad_norm": 1.0})
    saved = through_a_file(opt.state_dict())
    saved["state"][0]["master"] += 1e-4
    saved["state"][1]["master"] = torch.ones(9)
    with pytest.raises(ValueError, match="'master' of parameter 1 has shape"):
        opt.load_state_dict(saved)
    train_both(opt, reference, 0)
    assert_follows(opt, reference)


@pytest.mark.parametrize("how", ["stepped", "loaded"])
def test_the_state_lists_the_master_beside_the_inner_optimizers(how):
    opt, reference = twins(torch.optim.AdamW)
    assert not opt.state  # by which torch.distributed.checkpoint knows to make it
    train_both(opt, reference, 0)
    if how == "loaded":
        saved, opt = (
            through_a_file(opt.state_dict()),
            mpt.MasterOptimizer(torch.optim.AdamW, clones(parameters_of(opt))),
        )
        opt.load_state_dict(saved)
    for p, twin in zip(parameters_of(opt), parameters_of(reference), strict=True):
        assert set(opt.state[p]) == {"master", *reference.state[twin]}
        assert_equal(opt.state[p]["master"], twin)
