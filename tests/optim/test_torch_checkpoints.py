"""Checkpoints go from torch.optim to mpt, and back."""

import torch

import mpt
from tests.helpers import (
    BF16,
    FP32,
    ULPS_PER_STEP,
    assert_equal,
    assert_ulps,
    cases,
    each_dtype,
    each_torch_namesake,
    host_logic,
    parameter,
    parameters_of,
    random_parameters,
    set_random_grads,
    through_a_file,
    train,
)
from tests.optim.test_checkpoints import load, save
from tests.optim.tied_model import Model, make, trained


@each_dtype
@each_torch_namesake
def test_a_run_goes_to_torch_and_comes_back(dtype, name, options):
    model, opt = trained(dtype, name=name, lr=0.1, **options)

    def step_beside(other):
        set_random_grads([p for p in parameters_of(opt) if p.requires_grad])
        opt.step()
        for p, twin in zip(parameters_of(opt), parameters_of(other), strict=True):
            twin.grad = None if p.grad is None else p.grad.to(twin.dtype)
        other.step()

    def assert_close(state):
        for key, value in opt.master_state_dict(model).items():
            # Both sides round in fp32, for two steps, and the terms that may cancel are about 1.
            assert_ulps(state[key], value, 4 * ULPS_PER_STEP, floor=1.0, what=key)

    plain = Model()
    theirs = getattr(torch.optim, name)(plain.named_parameters())
    plain.load_state_dict(opt.master_state_dict(model))
    theirs.load_state_dict(through_a_file(opt.state_dict()))
    step_beside(theirs)
    assert_close(plain.state_dict())

    back_model, back = make(dtype, name=name)
    back.load_state_dict(through_a_file(theirs.state_dict()))
    back.load_master_state_dict(back_model, plain.state_dict())  # last: torch carried the old masters along
    step_beside(back)
    assert_close(back.master_state_dict(back_model))


@host_logic
@each_torch_namesake
def test_a_run_begun_with_torch_continues(device, name, options):
    theirs = getattr(torch.optim, name)(random_parameters(device), lr=0.1, **options)
    train(theirs, 1, 2)
    ours = getattr(mpt, name)(random_parameters(device))
    load(ours, save(theirs))
    train(theirs, 3)
    train(ours, 3)
    for p, twin in zip(parameters_of(ours), parameters_of(theirs), strict=True):
        # Both sides round in fp32 here, and the terms that may cancel are about 1.
        assert_ulps(p, twin, 2 * ULPS_PER_STEP, floor=1.0)


@host_logic
@cases("saved", {"fp32": FP32, "bf16": BF16})
def test_torchs_moments_reach_a_bf16_model_in_fp32(device, saved):
    theirs = torch.optim.AdamW(random_parameters(device, saved))
    train(theirs, 1)
    ours = mpt.AdamW(random_parameters(device, BF16))
    load(ours, save(theirs))
    for p, twin in zip(parameters_of(ours), parameters_of(theirs), strict=True):
        assert_equal(ours.state[p]["exp_avg_sq"].float(), theirs.state[twin]["exp_avg_sq"].float())
        assert_equal(ours.master_weights(p), p.float())
    train(ours, 2)
    for state in ours.state.values():
        assert (state["step"].item(), state["exp_avg"].dtype, "remainder" in state) == (2, FP32, True)


def test_an_old_torch_checkpoint_with_an_int_step_and_fewer_options_loads(device):
    p = parameter([1.0], device, grad=1.0)
    opt = mpt.AdamW([p])
    group = {"params": [0], "lr": 0.5, "betas": (0.5, 0.5), "eps": 0.0, "weight_decay": 0.0, "amsgrad": False}
    state = {"step": 1, "exp_avg": torch.tensor([0.5]), "exp_avg_sq": torch.tensor([0.5])}
    opt.load_state_dict({"state": {0: state}, "param_groups": [group]})
    opt.step()
    assert_ulps(p, 0.5, ULPS_PER_STEP)
    assert_equal(opt.state[p]["step"], torch.tensor(2.0))
