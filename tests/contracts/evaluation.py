"""The contracts of `eval()` and `train()`, as functions of a new run, for one process and for shards alike."""

import pytest
import torch

from tests.contracts import routes
from tests.contracts.runs import SHAPES, tensors, whole
from tests.helpers import assert_equal, assert_same_bits, assert_ulps


def evaluating(run):
    run.opt.eval()
    return run


def eval_swaps_and_train_restores(run):
    before, entries = run.train(0, 1, 2).snapshot(), run.values()
    beta = run.opt.param_groups[0]["betas"][0]
    for _ in range(2):
        published = evaluating(run).opt.master_state_dict(run.model)
        for name, entry, now in zip(SHAPES, entries, run.values(), strict=True):
            expected = (entry["fp32 value"].double() - (1 - beta) * entry["z"].double()) / beta
            assert_ulps(now["fp32 value"], expected, 2, floor=1.0)
            assert_equal(whole(published[name]), now["fp32 value"])
            assert_equal(now["weight"], now["fp32 value"].to(run.row.dtype))
        expected = sum(
            (now["weight"].float() * grad).sum() for now, grad in zip(run.values(), tensors(0).values(), strict=True)
        )
        with torch.no_grad():  # after which FSDP2 keeps the gathered weights
            assert run.loss(tensors(0)).item() == pytest.approx(expected.item(), rel=1e-6)
    for _ in range(2):
        run.opt.train()
        assert_same_bits(run.snapshot(), before)
    undisturbed = type(run)(run.row, run.device, shard=run.shard).train(0, 1, 2, 3)
    assert_same_bits(run.train(3).snapshot(), undisturbed.snapshot())


LOADERS = {
    "new": lambda run: run,
    "new-evaluating": evaluating,
    "used": lambda run: run.train(7, 8),
    "used-evaluating": lambda run: evaluating(run.train(7, 8)),
}


def resumes_in_the_saved_mode(run, route, directory, loader, saved_evaluating=True):
    decoded = route in routes.DISTRIBUTED
    run.train(0, 1, 2)
    into = LOADERS[loader](run.another())
    run.another = lambda: into
    saved = (evaluating(run) if saved_evaluating else run).snapshot(decoded=decoded)
    if route in (routes.pickled, routes.deep_copied):
        del run.another
    resumed = route(run, directory)
    assert_same_bits(resumed.snapshot(decoded=decoded), saved)
    assert [group["train_mode"] for group in resumed.opt.param_groups] == [not saved_evaluating] * 2
    for each in (run, resumed):
        each.opt.train()
        each.train(3)
    assert_same_bits(resumed.snapshot(decoded=decoded), run.snapshot(decoded=decoded))
