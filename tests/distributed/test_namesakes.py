"""Adafactor, schedule-free AdamW and Prodigy on two ranks, against their namesakes on whole tensors."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard

import mpt
from tests.contracts import evaluation, routes
from tests.contracts.table import find
from tests.distributed.helpers import assert_ranks_agree, line, on_ranks, spread
from tests.distributed.test_contracts import sharded
from tests.helpers import cases, parameters_of
from tests.namesakes import Pair, each_kind, random_tensors

pytestmark = on_ranks(2)

# Cut either way, one matrix has uneven shards and one an empty shard.
SHAPES = [(9, 35), (1, 7), (7, 1), (37,), (1,)]


def cut(dim, tensor):
    return spread(tensor, line(), Replicate() if dim is None or not tensor.ndim else Shard(min(dim, tensor.ndim - 1)))


def pair_of(kind, dim, shapes=SHAPES):
    return Pair(kind, random_tensors(shapes), place=partial(cut, dim), weight_decay=0.01)


@each_kind
@cases("dim", {"rows": 0, "columns": 1, "replicas": None})
def test_shards_follow_the_namesake_and_load_its_checkpoint(ranks, kind, dim):
    pair = pair_of(kind, dim).train(25).check()
    getattr(pair.theirs, "eval", list)()
    pair.take_over()
    for opt in pair.both:
        getattr(opt, "train", list)()
    pair.train(10).check()


@pytest.mark.thorough
@each_kind
@pytest.mark.parametrize("dim", range(4))
def test_200_steps_on_shards_of_every_kind_of_shape(ranks, kind, dim):
    pair_of(kind, dim, [*SHAPES, (), (3, 33, 41), (5, 3, 3, 3), (5, 3, 1, 1)]).train(200).check()


@each_kind
@cases(("old", "new"), {"to-columns": (0, 1), "to-replicas": (1, None)})
def test_a_distributed_checkpoint_is_resharded(ranks, kind, old, new, tmp_path):
    def state_of(pair):
        model, opt = get_state_dict(torch.nn.ParameterList(pair.params), pair.ours)
        return {"model_state_dict": model, "optim_state_dict": opt}

    pair, resumed = pair_of(kind, old).train(20), pair_of(kind, new)
    getattr(pair.ours, "eval", list)()
    dcp.save(state_of(pair), checkpoint_id=tmp_path)
    dcp.load(state := state_of(resumed), checkpoint_id=tmp_path)
    set_state_dict(torch.nn.ParameterList(resumed.params), resumed.ours, **state)
    getattr(resumed.ours, "train", list)()
    pair.params, pair.ours = resumed.params, resumed.ours
    pair.train(10).check()


def check_own_share(pair):
    own = [k for k, p in enumerate(pair.params) if p in set(parameters_of(pair.ours))]
    pair.params, pair.twins, pair.starts = ([each[k] for k in own] for each in (pair.params, pair.twins, pair.starts))
    pair.check()


def test_prodigy_counts_a_replicated_group_once(ranks):
    pair = Pair(mpt.Prodigy, random_tensors([(9, 12), (37,), (50,)]))
    groups = [{"params": [pair.params[dist.get_rank()]]}, {"params": pair.params[2:], "replicated": True}]
    pair.ours = mpt.Prodigy(groups, shard_group=dist.group.WORLD)
    assert_ranks_agree(pair.train(30).ours.param_groups[0]["d"][None], pair.params[2])
    check_own_share(pair)


def test_prodigy_hears_of_d_on_a_rank_without_gradients(ranks):
    pair = Pair(mpt.Prodigy, random_tensors([(37,)]))
    pair.ours = mpt.Prodigy([{"params": pair.params[: dist.get_rank()]}], shard_group=dist.group.WORLD)
    assert_ranks_agree(pair.train(30).ours.param_groups[0]["d"][None])
    assert float(pair.ours.param_groups[0]["d"]) == pytest.approx(pair.theirs.param_groups[0]["d"], rel=1e-4)


@each_kind
def test_zero_follows_the_namesake_and_resumes(ranks, kind):
    pair = Pair(kind)
    pair.ours = ZeroRedundancyOptimizer(pair.params, kind)
    pair.train(15).ours.consolidate_state_dict()
    dist.broadcast_object_list(saved := [None if dist.get_rank() else pair.ours.state_dict()])
    pair.ours = ZeroRedundancyOptimizer(pair.params, kind)
    pair.ours.load_state_dict(saved[0])
    pair.ours = pair.train(15).ours.optim
    check_own_share(pair)


def test_eval_and_train_under_fsdp(ranks):
    evaluation.eval_swaps_and_train_restores(sharded(find("ScheduleFree", "step")))


@cases("route", {each.__name__: each for each in (routes.model_first, *routes.DISTRIBUTED)})
@pytest.mark.parametrize("loader", ["new", "new-evaluating", "used-evaluating"])
def test_shards_from_after_eval_load_in_that_mode(ranks, route, loader, tmp_path):
    evaluation.resumes_in_the_saved_mode(sharded(find("ScheduleFree", "step")), route, tmp_path, loader)
