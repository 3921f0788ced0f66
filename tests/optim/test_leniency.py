"""Groups and checkpoints that torch's namesake takes are taken."""

from collections import UserList

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import mpt
from tests.helpers import (
    BF16,
    Twins,
    assert_equal,
    assert_same_bits,
    cases,
    clones,
    each_16_bit_format,
    each_torch_namesake,
    host_logic,
    parameter,
    parameters_of,
    random_parameters,
    set_random_grads,
    snapshot,
    through_a_file,
    train,
)

pytestmark = host_logic

# The keys that torch fills in when it loads an older checkpoint.
LATER_KEYS = ("amsgrad", "nesterov", "maximize", "foreach", "capturable", "differentiable", "fused")


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
@pytest.mark.filterwarnings("ignore:.*lacks 'amsgrad'")
def test_a_checkpoint_without_torchs_later_keys_loads(device, name):
    twins = Twins(name, random_parameters(device), lr=0.1)
    twins.train()
    saved = through_a_file(twins.oracle.state_dict())
    for key in LATER_KEYS:
        saved["param_groups"][0].pop(key, None)
    for opt in twins.both:
        opt.load_state_dict(saved)
    twins.train()
    twins.check()


@each_torch_namesake
@cases(
    "install",
    {
        "assigned": lambda opt, group: setattr(opt, "param_groups", [group]),
        "replaced": lambda opt, group: opt.param_groups.__setitem__(0, group),
        "setstate": lambda opt, group: opt.__setstate__({"state": opt.state, "param_groups": [group]}),
    },
)
def test_groups_without_mpts_keys_step_and_save(device, name, options, install):
    params = random_parameters(device)
    twins = Twins(name, params, lr=0.1, **options)
    twins.train()
    install(twins.ours, {**twins.oracle.param_groups[0], "params": params})
    twins.train()
    install(twins.ours, {**twins.oracle.param_groups[0], "params": params})
    twins.ours.load_state_dict(through_a_file(twins.ours.state_dict()))
    twins.train()
    twins.check()


def test_the_last_checkpoint_of_a_linear_one_cycle_loads_but_does_not_step(device):
    params = random_parameters(device)
    opt = mpt.AdamW(params)
    schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10, anneal_strategy="linear")
    for seed in range(10):
        train(opt, seed)
        schedule.step()
    (resumed := mpt.AdamW(clones(params))).load_state_dict(through_a_file(opt.state_dict()))
    assert resumed.param_groups[0]["lr"] == opt.param_groups[0]["lr"] < 0
    with pytest.raises(ValueError, match="lr"):
        train(resumed, 10)
    assert_same_bits(snapshot(resumed), snapshot(opt))


@cases("spoiled", {"betas": {"betas": (1.0, 0.9)}, "eps": {"eps": -1.0}, "decay": {"weight_decay": -0.1}})
def test_hyperparameters_out_of_range_load_and_can_be_put_right(device, spoiled):
    params = random_parameters(device)
    train(opt := mpt.Adam(params), 1)
    saved = through_a_file(opt.state_dict())
    saved["param_groups"][0].update(spoiled)
    (resumed := mpt.Adam(clones(params))).load_state_dict(saved)
    resumed.param_groups[0].update({key: opt.defaults[key] for key in spoiled})
    train(opt, 2)
    train(resumed, 2)
    assert_same_bits(snapshot(resumed), snapshot(opt))


class ConfigList(UserList):
    """As OmegaConf's list is, a sequence that `torch.load` does not admit."""


@pytest.mark.parametrize("optimizer", [mpt.Adam, mpt.AdamW, mpt.Lion])
@pytest.mark.parametrize("sequence", [ConfigList, np.array])
@pytest.mark.parametrize("in_group", [False, True])
def test_betas_of_any_sequence_give_a_checkpoint_of_plain_data(device, optimizer, sequence, in_group):
    params, betas = random_parameters(device), {"betas": sequence([0.5, 0.75])}
    train(opt := optimizer([{"params": params, **betas}]) if in_group else optimizer(params, **betas), 1)
    (resumed := optimizer(clones(params))).load_state_dict(through_a_file(opt.state_dict()))
    assert tuple(resumed.param_groups[0]["betas"]) == (0.5, 0.75)


