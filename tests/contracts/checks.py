"""The contracts, as functions of a new run, so that they hold for one process and for shards alike."""

import math

import torch.distributed as dist

from tests.contracts import routes
from tests.contracts.oracle import Oracle
from tests.contracts.runs import SHAPES, SKIP_GRAD_NORM, groups_of, start_with_ordinary_steps, tensors, whole
from tests.helpers import INF, NAN, NORM_ULPS, assert_same_bits, assert_ulps


def follows_float64(run):
    oracle = Oracle(run.row, groups_of(run.row, map(whole, run.masters())), dict(run.limits).get("max_grad_norm"))
    for seed in range(3):
        norm = oracle.step(list(tensors(seed).values()))
        run.train(seed)
        assert run.skips == (False, 0)
        assert_ulps(run.grad_norm, norm, NORM_ULPS, what="norm")
        oracle.check(run.values(decoded=True))


def blamed(run):
    """By any rank: each names only the parameters whose own shard was at fault."""
    by_rank = [run.opt.nonfinite_parameters()]
    if run.shard:
        by_rank *= dist.get_world_size()
        dist.all_gather_object(by_rank, by_rank[0])
    return {list(SHAPES)[index] for indices in by_rank for index in indices}


def take_a_bad_step(run, value, culprit):
    """Within `in_backward()` each parameter skips for itself, so there all are spoiled."""
    grads, scale = tensors(9), run.scaler and run.scaler.get_scale()
    culprits = list(SHAPES) if run.row.entry == "in_backward" else [culprit]
    for name in culprits:
        grads[name].view(-1)[-1] = value
    run.step(grads)
    assert bool(run.grad_norm.isfinite()) == math.isfinite(value)
    if run.row.entry != "Context":
        assert blamed(run) == set(() if math.isfinite(value) else culprits)
    if run.scaler:
        assert (run.scaler.get_scale() == scale / 2) == (not math.isfinite(value))


def a_skip_changes_nothing(run):
    before = run.snapshot()
    take_a_bad_step(run, NAN, "matrix")  # A first step makes the state, even if it is skipped.
    assert run.skips == (True, 1)
    assert_same_bits({key: value for key, value in run.snapshot().items() if key in before}, before)

    before = run.train(0).snapshot()
    faults = [(INF, "single_row"), (-INF, "matrix"), (NAN, "vector")]
    spikes = [(2 * SKIP_GRAD_NORM, "matrix")] if run.limits else []
    for count, (value, culprit) in enumerate(faults + spikes, start=2):
        take_a_bad_step(run, value, culprit)
        assert run.skips == (True, count)
        assert_same_bits(run.snapshot(), before)

    undisturbed = start_with_ordinary_steps(run.row, run.device, run.shard).train(0, 1)
    assert_same_bits(run.train(1).snapshot(), undisturbed.snapshot())
    assert run.skips == (False, count)


def resumes_on_the_same_bits(run, route, directory):
    # A distributed checkpoint holds 8-bit moments by value, and other codes may stand for the same values.
    decoded = route in routes.DISTRIBUTED
    saved = run.train(0, 1).snapshot(decoded=decoded)
    resumed = route(run, directory)
    assert_same_bits(resumed.snapshot(decoded=decoded), saved)
    resumed.train(2, 3)
    assert_same_bits(run.snapshot(decoded=decoded), saved)  # the two share no memory
    assert_same_bits(resumed.snapshot(decoded=decoded), run.train(2, 3).snapshot(decoded=decoded))
    if run.scaler:
        assert resumed.scaler.state_dict() == run.scaler.state_dict()
