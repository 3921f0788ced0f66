"""8-bit moments and updates during backward, across ranks."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import mpt
from tests.distributed.helpers import assert_ranks_agree, batch, fit, net, on_ranks, whole
from tests.distributed.test_checkpoints import load, start, state_of
from tests.helpers import BF16, assert_equal

LEAN = {"master": "none", "state_dtype": torch.int8}


@on_ranks(2)
def test_8_bit_moments_load_unsharded_in_fp32(ranks, tmp_path):
    model, opt, data = start("fsdp", 0, **LEAN)
    fit(model, opt, data, range(2))
    saved = state_of(model, opt)
    dcp.save(saved, checkpoint_id=tmp_path)
    plain, wide, _ = start(None, 1, master="none")
    load(plain, wide, tmp_path)
    for name, p in plain.named_parameters():
        assert_equal(wide.state[p]["exp_avg"], whole(saved["optim_state_dict"]["state"][name]["exp_avg"]))


@on_ranks(2)
def test_ddp_replicas_keep_the_same_bits_and_refuse_updates_in_backward(ranks):
    model = torch.nn.parallel.DistributedDataParallel(net(BF16))
    opt = mpt.AdamW(model.parameters(), **LEAN)
    fit(model, opt, lambda seed: batch(seed, torch.distributed.get_rank(), ranks), range(3))
    assert_ranks_agree(*model.parameters(), *(value for own in opt.state.values() for value in own.values()))
    with pytest.raises(RuntimeError, match="DistributedDataParallel"), opt.in_backward():
        pass


@on_ranks(4)
def test_8_bit_moments_load_from_uneven_shards_into_fewer(ranks, tmp_path):
    model, opt, data = start("fsdp", 0, **LEAN)
    assert any(len(p) % ranks for p in model.parameters())
    fit(model, opt, data, range(2))
    saved = state_of(model, opt)
    dcp.save(saved, checkpoint_id=tmp_path)
    for kind in ("hsdp", None):
        other, resumed, data = start(kind, 1, **LEAN)
        load(other, resumed, tmp_path)
        assert all("exp_avg_codes" in own for own in resumed.state.values())
        for name, own in state_of(other, resumed)["optim_state_dict"]["state"].items():
            for key in ("exp_avg", "exp_avg_sq"):
                expected = whole(saved["optim_state_dict"]["state"][name][key])
                assert (whole(own[key]) - expected).norm() <= 0.05 * expected.norm()
        fit(other, resumed, data, range(2, 3))
        assert not resumed.step_skipped
