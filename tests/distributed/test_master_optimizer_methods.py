"""`MasterOptimizer`'s forwarded methods and hooks, on shards."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import mpt
from tests.distributed.helpers import line, on_ranks, spread, whole
from tests.helpers import BF16, assert_equal, parameter, parameters_of


class Further(torch.optim.SGD):
    @torch.no_grad()
    def lift(self):
        for p in parameters_of(self):
            p.add_(1)

    @torch.no_grad()
    def second_step(self):
        for p in parameters_of(self):
            if p.grad is not None:
                p.sub_(p.grad.mul_(0.5) if p.ndim == 1 else p.grad)


def ones():
    return torch.nn.Parameter(spread(torch.ones(4, 4, dtype=BF16), line(), Shard(0)))


@on_ranks(2)
def test_a_method_waits_for_offloaded_weights_to_be_uploaded(ranks):
    opt, seen = mpt.MasterOptimizer(Further, [p := ones()]), []
    with (
        mock.patch("mpt.engine.distributed.shards.is_offloaded", return_value=True),
        mock.patch("torch.cuda.synchronize", side_effect=lambda: seen.append(p.to_local().max().item())),
    ):
        opt.lift()
    assert (seen[:1], p.to_local().max().item()) == ([1], 2)


@on_ranks(2)
def test_a_method_may_edit_a_gradient_on_one_rank_only(ranks):
    shared, own = ones(), parameter([1.0], "cpu", BF16, grad=1.0 if dist.get_rank() == 0 else None)
    shared.grad = torch.ones_like(shared)
    mpt.MasterOptimizer(Further, [shared, own], shard_group=dist.group.WORLD).second_step()
    assert_equal(whole(shared), 0.0)
    assert own.item() == (0.5, 1.0)[dist.get_rank()]


@on_ranks(2)
def test_it_steps_from_gradient_hooks_under_fsdp(ranks):
    model = torch.nn.Linear(4, 4, bias=False, dtype=BF16)
    torch.nn.init.ones_(model.weight)
    opt = mpt.MasterOptimizer(torch.optim.SGD, fully_shard(model, mesh=line()).parameters(), lr=0.25)
    model.weight.register_post_accumulate_grad_hook(lambda _: opt.step())
    model.weight.register_post_accumulate_grad_hook(lambda _: opt.zero_grad())
    model(torch.ones(4, dtype=BF16)).sum().backward()
    assert_equal(whole(model.weight), 0.75)
