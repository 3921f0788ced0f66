"""`state_dtype=torch.int8`: how near its steps come to fp32's, and its state and checkpoints."""

import copy
import functools
import pickle

import pytest
import torch

import mpt
from tests.helpers import BF16, FP32, assert_same_bits, parameter, snapshot, through_a_file, train
from tests.rules import Centered, optimizer_class

INT8, N = torch.int8, 2048
SMALL = torch.arange(N) % 32 != 0
SPREAD = 10 ** (torch.arange(N) * 0.618 % 1 * 4 - 2)
STREAMS = {
    "one scale": lambda t: 1.0,
    "outliers": lambda t: torch.where(SMALL, 1.0, 1e3),
    "spikes": lambda t: torch.where(~SMALL & (t == 300), 1e4, 1.0),
    "falling": lambda t: torch.where(SMALL & (t > 100), 0.1, 1.0),
    "sparse": lambda t: torch.rand(N) < 0.01,
    "tiny": lambda t: 1e-7,
    "spread": lambda t: SPREAD,
}


def ademamix(w, g, state, hp, step):
    state.fast = 0.9 * state.fast + 0.1 * g
    state.slow = 0.999 * state.slow + 0.001 * g
    state.square = 0.99 * state.square + 0.01 * g * g
    return w - hp.lr * (state.fast + 5 * state.slow) / (state.square.sqrt() + 1e-8)


def adamax(w, g, state, hp, step):
    state.mean = 0.9 * state.mean + 0.1 * g
    state.peak = torch.maximum(0.999 * state.peak, g.abs())
    return w - hp.lr * state.mean / (state.peak + 1e-8)


RULES = {
    "SGD": (mpt.SGD, {"momentum": 0.9}),
    "Lion": (mpt.Lion, {}),
    "Lamb": (mpt.Lamb, {}),
    "RMSprop": (mpt.RMSprop, {}),
    "reduction": (Centered, {}),
    "AdEMAMix": (optimizer_class(ademamix, ["fast", "slow"], ["square"], lr=1.0), {}),
    "Adamax": (optimizer_class(adamax, ["mean"], ["peak"], lr=1.0), {}),
}


def steps(kind, stream, count, **options):
    """The later half of the steps with fp32 moments and with 8-bit ones, where the gradient is no outlier."""
    params = [parameter(torch.zeros(N), "cpu") for _ in range(2)]
    opt = kind([{"params": params[:1]}, {"params": params[1:], "state_dtype": INT8}], lr=1.0, **options)
    taken = []
    for t in range(count):
        params[0].grad = params[1].grad = torch.randn(N) * stream(t)
        for p in params:
            p.data.zero_()
        opt.step()
        taken.append(torch.stack(params).detach()[:, SMALL])
    return torch.stack(taken[count // 2 :], 1).double()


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


def stepped(grad, kind=mpt.AdamW, **options):
    p = parameter(torch.zeros_like(grad), "cpu", grad=grad)
    opt, reader = kind([p], state_dtype=INT8, **options), kind([p], **options)
    opt.step()
    reader.load_state_dict(opt.state_dict())
    return reader.state[p]


@pytest.mark.parametrize("name", STREAMS)
def test_adams_step_is_near_fp32s(name):
    exact, coded = steps(mpt.AdamW, STREAMS[name], 800)
    assert (coded - exact).norm() / exact.norm() <= (0.05 if name == "one scale" else 0.15)
    assert coded.norm() / exact.norm() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", RULES)
def test_outliers_leave_every_rule_its_size_and_direction(name):
    kind, options = RULES[name]
    exact, coded = steps(kind, STREAMS["outliers"], 40, **options)
    assert (exact.sign() == coded.sign()).double().mean() > 0.9
    assert coded.norm() / exact.norm() == pytest.approx(1, abs=0.05)


def test_a_slow_average_does_not_freeze():
    exact, coded = steps(mpt.AdamW, lambda t: 1.0 if t < 50 else 0.0, 800, betas=(0.999, 0.999))
    assert coded[-1].norm() / exact[-1].norm() == pytest.approx(1, abs=0.05)


def test_only_zero_is_stored_as_a_zero_square():
    grad = 10 ** (torch.rand(N) * 30 - 15) * (torch.rand(N) < 0.8)
    state = stepped(grad)
    assert torch.equal(state["exp_avg_sq"] == 0, grad == 0)
    assert not state["exp_avg"][grad == 0].any()


@pytest.mark.parametrize(("name", "key"), [("SGD", "momentum_buffer"), ("Lion", "exp_avg")])
def test_small_elements_keep_their_signs(name, key):
    grad = torch.randn(N) * torch.where(SMALL, 1e-6, 1e6)
    assert torch.equal(stepped(grad, RULES[name][0], **RULES[name][1])[key].sign(), grad.sign())


@pytest.mark.parametrize("bad", [torch.inf, torch.nan, 1e30])
def test_a_wild_gradient_leaves_its_neighbours_usable(bad):
    state = stepped(torch.where(SMALL, 1.0, bad), skip_nonfinite=False)
    torch.testing.assert_close(state["exp_avg"][SMALL], torch.full((N,), 0.1)[SMALL], rtol=0.05, atol=0)
    assert ((state["exp_avg_sq"][SMALL] / 1e-3).log2().abs() <= 1).all()  # the coarsest code has a step a binade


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
        assert "exp_avg" not in opt.state[p]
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


def test_rounding_is_unbiased():
    """Every block holds the same gradients, so the blocks' mean is the rounding's expectation."""
    block = 10 ** torch.linspace(-1, 1, 32)
    state = stepped(block.repeat(1 << 14))
    for key, exact in (("exp_avg", 0.1 * block), ("exp_avg_sq", 1e-3 * block**2)):
        stored = state[key].view(-1, 32).double()
        assert stored.std(0).count_nonzero() > 16
        assert ((stored.mean(0) - exact).abs() <= 5 * stored.std(0) / 128 + 1e-6 * exact).all()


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
