"""`state_dtype=torch.int8`: how near its moments and steps come to fp32's."""

import pytest
import torch

import mpt
from mpt.kernels.slots import Coding
from tests.helpers import BF16, FP32, assert_equal, cases, clones, parameter
from tests.kernels.compiled import rule_of
from tests.rules import Centered, optimizer_class
from tools.step_error import ELEMENTS, ORDINARY, STREAMS

INT8 = torch.int8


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
    params = [parameter(torch.zeros(ELEMENTS), "cpu") for _ in range(2)]
    opt = kind([{"params": params[:1]}, {"params": params[1:], "state_dtype": INT8}], lr=1.0, **options)
    taken = []
    for t in range(count):
        params[0].grad = params[1].grad = torch.randn(ELEMENTS) * stream(t)
        for p in params:
            p.data.zero_()
        opt.step()
        taken.append(torch.stack(params).detach()[:, ORDINARY])
    return torch.stack(taken[count // 2 :], 1).double()


def stepped(grad, kind=mpt.AdamW, **options):
    p = parameter(torch.zeros_like(grad), "cpu", grad=grad)
    opt, reader = kind([p], state_dtype=INT8, **options), kind([p], **options)
    opt.step()
    reader.load_state_dict(opt.state_dict())
    return reader.state[p]


@pytest.mark.parametrize("name", [name for name in STREAMS if "six decades" not in name])
def test_adams_step_is_near_fp32s(name):
    exact, coded = steps(mpt.AdamW, lambda t: STREAMS[name](5 * t), 800)  # spike and fall come five times sooner
    assert (coded - exact).norm() / exact.norm() <= (0.05 if name == "one scale" else 0.15)
    assert coded.norm() / exact.norm() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.thorough
def test_outliers_leave_every_rule_its_size_and_direction(name):
    kind, options = RULES[name]
    exact, coded = steps(kind, STREAMS["1 in 32 is 1000x"], 40, **options)
    assert (exact.sign() == coded.sign()).double().mean() > 0.9
    assert coded.norm() / exact.norm() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["SGD", "Lamb"])
@pytest.mark.parametrize("size", [1e-5, 1e4, 1e12])
def test_gradients_of_any_size_are_coded_equally_well(name, size):
    """From 2 on, a header's highest bit is set."""

    def error(size):
        exact, coded = steps(RULES[name][0], lambda t: size, 20, **RULES[name][1])
        return (coded - exact).norm() / exact.norm()

    assert error(size) < 1.2 * error(0.01)


def test_a_slow_average_does_not_freeze():
    exact, coded = steps(mpt.AdamW, lambda t: 1.0 if t < 50 else 0.0, 800, betas=(0.999, 0.999))
    assert coded[-1].norm() / exact[-1].norm() == pytest.approx(1, abs=0.05)


def test_only_zero_is_stored_as_a_zero_square():
    grad = 10 ** (torch.rand(ELEMENTS) * 30 - 15) * (torch.rand(ELEMENTS) < 0.8)
    state = stepped(grad)
    assert torch.equal(state["exp_avg_sq"] == 0, grad == 0)
    assert not state["exp_avg"][grad == 0].any()


@pytest.mark.parametrize(("name", "key"), [("SGD", "momentum_buffer"), ("Lion", "exp_avg")])
def test_small_elements_keep_their_signs(name, key):
    grad = torch.randn(ELEMENTS) * torch.where(ORDINARY, 1e-6, 1e6)
    assert torch.equal(stepped(grad, RULES[name][0], **RULES[name][1])[key].sign(), grad.sign())


@pytest.mark.parametrize("bad", [torch.inf, torch.nan, 1e30])
def test_a_wild_gradient_leaves_its_neighbours_usable(bad):
    state = stepped(torch.where(ORDINARY, 1.0, bad), skip_nonfinite=False)
    torch.testing.assert_close(state["exp_avg"][ORDINARY], torch.full((ELEMENTS,), 0.1)[ORDINARY], rtol=0.05, atol=0)
    assert ((state["exp_avg_sq"][ORDINARY] / 1e-3).log2().abs() <= 1).all()  # the coarsest code has a step a binade


def test_rounding_is_unbiased():
    """Every block holds the same gradients, so the blocks' mean is the rounding's expectation."""
    block = 10 ** torch.linspace(-1, 1, 32)
    state = stepped(block.repeat(1 << 14))
    for key, exact in (("exp_avg", 0.1 * block), ("exp_avg_sq", 1e-3 * block**2)):
        stored = state[key].view(-1, 32).double()
        assert stored.std(0).count_nonzero() > 16
        assert ((stored.mean(0) - exact).abs() <= 5 * stored.std(0) / 128 + 1e-6 * exact).all()


# State for which the usual codes are unsound


def adopt(w, g, state, hp, step):
    """Its momentum averages gradients that are already divided by the square's root."""
    normalised = (g / state.exp_avg_sq.sqrt().clamp(min=1e-6)).clamp(-(step**0.25), step**0.25)
    state.exp_avg = torch.where(step == 1, 0.0, 0.9 * state.exp_avg + 0.1 * normalised)
    state.exp_avg_sq = torch.where(step == 1, g * g, 0.99 * state.exp_avg_sq + 0.01 * g * g)
    return w - hp.lr * state.exp_avg


@cases(
    ("kind", "options"),
    {
        "ADOPT": (optimizer_class(adopt, ["exp_avg"], ["exp_avg_sq"], lr=1.0), {}),
        "RMSprop": (mpt.RMSprop, {"momentum": 0.9}),
    },
)
@pytest.mark.thorough
def test_a_momentum_of_normalised_gradients_is_near_fp32s(kind, options):
    scales = 10 ** (3 * torch.rand(ELEMENTS) - 1.5)
    exact, coded = steps(kind, lambda t: scales, 200, **options)
    assert (coded - exact).norm() / exact.norm() < 0.25


def anchored(w, g, state, hp, step):
    state.anchor = torch.where(step == 1, w, state.anchor)
    return w - hp.lr * (g + 10 * (w - state.anchor))


def schedule_free(w, g, state, hp, step):
    state.z = torch.where(step == 1, w, state.z) - hp.lr * g
    return w.lerp(state.z, 0.1)


@cases(("rule", "name"), {"fixed": (anchored, "anchor"), "moving": (schedule_free, "z")})
@cases("state_dtype", {"bf16": BF16, "int8": INT8})
def test_a_copy_of_the_weight_stays_fp32(rule, name, state_dtype):
    exact, narrow = params = clones([torch.randn(256)] * 2)
    groups = [{"params": [exact]}, {"params": [narrow], "state_dtype": state_dtype}]
    opt = optimizer_class(rule, [name], lr=1e-3)(groups)
    for _ in range(20):
        exact.grad = narrow.grad = torch.randn(256)
        opt.step()
    assert_equal(narrow, exact)
    assert_equal(*(opt.state[p][name] for p in params))


def test_muons_error_is_within_twice_that_of_bf16():
    """The iteration raises small singular values to 1, and with them any noise in the momentum."""
    size, dtypes = 64, (FP32, BF16, INT8)
    params = clones([torch.zeros(size, size)] * 3)
    groups = [{"params": [p], "state_dtype": dtype} for p, dtype in zip(params, dtypes, strict=True)]
    opt = mpt.Muon(groups, lr=1.0, weight_decay=0)
    left, right = (torch.linalg.qr(torch.randn(size, size)).Q for _ in range(2))
    for _ in range(30):
        grad = left * (1 + 0.1 * torch.randn(size)) / torch.arange(1, size + 1) @ right
        for p in params:
            p.data.zero_()
            p.grad = grad
        opt.step()
    exact, in_bf16, in_int8 = params
    assert (in_int8 - exact).norm() <= 2 * (in_bf16 - exact).norm()
    assert opt.state[in_int8]["momentum_buffer"].dtype == BF16


@pytest.mark.parametrize(("count", "beta2"), [(1500, 0.98), pytest.param(30_000, 0.999, marks=pytest.mark.slow)])
def test_amsgrads_steps_keep_their_size(count, beta2):
    """A running maximum would keep every rounding upwards. Both runs last 30 times as long as the squares remember."""
    params = clones([torch.zeros(1024)] * 2)
    groups = [{"params": params[:1]}, {"params": params[1:], "state_dtype": INT8}]
    opt, scales = mpt.Adam(groups, lr=1.0, betas=(0.9, beta2), amsgrad=True), 10 ** (4 * torch.rand(1024) - 2)
    for _ in range(count):
        for p in params:
            p.data.zero_()
        params[0].grad = params[1].grad = torch.randn(1024) * scales
        opt.step()
    assert (params[1].norm() / params[0].norm()).item() == pytest.approx(1, abs=0.05)


def fista(w, g, state, hp, step):
    y = w - hp.lr * g
    last, state.x = torch.where(step == 1, w, state.x), y.sign() * (y.abs() - 1e-4).clamp(min=0)
    return state.x + 0.5 * (state.x - last)


def kept_share(w, g, state, hp, step):
    last, state.x = torch.where(step == 1, w, state.x), hp.keep * w - hp.lr * g
    return state.x + 0.5 * (state.x - last)


def extrapolated(w, g, state, hp, step):
    last, state.x = state.x, 2 * w - (w + hp.lr * g)
    return state.x + torch.where(step == 1, 0.0, 0.5 * (state.x - last))


@pytest.mark.parametrize("rule", [fista, kept_share, extrapolated])
def test_whatever_may_be_as_large_as_the_weight_stays_fp32(rule):
    assert rule_of(optimizer_class(rule, ["x"], lr=1e-3, keep=0.999)).codings(INT8) == [Coding.FP32]
