"""Another tool's checkpoint loads into shards."""

import importlib.util

import pytest
import torch
from torch.distributed.tensor import Shard

import mpt
from tests.distributed.helpers import line, on_ranks, spread
from tests.optim.foreign_runs import SAVED_AT, noise, run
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


@pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")  # a rank cannot skip
def test_torchaos_quantised_shards_go_on(ranks):
    def cut(tensor, param=None):
        return spread(tensor.clone(), line(), Shard(0))

    theirs = importlib.import_module("torchao.optim").AdamW8bit
    param = torch.nn.Parameter(cut(noise((128, 64), 50)))
    with torch.compiler.set_stance("force_eager"):
        run(opt := theirs([param], lr=0.02, betas=(0.5, 0.75)), range(SAVED_AT), cut)
        twin = torch.nn.Parameter(cut(before := param.detach().full_tensor()))
        (ours := mpt.AdamW([twin])).load_state_dict(opt.state_dict())
        for each in (opt, ours):
            run(each, [SAVED_AT], cut)
    assert distance({"before": before, "after": param.detach().full_tensor()}, twin.detach().full_tensor()) < FP32_ERROR
