"""Another tool's full checkpoint loads into shards."""

import pytest
import torch
from torch.distributed.tensor import Shard

import mpt
from tests.distributed.helpers import line, on_ranks, spread
from tests.optim.foreign_runs import SAVED_AT, run
from tests.optim.test_foreign import FP32_ERROR, STORED, distance, saved_weights

pytestmark = on_ranks(2)


@pytest.mark.parametrize("dim", [0, 1])
def test_bitsandbytes_blocks_are_cut_into_shards(ranks, dim):
    def cut(tensor, param=None):
        return spread(tensor, line(), Shard(min(dim, tensor.ndim - 1)))

    record = STORED["bnb AdamW8bit"]
    params = [torch.nn.Parameter(cut(weight)) for weight in saved_weights(record)]
    (opt := mpt.AdamW(params)).load_state_dict(record["checkpoint"])
    run(opt, [SAVED_AT], cut)
    assert distance(record, torch.cat([param.detach().full_tensor().flatten() for param in params])) < FP32_ERROR
