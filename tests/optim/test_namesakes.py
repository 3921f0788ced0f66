"""Adafactor, schedule-free AdamW and Prodigy against their namesakes: arguments, options, steps and checkpoints."""

import inspect

import pytest
import torch

import mpt
from tests.helpers import BF16, INF, assert_equal, cases, host_logic, parameter, set_grad, through_a_file
from tests.namesakes import NAMESAKES, Pair, each_kind, random_tensors


def one_each(params):
    return [{"params": [p]} for p in params]


@each_kind
def test_the_constructor_has_the_namesakes_arguments(kind):
    ours, theirs = (inspect.signature(each).parameters for each in (kind, NAMESAKES[kind]))
    positional = [name for name, each in theirs.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
    assert list(ours)[: len(positional)] == positional
    for name in theirs.keys() - {"foreach"}:  # which changes nothing
        assert ours[name].default == theirs[name].default, name


@cases(
    ("kind", "options", "message"),
    {
        "slice_p": (mpt.Prodigy, {"slice_p": 11}, "slice_p=11 is not supported; use 1"),
        "d0": (mpt.Prodigy, {"d0": 0.0}, "Invalid d0"),
        "beta2_decay": (mpt.Adafactor, {"beta2_decay": 0.8}, "at most 0"),
        "d": (mpt.Adafactor, {"d": 0.5}, "at least 1"),
        "first-beta": (mpt.AdamWScheduleFree, {"betas": (0.0, 0.9)}, "first beta of 0"),
    },
)
def test_bad_options_are_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind([parameter([1.0], "cpu")], **options)


def without_first_row(grad):
    return grad.index_fill(-2, torch.tensor(0), 0.0) if grad.ndim > 1 else grad


@host_logic
@each_kind
def test_200_steps_on_matrices_and_vectors(device, kind):
    Pair(kind, device=device, weight_decay=0.01).train(100, without_first_row).check().train(100).check()


@host_logic
@pytest.mark.parametrize(
    "kind", [pytest.param(mpt.Adafactor, marks=pytest.mark.thorough), mpt.AdamWScheduleFree, mpt.Prodigy]
)
def test_200_steps_on_every_kind_of_shape(device, kind):
    starts = random_tensors([(), (1,), (40, 70), (4, 33, 40), (6, 5, 3, 3), (6, 5, 1, 1), (6, 5, 3, 3)])
    starts[-1] = starts[-1].contiguous(memory_format=torch.channels_last)
    Pair(kind, starts, device=device).train(100, without_first_row).check().train(100).check()


@each_kind
def test_it_goes_on_from_the_namesakes_checkpoint(kind):
    starts = [random_tensors([(12, 9)])[0].t(), torch.zeros(37)]  # Prodigy keeps one zero for the second
    pair = Pair(kind, starts, groups=one_each, lr=0.5 if kind is mpt.Prodigy else 0.02, weight_decay=0.01).train(20)
    pair.take_over(through_a_file(pair.theirs.state_dict()))
    pair.train(20).check()


@each_kind
def test_another_optimizers_checkpoint_is_refused(kind):
    params = [parameter([1.0], "cpu")]
    for other in {*NAMESAKES, mpt.SGD, mpt.AdamW, mpt.Lion, mpt.Lamb, mpt.RMSprop} - {kind}:
        for loader, saver in ((kind, other), (other, kind)):
            with pytest.raises(ValueError, match="another kind of optimizer"):
                loader(params).load_state_dict(saver(params).state_dict())


@pytest.mark.parametrize("kind", [mpt.AdamWScheduleFree, mpt.Prodigy])
def test_weights_may_be_loaded_after_distributed_checkpointing_has_made_the_state(kind):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    pair = Pair(kind)
    for p in pair.params:
        p.data.neg_()
    get_optimizer_state_dict(torch.nn.ParameterList(pair.params), pair.ours)
    for p in pair.params:
        p.data.neg_()
    pair.theirs.state.clear()  # so that it takes that step too
    get_optimizer_state_dict(torch.nn.ParameterList(pair.twins), pair.theirs)
    if kind is mpt.AdamWScheduleFree:
        pair.ours.eval()
        assert_equal(pair.params[0].float(), pair.starts[0])
        pair.ours.train()
    pair.train(20).check()


# Schedule-free AdamW


@cases(
    "options",
    {
        "warm-up": {"warmup_steps": 10, "weight_decay": 0.1},
        "weighting": {"r": 0.5, "weight_lr_power": 1.0, "warmup_steps": 5, "betas": (0.95, 0.0)},
        "no-weighting": {"weight_lr_power": 0.0},
    },
)
def test_schedule_free_options(options):
    pair = Pair(mpt.AdamWScheduleFree, **options)
    for lr in (0.0, 0.02, 0.005):
        pair.set(lr=lr)
        pair.train(10)
    for call in ("eval", "train"):
        for opt in pair.both:
            getattr(opt, call)()
        pair.check()


@pytest.mark.parametrize("steps", [0, 20])
@pytest.mark.parametrize("saved_again", [False, True])
def test_schedule_free_goes_on_from_the_packages_checkpoint_after_eval(steps, saved_again):
    pair = Pair(mpt.AdamWScheduleFree, lr=0.02, warmup_steps=30).train(steps)
    pair.theirs.eval()
    pair.take_over()
    if saved_again:
        pair.ours.load_state_dict(through_a_file(pair.ours.state_dict()))
    assert "k" not in pair.ours.param_groups[0]  # it would go stale
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        pair.ours.step()
    for opt in pair.both:
        opt.eval()
        opt.train()
    pair.train(20).check()


# Prodigy


@cases(
    "options",
    {
        "coupled-decay": {"weight_decay": 0.1, "decouple": False},
        "warm-up-options": {"use_bias_correction": True, "safeguard_warmup": True, "beta3": 0.9, "weight_decay": 0.1},
        "growth": {"growth_rate": 1.2, "d_coef": 0.5, "d0": 1e-4},
        "no-momentum": {"betas": (0.0, 0.99)},
        "fsdp_in_use": {},
    },
)
def test_prodigy_options_in_a_warm_up_from_zero(options):
    pair = Pair(mpt.Prodigy, groups=one_each, **options)
    pair.ours.param_groups[0]["fsdp_in_use"] = not options
    for step in range(40):
        pair.set(lr=min(1.0, step / 10))
        pair.train(1)
    pair.check().take_over()
    pair.train(10).check()


def test_prodigy_waits_for_the_first_gradient_that_is_not_zero():
    pair = Pair(mpt.Prodigy, weight_decay=0.1).train(3, torch.zeros_like)
    assert_equal(pair.ours.master_weights(pair.params[0]), pair.starts[0])
    pair.train(30).check()


def test_prodigy_leaves_out_a_group_with_a_rate_of_zero():
    pair = Pair(mpt.Prodigy, groups=lambda params: [{"params": params[:1], "lr": 0.0}, {"params": params[1:]}])
    pair.train(30).check()


def test_prodigy_takes_a_group_later():
    pair = Pair(mpt.Prodigy, groups=lambda params: params[:1]).train(10)
    for opt, params in zip(pair.both, (pair.params, pair.twins), strict=True):
        opt.add_param_group({"params": params[1:]})
    pair.check().train(20).check()


def test_prodigys_d_can_be_logged_and_set():
    pair = Pair(mpt.Prodigy, d0=1e-5)
    assert pair.ours.param_groups[0]["d"] == 1e-5
    for opt in pair.train(5).both:
        opt.param_groups[0].update(d=0.01, d_max=0.01)
    pair.train(10).check()
    pair.ours.param_groups[0]["d"] = "large"
    with pytest.raises(TypeError, match="Invalid d: 'large'"):
        pair.ours.step()


def test_prodigy_is_not_moved_by_a_skip():
    pair = Pair(mpt.Prodigy)
    pair.train(15).set_grads(lambda grad: grad * INF)
    pair.ours.step()
    pair.check().train(15).check()


def test_prodigy_is_not_disturbed_by_an_infinite_weight():
    plain, masked = Pair(mpt.Prodigy), Pair(mpt.Prodigy)
    masked.params[0].data[0] = -INF
    for pair in (plain, masked):
        pair.train(20, without_first_row)
    assert_equal(masked.params[0][0], -INF)
    assert_equal(masked.params[0][1:], plain.params[0][1:])


def test_in_backward_refuses_prodigy():
    pair = Pair(mpt.Prodigy)
    with pytest.raises(RuntimeError, match=r"in_backward\(\).*step\(\)"), pair.ours.in_backward():
        pair.params[0].sum().backward()
    assert_equal(pair.params[0].float(), pair.starts[0])


# Adafactor


def test_adafactor_options():
    Pair(mpt.Adafactor, lr=0.3, beta2_decay=-0.5, eps=(None, 2.0), d=1.1, maximize=True).train(30).check()


@pytest.mark.parametrize("size", [1.0, 1e-11])
def test_adafactor_without_scale_parameter_is_that_of_transformers(size):
    transformers = pytest.importorskip("transformers")
    pair, options = Pair(mpt.Adafactor), {"lr": 0.01, "eps": (1e-30, 1e-3), "scale_parameter": False}
    pair.ours = mpt.Adafactor(pair.params, **options, weight_decay=0.1)
    pair.theirs = transformers.Adafactor(pair.twins, **options, weight_decay=0.1, relative_step=False)
    pair.train(50, lambda grad: size * without_first_row(grad)).check()


def test_adafactor_with_a_tiny_epsilon_takes_gradients_that_are_all_zero():
    params = [parameter(each, "cpu", BF16) for each in random_tensors([(9, 12), (37,)])]
    opt, starts = mpt.Adafactor(params, eps=(1e-30, 1e-3), scale_parameter=False), [p.clone() for p in params]
    for p in params:
        set_grad(p, 0.0)
    opt.step()
    for p, start in zip(params, starts, strict=True):
        assert_equal(p, start)
