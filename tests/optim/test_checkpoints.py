"""A checkpoint keeps every bit, and a resumed run is the run that was never broken."""

import pytest
import torch

import mpt
from tests.helpers import (
    BF16,
    NAN,
    assert_equal,
    assert_same_bits,
    bits,
    cases,
    clones,
    each_16_bit_format,
    formats,
    host_logic,
    parameter,
    parameters_of,
    random_parameters,
    set_grad,
    set_random_grads,
    snapshot,
    through_a_file,
    train,
)

each_load_order = pytest.mark.parametrize("order", ["model-first", "optimizer-first"])


def save(opt):
    return through_a_file({"model": [p.detach() for p in parameters_of(opt)], "optimizer": opt.state_dict()})


def load(opt, checkpoint, order="model-first"):
    if order == "optimizer-first":
        opt.load_state_dict(checkpoint["optimizer"])
    for p, weight in zip(parameters_of(opt), checkpoint["model"], strict=True):
        p.detach().copy_(weight)
    if order == "model-first":
        opt.load_state_dict(checkpoint["optimizer"])


def masters(opt):
    return torch.cat([opt.master_weights(p).flatten() for p in parameters_of(opt)])


@host_logic
@cases(
    ("name", "options"),
    {
        "sgd": ("SGD", {}),
        "damped-sgd": ("SGD", dict(momentum=0.9, dampening=0.5)),
        "amsgrad": ("Adam", dict(amsgrad=True, betas=(0.9, 0.3), weight_decay=0.1)),
    },
)
def test_options_and_missing_state_come_from_the_checkpoint(device, name, options):
    unbroken = getattr(mpt, name)(random_parameters(device), lr=0.1, **options)
    set_random_grads(parameters_of(unbroken)[1:])
    unbroken.step()
    resumed = getattr(mpt, name)(random_parameters(device))
    train(resumed, 9)
    load(resumed, save(unbroken))
    assert parameters_of(resumed)[0] not in resumed.state
    train(unbroken, 2)
    train(resumed, 2)
    assert_same_bits(snapshot(resumed), snapshot(unbroken))


def test_a_checkpoint_taken_after_a_skipped_first_step_resumes_as_new(device):
    unbroken = mpt.SGD(random_parameters(device), lr=0.1, momentum=0.9, dampening=0.5)
    for p in parameters_of(unbroken):
        set_grad(p, NAN)
    unbroken.step()
    resumed = mpt.SGD(random_parameters(device))
    load(resumed, save(unbroken))
    train(resumed, 1)
    for p in parameters_of(resumed):
        assert_equal(resumed.state[p]["momentum_buffer"], p.grad)


@host_logic
@formats("bf16-split", "fp16-full")
def test_a_run_can_be_rolled_back_to_one_checkpoint_repeatedly(device, dtype, master):
    opt = mpt.AdamW(random_parameters(device, dtype), lr=0.01, master=master)
    train(opt, 1)
    checkpoint = save(opt)
    train(opt, 2)
    expected = snapshot(opt)
    for order in ("optimizer-first", "model-first"):
        load(opt, checkpoint, order)
        train(opt, 2)
        assert_same_bits(snapshot(opt), expected)


@host_logic
@each_16_bit_format
def test_loading_the_live_state_dict_changes_nothing(device, dtype, master):
    params = random_parameters(device, dtype)
    plain, reloaded = mpt.AdamW(clones(params), master=master), mpt.AdamW(params, master=master)
    for seed in (1, 2):
        reloaded.load_state_dict(reloaded.state_dict())
        train(plain, seed)
        train(reloaded, seed)
    assert_same_bits(snapshot(reloaded), snapshot(plain))


@host_logic
def test_an_optimizer_loaded_from_a_live_one_does_not_write_into_it(device):
    source = mpt.AdamW(random_parameters(device, BF16))
    train(source, 1)
    before = snapshot(source)
    target = mpt.AdamW(clones(parameters_of(source)))
    target.load_state_dict(source.state_dict())
    train(target, 2)
    assert_same_bits(snapshot(source), before)


@host_logic
@cases(
    ("saved", "loaded"),
    {
        "to-channels-last": (torch.contiguous_format, torch.channels_last),
        "from-channels-last": (torch.channels_last, torch.contiguous_format),
    },
)
def test_a_checkpoint_loads_into_another_layout(device, saved, loaded):
    unbroken, resumed = (
        mpt.AdamW([parameter(torch.randn(2, 3, 2, 2).to(memory_format=layout), device, BF16)])
        for layout in (saved, loaded)
    )
    train(unbroken, 1)
    load(resumed, save(unbroken))
    train(unbroken, 2)
    train(resumed, 2)
    assert_same_bits(snapshot(resumed), snapshot(unbroken))


@host_logic
@each_load_order
@cases(
    ("saved", "loaded", "key"),
    {"split-to-full": ("split", "fp32", "master"), "full-to-split": ("fp32", "split", "remainder")},
)
def test_converting_between_masters_keeps_the_fp32_value(device, order, saved, loaded, key):
    (p,) = random_parameters(device, BF16, shapes=[(64,)])
    unbroken = mpt.AdamW([p], lr=0.01, master=saved)
    train(unbroken, 1)
    # Half of the masters go onto ties, where the two kinds round to different weights.
    values = unbroken.master_weights(p).cpu()
    bits(values)[:32] = bits(values)[:32] & ~0xFFFF | 0x8000
    unbroken.set_master_weights(p, values.to(device))

    (q,) = random_parameters(device, BF16, shapes=[(64,)])
    resumed = mpt.AdamW([q], master=loaded)
    load(resumed, save(unbroken), order)
    assert resumed.param_groups[0]["master"] == loaded
    assert_equal(masters(resumed), values)
    train(unbroken, 2)
    train(resumed, 2)
    assert_equal(masters(resumed), masters(unbroken))
    assert set(resumed.state[q]) == {"step", "exp_avg", "exp_avg_sq", key}


def test_keywords_of_optimizer_scope_stay_out_of_checkpoints(device):
    source = mpt.SGD([parameter([0.0], device)], lr=1.0, max_grad_norm=1.0, skip_nonfinite=False)
    checkpoint = source.state_dict()
    assert not {"max_grad_norm", "skip_nonfinite"} & {*checkpoint, *checkpoint["param_groups"][0]}
    p = parameter([0.0], device, grad=8.0)
    opt = mpt.SGD([p], max_grad_norm=2.0)
    opt.load_state_dict(checkpoint)
    opt.step()
    assert_equal(p, -2.0)


def test_a_checkpoint_has_torchs_layout():
    train(opt := mpt.AdamW(random_parameters("cpu", BF16)), 1)
    saved = opt.state_dict()
    assert (set(saved), set(saved["state"])) == ({"state", "param_groups"}, {0, 1})
