"""`in_backward()` in buckets, across ranks."""

import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import mpt
from mpt.engine.distributed import shards
from mpt.engine.newton_schulz import NewtonSchulz
from mpt.optim import buckets
from tests.distributed.helpers import (
    Collectives,
    also_on_triton,
    assert_ranks_agree,
    fit,
    gathered,
    line,
    net,
    on_ranks,
    parallelize,
    spread,
)
from tests.helpers import BF16, NAN, assert_equal, assert_same_bits

LAYERS = 96  # so three gradients may wait, and a fourth fills a bucket
BUCKETS = LAYERS // 4
ALL_REDUCE = ("allreduce_", 0, 1)


def sharded_layers(kind=mpt.AdamW, **options):
    """In units of eight layers with uneven shards. The first unit's gradients come from FSDP2's final callback."""
    torch.manual_seed(0)
    units = [nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(8))) for _ in range(LAYERS // 8)]
    model = nn.Sequential(*units)
    for p in model.parameters():
        nn.init.orthogonal_(p)
    for module in (*units, model.to(BF16)):
        fully_shard(module, mesh=line(), **options)
    return model, kind(model.parameters(), lr=1e-3)


def loss_of(model):
    return model(torch.eye(5, dtype=BF16) + dist.get_rank()).square().sum()


def step_after(model, opt):
    loss_of(model).backward()
    opt.step()
    opt.zero_grad()


@on_ranks(2)
@pytest.mark.parametrize("offloaded", [False, True])
def test_a_bucket_takes_one_all_reduce(ranks, offloaded):
    options = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if offloaded else {}
    (model, opt), (twin, ordinary) = sharded_layers(**options), sharded_layers(**options)
    for _ in range(2):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce, opt.in_backward():
            loss_of(model).backward()
        step_after(twin, ordinary)
        assert all_reduce.call_count == BUCKETS
    assert_same_bits(gathered(opt), gathered(ordinary))
    assert_equal(opt.grad_norms, ordinary.grad_norms)


@on_ranks(2)
def test_nothing_waits_once_backward_has_returned(ranks):
    model, _ = sharded_layers()
    opt = mpt.AdamW([*model.parameters(), nn.Parameter(spread(torch.ones(2), line(), Shard(0)))])  # one is unused
    with mock.patch.object(buckets, "WAITING_SHARE", 0.1), opt.in_backward():
        loss_of(model).backward()
        assert [int(opt.state[p]["step"]) for p in model.parameters()] == [1] * LAYERS


@on_ranks(2)
def test_the_ranks_divide_a_buckets_matrices(ranks):
    (model, opt), (twin, ordinary) = sharded_layers(mpt.Muon), sharded_layers(mpt.Muon)
    with mock.patch.object(NewtonSchulz, "apply_", autospec=True, side_effect=NewtonSchulz.apply_) as iterate:
        with opt.in_backward():
            loss_of(model).backward()
        assert [len(call.args[1]) for call in iterate.call_args_list] == [4 // ranks] * BUCKETS
    step_after(twin, ordinary)
    assert_same_bits(gathered(opt), gathered(ordinary))


@pytest.mark.parametrize(
    ("ranks", "kind"),
    [(2, "tp"), (2, "sequence"), *(pytest.param(4, kind, marks=pytest.mark.slow) for kind in ("hsdp", "fsdp-over-tp"))],
)
def test_other_kinds_of_parallelism_have_the_bits_of_an_ordinary_step(ranks, kind):
    model, twin = net(), net()
    data, _ = (parallelize(each, kind) for each in (model, twin))
    opt, ordinary = (mpt.Lamb(each.parameters(), adaptive_clip=0.01) for each in (model, twin))
    for seed in range(2):
        with mock.patch.object(buckets, "WAITING_SHARE", 0.5), opt.in_backward():
            model(data(seed)).backward()
    fit(twin, ordinary, data, range(2))
    assert_same_bits(gathered(opt), gathered(ordinary))


def backward_in_order(params, order, spoil=()):
    def grad(k):
        found = torch.ones_like(params[k]) * (k + 1)
        if k in spoil:
            shards.local(found)[0] = NAN
        return found

    roots = {k: params[k] * 1 for k in reversed(order)}
    torch.autograd.backward(list(roots.values()), list(map(grad, roots)))


def steps_taken(opt, params):
    return [int(opt.state[p].get("step", 0)) for p in params]


@also_on_triton
@on_ranks(2)
@pytest.mark.parametrize("placement", [Shard(0), Replicate()], ids=str)
def test_one_ranks_fault_skips_that_parameter_on_all(ranks, placement):
    params = [nn.Parameter(spread(torch.ones(3), line(), placement)) for _ in range(4)]
    opt = mpt.AdamW(params)
    with Collectives() as collectives, mock.patch.object(buckets, "WAITING_SHARE", 1.0), opt.in_backward():
        backward_in_order(params, range(4), spoil=[2] * dist.get_rank())
    assert collectives.calls == {ALL_REDUCE: 1}
    assert steps_taken(opt, params) == [1, 1, 0, 1]
    assert [bool((p.to_local() == 1).all()) for p in params] == [False, False, True, False]
    assert (bool(opt.step_skipped), opt.nonfinite_parameters()) == (True, [2])
    assert opt.grad_norms.isnan().tolist() == [False, False, True, False]


@on_ranks(2)
def test_the_ranks_agree_whatever_their_shards_sizes_and_their_plain_gradients(ranks):
    shared, own = random.Random(0), random.Random(dist.get_rank())
    sharded = [nn.Parameter(spread(torch.ones(shared.choice([1, 3, 8])), line(), Shard(0))) for _ in range(LAYERS)]
    params = [*sharded, *(nn.Parameter(torch.ones(own.randrange(1, 9))) for _ in range(40))]
    opt, expected = mpt.AdamW(params), [0] * len(params)
    for _ in range(4):
        order = shared.sample(range(LAYERS), 80)
        for k in own.sample(range(LAYERS, len(params)), own.randrange(40)):
            order.insert(own.randrange(len(order)), k)
        with opt.in_backward():
            backward_in_order(params, order)
        expected = [count + (k in order) for k, count in enumerate(expected)]
        assert steps_taken(opt, params) == expected
        norms = [(k + 1) * p.numel() ** 0.5 * (k in order) for k, p in enumerate(params)]
        torch.testing.assert_close(opt.grad_norms, torch.tensor(norms))


@on_ranks(2)
def test_a_shard_group_shares_the_results_and_no_skip(ranks):
    params = [nn.Parameter(torch.ones(4)) for _ in range(LAYERS + 10 * dist.get_rank())]
    tied = nn.Parameter(torch.ones(4))
    groups = [{"params": [tied], "replicated": True}, {"params": params}]
    opt = mpt.AdamW(groups, shard_group=dist.group.WORLD)
    with Collectives() as collectives, opt.in_backward():
        torch.stack([tied, *params]).sum().backward()
    assert collectives.calls == {ALL_REDUCE: 1}
    assert_equal(opt.grad_norm, (4 * (2 * LAYERS + 10 + 1)) ** 0.5)

    with opt.in_backward():
        backward_in_order(params, range(len(params)), spoil=[5] * dist.get_rank())
    assert steps_taken(opt, params)[4:7] == [2, 2 - dist.get_rank(), 2]
    assert opt.step_skipped
    assert_ranks_agree(opt.grad_norm.isnan())


# FSDP2's gradients are recognised without a check of each


@on_ranks(2)
def test_only_gradients_that_fsdp_did_not_make_are_checked_on_every_step(ranks):
    model, opt = sharded_layers()
    step_after(model, opt)
    loss_of(model).backward()
    first, second, *_ = model.parameters()
    first.grad, second.grad = first.grad.redistribute(placements=[Replicate()]), None
    with mock.patch.object(shards, "check_partner", wraps=shards.check_partner) as check:
        opt.step()
    assert check.call_count == 1


@on_ranks(2)
def test_a_wrong_gradient_is_refused_on_a_later_step_too(ranks):
    model, opt = sharded_layers()
    step_after(model, opt)
    before, first = gathered(opt), next(model.parameters())
    loss_of(model).backward()
    short = DTensor(first.grad.to_local()[:1], first._spec, requires_grad=False)
    for grad, error, message in (
        (first.grad.full_tensor(), TypeError, "both or neither"),
        (short, ValueError, "shape"),
    ):
        first.grad = grad
        with pytest.raises(error, match=message):
            opt.step()
    assert_same_bits(gathered(opt), before)
