"""Which steps are skipped, and how that is reported. That a skip changes nothing is one of the contracts."""

import warnings

import pytest
import torch

import mpt
from tests.helpers import (
    BF16,
    INF,
    NAN,
    assert_equal,
    assert_same_bits,
    cases,
    parameter,
    parameters_of,
    random_parameters,
    set_grad,
    set_random_grads,
    snapshot,
    train,
)

STREAK = 32
# A GPU's warning may come this many steps late, because nothing waits for the device.
GPU_DELAY = 16


def bad_step(opt, value=NAN, culprits=(-1,)):
    params = parameters_of(opt)
    set_random_grads(params)
    for index in culprits:
        params[index].grad.view(-1)[-1] = value
    opt.step()


@pytest.mark.parametrize("position", [0, 4100, 8191, 8192, 8198])
def test_a_nan_is_found_anywhere_in_a_tensor(device, position):
    p = parameter(torch.ones(8199), device, BF16, grad=1.0)
    p.grad[position] = NAN
    opt = mpt.SGD([p], lr=0.5)
    opt.step()
    assert opt.step_skipped
    assert_equal(p, 1.0)


@cases(
    "grads",
    {
        "nan-among-zeros": [[0.0, NAN, 0.0]],
        "nan-beside-huge": [[1e38, NAN]],
        "inf-beside-tiny": [[1e-40, INF]],
        "opposite-infinities": [[INF], [-INF]],
        "finite-elements-with-a-norm-beyond-fp32": [[3e38, 3e38]],
        "finite-norms-with-a-total-beyond-fp32": [[3e38], [3e38]],
    },
)
def test_any_norm_that_fp32_cannot_hold_skips(device, grads):
    params = [parameter(torch.ones(len(grad)), device, grad=grad) for grad in grads]
    opt = mpt.SGD(params, lr=0.5, max_grad_norm=1.0)
    opt.step()
    assert opt.step_skipped
    assert not opt.grad_norm.isfinite()
    assert_equal(torch.cat(params), 1.0)


def test_step_skipped_is_a_value_that_later_steps_leave_alone(device):
    opt = mpt.SGD(random_parameters(device))
    assert (opt.skipped_steps, opt.nonfinite_parameters()) == (0, [])
    flags = [opt.step_skipped]
    for healthy in (False, True, False, True):
        train(opt, 1) if healthy else bad_step(opt)
        flags.append(opt.step_skipped)
    assert [flag.item() for flag in flags] == [False, True, False, True, False]
    assert {(flag.shape, flag.dtype, flag.device) for flag in flags} == {((), torch.bool, device)}
    assert type(opt.skipped_steps) is int
    assert opt.skipped_steps == 2


def test_a_step_without_gradients_is_not_a_skip(device):
    opt = mpt.SGD(random_parameters(device))
    bad_step(opt)
    opt.zero_grad()
    opt.step()
    assert not opt.step_skipped
    assert opt.skipped_steps == 1


def test_the_count_and_the_culprits_survive_new_parameters(device):
    opt = mpt.SGD(random_parameters(device))
    bad_step(opt)
    opt.add_param_group({"params": random_parameters(device, BF16)})
    train(opt, 1)
    assert (opt.skipped_steps, opt.nonfinite_parameters()) == (1, [1])


def test_culprits_are_named(device):
    params = random_parameters(device, shapes=[(2,), (3,), (4,)])
    opt = mpt.SGD(zip(["embed", "fc.weight", "fc.bias"], params, strict=True))
    bad_step(opt, INF, culprits=(0, 2))
    assert opt.nonfinite_parameters() == ["embed", "fc.bias"]


def test_unnamed_culprits_are_indexed_over_all_groups(device):
    idle, huge = parameter([1.0], device), parameter([1.0], device, grad=1e30)
    first, second = parameter([1.0], device, BF16, grad=NAN), parameter([1.0], device, grad=INF)
    opt = mpt.SGD([{"params": [idle, huge, first]}, {"params": []}, {"params": [second]}])
    opt.step()
    assert opt.nonfinite_parameters() == [2, 3]


def test_culprits_are_those_of_the_last_skip(device):
    opt = mpt.SGD(random_parameters(device))
    bad_step(opt, culprits=(0,))
    train(opt, 1)
    opt.zero_grad()
    assert opt.nonfinite_parameters() == [0]
    bad_step(opt, culprits=(1,))
    assert opt.nonfinite_parameters() == [1]


@pytest.mark.parametrize("norm", [INF, NAN])
def test_a_given_nonfinite_norm_skips_and_blames_nobody(device, norm):
    opt = mpt.SGD(random_parameters(device))
    bad_step(opt)
    before = snapshot(opt)
    set_random_grads(parameters_of(opt))
    opt.step(grad_norm=torch.tensor(norm, device=device))
    assert_same_bits(snapshot(opt), before)
    assert opt.step_skipped
    assert (opt.skipped_steps, opt.nonfinite_parameters()) == (2, [])


def test_a_given_finite_norm_is_trusted(device):
    p = parameter([1.0, 1.0], device, grad=[NAN, 1.0])
    opt = mpt.SGD([p], lr=0.5)
    opt.step(grad_norm=torch.tensor(1.0, device=device))
    assert not opt.step_skipped
    assert_equal(p, [NAN, 0.5])


def test_without_skipping_nonfinite_gradients_are_applied(device):
    p = parameter([1.0, 1.0, 1.0], device, BF16, grad=[NAN, INF, 1.0])
    opt = mpt.SGD([p], lr=0.5, skip_nonfinite=False)
    opt.step()
    assert_equal(p, [NAN, -INF, 0.5])
    assert not opt.step_skipped
    assert opt.skipped_steps == 0


def test_clipping_alone_does_not_skip(device):
    p = parameter([1.0], device, grad=NAN)
    opt = mpt.SGD([p], lr=0.5, skip_nonfinite=False, max_grad_norm=1.0)
    opt.step()
    assert not opt.step_skipped
    assert_equal(p, NAN)


@pytest.mark.backends("cpu", "cuda")
def test_each_long_streak_of_skips_warns_once(device):
    healthy, culprit = parameter([1.0], device, grad=1.0), parameter([1.0], device)
    opt = mpt.SGD([("embed", healthy), ("fc.weight", culprit)])

    def warnings_from(value, steps):
        set_grad(culprit, value)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(steps):
                opt.step()
                opt.step_skipped.item()  # Lets a GPU catch up, as a forward pass would.
        return [warning for warning in caught if warning.category is RuntimeWarning]

    for _ in range(2):
        assert not warnings_from(NAN, STREAK - 1)
        assert not warnings_from(1.0, 1)
    for _ in range(2):
        (warning,) = warnings_from(NAN, STREAK + (GPU_DELAY if device.type == "cuda" else 0))
        assert "fc.weight" in str(warning.message)
        assert "embed" not in str(warning.message)
        assert not warnings_from(NAN, 3 * STREAK)
        assert not warnings_from(1.0, 1)
