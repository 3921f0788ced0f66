"""`eval()` and `train()`, and the context's evaluated weights."""

import pickle
from functools import partial
from typing import ClassVar

import pytest
import torch

import mpt
from tests.contracts import evaluation, routes
from tests.contracts.evaluation import LOADERS, evaluating
from tests.contracts.runs import SHAPES, start, tensors
from tests.contracts.table import TABLE, each_of, find
from tests.helpers import BF16, INF, assert_equal, assert_same_bits, cases, parameter, through_a_file, train
from tests.interrupts import Scene, check_interrupts, last_visits

pytestmark = pytest.mark.filterwarnings("error::UserWarning:mpt", "ignore:torch.distributed is (disabled|unavailable)")

ROW = find("ScheduleFree", "step")
AVERAGED = ROW._replace(state="int8", average=True)
each_row = each_of(
    [AVERAGED, *(row for row in TABLE if row.rule == "ScheduleFree" and row.entry != "Context")],
    thorough_unless_in=[ROW, AVERAGED],
)
each_route = cases("route", {each.__name__: each for each in routes.ROUTES if each is not routes.into_a_used_run})


def stepped(row=ROW):
    return start(row).train(0, 1, 2)


@each_row
def test_eval_swaps_and_train_restores(row):
    evaluation.eval_swaps_and_train_restores(start(row))


@each_row
@each_route
def test_a_checkpoint_from_after_eval_loads_in_that_mode(row, route, tmp_path):
    evaluation.resumes_in_the_saved_mode(start(row), route, tmp_path, "new")


@cases("route", {each.__name__: each for each in (routes.model_first, routes.optimizer_first, *routes.DISTRIBUTED)})
@pytest.mark.parametrize("loader", list(LOADERS)[1:])
@pytest.mark.parametrize("saved_evaluating", [False, True])
def test_the_loaders_mode_does_not_matter(route, loader, saved_evaluating, tmp_path):
    evaluation.resumes_in_the_saved_mode(start(ROW), route, tmp_path, loader, saved_evaluating)


def test_loading_only_the_optimizer_leaves_the_training_weights():
    saved = through_a_file((run := stepped()).opt.state_dict())
    before = run.snapshot()
    evaluating(run).opt.load_state_dict(saved)
    assert_same_bits(run.snapshot(), before)


def test_loaded_weights_stay_even_if_they_are_the_evaluated_ones():
    saved = through_a_file((run := stepped()).opt.state_dict())
    weights = through_a_file(evaluating(run).model.state_dict())
    run.load({"model": weights, "opt": saved})
    assert_same_bits(run.model.state_dict(), weights)


def test_accelerates_round_trip_changes_nothing():
    utils, run = pytest.importorskip("accelerate.utils.operations"), stepped()
    before, evaluated = run.snapshot(), evaluating(run).snapshot()
    run.opt.load_state_dict(utils.send_to_device(run.opt.state_dict(), "cpu"))
    assert_same_bits(run.snapshot(), evaluated)
    run.opt.train()
    assert_same_bits(run.snapshot(), before)


def test_a_checkpoint_that_has_lost_its_training_weights_is_refused():
    saved, run = through_a_file(evaluating(stepped()).opt.state_dict()), start(ROW)
    for entry in saved["state"].values():
        del entry["training_weight"]
    with pytest.raises(ValueError, match="has left out the optimizer's 'training_weight'"):
        run.opt.load_state_dict(saved)
    assert not run.opt.state


def test_a_16_bit_run_from_after_eval_goes_on_in_fp32():
    masters, resumed = (run := stepped()).masters(), start(ROW._replace(weights="fp32"))
    resumed.load(through_a_file(evaluating(run).checkpoint())).opt.train()
    for found, expected in zip(resumed.masters(), masters, strict=True):
        assert_equal(found, expected)


@cases(
    "call",
    {
        "step": lambda run: run.opt.step(),
        "scaler": lambda run: mpt.LossScaler().step(run.opt),
        "in_backward": lambda run: run.opt.in_backward().__enter__(),
        "set_master_weights": lambda run: run.opt.set_master_weights(run.model.vector, torch.zeros(37)),
        "load_master_state_dict": lambda run: run.opt.load_master_state_dict(run.model, tensors(0)),
        "cast_model": lambda run: mpt.cast_model(run.model, torch.float32, optimizer=run.opt),
        "ema_weights": lambda run: run.opt.ema_weights().__enter__(),
    },
)
def test_what_needs_the_training_weights_is_refused(call):
    run = evaluating(stepped(AVERAGED))
    run.opt.max_grad_norm = run.opt.skip_grad_norm = None
    before = run.snapshot()
    run.backward(tensors(3))
    with pytest.raises(RuntimeError, match=r"call the optimizer's train\(\) first"):
        call(run)
    assert_same_bits(run.snapshot(), before)


def test_eval_is_refused_within_ema_weights():
    before = (run := stepped(AVERAGED)).snapshot()
    with run.opt.ema_weights():
        with pytest.raises(RuntimeError, match=r"outside ema_weights\(\)"):
            run.opt.eval()
        run.opt.train()
        assert_equal(run.model.vector, before["ema of vector"].to(BF16))
        saved = through_a_file(run.checkpoint())
    assert_same_bits(run.snapshot(), before)
    assert_same_bits(run.another().load(saved).snapshot(), before)


def test_the_averages_can_be_read_while_evaluating():
    run = start(AVERAGED)
    run.opt.param_groups[1]["ema_decay"] = None
    run.opt.param_groups[1]["state_dtype"] = torch.float32
    found = evaluating(run.train(0, 1, 2)).opt.master_state_dict(run.model, ema=True)
    assert_equal(found["matrix"], run.opt.state[run.model.matrix]["ema"])
    assert_equal(found["vector"], run.opt.master_weights(run.model.vector))


