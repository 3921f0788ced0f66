"""`MasterOptimizer`, averages, spikes and norms by parameter on two ranks match one process."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import mpt
from tests.distributed.helpers import (
    OPTIONS,
    assert_close,
    batch,
    fit,
    frozen_heap,
    net,
    on_ranks,
    parallelize,
    rank_zero_first,
    whole,
)
from tests.helpers import BF16, assert_equal

around_adam = functools.partial(mpt.MasterOptimizer, torch.optim.Adam, **OPTIONS)
averaging = functools.partial(mpt.AdamW, **OPTIONS, ema_decay=0.5)


def around_lamb(params, **options):
    import timm.optim  # which takes seconds on each rank

    return mpt.MasterOptimizer(timm.optim.Lamb, params, max_grad_norm=0.05, **options)


def step_both(model, opt, alone, reference, data, spike=1.0):
    """On the same gradients, so that only the order of the sums differs."""
    (model(data) * spike).backward()
    for p, twin in zip(model.parameters(), alone.parameters(), strict=True):
        twin.grad = whole(p.grad).clone()
    with rank_zero_first():
        reference.step()
    opt.step()
    opt.zero_grad()


def fp32_weights(model, opt, ema=False):
    return torch.cat([whole(value).flatten() for value in opt.master_state_dict(model, ema=ema).values()])


@on_ranks(2)
@pytest.mark.parametrize(
    "make", [around_adam, pytest.param(around_lamb, marks=pytest.mark.slow), averaging], ids=["adam", "lamb", "average"]
)
def test_fsdp_has_the_norms_and_weights_of_one_process(ranks, make):
    alone, model = net(BF16), net(BF16)
    data = parallelize(model, "fsdp")
    opt, reference = (make(each.parameters(), skip_grad_norm=1e3) for each in (model, alone))
    for seed, spike in enumerate((1.0, 1e6, 1.0)):
        step_both(model, opt, alone, reference, data(seed), spike)
        assert opt.step_skipped.item() == (spike > 1)
        assert_close(opt.grad_norms, reference.grad_norms)
    for ema in {False, make is averaging}:
        assert_close(fp32_weights(model, opt, ema), fp32_weights(alone, reference, ema))


@on_ranks(2)
@pytest.mark.parametrize("frozen", [False, True])
def test_fsdp_evaluates_the_averages_and_then_the_weights_again(ranks, frozen):
    model, alone = net(BF16), net(BF16)
    data, opt = parallelize(model, "fsdp"), averaging(model.parameters())
    fit(model, opt, data, range(2))
    alone.load_state_dict({key: whole(value) for key, value in opt.master_state_dict(model, ema=True).items()})
    with torch.no_grad(), frozen_heap(frozen):
        before = model(batch(0))  # leaves the weights gathered
        with opt.ema_weights():
            assert model(batch(0)) == alone(batch(0)) != before
        assert model(batch(0)) == before


@on_ranks(2)
def test_zero_shards_a_master_optimizer_and_resumes(ranks):
    def sharded(model):
        return ZeroRedundancyOptimizer(model.parameters(), around_adam, shard_group=dist.group.WORLD)

    model, alone = DistributedDataParallel(net(BF16)), net(BF16)
    opt, reference = sharded(model), around_adam(alone.parameters())
    for seed in range(3):
        step_both(model, opt, alone, reference, batch(seed, dist.get_rank(), ranks))
        opt.consolidate_state_dict()
        saved = [opt.state_dict() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(saved)
        (opt := sharded(model)).load_state_dict(saved[0])
    own = {id(p) for p in opt.optim.param_groups[0]["params"]}
    for p, twin in zip(model.parameters(), alone.parameters(), strict=True):
        assert_equal(p, twin)
        if id(p) in own:
            assert_close(opt.optim.master_weights(p), reference.master_weights(twin))


class Stepwise(torch.optim.SGD):
    def update(self):
        self.step()


@on_ranks(2)
def test_fsdp_gives_gradients_to_any_method_of_the_inner_optimizer(ranks):
    alone, model = net(BF16), net(BF16)
    data = parallelize(model, "fsdp")
    opt, reference = (mpt.MasterOptimizer(Stepwise, each.parameters(), lr=0.1) for each in (model, alone))
    opt.step = opt.update
    for seed in range(2):
        step_both(model, opt, alone, reference, data(seed))
    assert_close(fp32_weights(model, opt), fp32_weights(alone, reference))
