"""Muon on shards: each matrix is orthogonalised whole and by one rank, with the result of one process."""

from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import Shard

import mpt
from mpt.engine import matrices
from mpt.engine.newton_schulz import NewtonSchulz
from tests.distributed.helpers import (
    Collectives,
    gathered,
    line,
    net,
    on_ranks,
    parallelize,
    rank_zero_first,
    spread,
    whole,
)
from tests.distributed.test_checkpoints import load, state_of
from tests.helpers import BF16, assert_same_bits
from tests.rules import MUON_VARIANTS, assert_steps_as_on_plain_tensors


def muon(model):
    params = list(model.parameters())
    groups = [{"params": [p for p in params if (p.ndim == 2) == kind], "use_muon": kind} for kind in (True, False)]
    return mpt.Muon(groups, lr=0.05, max_grad_norm=0.05)


@pytest.mark.parametrize(
    ("ranks", "kind"),
    [(2, "fsdp"), (2, "tp"), *(pytest.param(4, kind, marks=pytest.mark.slow) for kind in ("hsdp", "fsdp-over-tp"))],
)
def test_uneven_and_empty_shards_give_the_bits_of_one_process(ranks, kind):
    """On the same gradients and the same norm, whose last bit depends on the order of its sum."""
    data = parallelize(model := net(BF16), kind)
    opt, reference = muon(model), muon(alone := net(BF16))
    for seed in range(3):
        model(data(seed)).backward()
        for p, twin in zip(model.parameters(), alone.parameters(), strict=True):
            twin.grad = whole(p.grad).clone()
        norm = mpt.global_norm(p.grad for p in alone.parameters())
        with rank_zero_first():
            reference.step(grad_norm=norm)
        opt.step(grad_norm=norm)
        opt.zero_grad()
    assert_same_bits(gathered(opt), gathered(reference))


def step_beside_one_process(shapes, dim, **options):
    """Returns the matrices that this rank iterated on, those that one process did, and the collectives."""
    torch.manual_seed(0)
    wholes = [nn.Parameter(torch.randn(shape, dtype=BF16)) for shape in shapes]
    params = [nn.Parameter(spread(p.detach(), line(), Shard(dim))) for p in wholes]
    for p, twin in zip(params, wholes, strict=True):
        twin.grad = torch.randn_like(twin)
        p.grad = spread(twin.grad, line(), Shard(dim))
    opt, reference = (mpt.Muon([{"params": own, **options}], lr=0.05) for own in (params, wholes))
    iterate, seen = NewtonSchulz.apply_, []

    def watched(self, x, shape, workspace):
        seen.extend(str(matrix.tolist()) for matrix in x.reshape(-1, *shape))
        return iterate(self, x, shape, workspace)

    with mock.patch.object(NewtonSchulz, "apply_", watched):
        with rank_zero_first():
            reference.step()
        count = len(seen)
        with Collectives() as collectives:
            opt.step()
    assert_same_bits(gathered(opt), gathered(reference))
    return seen[count:], seen[:count], collectives.calls


def assert_each_went_to_one_rank(own, expected):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    counts = Counter(matrix for each in everyone for matrix in each)
    assert [counts[matrix] for matrix in expected] == [1] * len(expected)


@on_ranks(2)
@pytest.mark.parametrize("dim", [0, 1])
def test_each_matrix_goes_whole_to_one_rank(ranks, dim):
    with mock.patch.object(matrices, "BATCH_ELEMENTS", 2 * 7 * 5):
        own, expected, _ = step_beside_one_process([(7, 5)] * 5 + [(1, 9)] * 2, dim)
    assert (len(own), len(expected)) == (4, 7)  # the second rank's last (7, 5) is padding
    assert_each_went_to_one_rank(own, expected)


@on_ranks(2)
@pytest.mark.parametrize(
    ("kind", "dim", "is_sent"), [("batch", 0, False), ("batch", 1, True), ("flatten", 0, True)], ids=str
)
def test_matrices_are_sent_only_if_they_are_cut(ranks, kind, dim, is_sent):
    own, expected, calls = step_beside_one_process([(3, 7, 5), (1, 7, 5)], dim, matrices=kind)
    assert_each_went_to_one_rank(own, expected)
    assert any("allreduce" not in str(call) for call in calls) == is_sent


@on_ranks(2)
@pytest.mark.parametrize(("shape", "dim"), [((15, 4), 0), ((15, 4), 1), ((3, 15, 4), 0), ((3, 15, 4), 1)], ids=str)
def test_a_fused_weight_is_split_by_its_whole_rows(ranks, shape, dim):
    """With the bits of one process, although the ranks' shares of the rows end within a part."""
    step_beside_one_process([shape] * 3, dim, split_sizes=(3, 1, 1), matrices="batch")


@on_ranks(2)
def test_a_distributed_checkpoint_holds_the_split_and_the_coefficients(ranks, tmp_path):
    def start(**options):
        torch.manual_seed(0)
        model = nn.ParameterList([spread(torch.randn(15, 4, dtype=BF16), line(), Shard(0))])
        return model, mpt.Muon(model.parameters(), lr=0.05, **options)

    def step(model, opt):
        model[0].grad = model[0].detach().square()
        opt.step()
        opt.zero_grad()

    saved = start(split_sizes=(3, 1, 1), ns_coefficients=[[3.0, -3.2, 1.2], [2.0, -1.5, 0.5]])
    resumed = start(split_sizes=(1, 2))
    step(*saved)
    dcp.save(state_of(*saved), checkpoint_id=tmp_path)
    load(*resumed, tmp_path)
    for each in (saved, resumed):
        step(*each)
    assert_same_bits(gathered(resumed[1]), gathered(saved[1]))


@on_ranks(2)
@pytest.mark.parametrize("kind", MUON_VARIANTS)
def test_a_rule_built_on_muons_does_on_shards_what_it_does_on_plain_tensors(ranks, kind):
    def cut(values, _=None):
        return spread(values, line(), Shard(0))

    params = [nn.Parameter(cut(torch.randn(shape))) for shape in ((13, 20), (13, 20), (1, 7))]
    assert_steps_as_on_plain_tensors(kind(params, lr=0.1), cut, whole)


@on_ranks(2)
@pytest.mark.parametrize("kind", MUON_VARIANTS)
def test_a_plain_matrix_that_only_one_rank_trains_makes_no_collective(ranks, kind):
    """It is the larger, so its batch comes first, and must leave the sums of the shards as they are."""

    def stepped(with_plain):
        torch.manual_seed(0)
        start, grad, plain = torch.randn(13, 20), torch.randn(13, 20), nn.Parameter(torch.randn(30, 20))
        sharded = nn.Parameter(spread(start, line(), Shard(0)))
        sharded.grad, plain.grad = spread(grad, line(), Shard(0)), torch.ones_like(plain) if with_plain else None
        kind([plain, sharded], lr=0.1).step()
        return whole(sharded)

    assert torch.equal(stepped(with_plain=dist.get_rank() == 0), stepped(with_plain=False))