def test_weights_loaded_while_evaluating_count_until_train_warns_of_them():
    before = (run := stepped()).snapshot()
    evaluating(run).model.load_state_dict(best := {name: value.to(BF16) for name, value in tensors(5).items()})
    assert_same_bits({name: value.to(BF16) for name, value in run.opt.master_state_dict(run.model).items()}, best)
    with pytest.warns(UserWarning, match=r"written after eval\(\)"):
        run.opt.train()
    assert_same_bits(run.snapshot(), before)


def test_it_works_in_inference_mode_and_takes_a_new_group():
    before = (run := stepped()).snapshot()
    with torch.inference_mode():
        run.opt.eval()
    run.opt.add_param_group({"params": [parameter([1.0], "cpu")]})
    assert run.opt.param_groups.pop()["train_mode"] is False
    run.opt.train()
    assert_same_bits(run.snapshot(), before)


def test_an_infinite_weight_stays():
    opt = mpt.AdamWScheduleFree([p := parameter([1.0, 2.0], "cpu", BF16)])
    train(opt, 0, 1)
    p.data[0] = -INF
    opt.eval()
    assert p[0] == opt.master_weights(p)[0] == -INF


def test_only_optimizers_with_weights_to_evaluate_have_the_methods():
    for kind in (mpt.AdamW, mpt.Adafactor, mpt.Prodigy, mpt.Optimizer):
        assert not hasattr(kind, "eval")
        assert not hasattr(kind, "train")


def switch(call):
    run = stepped() if call == "eval" else evaluating(stepped())
    saved = through_a_file(stepped().opt.state_dict()) if call == "load_state_dict" else None

    def observe():
        modes = [group["train_mode"] for group in run.opt.param_groups]
        return modes, {key: value.tolist() for key, value in run.snapshot().items()}

    return Scene(partial(getattr(run.opt, call), *[saved][: bool(saved)]), observe, run.opt.train)


@pytest.mark.parametrize("call", ["eval", "train", pytest.param("load_state_dict", marks=pytest.mark.thorough)])
def test_an_interrupt_at_each_line(call):
    check_interrupts(
        partial(switch, call),
        lambda visits: [
            each
            for each in last_visits(visits)
            if each[0][0].endswith(("swap.py", "evaluation.py", "optimizer.py", "launches.py"))
        ],
    )


class Polyak(mpt.Optimizer):
    hyperparameters: ClassVar = {"lr": 0.5}
    slots: ClassVar = {"sum": "weight", "count": "global"}

    @staticmethod
    def rule(w, g, state, hp, step):
        w = w - hp.lr * g
        state.sum, state.count = state.sum + w, state.count + 1
        return w

    @staticmethod
    def evaluated(w, state, hp):
        return state.sum / (state.count + 1)


def test_a_users_class():
    opt = Polyak([p := parameter([4.0], "cpu", grad=2.0), unused := parameter([7.0], "cpu")])
    opt.step()
    opt.step()
    opt.eval()
    assert (p.item(), unused.item()) == (3, 7)
    (copy := pickle.loads(pickle.dumps(opt))).train()
    assert copy.param_groups[0]["params"][0].item() == 2


@cases(
    ("evaluated", "message"),
    {
        "sum": (lambda w, state, hp: w / w.norm(), "must be elementwise"),
        "size": (lambda w, state, hp: w / w.numel(), "must be elementwise"),
        "misspelt": (lambda w, state, hp: state.some, "some"),
    },
)
def test_a_wrong_evaluated_is_refused_before_training(evaluated, message):
    with pytest.raises(TypeError, match=message):
        type("Wrong", (Polyak,), {"evaluated": staticmethod(evaluated)})([parameter([4.0], "cpu")])


@pytest.mark.parametrize(("kind", "expected"), [(Polyak, 3.0), (None, 2.0)])
def test_a_context_gives_the_evaluated_weights_and_keeps_globals(kind, expected):
    context, other = (mpt.MixedPrecisionContext(optimizer=kind) for _ in range(2))
    for each in (context, other):
        each.initialize(torch.tensor([4.0]))
    assert_equal(context.get_evaluated_weights(), 4.0)
    for _ in range(2):
        context.update_master_weights(torch.tensor([2.0]), 0.5)
    context.cast_weights()
    other.load_state_dict(through_a_file(context.state_dict()))
    for each in (context, other, pickle.loads(pickle.dumps(context))):
        assert_equal(each.get_evaluated_weights(), expected)
        each.get_evaluated_weights().zero_()
        assert_equal(each.get_master_weights(), 2.0)


def test_a_context_refuses_a_checkpoint_without_its_globals():
    context = mpt.MixedPrecisionContext(optimizer=mpt.Prodigy)
    context.initialize(torch.ones(3))
    del (saved := context.state_dict())["optimizer"]["globals"]["d"]
    with pytest.raises(ValueError, match="no valid 'globals'"):
        context.load_state_dict(saved)


def test_a_context_takes_a_rule_that_is_only_for_matrices():
    class ByColumn(mpt.Optimizer):
        hyperparameters: ClassVar = {"lr": 1.0}
        rule = staticmethod(lambda w, g, state, hp, step: w - hp.lr * g / g.norm(dim=-2, keepdim=True))

    mpt.MixedPrecisionContext(optimizer=ByColumn).initialize(torch.ones(SHAPES["matrix"]))
    with pytest.raises((TypeError, ValueError), match="dimension"):
        mpt.MixedPrecisionContext(optimizer=ByColumn).initialize(torch.ones(3))
