"""`ema_weights()` lends the averages to the model, and nothing mistakes them for its weights."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import mpt
from tests.contracts import routes
from tests.contracts.runs import start
from tests.contracts.table import TABLE, each_of, find
from tests.helpers import (
    BF16,
    assert_equal,
    assert_same_bits,
    cases,
    snapshot,
    through_a_file,
    train,
)
from tests.interrupts import interrupt, last_visits, visits_of
from tests.optim.test_averages import averaged, averages


def test_the_model_holds_the_averages_in_the_block_and_every_bit_is_back_after_an_error():
    model, opt = averaged()
    train(opt, 0, 1)
    before, expected = snapshot(opt), averages(model, opt)
    with pytest.raises(ZeroDivisionError), opt.ema_weights():  # noqa: PT012
        for p, average in zip(model, expected, strict=True):
            assert_equal(p, average.bfloat16())
        raise ZeroDivisionError
    assert_same_bits(snapshot(opt), before)
    train(opt, 2)


@cases(
    "call",
    {
        "step": lambda model, opt: opt.step(),
        "in_backward": lambda model, opt: opt.in_backward().__enter__(),
        "nested": lambda model, opt: opt.ema_weights(),
        "read": lambda model, opt: opt.master_state_dict(model),
        "write": lambda model, opt: opt.set_master_weights(model[1], torch.ones(3)),
        "load": lambda model, opt: opt.load_state_dict(opt.state_dict()),
    },
)
def test_the_block_refuses_what_would_take_the_averages_for_the_weights(call):
    model, opt = averaged()
    train(opt, 0)
    before = snapshot(opt)
    with pytest.raises(RuntimeError, match="outside ema_weights"), opt.ema_weights():
        call(model, opt)
    assert_same_bits(snapshot(opt), before)


def test_every_bit_is_back_after_an_interrupt_at_any_line():
    def swap(opt):
        with opt.ema_weights():
            pass

    run, undisturbed = (start(find("Adam", "step")).train(0, 1) for _ in range(2))
    before = run.snapshot()
    swap(run.opt)
    for line, visit in last_visits(visits_of(partial(swap, run.opt))):
        interrupt(partial(swap, run.opt), line, visit)
        assert_same_bits(run.snapshot(), before)  # which is refused while the model holds the averages
    assert_same_bits(run.train(2).snapshot(), undisturbed.train(2).snapshot())


# Autocast keeps a copy of each weight that it has cast, until its outermost block ends.


def trained_layer():
    layer = torch.nn.Linear(8, 8)
    train(opt := mpt.AdamW(layer.parameters(), lr=0.1, ema_decay=0.75), 0, 1)
    (teacher := copy.deepcopy(layer)).load_state_dict(opt.master_state_dict(layer, ema=True))
    opt.zero_grad()
    return layer, teacher, opt


@pytest.mark.parametrize("runs_before", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_autocast_computes_with_the_weights_that_the_model_holds(runs_before, nested):
    (layer, teacher, opt), x = trained_layer(), torch.randn(4, 8)
    with torch.autocast("cpu", BF16):
        live, average = layer(x), teacher(x)
    assert not torch.equal(live, average)
    with torch.autocast("cpu", BF16):
        if runs_before:
            layer(x)
        with opt.ema_weights(), torch.autocast("cpu", BF16, enabled=True) if nested else torch.no_grad():
            assert_equal(layer(x), average)
        assert_equal(layer(x), live)


# Within in_backward()


def test_a_teachers_pass_may_come_before_the_updates():
    (layer, teacher, opt), x = trained_layer(), torch.randn(4, 8)
    twin, ordinary = copy.deepcopy((layer, opt))
    with opt.in_backward():
        with opt.ema_weights(), torch.no_grad():
            target = layer(x)
        (layer(x) - target).square().sum().backward()
    (twin(x) - teacher(x).detach()).square().sum().backward()
    ordinary.step()
    assert_same_bits(snapshot(opt), snapshot(ordinary))


def test_a_swap_is_refused_once_the_block_has_updated_something():
    layer, _, opt = trained_layer()
    with opt.in_backward():
        layer.bias.sum().backward()
        before = snapshot(opt)
        with pytest.raises(RuntimeError, match="in_backward"), opt.ema_weights():
            pass
    assert_same_bits(snapshot(opt), before)


def test_a_backward_pass_that_would_update_the_averages_is_refused_before_any_write():
    layer, _, opt = trained_layer()
    before = snapshot(opt)
    with pytest.raises(RuntimeError, match="ema_weights"), opt.in_backward(), opt.ema_weights():
        layer(torch.ones(8)).sum().backward()
    assert_same_bits(snapshot(opt), before)


# Saving within the block

each_averaging_row = each_of([row for row in TABLE if row.average and row.entry != "Context"])


def test_a_checkpoint_has_the_training_weights_and_a_newer_format_only_within_the_block():
    model, opt = averaged()
    train(opt, 0, 1)
    with opt.ema_weights():
        within = through_a_file(opt.state_dict())
    outside = opt.state_dict()
    assert [saved["param_groups"][0]["mpt_format"] for saved in (within, outside)] == [2, 1]
    for index, p in enumerate(model):
        assert_equal(within["state"][index]["training_weight"], p)
        assert within["state"][index].keys() - outside["state"][index].keys() == {"training_weight"}


@each_averaging_row
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("route", [routes.model_first, routes.into_a_used_run, routes.pickled])
def test_a_run_saved_within_the_block_goes_on_unbroken(row, route):
    run = start(row).train(0, 1)
    with run.opt.ema_weights():
        resumed = route(run, None)
    assert_same_bits(resumed.snapshot(), run.snapshot())
    assert_same_bits(resumed.train(2).snapshot(), run.train(2).snapshot())


@each_averaging_row
@pytest.mark.parametrize("route", [routes.optimizer_first, routes.deep_copied])
def test_if_the_model_still_holds_the_averages_the_next_step_warns_and_puts_the_training_weights_back(row, route):
    run = start(row).train(0, 1)
    with run.opt.ema_weights():
        resumed = route(run, None)
    with pytest.warns(UserWarning, match="load the model first"):
        resumed.train(2)
    assert_same_bits(resumed.snapshot(), run.train(2).snapshot())


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("route", [routes.distributed_checkpoint, routes.live_keys_only])
def test_a_loader_that_drops_the_training_weights_gets_a_warning(route, tmp_path):
    run = start(find("Adam", "step")).train(0, 1)
    with pytest.warns(UserWarning, match="ema_weights"), run.opt.ema_weights():
        route(run, tmp_path)


def test_a_pickle_of_the_optimizer_alone_holds_the_training_weights():
    _, opt = averaged()
    train(opt, 0, 1)
    with opt.ema_weights():
        twin = pickle.loads(pickle.dumps(opt))
    assert_same_bits(snapshot(twin), snapshot(opt))


def test_a_copy_of_a_model_that_holds_its_optimizer_keeps_the_averages():
    model, opt = averaged()
    model.optimizer = opt
    train(opt, 0, 1)
    with opt.ema_weights():
        twin, _ = copy.deepcopy(model), copy.copy(opt)
    for p, average in zip(twin, averages(model, opt), strict=True):
        assert_equal(p, average.bfloat16())


@cases(
    "then",
    {"step": lambda opt, p: train(opt, 2), "read": mpt.AdamW.master_weights, "save": lambda opt, p: opt.state_dict()},
)
def test_a_model_that_is_loaded_last_is_noticed_after_a_round_trip_too(then):
    (model, opt), (other, resumed) = averaged(), averaged()
    train(opt, 0, 1)
    with opt.ema_weights():
        weights, state = through_a_file((model.state_dict(), opt.state_dict()))
    resumed.load_state_dict(state)
    resumed.load_state_dict(resumed.state_dict())
    other.load_state_dict(weights)
    with pytest.warns(UserWarning, match="load the model first"):
        then(resumed, other[0])


def test_state_that_another_loader_puts_in_place_is_refused():
    (model, opt), (other, resumed) = averaged(), averaged()
    train(opt, 0, 1)
    with opt.ema_weights():
        saved = through_a_file(opt.state_dict())
    resumed.state.update(zip(other, saved["state"].values(), strict=True))  # as ZeRO does
    with pytest.raises(RuntimeError, match="pop 'training_weight'"):
        train(resumed, 2)
    with pytest.raises(RuntimeError, match="pop 'training_weight'"):
        mpt.MasterOptimizer(torch.optim.AdamW, model.parameters()).load_state_dict(saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_the_remedy_of_that_warning_loads_a_distributed_checkpoint_whole(tmp_path):
    def state_of(run):
        return dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(run.model, run.opt), strict=True))

    run = start(find("Adam", "step")).train(0, 1)
    with run.opt.ema_weights():
        dcp.save(state_of(run), checkpoint_id=tmp_path)
    state_of(resumed := run.another())
    with resumed.opt.ema_weights():
        dcp.load(state := state_of(resumed), checkpoint_id=tmp_path)
    set_state_dict(resumed.model, resumed.opt, **state)
    assert_same_bits(resumed.train(2).snapshot(), run.train(2).snapshot())
