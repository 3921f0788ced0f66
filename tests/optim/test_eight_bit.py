"""`state_dtype=torch.int8`: its state and its checkpoints."""

import copy
import functools
import pickle

import pytest
import torch

import mpt
from tests.contracts import runs
from tests.contracts.table import TABLE, each_of
from tests.helpers import BF16, FP32, assert_equal, assert_same_bits, cases, parameter, snapshot, through_a_file, train

INT8 = torch.int8


def start(device="cpu", kind=mpt.AdamW, state_dtype=INT8, **options):
    torch.manual_seed(0)
    values = [torch.randn(shape) for shape in ((), (0,), (33,), (9, 31))]
    values += [torch.randn(3, 5, 4, 2).to(memory_format=torch.channels_last)]
    return kind([parameter(each, device) for each in values], state_dtype=state_dtype, **options)


def weights(opt):
    return opt.param_groups[0]["params"]


def moments(opt):
    reader = type(opt)(weights(opt))
    reader.load_state_dict(opt.state_dict())
    return snapshot(reader)


def test_scalars_empty_tensors_and_channels_last_resume_on_the_same_bits(device):
    opt, resumed = start(device), start(device)
    train(opt, 1, 2)
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    for p, saved in zip(weights(resumed), weights(opt), strict=True):
        p.data.copy_(saved)
    train(opt, 3)
    train(resumed, 3)
    assert_same_bits(snapshot(resumed), snapshot(opt))


def test_pickles_and_a_detour_through_fp32_lose_nothing():
    opt = start()
    train(opt, 1, 2)
    pickled, detoured = pickle.loads(pickle.dumps(opt)), copy.deepcopy(opt)
    wide = start(state_dtype=FP32)
    wide.load_state_dict(opt.state_dict())
    detoured.load_state_dict(wide.state_dict())
    for each in (opt, pickled, detoured):
        train(each, 3)
        assert_same_bits(moments(each), moments(opt))


def test_a_checkpoint_is_as_small_as_the_state(tmp_path):
    opt = mpt.AdamW([parameter(torch.zeros(1 << 18), "cpu")], state_dtype=INT8)
    train(opt, 1)
    torch.save(opt.state_dict(), tmp_path / "opt")
    assert (tmp_path / "opt").stat().st_size <= 2.15 * (1 << 18)


def test_the_format_may_change_between_steps():
    opt, exact = start(), start(state_dtype=FP32)
    for seed, dtype in enumerate((INT8, BF16, INT8, FP32)):
        opt.param_groups[0]["state_dtype"] = dtype
        train(opt, seed)
        train(exact, seed)
    state, expected = (each.state[weights(each)[-1]] for each in (opt, exact))
    assert state.keys() == expected.keys()
    assert (state["exp_avg"] - expected["exp_avg"]).norm() < 0.05 * expected["exp_avg"].norm()


def test_a_moment_may_be_set_in_fp32_or_reset_by_its_codes():
    opt = start()
    train(opt, 1)
    first, second = weights(opt)[2:4]
    opt.state[first]["exp_avg"] = torch.zeros_like(first)
    opt.state[second]["exp_avg_codes"].zero_()
    opt.zero_grad(set_to_none=False)
    opt.step()
    for p in (first, second):
        assert not opt.state[p]["exp_avg"].any()
        assert not opt.state[p]["exp_avg_codes"].any()
        assert opt.state[p]["exp_avg_sq_codes"].all()


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9}), ("RMSprop", {})])
def test_torch_fails_on_codes_that_mpt_loads(name, options):
    opt = start(kind=getattr(mpt, name), **options)
    train(opt, 1)
    before, saved = snapshot(opt), through_a_file(opt.state_dict())
    opt.load_state_dict(saved)
    assert_same_bits(snapshot(opt), before)
    theirs = getattr(torch.optim, name)(weights(opt), **options)
    theirs.load_state_dict(saved)
    with pytest.raises((KeyError, RuntimeError)):
        theirs.step()


@pytest.mark.parametrize("key", ["exp_avg_codes", "exp_avg_sq_square_headers"])
@pytest.mark.parametrize("damage", [lambda t: t[1:], torch.Tensor.float, lambda t: None], ids=["cut", "cast", "lost"])
def test_a_damaged_checkpoint_is_refused(key, damage):
    opt = start()
    train(opt, 1)
    before, saved = snapshot(opt), through_a_file(opt.state_dict())
    saved["state"][3][key] = damage(saved["state"][3][key])
    with pytest.raises(ValueError, match="exp_avg"):
        opt.load_state_dict(saved)
    assert_same_bits(snapshot(opt), before)


