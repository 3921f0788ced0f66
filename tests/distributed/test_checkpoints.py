"""torch.distributed.checkpoint, whole state dicts, and fp32 export from DTensors."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor

import mpt
from tests.distributed.helpers import OPTIONS, batch, fit, gathered, net, on_ranks, parallelize, whole
from tests.helpers import BF16, assert_equal, assert_same_bits, through_a_file


def start(kind=None, seed=0, keeps_fp32=False, **mode):
    model = net(seed=seed)
    if keeps_fp32 and not kind:
        opt = mpt.AdamW(model.parameters(), **OPTIONS, **mode)
        return mpt.cast_model(model, BF16, optimizer=opt), opt, batch
    fp32 = model.state_dict()
    mpt.cast_model(model, BF16)
    data = parallelize(model, kind) if kind else batch
    opt = mpt.AdamW(model.parameters(), **OPTIONS, **mode)
    if keeps_fp32:
        opt.load_master_state_dict(model, fp32)
    return model, opt, data


def state_of(model, opt, **options):
    model_state, optim_state = get_state_dict(model, opt, options=StateDictOptions(**options))
    return {"model_state_dict": model_state, "optim_state_dict": optim_state}


def load(model, opt, path):
    state = state_of(model, opt)
    dcp.load(state, checkpoint_id=path)
    set_state_dict(model, opt, **state)


@pytest.mark.parametrize(("ranks", "kind"), [(2, None), (2, "fsdp"), (2, "tp"), (4, "hsdp"), (4, "fsdp-over-tp")])
@pytest.mark.parametrize("keeps_fp32", [False, True])
def test_a_resumed_run_ends_on_the_same_bits(ranks, kind, keeps_fp32, tmp_path):
    model, opt, data = start(kind, 0, keeps_fp32)
    fit(model, opt, data, range(2))
    dcp.save(state_of(model, opt), checkpoint_id=tmp_path)
    fit(model, opt, data, range(2, 4))

    model, resumed, data = start(kind, 1, keeps_fp32)
    load(model, resumed, tmp_path)
    fit(model, resumed, data, range(2, 4))
    assert_same_bits(gathered(resumed), gathered(opt))


@pytest.mark.parametrize(("ranks", "kind"), [(2, "fsdp"), (2, "tp"), (4, "fsdp-over-tp")])
def test_fp32_values_loaded_after_sharding_are_kept_and_the_model_computes_with_what_is_trained(ranks, kind):
    model, opt, data = start(kind, keeps_fp32=True)
    plain = net()
    for p, original in zip(model.parameters(), plain.parameters(), strict=True):
        assert p.dtype == whole(p).dtype == BF16
        assert_equal(whole(opt.master_weights(p)), original)
    fit(model, opt, data, range(3))
    plain.to(BF16).load_state_dict({key: whole(value) for key, value in model.state_dict().items()})
    torch.testing.assert_close(model(batch(9)), plain(batch(9)), rtol=0.05, atol=0.005)


@on_ranks(2)
def test_casting_after_sharding_is_refused(ranks):
    model = net()
    parallelize(model, "fsdp")
    with pytest.raises(ValueError, match="before sharding"):
        mpt.cast_model(model, BF16)


def train_and_save(kind, path):
    model, opt, data = start(kind)
    fit(model, opt, data, range(2))
    dcp.save(state_of(model, opt), checkpoint_id=path / "sharded")
    expected = gathered(opt)
    if not dist.is_initialized() or dist.get_rank() == 0:
        torch.save(expected, path / "expected")


def load_and_compare(kind, path):
    model, opt, data = start(kind, seed=1)
    load(model, opt, path / "sharded")
    assert_same_bits(gathered(opt), torch.load(path / "expected"))
    fit(model, opt, data, [2])
    assert not opt.step_skipped


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize(("saver", "loader"), [(4, 2), (2, 4), (4, 1), (1, 2)])
def test_a_checkpoint_loads_into_another_number_of_ranks(pools, saver, loader, tmp_path):
    for size, function in ((saver, train_and_save), (loader, load_and_compare)):
        if size == 1:
            function(None, tmp_path)
        else:
            pools[size].run(function, kind={2: "fsdp", 4: "fsdp-over-tp"}[size], path=tmp_path)


@pytest.mark.parametrize(("ranks", "kind"), [(2, "fsdp"), (4, "fsdp-over-tp")])
def test_a_full_state_dict_loads_into_one_process(ranks, kind):
    model, opt, data = start(kind)
    fit(model, opt, data, range(2))
    plain, alone, _ = start(seed=1)
    set_state_dict(plain, alone, **through_a_file(state_of(model, opt, full_state_dict=True)))
    assert_same_bits(gathered(alone), gathered(opt))


@pytest.mark.parametrize(("ranks", "kind"), [(2, "fsdp"), (2, "tp"), (4, "fsdp-over-tp")])
@pytest.mark.parametrize("broadcasts", [False, True])
@pytest.mark.parametrize("source", ["plain", "sharded"])
def test_a_full_state_dict_loads_into_shards(ranks, kind, broadcasts, source):
    model, saver, data = start(kind if source == "sharded" else None)
    fit(model, saver, data, range(2))
    state = through_a_file(state_of(model, saver, full_state_dict=True))
    if broadcasts and dist.get_rank() > 0:
        state = {key: {} for key in state}
    model, opt, _ = start(kind, seed=1)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
    set_model_state_dict(model, state["model_state_dict"], options=options)
    set_optimizer_state_dict(model, opt, state["optim_state_dict"], options=options)
    assert_same_bits(gathered(opt), gathered(saver))


@pytest.mark.parametrize(("ranks", "kind"), [(2, "tp"), (4, "fsdp"), (4, "fsdp-over-tp")])
def test_masters_leave_as_dtensors_and_come_back_sharded_or_whole(ranks, kind):
    model, opt, data = start(kind)
    fit(model, opt, data, range(2))
    masters = opt.master_state_dict(model)
    for name, p in model.named_parameters():
        assert masters[name].dtype == torch.float32
        assert isinstance(masters[name], DTensor) == isinstance(p, DTensor)
    wholes = {name: whole(value) for name, value in masters.items()}
    for target, state in ((kind, masters), (kind, wholes), (None, masters)):
        other, loader, _ = start(target, seed=1)
        loader.load_master_state_dict(other, state)
        assert_same_bits({name: whole(value) for name, value in loader.master_state_dict(other).items()}, wholes)


def load_whole(path):
    model, opt, _ = start("fsdp", seed=1)
    model_state, optim_state, expected = torch.load(path)
    set_model_state_dict(model, model_state, options=StateDictOptions(full_state_dict=True))
    opt.load_state_dict(optim_state)
    assert_same_bits(gathered(opt), expected)


def test_shards_load_the_plain_state_dict_of_one_process(pools, tmp_path):
    model, opt, data = start()
    fit(model, opt, data, range(2))
    torch.save([model.state_dict(), opt.state_dict(), gathered(opt)], tmp_path / "whole")
    pools[2].run(load_whole, path=tmp_path / "whole")


@on_ranks(2)
def test_each_rank_may_save_its_own_state_dict(ranks):
    model, opt, data = start("fsdp")
    fit(model, opt, data, range(2))
    other, resumed, _ = start("fsdp", seed=1)
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    other.load_state_dict(through_a_file(model.state_dict()))
    assert_same_bits(gathered(resumed), gathered(opt))
