"""LossScaler stands where torch's GradScaler does, and unscales inside an mpt optimizer's step."""

import pytest
import torch

import mpt
from tests.helpers import (
    BF16,
    FP16,
    FP32,
    INF,
    NAN,
    assert_equal,
    assert_same_bits,
    assert_ulps,
    cases,
    clones,
    each_dtype,
    host_logic,
    parameter,
    parameters_of,
    random_parameters,
    snapshot,
)

each_sgd = cases("sgd", {"mpt": mpt.SGD, "torch": torch.optim.SGD})
OK, OVERFLOW = 1.0, INF


def backward(scaler, *pairs):
    """A scaled backward pass for pairs of a parameter and its true gradient."""
    for p, _ in pairs:
        p.grad = None
    loss = sum((p.float() * torch.as_tensor(grad, device=p.device)).sum() for p, grad in pairs)
    scaler.scale(loss).backward()


def iterate(scaler, opt, grad):
    backward(scaler, *[(p, grad) for p in parameters_of(opt)])
    scaler.step(opt)
    scaler.update()


def scales_after(scaler, grads, device, sgd=mpt.SGD):
    opt = sgd([parameter([1.0], device)], lr=0.5)
    scales = []
    for grad in grads:
        iterate(scaler, opt, grad)
        scales.append(scaler.get_scale())
    return scales


def test_gradients_are_unscaled_before_the_clip(device):
    p = parameter([1.0, 1.0], device)
    opt, scaler = mpt.SGD([p], lr=1.0, max_grad_norm=1.0), mpt.LossScaler(init_scale=1024.0)
    iterate(scaler, opt, [3.0, 4.0])
    assert_ulps(p, [0.4, 0.2], 1, floor=1.0)
    assert_equal(opt.grad_norm, 5.0)
    assert_equal(p.grad, [3072.0, 4096.0])


def test_fp16_gradients_are_unscaled_inside_the_step(device):
    p = parameter([1.0], device, FP16)
    opt, scaler = mpt.SGD([p], lr=0.1), mpt.LossScaler(init_scale=1024.0)
    iterate(scaler, opt, 1.0)
    assert_equal(p.grad, 1024.0)
    assert_ulps(opt.master_weights(p), 0.9, 1)


def test_gradients_too_small_for_fp16_reach_the_master(device):
    p = parameter([0.0], device, FP16)
    opt = mpt.SGD([p], lr=1.0)
    iterate(mpt.LossScaler(), opt, 2.0**-30)
    assert_equal(opt.master_weights(p), -(2.0**-30))


@each_dtype
def test_a_power_of_two_scale_changes_no_bit(device, dtype):
    params = random_parameters(device, dtype, shapes=[(40,)])
    plain, scaled = (mpt.AdamW(clones(params), lr=0.01, max_grad_norm=1.0) for _ in range(2))
    grad = torch.randn(40).to(dtype).float()
    iterate(mpt.LossScaler(enabled=False), plain, grad)
    iterate(mpt.LossScaler(init_scale=256.0), scaled, grad)
    assert_same_bits(snapshot(scaled), snapshot(plain))


@each_sgd
def test_any_other_scale_costs_a_few_roundings(device, sgd):
    p = parameter([0.0, 0.0], device)
    iterate(mpt.LossScaler(init_scale=1000.0), sgd([p], lr=1.0), [3.0, 7.0])
    assert_ulps(p, [-3.0, -7.0], 2)


def test_only_the_unscaled_norm_has_to_fit_in_fp32(device):
    p = parameter(torch.zeros(16), device)
    opt = mpt.SGD([p], lr=1.0)
    iterate(mpt.LossScaler(init_scale=1024.0), opt, 2.0**117)
    assert_equal(opt.grad_norm, 2.0**119)
    assert_equal(p, -(2.0**117))


def test_a_given_norm_is_taken_as_unscaled(device):
    p = parameter([0.0], device)
    opt, scaler = mpt.SGD([p], lr=1.0, max_grad_norm=1.0), mpt.LossScaler(init_scale=1024.0)
    backward(scaler, (p, 2.0))
    scaler.step(opt, grad_norm=torch.tensor(8.0, device=device))
    assert_equal(p, -0.25)


def test_a_plain_step_after_a_scaled_one_unscales_nothing(device):
    p = parameter([0.0], device)
    opt = mpt.SGD([p], lr=1.0)
    iterate(mpt.LossScaler(init_scale=4.0), opt, 1.0)
    opt.step()
    assert_equal(p, -5.0)


def test_a_scaler_skips_even_where_the_optimizer_would_not(device):
    p = parameter([1.0], device, FP16)
    opt, scaler = mpt.SGD([p], lr=0.5, skip_nonfinite=False), mpt.LossScaler()
    iterate(scaler, opt, 1.0)  # The default scale, 65536, is just beyond fp16.
    assert (p.item(), opt.skipped_steps, scaler.get_scale()) == (1.0, 1, 32768.0)
    iterate(scaler, opt, 1.0)
    assert (p.item(), opt.skipped_steps, scaler.get_scale()) == (0.5, 1, 32768.0)


