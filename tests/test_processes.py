"""Optimizers and contexts among forked and spawned processes, and in pickles."""

import copy
import os
import pickle
import signal

import pytest
import torch
import torch.multiprocessing as mp

import mpt
from tests.helpers import BF16, assert_equal, assert_same_bits, cases, parameter, snapshot, train
from tests.processes import python

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def test_importing_mpt_loads_nothing_heavy_and_is_not_taken_for_a_fork():
    code = """
import sys, mpt
from mpt.kernels import forks
mpt.TrainerMixin
heavy = ("numba", "llvmlite", "triton", "transformers", "accelerate", "matplotlib", "mpt.bench")
print([name for name in sys.modules if name.startswith(heavy)], forks.is_forked())
"""
    assert python(code) == "[] False"


def step_in_a_child(opt):
    def step():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        opt.step()

    (worker := mp.get_context("fork").Process(target=step)).start()
    worker.join()
    assert worker.exitcode == 0


@needs_fork
@pytest.mark.parametrize("own_state", [True, False], ids=["users-state", "mpts-state"])
def test_forked_workers_step_on_state_in_shared_memory(own_state):
    p, twin = (parameter([1.0, 2.0], "cpu", grad=1.0) for _ in range(2))
    opt, reference = mpt.Adam([p.share_memory_()]), mpt.Adam([twin])
    for _ in range(2 if own_state else 3):
        reference.step()
    if own_state:
        opt.state[p].update(step=torch.zeros(()), exp_avg=torch.zeros(2), exp_avg_sq=torch.zeros(2))
    else:
        opt.step()
    for tensor in opt.state[p].values():
        tensor.share_memory_()
    step_in_a_child(opt)
    step_in_a_child(opt)
    assert_same_bits(snapshot(opt), snapshot(reference))


def trained(*seeds):
    train(opt := mpt.AdamW([parameter([1.0, 2.0], "cpu", BF16), parameter([3.0], "cpu")], lr=0.1), *seeds)
    return opt


def stepped_context(steps):
    context = mpt.MixedPrecisionContext(mpt.MixedPrecisionConfig(init_scale=4.0, growth_interval=1))
    context.initialize({"a": torch.ones(3), "b": torch.ones(2)})
    for _ in range(steps):
        context.step({"a": torch.ones(3)}, 1.0)
    return context


def assert_steps_on(context):
    context.step({"a": torch.ones(3)}, 1.0)
    assert_equal(context.get_master_weights("a"), 0.625)
    assert_equal(context.get_working_weights("a"), 0.625)
    assert_equal(context.get_master_weights("b"), 1.0)
    assert context.loss_scaler.get_scale() == 16


def carry_on(_, opt, state_dict, context):
    train(opt, 2)
    assert_same_bits(snapshot(opt), snapshot(trained(1, 2)))
    (resumed := trained(1)).state.clear()
    resumed.load_state_dict(state_dict)
    assert_same_bits(snapshot(resumed), snapshot(trained(1)))
    assert_steps_on(context)


def test_what_has_stepped_may_be_an_argument_of_spawn():
    source, reference = trained(1), trained(1, 2)
    mp.spawn(carry_on, (trained(1), source.state_dict(), stepped_context(1)))
    train(source, 2)  # sending its state has moved that to shared memory
    assert_same_bits(snapshot(source), snapshot(reference))


@cases("duplicate", {"pickle": lambda value: pickle.loads(pickle.dumps(value)), "deepcopy": copy.deepcopy})
def test_a_copy_of_a_context_steps_alike_and_apart(duplicate):
    context = stepped_context(1)
    assert_steps_on(duplicate(context))
    assert_steps_on(context)