@each_16_bit_format
def test_a_masters_checkpoint_reaches_the_same_weights_in_fp32(device, dtype, master):
    p = parameter([1.0], device, dtype, grad=1.0)
    (opt := mpt.SGD([p], lr=1e-3 if dtype == BF16 else 1e-4, master=master)).step()
    assert p == 1 > opt.master_weights(p)
    widened = parameter(p, device, grad=0.0)
    (resumed := mpt.SGD([widened])).load_state_dict(through_a_file(opt.state_dict()))
    resumed.step()
    assert_equal(widened, opt.master_weights(p))


@each_16_bit_format
def test_a_masters_checkpoint_leaves_other_fp32_weights_alone(device, dtype, master):
    p = parameter([1.0], device, dtype, grad=1.0)
    (opt := mpt.SGD([p], lr=1e-4, master=master)).step()
    other = parameter([0.3], device, grad=0.0)
    (resumed := mpt.SGD([other])).load_state_dict(through_a_file(opt.state_dict()))
    resumed.step()
    assert_equal(other, 0.3)


@each_torch_namesake
@pytest.mark.parametrize("value", [torch.ones(5, 7), 3], ids=["tensor", "number"])
def test_a_wrappers_key_in_the_state_of_a_frozen_parameter_loads(device, name, options, value):
    """As Lookahead leaves one, for a parameter that has never stepped."""
    frozen, trained = params = random_parameters(device)
    twins = Twins(name, params, lr=0.1, **options)
    frozen.requires_grad_(False)
    set_random_grads([trained])
    twins.step()
    twins.ours.state[frozen]["slow_buffer"] = value
    twins.ours.load_state_dict(through_a_file(twins.ours.state_dict()))
    assert_equal(torch.as_tensor(twins.ours.state[frozen]["slow_buffer"]), torch.as_tensor(value))
    frozen.requires_grad_()
    twins.train()
    twins.check()


@each_torch_namesake
@cases("numbers", {"floats": (float,), "floats-ints-and-bools": (float, int)})
def test_a_checkpoint_whose_numbers_became_tensors_loads(device, name, options, numbers):
    """As after a broadcast. The indices of the parameters are left, since torch needs them too."""
    params = random_parameters(device)
    opt, resumed = getattr(mpt, name)(params, lr=0.1, **options), getattr(mpt, name)(clones(params))
    train(opt, 0)
    saved = through_a_file(opt.state_dict())
    for group in saved["param_groups"]:
        settings = {key: value for key, value in group.items() if key != "params"}
        group.update(tree_map_only(numbers, lambda number: torch.from_numpy(np.array(number)), settings))
    resumed.load_state_dict(saved)
    for p, saved_weight in zip(parameters_of(resumed), params, strict=True):
        p.data.copy_(saved_weight)
    for each in (opt, resumed):
        train(each, 1)
    assert_same_bits(snapshot(resumed), snapshot(opt))


@cases("dtype", {"fp32": torch.float32, "bf16": BF16})
@pytest.mark.parametrize("order", ["model-first", "optimizer-first"])
def test_a_checkpoint_loads_into_lazy_modules(device, dtype, order):
    model, lazy = torch.nn.Linear(3, 2, device=device, dtype=dtype), torch.nn.LazyLinear(2, device=device, dtype=dtype)
    opt, resumed = mpt.AdamW(model.parameters()), mpt.AdamW(lazy.parameters())
    train(opt, 0)
    loads = [(lazy, model), (resumed, opt)]
    for target, source in loads if order == "model-first" else reversed(loads):
        target.load_state_dict(through_a_file(source.state_dict()))
    for each in (opt, resumed):
        train(each, 1)
    assert_same_bits(snapshot(resumed), snapshot(opt))
