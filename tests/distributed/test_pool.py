"""The harness must not let a failure on one rank pass."""

import pytest
import torch.distributed as dist


def fail_on_rank_one():
    assert dist.get_rank() == 0
    dist.barrier()


def wait_for_a_rank_that_has_left():
    if dist.get_rank() == 0:
        dist.barrier()


def test_failures_and_hangs_are_reported_and_the_pool_recovers(pools):
    with pytest.raises(AssertionError, match="rank 1 of 2"):
        pools[2].run(fail_on_rank_one)
    with pytest.raises(TimeoutError, match="hang"):
        pools[2].run(wait_for_a_rank_that_has_left, 0.5)
