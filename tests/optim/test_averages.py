"""`ema_decay`: the average within the update, and the ways to read it."""

import pytest
import torch

import mpt
from tests.helpers import (
    BF16,
    INF,
    assert_equal,
    assert_same_bits,
    assert_ulps,
    clones,
    parameters_of,
    random_parameters,
    set_grad,
    snapshot,
    through_a_file,
    train,
)


def averaged(device="cpu", shapes=((5, 7), (3,)), **options):
    model = torch.nn.ParameterList(random_parameters(device, BF16, shapes))
    return model, mpt.AdamW(model.parameters(), **{"lr": 0.1, "ema_decay": 0.75} | options)


def masters(opt):
    return [opt.master_weights(p) for p in parameters_of(opt)]


def averages(model, opt):
    return list(opt.master_state_dict(model, ema=True).values())


def train_beside_float64(opt, decay, seeds):
    expected = [master.double() for master in masters(opt)]
    for seed in seeds:
        train(opt, seed)
        expected = [decay * old + (1 - decay) * new.double() for old, new in zip(expected, masters(opt), strict=True)]
    return expected


def assert_averages(model, opt, expected, ulps):
    for found, right in zip(averages(model, opt), expected, strict=True):
        assert_ulps(found, right, ulps, floor=1.0)


def test_it_averages_the_masters_and_changes_nothing_else(device):
    model, opt = averaged(device, [(8192 + 37,), (3, 2)])
    plain = mpt.AdamW(clones(model), lr=0.1)
    assert_averages(model, opt, train_beside_float64(opt, 0.75, range(3)), 3)  # about a rounding a step
    train(plain, *range(3))
    assert_same_bits({key: value for key, value in snapshot(opt).items() if not key.startswith("ema")}, snapshot(plain))


def test_a_slow_average_matches_float64():
    model, opt = averaged(lr=0.01, ema_decay=0.9999)
    start, steps = masters(opt), 1000
    expected = train_beside_float64(opt, 0.9999, range(steps))
    # Roundings of at most half a ULP add up like a random walk, whose deviation is sqrt(steps / 12).
    assert_averages(model, opt, expected, 4 * (steps / 12) ** 0.5)
    assert (expected[0] - start[0]).abs().median() > 1e4 * torch.finfo().eps  # a stalled one would not pass


def test_it_starts_from_the_weight_before_the_first_step_that_counts():
    model, opt = averaged()
    set_grad(model[0], INF)
    opt.step()  # allocates the state
    model[0].data.fill_(3.0)
    assert_equal(averages(model, opt)[0], 3.0)
    assert_averages(model, opt, train_beside_float64(opt, 0.75, [0]), 1)


def test_a_group_may_start_to_average_later_and_the_others_keep_none():
    model = torch.nn.ParameterList(random_parameters("cpu", BF16))
    opt = mpt.AdamW([{"params": [p]} for p in model], lr=0.1)
    train(opt, 0)
    opt.param_groups[0]["ema_decay"] = 0.5
    assert_averages(model, opt, [train_beside_float64(opt, 0.5, [1, 2])[0], masters(opt)[1]], 2)
    assert "ema" not in opt.state[model[1]]


def test_a_group_put_in_by_hand_follows_the_default():
    model, opt = averaged()
    opt.param_groups[0] = {"params": list(model)}
    assert_averages(model, opt, train_beside_float64(opt, 0.75, [0]), 1)


def test_updates_during_backward_average_too():
    (model, opt), (other, reference) = (torch.manual_seed(0) and averaged() for _ in range(2))
    with opt.in_backward():
        sum(p.square().sum() for p in model).backward()
    sum(p.square().sum() for p in other).backward()
    reference.step()
    assert_same_bits(snapshot(opt), snapshot(reference))
    assert_equal(opt.grad_norms, reference.grad_norms)


def test_after_a_checkpoint_without_one_it_starts_from_the_loaded_weights():
    (model, opt), (other, resumed) = averaged(ema_decay=None), averaged()
    train(opt, 0, 1)
    train(resumed, 5)
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    other.load_state_dict(model.state_dict())
    assert_averages(other, resumed, train_beside_float64(resumed, 0.75, [2]), 1)


def test_refusals():
    with pytest.raises(ValueError, match="Invalid ema_decay"):
        averaged(ema_decay=1.5)
    model, opt = averaged(ema_decay=None)
    with pytest.raises(RuntimeError, match="keeps no averages"), opt.ema_weights():
        pass
    with pytest.raises(RuntimeError, match="keeps no averages"):
        averages(model, opt)
