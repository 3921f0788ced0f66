"""Ranks that hold different parameters."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import mpt
from tests.distributed.helpers import OPTIONS, Collectives, grid, line, on_ranks, spread, with_grad
from tests.helpers import INF, NAN, assert_equal


def own(*values):
    """A parameter whose gradient is this rank's value."""
    return with_grad(torch.tensor([float(values[dist.get_rank()])]))


@on_ranks(2)
@pytest.mark.parametrize("fault", [INF, NAN])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_fault_on_one_rank_skips_both_with_equal_scales(ranks, fault, unscales_first):
    p = own(1, fault)
    opt, scaler = mpt.AdamW([p], shard_group=dist.group.WORLD), mpt.LossScaler(init_scale=8.0)
    if unscales_first:
        scaler.unscale_(opt)
    scaler.step(opt)
    scaler.update()
    assert opt.step_skipped
    assert scaler.get_scale() == 4
    assert_equal(p, 1.0)
    assert opt.nonfinite_parameters() == [[], [0]][dist.get_rank()]


@on_ranks(2)
def test_an_overflow_is_shared_though_the_norm_is_given(ranks):
    opt, scaler = mpt.AdamW([own(1, INF)], shard_group=dist.group.WORLD), mpt.LossScaler()
    scaler.unscale_(opt)
    scaler.step(opt, grad_norm=torch.tensor(1.0))
    assert opt.step_skipped


@on_ranks(2)
def test_a_replicated_group_counts_once(ranks):
    groups = [{"params": [own(3, 4)]}, {"params": [own(12, 12)], "replicated": True}]
    opt = mpt.AdamW(groups, **OPTIONS, shard_group=dist.group.WORLD)
    with Collectives() as collectives:
        opt.step()
    assert_equal(opt.grad_norm, 13.0)
    assert collectives.calls == {("allreduce_", 0, 1): 1}
    groups[1]["params"][0].grad = own(12, INF).grad
    opt.step()
    assert opt.step_skipped


@on_ranks(2)
def test_a_rank_without_gradients_joins(ranks):
    p = own(3, 4)
    grad, opt = p.grad, mpt.AdamW([p], **OPTIONS, shard_group=dist.group.WORLD)
    for present, norm in [((0,), 3.0), ((0, 1), 5.0), ((1,), 4.0), ((), 0.0)]:
        p.grad = grad if dist.get_rank() in present else None
        opt.step()
        assert_equal(opt.grad_norm, norm)


@on_ranks(4)
@pytest.mark.parametrize("over", ["stages", "world"])
def test_pipeline_stages_of_dtensors_add_up_and_a_tied_one_counts_once(ranks, over):
    stage, mesh = dist.get_rank() // 2, grid()["tp"]
    staged = with_grad(spread([[1.0, 2.0], [2.0, 4.0]][stage], mesh, Shard(0)))
    tied = with_grad(spread([0.0, 12.0], mesh, Shard(0)))
    group = grid().get_group("dp") if over == "stages" else dist.group.WORLD
    opt = mpt.AdamW([{"params": [staged]}, {"params": [tied], "replicated": True}], shard_group=group)
    opt.step()
    assert_equal(opt.grad_norm, 13.0)


@on_ranks(2)
def test_a_dtensor_that_spans_the_shard_group_counts_once(ranks):
    opt = mpt.AdamW([own(3, 4), with_grad(spread([0.0, 12.0], line(), Shard(0)))], shard_group=dist.group.WORLD)
    opt.step()
    assert_equal(opt.grad_norm, 13.0)


@on_ranks(2)
def test_totals_stay_on_a_device_that_the_group_can_reduce_on(ranks):
    for backend in ("gloo", "cpu:gloo"):
        opt = mpt.AdamW([own(3, 4)], shard_group=dist.new_group(backend=backend))
        opt.step()
        assert_equal(opt.grad_norm, 5.0)


@on_ranks(2)
def test_copies_keep_the_group_and_pickling_is_refused(ranks):
    opt = mpt.AdamW([own(3, 4)], shard_group=dist.group.WORLD)
    twin = copy.deepcopy(opt)
    twin.param_groups[0]["params"][0].grad = own(3, 4).grad
    twin.step()
    assert_equal(twin.grad_norm, 5.0)
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(opt)


@on_ranks(2)
def test_torchs_scaler_is_refused(ranks):
    p, scaler = own(1, INF), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    with pytest.raises(RuntimeError, match=r"mpt\.LossScaler"):
        scaler.step(mpt.AdamW([p], shard_group=dist.group.WORLD))
    assert_equal(p, 1.0)


@on_ranks(2)
def test_what_is_not_a_group_of_this_rank_is_refused(ranks):
    for group in (line(), dist.GroupMember.NON_GROUP_MEMBER):
        with pytest.raises(TypeError, match="Invalid shard_group"):
            mpt.AdamW([own(1, 1)], shard_group=group)


def rounded_without_a_master(p, others=(), **options):
    groups = [{"params": list(others)}, {"params": [p], "replicated": bool(options)}]
    mpt.SGD(groups, lr=2**-9, master="none", **options).step()
    own = p.detach() if type(p.data) is torch.Tensor else p.detach().to_local()
    gathered = [torch.empty(own.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, own.float())
    assert len(own.unique()) == 2
    return gathered


@on_ranks(2)
def test_replicas_draw_the_same_noise_though_their_ranks_list_other_parameters(ranks):
    tied = torch.nn.Parameter(torch.ones(256, dtype=torch.bfloat16))
    tied.grad = torch.ones_like(tied)
    others = [own(1, 1) for _ in range(1 + dist.get_rank())]
    assert torch.equal(*rounded_without_a_master(tied, others, shard_group=dist.group.WORLD))


@on_ranks(2)
def test_shards_draw_different_noise(ranks):
    p = torch.nn.Parameter(distribute_tensor(torch.ones(512, dtype=torch.bfloat16), line(), [Shard(0)]))
    p.grad = torch.ones_like(p)
    assert not torch.equal(*rounded_without_a_master(p))
