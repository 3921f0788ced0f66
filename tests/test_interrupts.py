"""After Ctrl-C at any line, weights and state are all old or all new, and the next call is right."""

import itertools
import signal
from functools import cache, partial

import pytest
import torch

import mpt
from mpt.kernels.launches import HOST, Launch, Queue
from tests.contracts.table import TABLE, each_of, find
from tests.helpers import BF16, FP32, cases, parameter, parameters_of, set_grad
from tests.interrupts import Scene, all_visits, check_interrupts, last_visits, step_of

VALUES = torch.tensor([[1.1, -2.3], [3.7, 0.3]])
_unseen_strides = itertools.count(5)


def listed(tensors):
    return [tensor.tolist() for tensor in tensors]


def function(call, *, like_the_last=True):
    """A call on two tensors, after the same call on two others."""
    others, tensors = [VALUES * 2, VALUES * 3], [VALUES * 4, VALUES * 5]
    if not like_the_last:
        tensors[1] = torch.empty_strided((1, 4), (next(_unseen_strides), 1)).copy_(VALUES.view(1, 4))
    earlier, results = call(others), []
    kept = earlier if isinstance(earlier, list) else []
    return Scene(lambda: results.append(call(tensors)), lambda: listed(others + tensors + kept)), results


def in_place(call, **options):
    return function(call, **options)[0]


def copying(call, **options):
    scene, results = function(call, **options)
    return scene._replace(observe=lambda: (scene.observe(), [listed(result) for result in results[-1:]]))


def training_state(opt):
    """Masters count by their value, in any format. Zero state with a count of 0 is as good as none."""
    found = [[group["lr"] for group in opt.param_groups]]
    for p in parameters_of(opt):
        state = {key: value for key, value in opt.state.get(p, {}).items() if key not in ("master", "remainder")}
        values = {key: value.tolist() for key, value in state.items()} if any(map(torch.any, state.values())) else {}
        found.append((p.tolist(), opt.master_weights(p).tolist(), values))
    return found


def adam(*dtypes, steps=1, lr=0.1, strided=False):
    params = [parameter(VALUES * (k + 1), "cpu", dtype, grad=VALUES + k) for k, dtype in enumerate(dtypes)]
    if strided:
        params[0].data = torch.zeros(2, 4, dtype=dtypes[0])[:, ::2].copy_(params[0].detach())
    opt = mpt.AdamW(params, lr=lr, max_grad_norm=1.0)
    for _ in range(steps):
        opt.step()
    return opt


def step(opt):
    return Scene(opt.step, partial(training_state, opt))


def step_on_new_gradients():
    opt = adam(BF16, BF16)
    old = [p.grad for p in parameters_of(opt)]
    for p in parameters_of(opt):
        set_grad(p, -VALUES)
    return Scene(opt.step, lambda: (training_state(opt), listed(old)))


def step_on_other_parameters():
    opt = adam(FP32, FP32)
    first, second = parameters_of(opt)
    first.grad = None
    opt.step()
    first.grad, second.grad = VALUES.clone(), None
    return step(opt)


def step_that_converts_masters():
    opt = adam(BF16, BF16)
    opt.param_groups[0]["master"] = "fp32"
    return step(opt)


@cache
def checkpoint():
    return adam(BF16, FP32, steps=2, lr=0.2).state_dict()


def load():
    opt, saved = adam(BF16, FP32), checkpoint()
    return Scene(partial(opt.load_state_dict, saved), partial(training_state, opt), then=opt.step)


def scaled_iteration(*before, call, then=()):
    opt, scaler = adam(FP32, FP32), mpt.LossScaler(init_scale=4.0, growth_interval=1)
    scaler.scale(torch.ones(()))
    calls = {"unscale_": partial(scaler.unscale_, opt), "step": partial(scaler.step, opt), "update": scaler.update}

    def run(names):
        for name in names:
            calls[name]()

    def observe():
        return training_state(opt), listed(p.grad for p in parameters_of(opt)), scaler.state_dict()

    run(before)
    return Scene(calls[call], observe, partial(run, then))


def context(init_scale=4.0):
    made = mpt.MixedPrecisionContext(mpt.MixedPrecisionConfig(init_scale=init_scale, growth_interval=1))
    made.initialize({"a": VALUES * init_scale, "b": -VALUES})
    made.step({"a": VALUES, "b": VALUES}, 0.5)
    return made


def context_state(held):
    weights = [get(name) for name in "ab" for get in (held.get_master_weights, held.get_working_weights)]
    return listed(weights), held.loss_scaler.state_dict()


@cache
def context_checkpoint():
    return context(64.0).state_dict()


def context_load():
    held = context()
    then = partial(held.step, {"a": VALUES}, 0.25)
    return Scene(partial(held.load_state_dict, context_checkpoint()), partial(context_state, held), then)


CALLS = {
    "clip_by_value_": partial(in_place, mpt.clip_by_value_),
    "clip_by_value_-new-layout": partial(in_place, mpt.clip_by_value_, like_the_last=False),
    "clip_by_global_norm_": partial(in_place, mpt.clip_by_global_norm_),
    "unscale_": partial(in_place, partial(mpt.unscale_, scale=4.0)),
    "clip_by_value": partial(copying, mpt.clip_by_value),
    "clip_by_norm": partial(copying, mpt.clip_by_norm),
    "new-gradients": step_on_new_gradients,
    "other-parameters": step_on_other_parameters,
    "two-dtypes": lambda: step(adam(FP32, BF16)),
    "strided-weight": lambda: step(adam(FP32, FP32, strided=True)),
    "converted-masters": step_that_converts_masters,
    "load_state_dict": load,
    "scaler.unscale_": partial(scaled_iteration, call="unscale_", then=("step", "update")),
    "scaler.update": partial(scaled_iteration, "step", call="update", then=("step", "update")),
    "context.load_state_dict": context_load,
}


# A step by each entry point, with reductions, with a matrix function, with globals, and with 8-bit state.
ROWS = [
    find("AdamW", "in_backward"),
    find("AdamW", "Context"),
    find("Centered", "LossScaler"),
    find("Adam", "MasterOptimizer"),
    find("Muon", "step"),
    find("Prodigy", "step"),
]
ORDINARY_STEPS = {
    "first": partial(step_of, find("AdamW", "step"), earlier_steps=0),
    "steady": partial(step_of, find("AdamW", "step")),
}


@cases("build", ORDINARY_STEPS)
def test_an_interrupt_at_each_line_of_an_ordinary_step(build):
    check_interrupts(build, last_visits)


@pytest.mark.thorough
@cases("build", CALLS | {str(row): partial(step_of, row) for row in ROWS})
def test_an_interrupt_at_each_line_of_other_calls(build):
    check_interrupts(build, last_visits)


@pytest.mark.slow
@cases("build", CALLS | ORDINARY_STEPS | {str(row): partial(step_of, row) for row in ROWS})
def test_an_interrupt_at_each_visit_of_each_line(build):
    check_interrupts(build, all_visits)


@pytest.mark.slow
@each_of([row for row in TABLE if row not in ROWS])
def test_an_interrupt_at_each_line_for_the_rest_of_the_table(row):
    check_interrupts(partial(step_of, row), last_visits)


def test_a_real_signal_waits_for_the_last_launch():
    ran, handler = [], signal.signal(signal.SIGINT, signal.default_int_handler)

    def first():
        ran.append("first")
        signal.raise_signal(signal.SIGINT)

    try:
        with pytest.raises(KeyboardInterrupt):
            Queue([Launch(HOST, (first,)), Launch(HOST, (lambda: ran.append("second"),))]).run()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert ran == ["first", "second"]