def test_threads_and_layout_change_no_bit(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    grad, ends = torch.randn(200_003), []
    for threads, stride in ((1, 1), (3, 1), (1, 2)):
        torch.set_num_threads(threads)
        p = torch.nn.Parameter(torch.zeros(len(grad) * stride)[::stride])
        opt = mpt.AdamW([p], state_dtype=INT8)
        for _ in range(3):
            p.grad = grad
            opt.step()
        ends.append(p.detach().contiguous())
    assert torch.equal(ends[0], ends[1])
    assert torch.equal(ends[0], ends[2])


def test_torchs_checkpoint_is_encoded():
    opt = start()
    theirs = torch.optim.AdamW(weights(opt))
    train(theirs, 1, 2)
    opt.load_state_dict(through_a_file(theirs.state_dict()))
    reader = mpt.AdamW(weights(opt))
    reader.load_state_dict(opt.state_dict())
    for p in weights(opt)[2:]:
        assert "exp_avg_codes" in opt.state[p]
        for key in ("exp_avg", "exp_avg_sq"):
            assert (reader.state[p][key] - theirs.state[p][key]).norm() < 0.03 * theirs.state[p][key].norm()


# torch's keys in the live state


@cases(
    ("kind", "options", "names"),
    {
        "AdamW": (mpt.AdamW, {}, ("exp_avg", "exp_avg_sq")),
        "SGD": (mpt.SGD, {"momentum": 0.9}, ("momentum_buffer",)),
        "RMSprop": (mpt.RMSprop, {}, ("square_avg",)),
    },
)
def test_torchs_keys_are_listed_beside_the_codes_and_decode_when_read(kind, options, names):
    opt, reader = start(kind=kind, **options), start(kind=kind, state_dtype=FP32, **options)
    for seed in (1, 2):
        train(opt, seed)
        reader.load_state_dict(opt.state_dict())
        for p, twin in zip(weights(opt), weights(reader), strict=True):
            for name in names:
                assert {name, f"{name}_codes"} <= set(opt.state[p])
                assert (opt.state[p][name].dtype, opt.state[p][name].shape) == (FP32, p.shape)
                assert_equal(opt.state[p][name], reader.state[twin][name])


def test_a_checkpoint_holds_the_codes_alone():
    train(opt := start(), 1)
    stored = {"exp_avg_codes", "exp_avg_over_exp_avg_sq_headers", "exp_avg_sq_codes", "exp_avg_sq_square_headers"}
    assert opt.state_dict()["state"][3].keys() == {"step", *stored}
    assert stored <= opt.state[weights(opt)[3]].keys()


@pytest.mark.parametrize("name", ["exp_avg", "exp_avg_sq"])
@cases(
    "edit",
    {
        "mul_": lambda moment: moment.mul_(4),
        "copy_": lambda moment: moment.copy_(moment.flip(0)),
        "slice": lambda moment: moment[2:5].mul_(4),
        "setitem": lambda moment: moment.__setitem__((slice(None), 3), moment.abs().mean().item()),
    },
)
def test_a_write_in_place_is_encoded_and_spares_the_other_moment(name, edit):
    train(opt := start(), 1, 2, 3)
    expected = {key: moments(opt)[f"{key} of parameter 3"] for key in ("exp_avg", "exp_avg_sq")}
    edit(expected[name])
    edit(opt.state[weights(opt)[3]][name])
    for key, exact in expected.items():
        assert (moments(opt)[f"{key} of parameter 3"] - exact).norm() < 0.03 * exact.norm()  # as for a checkpoint


@each_of([row for row in TABLE if row.state == "int8" and row.entry != "Context"])
@cases(
    "offload",
    {
        "clone": torch.clone,
        "to": lambda value: value.to("cpu", copy=True),
        "there-and-back": lambda value: value.detach().to("cpu", copy=True).to(value.device, copy=True),
    },
)
def test_an_offloader_that_replaces_every_value_changes_no_bit(row, offload):
    run, undisturbed = runs.start(row), runs.start(row).train(0, 1, 2)
    for seed in range(3):
        for state in run.train(seed).opt.state.values():
            for key, value in state.items():
                state[key] = offload(value)
    assert_same_bits(run.snapshot(), undisturbed.snapshot())


def test_recording_a_stream_reaches_the_codes_and_writes_none(monkeypatch):
    opt, recorded = start(), []
    train(opt, 1, 2)
    state, before = opt.state[weights(opt)[3]], snapshot(opt)
    monkeypatch.setattr(type(state["exp_avg_codes"]), "record_stream", lambda tensor, _: recorded.append(id(tensor)))
    state["exp_avg"].record_stream(None)
    assert set(recorded) == {id(value) for key, value in state.items() if key.endswith(("_codes", "_headers"))}
    assert_same_bits(snapshot(opt), before)


@pytest.mark.parametrize("keys", [("exp_avg", "exp_avg_sq"), ("exp_avg_sq", "exp_avg")], ids="-".join)
@pytest.mark.parametrize("how", ["in place", "assigned"])
def test_moments_may_be_loaded_into_primed_state_in_either_order(keys, how):
    opt = start()
    train(opt, 1, 2)
    primed = mpt.AdamW(weights(opt), lr=0.0, state_dtype=INT8)
    opt.zero_grad(set_to_none=False)
    primed.step()
    p = weights(opt)[3]
    for key in keys:
        if how == "assigned":
            primed.state[p][key] = opt.state[p][key]
        else:
            primed.state[p][key].copy_(opt.state[p][key])
    reader = mpt.AdamW(weights(opt), state_dtype=INT8)
    reader.load_state_dict(through_a_file(primed.state_dict()))
    for key in keys:
        assert torch.equal(reader.state[p][key], opt.state[p][key])


def test_a_moment_that_a_user_holds_stays_the_live_one():
    opt = start(betas=(0.5, 0.999))
    train(opt, 1)
    held = opt.state[weights(opt)[3]]["exp_avg"]
    opt.zero_grad(set_to_none=False)
    for _ in range(2):
        before = held.clone()
        held.mul_(4)
        opt.step()
        assert (held - 2 * before).norm() < 0.05 * held.norm()


def test_code_that_goes_through_all_state_tensors_counts_and_shares_the_codes():
    opt = mpt.AdamW([parameter(torch.zeros(1024), "cpu")], state_dtype=INT8)
    train(opt, 1)
    values = [value.share_memory_() for value in opt.state[weights(opt)[0]].values()]
    assert sum(v.nbytes for v in values) == sum(v.untyped_storage().nbytes() for v in values) == 4 + 2 * (1024 + 64)
