"""The contracts of `tests/contracts/`, under FSDP2 on two ranks."""

import pytest
from torch.distributed.fsdp import fully_shard

from tests.contracts import checks, routes
from tests.contracts.runs import start
from tests.contracts.table import SAMPLE, TABLE, each_of
from tests.distributed.helpers import assert_ranks_agree, line, on_ranks

# A context holds plain tensors only.
each_row = each_of([row for row in TABLE if row.entry != "Context"], thorough_unless_in=SAMPLE)


def sharded(row):
    return start(row, shard=lambda model: fully_shard(model, mesh=line()))


@on_ranks(2)
@each_row
def test_shards_follow_float64(ranks, row):
    checks.follows_float64(run := sharded(row))
    assert_ranks_agree(run.grad_norm)


@on_ranks(2)
@each_row
def test_a_bad_element_on_one_rank_changes_nothing_on_either(ranks, row):
    checks.a_skip_changes_nothing(sharded(row))


@on_ranks(2)
@each_row
@pytest.mark.parametrize("route", routes.DISTRIBUTED, ids=lambda route: route.__name__)
def test_shards_resume_on_the_same_bits(ranks, row, route, tmp_path):
    checks.resumes_on_the_same_bits(sharded(row), route, tmp_path)