def test_endless_nans_stop_the_scale_at_its_floor_and_spare_the_weights(device):
    p = parameter([1.0], device)
    opt, scaler = mpt.SGD([("fc.weight", p)], lr=0.5), mpt.LossScaler()
    with pytest.warns(RuntimeWarning, match=r"fc\.weight") as caught:  # noqa: PT031
        for _ in range(200):
            iterate(scaler, opt, NAN)
    assert sum("fc.weight" in str(warning.message) for warning in caught) == 1
    assert (p.item(), scaler.get_scale(), opt.skipped_steps) == (1.0, 1.0, 200)
    iterate(scaler, opt, 1.0)
    assert_equal(p, 0.5)


@cases(
    ("options", "grads", "scales"),
    {
        "grows": (dict(growth_interval=2, growth_factor=3.0), [OK] * 4, [16, 48, 48, 144]),
        "backs-off": (dict(backoff_factor=0.25), [OVERFLOW, NAN], [4, 1]),
        "overflow-restarts-the-interval": (dict(growth_interval=2), [OK, OVERFLOW, OK, OK], [16, 8, 8, 16]),
        "floor": (dict(min_scale=6.0), [OVERFLOW] * 3, [8, 6, 6]),
        "ceiling": (dict(growth_interval=1, max_scale=40.0), [OK] * 3, [32, 40, 40]),
        "hysteresis": (dict(hysteresis=3), [OVERFLOW] * 4, [16, 16, 8, 4]),
        "hysteresis-needs-a-row": (dict(hysteresis=2), [OVERFLOW, OK, OVERFLOW, OVERFLOW], [16, 16, 16, 8]),
        "fixed": (dict(dynamic=False, growth_interval=1), [OK, OVERFLOW], [16, 16]),
    },
)
def test_the_scale_follows_its_schedule(device, options, grads, scales):
    assert scales_after(mpt.LossScaler(init_scale=16.0, **options), grads, device) == scales


@pytest.mark.backends("cpu", "cuda")
@each_sgd
def test_a_run_matches_torchs_scaler(device, sgd):
    grads = [OVERFLOW if draw < 0.25 else draw for draw in torch.rand(60).tolist()]
    p, twin = parameter([1.0], device), parameter([1.0], device)
    opt, twin_opt = sgd([p], lr=0.5), torch.optim.SGD([twin], lr=0.5)
    ours = mpt.LossScaler(device.type, 2.0**16, 2.0, 0.5, 3)
    theirs = torch.amp.GradScaler(device.type, 2.0**16, 2.0, 0.5, 3)
    for grad in grads:
        iterate(ours, opt, grad)
        iterate(theirs, twin_opt, grad)
        assert (p.item(), ours.get_scale()) == (twin.item(), theirs.get_scale())


@each_sgd
def test_a_fixed_scale_still_skips(device, sgd):
    p = parameter([1.0], device)
    scaler = mpt.LossScaler(init_scale=8.0, dynamic=False)
    iterate(scaler, sgd([p], lr=0.5), OVERFLOW)
    assert (p.item(), scaler.skipped_updates) == (1.0, 1)


@each_sgd
@cases("dtype", {"fp32": FP32, "bf16": BF16})
def test_unscale_comes_first_and_is_not_repeated(device, sgd, dtype):
    p, idle = parameter([[1.0, 1.0], [1.0, 1.0]], device, dtype), parameter([1.0], device, dtype)
    opt, scaler = sgd([p, idle], lr=0.5), mpt.LossScaler(init_scale=1024.0)
    for weights in ([[0.75, 0.25], [0.5, 0.0]], [[0.5, -0.5], [0.0, -1.0]]):
        backward(scaler, (p, [[1.0, 2.0], [3.0, 4.0]]))
        p.grad = p.grad.t()
        scaler.unscale_(opt)
        assert_equal(p.grad, [[1.0, 3.0], [2.0, 4.0]])
        p.grad.mul_(0.5)
        scaler.step(opt)
        scaler.update()
        assert_equal(p, weights)


@each_sgd
def test_an_overflow_seen_by_unscale_skips_even_if_it_is_clamped_away(device, sgd):
    p = parameter([1.0], device)
    opt, scaler = sgd([p], lr=0.5), mpt.LossScaler(init_scale=16.0)
    backward(scaler, (p, OVERFLOW))
    scaler.unscale_(opt)
    torch.nn.utils.clip_grad_value_([p], 1.0)
    scaler.step(opt)
    scaler.update()
    assert (p.item(), scaler.get_scale()) == (1.0, 8.0)


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_a_tensor_listed_twice_is_unscaled_once(device):
    p = parameter([1.0], device)
    scaler = mpt.LossScaler(init_scale=16.0)
    backward(scaler, (p, 3.0))
    scaler.unscale_(mpt.SGD([p, p]))
    assert_equal(p.grad, 3.0)


