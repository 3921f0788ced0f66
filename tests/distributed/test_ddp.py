"""DistributedDataParallel, alone and with ZeroRedundancyOptimizer."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import mpt
from tests.distributed.helpers import (
    OPTIONS,
    Collectives,
    assert_close,
    assert_ranks_agree,
    batch,
    fit,
    gathered,
    net,
    on_ranks,
    rank_zero_first,
    with_grad,
)
from tests.helpers import BF16, INF, assert_equal, assert_same_bits, snapshot


def own_batch(seed):
    return batch(seed, dist.get_rank(), dist.get_world_size())


@on_ranks(2, 4)
@pytest.mark.parametrize("views", [False, True])
def test_accumulating_under_no_sync_matches_one_process(ranks, views):
    alone, model = net(), DistributedDataParallel(net(), gradient_as_bucket_view=views)
    reference, opt = (mpt.AdamW(m.parameters(), **OPTIONS) for m in (alone, model))
    for seed in range(3):
        with rank_zero_first():
            alone(batch(-seed - 1)).backward()
            fit(alone, reference, batch, [seed])
        with model.no_sync():
            model(own_batch(-seed - 1)).backward()
        model(own_batch(seed)).backward()
        with Collectives() as collectives:
            opt.step()
        assert not collectives.calls
        opt.zero_grad(set_to_none=not views)
        assert_close(opt.grad_norm, reference.grad_norm)
    torch.testing.assert_close(gathered(opt), gathered(reference))


@on_ranks(2, 4)
@pytest.mark.parametrize("views", [False, True])
def test_replicas_keep_the_same_bits_through_clipping_and_an_overflow(ranks, views):
    model = DistributedDataParallel(net(BF16), gradient_as_bucket_view=views)
    opt, scaler = mpt.AdamW(model.parameters(), **OPTIONS), mpt.LossScaler(init_scale=8.0, growth_interval=20)
    for seed in range(50):
        overflows = seed == 25 and dist.get_rank() == 1
        scaler.scale(model(own_batch(seed)) * (INF if overflows else 1.0)).backward()
        scaler.step(opt)
        scaler.update()
        assert opt.step_skipped == (seed == 25)
        assert seed or opt.grad_norm > opt.max_grad_norm
        opt.zero_grad()
    assert_ranks_agree(*snapshot(opt).values())
    assert scaler.get_scale() == 16


@on_ranks(2)
def test_replicas_round_stochastically_alike(ranks):
    model = DistributedDataParallel(net(BF16), gradient_as_bucket_view=True)
    opt = mpt.AdamW(model.parameters(), **OPTIONS, master="none", state_dtype=BF16)
    torch.manual_seed(dist.get_rank())
    fit(model, opt, own_batch, range(10))
    assert opt.skipped_steps == 0
    assert_ranks_agree(*snapshot(opt).values())


def zero(params, **options):
    return ZeroRedundancyOptimizer(params, mpt.AdamW, **OPTIONS, **options)


@on_ranks(2, 4)
@pytest.mark.parametrize("how", ["named", "adopted", "bucket views", "unscaled first"])
def test_zero_clips_and_skips_as_one_process(ranks, how):
    alone, model = net(BF16), net(BF16)
    options = {"adopted": {}, "bucket views": {"parameters_as_bucket_view": True}}
    opt = zero(model.parameters(), **options.get(how, {"shard_group": dist.group.WORLD}))
    reference, scaler = mpt.AdamW(alone.parameters(), **OPTIONS), mpt.LossScaler(init_scale=8.0)
    for seed in range(4):
        scaler.scale(model(batch(seed))).backward()
        for p, twin in zip(model.parameters(), alone.parameters(), strict=True):
            twin.grad = p.grad / scaler.get_scale()
        if seed == 1:
            model.head.bias.grad.fill_(INF)  # only its owner measures it
        else:
            reference.step()
        if how == "unscaled first":
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
        assert opt.optim.step_skipped == (seed == 1)
    assert scaler.get_scale() == 4
    assert_close(opt.optim.grad_norm, reference.grad_norm)
    assert_ranks_agree(*model.parameters())
    for p, twin in zip(model.parameters(), alone.parameters(), strict=True):
        if p in opt.optim.state:
            assert_close(opt.optim.master_weights(p), reference.master_weights(twin))


@on_ranks(4)
def test_zero_with_more_ranks_than_parameters(ranks):
    opt = zero([with_grad(torch.tensor([3.0])), with_grad(torch.tensor([4.0]))], shard_group=dist.group.WORLD)
    opt.step()
    assert_equal(opt.optim.grad_norm, 5.0)


@on_ranks(2)
@pytest.mark.parametrize("named", [False, True])
def test_zero_resumes_on_the_same_bits(ranks, named, tmp_path):
    def start(seed):
        model = DistributedDataParallel(net(BF16, seed))
        return model, zero(model.parameters(), **({"shard_group": dist.group.WORLD} if named else {}))

    model, opt = start(0)
    fit(model, opt, own_batch, range(3))
    opt.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save([model.state_dict(), opt.state_dict()], tmp_path / "checkpoint")
    fit(model, opt, own_batch, range(3, 6))

    new_model, resumed = start(1)
    for target, saved in zip((new_model, resumed), torch.load(tmp_path / "checkpoint", weights_only=True), strict=True):
        target.load_state_dict(saved)
    fit(new_model, resumed, own_batch, range(3, 6))
    assert_same_bits(snapshot(resumed.optim), snapshot(opt.optim))
    resumed.consolidate_state_dict()
