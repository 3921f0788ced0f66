"""Sums in fp32 under DDP and FSDP2, and Muon among replicas."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

import mpt
from mpt.engine.newton_schulz import NewtonSchulz
from tests.distributed.helpers import Collectives, assert_ranks_agree, grid, line, on_ranks, spread, whole, with_grad
from tests.helpers import BF16, INF, assert_equal, parameter, set_random_grads
from tests.optim.test_accumulation import Probe, assert_sums, micro_batch
from tests.optim.test_master_optimizer_transparency import Sam


def train(opt, scaler, batches, overflow, forward):
    for number, grads in enumerate(batches):
        forward(grads, overflow if number == 1 and dist.get_rank() == 1 else 1)
        opt.accumulate()
    scaler.step(opt)
    scaler.update()


@on_ranks(2)
@pytest.mark.parametrize("scaled", [False, True])
def test_replicas_average_256_micro_batches_as_in_float64(ranks, scaled):
    """Only rank 1 reaches the rare parameter, and only it overflows."""
    model, scaler = Probe(), mpt.LossScaler(init_scale=64.0, enabled=scaled)
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    opt = mpt.SGD(ddp.parameters(), lr=1, replica_group=dist.group.WORLD)
    batches = [micro_batch(k, rare=k % 50 == 7) for k in range(512)]

    def backward(grads, factor):
        with ddp.no_sync():
            scaler.scale(ddp(grads) * factor).backward()

    train(opt, scaler, batches[:2], INF, backward)
    train(opt, scaler, batches[dist.get_rank() :: 2], 1, backward)
    assert opt.skipped_steps == 1
    assert_sums(opt, model, batches, divisor=2)
    assert_ranks_agree(*map(opt.master_weights, model.parameters()))


@on_ranks(2)
@pytest.mark.parametrize("scaled", [False, True])
def test_shards_add_up_256_micro_batches_as_in_float64(ranks, scaled):
    """Both ranks have the same micro-batches, so that their average in bf16 is exact."""
    model, scaler = Probe(), mpt.LossScaler(init_scale=64.0, enabled=scaled)
    fully_shard(model, mesh=line(), mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float32))
    opt, batches = mpt.SGD(model.parameters(), lr=1), [micro_batch(k, rare=k % 50 == 7) for k in range(256)]

    def backward(grads, factor):
        scaler.scale(model(grads) * factor).backward()

    train(opt, scaler, batches[:2], INF, backward)
    train(opt, scaler, batches, 1, backward)
    assert opt.skipped_steps == 1
    assert_sums(opt, model, batches, whole=whole)


@on_ranks(2)
def test_a_replica_group_averages_plain_gradients_too_with_one_all_reduce(ranks):
    model, batches = Probe(), [micro_batch(k) for k in range(2)]
    opt = mpt.SGD(model.parameters(), lr=1, replica_group=dist.group.WORLD)
    model(batches[dist.get_rank()]).backward()
    with Collectives() as seen:
        opt.step()
    assert seen.calls == {("allreduce_", 0, 1): 1}
    assert_sums(opt, model, batches, divisor=2)


@on_ranks(2)
def test_plain_tensors_among_ranks_need_a_group(ranks):
    model = Probe()
    model(micro_batch(0)).backward()
    with pytest.raises(RuntimeError, match=r"replica_group.*shard_group"):
        mpt.SGD(model.parameters()).accumulate()
    assert model.matrix.grad is not None
    mpt.SGD(model.parameters(), shard_group=dist.group.WORLD).accumulate()
    with pytest.raises(TypeError, match="Invalid replica_group"):
        mpt.SGD(model.parameters(), replica_group=line())


@on_ranks(2)
def test_each_replica_orthogonalises_half_of_the_matrices(ranks):
    shapes = [(8, 12)] * 4 + [(6, 5)] * 3 + [(7, 7)]
    ours, theirs = ([parameter(torch.ones(shape), "cpu", BF16) for shape in shapes] for _ in "ab")
    opt, alone = mpt.Muon(ours, lr=0.1, replica_group=dist.group.WORLD), mpt.Muon(theirs, lr=0.1)
    with mock.patch.object(NewtonSchulz, "apply_", autospec=True, side_effect=NewtonSchulz.apply_) as spy:
        for seed in (1, 2):
            set_random_grads(ours, seed)
            opt.step()
    assert [len(call.args[1]) for call in spy.call_args_list] == [[2, 2, 1], [2, 1]][dist.get_rank()] * 2
    for seed in (1, 2):
        set_random_grads(theirs, seed)
        alone.step()
    for p, q in zip(ours, theirs, strict=True):
        assert_equal(opt.master_weights(p), alone.master_weights(q))


@on_ranks(2)
def test_masters_that_other_ranks_keep_are_warned_of(ranks):
    model = Probe()
    zero = ZeroRedundancyOptimizer(model.parameters(), optimizer_class=mpt.AdamW)
    with pytest.warns(UserWarning, match="other ranks"):
        zero.optim.master_state_dict(model)


@on_ranks(2)
def test_ranks_that_hold_different_parameters_are_no_replicas(ranks):
    with pytest.raises(ValueError, match="replica_group and shard_group"):
        ZeroRedundancyOptimizer(Probe().parameters(), optimizer_class=mpt.SGD, replica_group=dist.group.WORLD)


@on_ranks(2)
def test_ddp_under_zero_is_refused(ranks):
    ddp = DistributedDataParallel(Probe())
    zero = ZeroRedundancyOptimizer(ddp.parameters(), optimizer_class=mpt.SGD)
    with pytest.raises(RuntimeError, match="in place of ZeroRedundancyOptimizer"):
        zero.optim.accumulate()


@on_ranks(2)
def test_shards_that_nothing_averages_over_the_replicas_are_refused(ranks):
    def optimizer(mesh):
        return mpt.SGD([with_grad(spread(torch.ones(4), mesh, Shard(0)))], replica_group=dist.group.WORLD)

    optimizer(line()).step()
    with pytest.raises(ValueError, match="mesh lacks ranks of the replica_group"):
        optimizer(grid()["dp"]).step()


@on_ranks(2)
def test_a_checkpoint_leaves_sums_that_only_one_replica_has(ranks):
    model = Probe()
    opt = mpt.SGD(model.parameters(), lr=1, replica_group=dist.group.WORLD)
    if dist.get_rank() == 1:
        model(micro_batch(0)).backward()
    opt.accumulate()
    with Collectives() as seen:
        get_optimizer_state_dict(model, opt)
    assert not seen.calls
    opt.step()
    assert_equal(opt.master_weights(model.matrix), -micro_batch(0)["matrix"] / 2)


@on_ranks(2)
@pytest.mark.parametrize("is_last", [False, True])
def test_it_waits_for_gradients_that_fsdp_has_not_waited_for(ranks, is_last):
    model = fully_shard(Probe(), mesh=line())
    model.set_is_last_backward(is_last)
    model(micro_batch(0)).backward()
    with mock.patch("torch.cpu.synchronize") as synchronize:
        mpt.SGD(model.parameters()).accumulate()
    model.set_is_last_backward(True)
    assert synchronize.called != is_last


@on_ranks(2)
def test_muon_among_replicas_takes_matrices_that_only_one_reached(ranks):
    """Rank 0 reaches the first matrix and rank 1 the last. The one between is reached in the first step only."""
    ours, theirs = ([parameter(torch.ones(4, 6), "cpu", BF16) for _ in range(3)] for _ in "ab")
    opt, alone = mpt.Muon(ours, lr=0.1, replica_group=dist.group.WORLD), mpt.Muon(theirs, lr=0.1)
    for seed in (1, 2):
        set_random_grads(theirs, seed)
        theirs[1].grad = theirs[1].grad if seed == 1 else None
        for index in ([0, 1], [2])[dist.get_rank()]:
            ours[index].grad = None if theirs[index].grad is None else 2 * theirs[index].grad
        opt.step(), alone.step()
    for p, q in zip(ours, theirs, strict=True):
        assert_equal(opt.master_weights(p), alone.master_weights(q))


class CopyingSam(Sam):
    """Assigning a DTensor's `.data` leaves its shard as it was, with or without mpt."""

    @torch.no_grad()
    def second_step(self):
        for p, state in self.state.items():
            p.copy_(state.pop("old"))
        self.base.step()


@on_ranks(2)
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("by_closure", [False, True])
def test_sam_takes_both_gradients_from_all_ranks(ranks, by_closure, sharded):
    """The loss is p²/2 on average over the replicas. With shards, rank 1's is empty."""
    ones = torch.ones(1, dtype=BF16)
    p = torch.nn.Parameter(spread(ones, line(), Shard(0)) if sharded else ones)
    opt = mpt.MasterOptimizer(CopyingSam if sharded else Sam, [p], lr=0.1, replica_group=dist.group.WORLD)

    def closure():
        for _ in range(2):
            p.grad = p.detach() * (0.5 if sharded else dist.get_rank())
            opt.accumulate()

    closure()
    opt.step(closure) if by_closure else (opt.first_step(), closure(), opt.second_step())
    assert whole(opt.master_weights(p)).item() == pytest.approx(0.85)