@cases(
    ("sgd", "call"),
    {
        "unscale-mpt": (mpt.SGD, "unscale_"),
        "unscale-torch": (torch.optim.SGD, "unscale_"),
        "step-torch": (torch.optim.SGD, "step"),
    },
)
def test_fp16_gradients_are_not_unscaled_in_place(device, sgd, call):
    wide, narrow = parameter([1.0], device), parameter([1.0], device, FP16)
    opt, scaler = sgd([wide, narrow], lr=0.5), mpt.LossScaler(init_scale=16.0)
    backward(scaler, (wide, 1.0), (narrow, 1.0))
    with pytest.raises((TypeError, ValueError), match="parameter 1") as error:
        getattr(scaler, call)(opt)
    assert error.match("max_grad_norm")
    assert error.match("fp32|float32")
    assert [(p.item(), p.grad.item()) for p in (wide, narrow)] == [(1.0, 16.0)] * 2


@each_sgd
def test_optimizers_that_share_a_scaler_skip_for_themselves(device, sgd):
    p, q = parameter([1.0], device), parameter([1.0], device)
    optimizers = [mpt.SGD([p], lr=0.5), sgd([q], lr=0.5)]
    scaler = mpt.LossScaler(init_scale=16.0)
    for grads, expected in [
        ((OVERFLOW, OK), (1.0, 0.5, 8.0)),
        ((OK, OVERFLOW), (0.5, 0.5, 4.0)),
        ((OVERFLOW, OVERFLOW), (0.5, 0.5, 2.0)),
    ]:
        backward(scaler, *zip((p, q), grads, strict=True))
        for opt in optimizers:
            scaler.step(opt)
        scaler.update()
        assert (p.item(), q.item(), scaler.get_scale()) == expected
    assert (scaler.total_updates, scaler.skipped_updates) == (3, 3)


@host_logic
@cases(
    "calls",
    {
        "unscale-twice": ("unscale_", "unscale_"),
        "unscale-after-step": ("step", "unscale_"),
        "step-twice": ("step", "step"),
    },
)
def test_calls_in_the_wrong_order_are_refused(device, calls):
    p = parameter([1.0], device)
    opt, scaler = mpt.SGD([p], lr=0.5), mpt.LossScaler(init_scale=16.0)
    backward(scaler, (p, 1.0))
    getattr(scaler, calls[0])(opt)
    before = (p.item(), p.grad.item())
    with pytest.raises(RuntimeError, match=r"update\(\)|step\(\)"):
        getattr(scaler, calls[1])(opt)
    assert (p.item(), p.grad.item()) == before


def test_scale_takes_nested_outputs_and_finds_their_device(device):
    one = torch.ones((), device=device)
    scaled = mpt.LossScaler(init_scale=4.0).scale([one, (2 * one, 3 * one)])
    assert scaled == [4.0, (8.0, 12.0)]
    assert scaled[0].device == device


def test_a_disabled_scaler_is_transparent(device):
    p = parameter([1.0], device, FP16)
    opt, scaler = mpt.SGD([p], lr=0.5), mpt.LossScaler(enabled=False)
    backward(scaler, (p, 1.0))
    scaler.unscale_(opt)
    scaler.step(opt)
    scaler.update()
    assert (p.item(), p.grad.item()) == (0.5, 1.0)
    assert (scaler.is_enabled(), scaler.get_scale(), scaler.state_dict()) == (False, 1.0, {})
    assert mpt.LossScaler().is_enabled()


@cases("wrap", {"float": lambda value, device: value, "tensor": torch.tensor})
def test_update_takes_a_new_scale(device, wrap):
    p = parameter([1.0], device)
    opt, scaler = mpt.SGD([p], lr=0.5), mpt.LossScaler()
    backward(scaler, (p, 1.0))
    scaler.step(opt)
    scaler.update(new_scale=wrap(32.0, device=device))
    iterate(scaler, opt, 1.0)
    assert (p.item(), p.grad.item()) == (0.0, 32.0)


@host_logic
def test_statistics_and_reset(device):
    scaler = mpt.LossScaler(init_scale=16.0, growth_interval=2)
    for _ in range(2):
        assert (scaler.total_updates, scaler.skipped_updates, scaler.overflow_rate) == (0, 0, 0.0)
        assert scaler.get_scale() == 16.0
        assert scales_after(scaler, [OK, OVERFLOW, OVERFLOW, OK], device) == [16, 8, 4, 4]
        assert (scaler.total_updates, scaler.skipped_updates, scaler.overflow_rate) == (4, 2, 0.5)
        scaler.reset()


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("init_scale", 0.0),
        ("init_scale", INF),
        ("init_scale", NAN),
        ("growth_factor", 1.0),
        ("backoff_factor", 1.0),
        ("backoff_factor", 0.0),
        ("growth_interval", 0),
        ("hysteresis", 0),
        ("min_scale", 0.0),
        ("max_scale", 0.5),
    ],
)
def test_a_bad_scaler_setting_is_refused(option, value):
    with pytest.raises(ValueError, match=option):
        mpt.LossScaler(**{option: value})
