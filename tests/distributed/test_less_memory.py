"""8-bit moments and updates during backward, across ranks."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import mpt
from tests.distributed.helpers import (
    assert_ranks_agree,
    batch,
    fit,
    frozen_heap,
    gathered,
    net,
    on_ranks,
    parallelize,
    whole,
)
from tests.distributed.test_checkpoints import load, start, state_of
from tests.helpers import BF16, assert_equal, assert_same_bits, snapshot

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


@on_ranks(2)
@pytest.mark.parametrize("order", ["wrapped-first", "optimizer-first"])
def test_ddp_refuses_updates_in_backward_before_any_write_on_a_frozen_heap(ranks, order):
    inner = net()
    opt = mpt.AdamW(inner.parameters()) if order == "optimizer-first" else None
    model = torch.nn.parallel.DistributedDataParallel(inner)
    opt = opt or mpt.AdamW(model.parameters())
    before = snapshot(opt)
    with frozen_heap():
        loss = model(batch(0, torch.distributed.get_rank(), ranks))
        with pytest.raises(RuntimeError, match="DistributedDataParallel"), opt.in_backward():
            loss.backward()
    assert_same_bits(snapshot(opt), before)


@on_ranks(2)
@pytest.mark.parametrize("kind", [None, "fsdp"])
@pytest.mark.parametrize("frozen", [False, True])
def test_without_ddp_updates_in_backward_have_the_bits_of_an_ordinary_step(ranks, kind, frozen):
    model, twin = net(), net()
    data, _ = (parallelize(each, kind) if kind else batch for each in (model, twin))
    opt, ordinary = mpt.AdamW(model.parameters()), mpt.AdamW(twin.parameters())
    with frozen_heap(frozen), opt.in_backward():
        model(data(0)).backward()
    fit(twin, ordinary, data, [0])
    assert_same_bits(gathered(opt), gathered(ordinary))
