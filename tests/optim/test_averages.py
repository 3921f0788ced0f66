"""`ema_decay`: the average within the update, and the ways to read it."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch

import mpt
from tests.contracts import routes
from tests.helpers import (
    BF16,
    INF,
    assert_equal,
    assert_same_bits,
    assert_ulps,
    cases,
    clones,
    parameter,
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


def test_it_goes_on_when_a_count_restarts():
    """SGD counts its steps anew once it has a momentum."""
    model = torch.nn.ParameterList(random_parameters("cpu"))
    opt = mpt.SGD(model.parameters(), lr=0.1, ema_decay=0.75)
    train(opt, 0, 1)
    before, opt.param_groups[0]["momentum"] = averages(model, opt), 0.5
    train(opt, 2)
    expected = [0.75 * old.double() + 0.25 * new.double() for old, new in zip(before, masters(opt), strict=True)]
    assert_averages(model, opt, expected, 1)


# Where it starts


def skip_a_step(opt):
    """Which makes the state, and does not count."""
    for p in parameters_of(opt):
        set_grad(p, INF)
    opt.step()
    opt.zero_grad()


def set_each_master(model, opt, values):
    for p, value in zip(model, values.values(), strict=True):
        opt.set_master_weights(p, value)


@cases("source", {"torch": torch.optim.AdamW, "mpt": mpt.AdamW})
@pytest.mark.parametrize("order", ["state-first", "weights-first"])
@cases(
    "load_weights",
    {
        "load_master_state_dict": lambda model, opt, values: opt.load_master_state_dict(model, values),
        "load_state_dict": lambda model, opt, values: model.load_state_dict(values),
        "set_master_weights": set_each_master,
    },
)
def test_it_starts_from_loaded_weights_by_any_route(source, order, load_weights):
    trained = torch.nn.ParameterList(random_parameters("cpu"))
    train(saver := source(trained.parameters()), 0, 1)
    model, opt = averaged(ema_decay=0.999)
    if order == "weights-first":
        load_weights(model, opt, trained.state_dict())
    opt.load_state_dict(through_a_file(saver.state_dict()))
    if order == "state-first":
        load_weights(model, opt, trained.state_dict())
    assert_averages(model, opt, train_beside_float64(opt, 0.999, [2]), 1)


def as_run(model, opt):
    return SimpleNamespace(model=model, opt=opt, scaler=None)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_it_starts_from_the_weights_of_a_distributed_checkpoint_without_averages(tmp_path):
    from torch.distributed.checkpoint import DefaultLoadPlanner

    saver, (model, opt) = as_run(*averaged(ema_decay=None)), averaged(ema_decay=0.999)
    train(saver.opt, 0, 1)
    saver.opt.zero_grad()
    planner = DefaultLoadPlanner(allow_partial_load=True)
    routes.distributed_checkpoint(saver, tmp_path, into=as_run(model, opt), planner=planner)
    assert_equal(masters(opt)[0], masters(saver.opt)[0])
    assert_averages(model, opt, train_beside_float64(opt, 0.999, [2]), 1)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_one_that_has_not_started_passes_through_a_distributed_checkpoint_as_nan(tmp_path):
    saver, (model, opt) = as_run(*averaged()), averaged()
    skip_a_step(saver.opt)
    exported = routes.get_state(saver)["opt"]["state"].values()
    assert [bool(entry["ema"].isnan().all()) for entry in exported] == [True, True]
    routes.distributed_checkpoint(saver, tmp_path, into=as_run(model, opt))
    model[0].data.fill_(3.0)
    assert_averages(model, opt, train_beside_float64(opt, 0.75, [0]), 1)


@pytest.mark.parametrize("how", ["assigned", "assigned-after-a-skip", "edited-after-a-skip"])
def test_one_that_the_user_set_before_the_first_step_is_kept(how):
    p = parameter([1.0], "cpu", BF16)
    opt = mpt.AdamW([p], lr=0, ema_decay=0.9)
    if how != "assigned":
        skip_a_step(opt)
    if how == "edited-after-a-skip":
        opt.state[p]["ema"].fill_(5.0)
    else:
        opt.state[p]["ema"] = torch.full((1,), 5.0)
    train(opt, 0)
    assert_ulps(opt.state[p]["ema"], 4.6, 1)


def offloaded(pair):
    model, opt = pair
    opt.state[model.weight] = {key: value.clone() for key, value in opt.state[model.weight].items()}
    return pair


@cases(
    "copy_state", {"offloader": offloaded, "deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x))}
)
def test_state_may_be_copied_before_the_weights_are_loaded(copy_state):
    model = torch.nn.Linear(4, 4, bias=False)
    opt = mpt.AdamW(model.parameters(), lr=0.0, ema_decay=0.75)
    model, opt = copy_state((mpt.cast_model(model, BF16, optimizer=opt), opt))
    model.load_state_dict({"weight": torch.full((4, 4), 7.0)})
    train(opt, 0)
    assert_equal(model.weight, 7.0)
    assert_equal(opt.state[model.weight]["ema"], opt.master_weights(model.weight))


def test_an_earlier_releases_copy_of_the_weight_is_ignored_until_a_step_has_counted():
    model, opt = averaged()
    skip_a_step(opt)
    saved = through_a_file(opt.state_dict())
    for state in saved["state"].values():
        state["ema"].fill_(9.0)
    opt.load_state_dict(saved)
    assert_averages(model, opt, train_beside_float64(opt, 0.75, [0]), 1)
