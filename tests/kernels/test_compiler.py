"""A compiled rule computes what its function does, and is compiled once for what it computes."""

import hashlib
import importlib
import itertools
import linecache
import math
from typing import ClassVar

import pytest
import torch

from mpt.kernels import launches
from tests.helpers import (
    INF,
    NAN,
    assert_equal,
    assert_ulps,
    bits,
    host_logic,
    parameter,
    random_parameters,
    set_grad,
    ulp,
)
from tests.kernels.random_rules import RandomRule, digest
from tests.processes import python
from tests.rules import Centered, Eager, optimizer_class

compiled_back_ends = pytest.mark.backends("cpu", "emulator", "cuda")


def seeds(quick, slow):
    """The first seed runs on the `quick` back ends, and eleven more, marked slow, on the `slow` ones."""
    first = pytest.param(0, marks=pytest.mark.backends(*quick))
    rest = [pytest.param(seed, marks=[pytest.mark.slow, pytest.mark.backends(*slow)]) for seed in range(1, 12)]
    return pytest.mark.parametrize("seed", [first, *rest])


@seeds(quick=("cpu", "cuda"), slow=("cpu", "emulator", "cuda"))
@pytest.mark.parametrize("reductions", [False, True], ids=["elementwise", "reductions"])
def test_a_random_rule_agrees_with_its_function_in_float64(device, seed, reductions):
    rule = RandomRule(seed, reductions)
    actual, expected = rule.compiled(device), rule.in_float64()
    for key, (_, low, high) in rule.outputs.items():
        assert ((low <= expected[key]) & (expected[key] <= high)).all(), rule.source
        assert ((low <= actual[key]) & (actual[key] <= high)).all(), rule.source
        assert ((high - low) / (1 + expected[key].abs())).median() < 1e-4, "the bound is too wide to test anything"


@seeds(quick=("emulator", "cuda"), slow=("emulator", "cuda"))
def test_a_random_elementwise_rule_gives_the_cpus_bits(device, seed):
    code = f"from tests.kernels.random_rules import digest; print(digest({seed}))"
    assert digest(seed, device) == python(code, MPT_BACKEND=None)


def outputs(cls, device, w, g, **options):
    p = parameter(w, device, grad=g)
    opt = cls([p], skip_nonfinite=False, **options)
    opt.step()
    return {key: opt.state[p][key].cpu() for key in cls.moments}


def elementary(w, g, state, hp, step):
    state.exp, state.log, state.pow = w.exp(), w.log(), w**g
    state.sign, state.maximum, state.clamp = w.sign(), w.maximum(g), w.clamp(max=g)
    return w


FUNCTIONS = ("exp", "log", "pow")
Elementary = optimizer_class(elementary, (*FUNCTIONS, "sign", "maximum", "clamp"))
EDGES = [0.0, -0.0, INF, -INF, NAN, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 1e-45, -1e-40, 3e38, -3e38, 2**24 - 1, 89, -104]


def assert_like_torch(actual, expected, ulps):
    """Zeros, infinities and NaNs exactly, with their signs; the rest within so many ULPs."""
    rounded = expected.float()
    special = ~rounded.isfinite() | (expected == 0)
    assert_equal(actual[special], rounded[special])
    assert torch.equal(actual.signbit()[~rounded.isnan()], rounded.signbit()[~rounded.isnan()])
    assert ((actual - expected).abs() / ulp(expected) / ulps)[~special].max() <= 1


@compiled_back_ends
def test_exp_log_and_powers_of_elements_keep_their_bounds_and_edges(device, backend):
    n = 2000 if backend == "emulator" else 500_000
    anywhere, near_one = 2 ** torch.empty(n).uniform_(-149, 128), torch.empty(n).uniform_(0.5, 2)
    bases = torch.cat([anywhere, near_one, torch.empty(n).uniform_(-110, 90)])
    exponents = torch.cat([torch.randn(n), torch.randn(n) * 10 ** torch.empty(n).uniform_(-1, 3), torch.randn(n) * 5])
    exponents[2 * n :].round_()
    w, g = torch.cat([torch.tensor(list(itertools.product(EDGES, EDGES))).T, torch.stack([bases, exponents])], 1)
    actual, (w, g) = outputs(Elementary, device, w, g), (w.double(), g.double())
    assert_like_torch(actual["exp"], w.exp(), 2)
    assert_like_torch(actual["log"], w.log(), 4)
    assert_like_torch(actual["pow"], w**g, 3 + 2 * g.abs().nan_to_num(0))
    for key, expected in {"sign": w.sign(), "maximum": w.maximum(g), "clamp": w.clamp(max=g)}.items():
        assert_equal(actual[key], expected.float())


def coefficients(w, g, state, hp, step):
    """Each result's distance from float64's, scaled up so that fp32 can hold it, or else the result itself."""
    results = hp.x.exp(), hp.x.log(), hp.x**hp.y
    state.exp, state.log, state.pow = (
        torch.where((true.abs() > 0) & (true.abs() < INF), (result - true) / true * 2.0**52, result)
        for result, true in zip(results, hp.true, strict=True)
    )
    return w


@compiled_back_ends
def test_exp_log_and_powers_of_coefficients_are_float64s(device, backend):
    n, edges = (10, EDGES[:8]) if backend == "emulator" else (300, EDGES)
    pairs = [pair for pair in itertools.product([*edges, 5e-324], edges) if not any(map(math.isnan, pair))]
    sizes = torch.cat([torch.rand(n) * 2, torch.randn(n) * 200, 10 ** (torch.randn(n).double() * 50)])
    x, y = torch.tensor([*pairs, *zip(sizes.tolist(), torch.randn(3 * n).tolist(), strict=True)], dtype=torch.float64).T
    true = torch.stack([x.exp(), x.log(), x**y], 1)
    groups = [
        {"params": [parameter([0.0], device, grad=0.0)], "x": a, "y": b, "true": tuple(results)}
        for a, b, results in zip(x.tolist(), y.tolist(), true.nan_to_num(0, INF, -INF).tolist(), strict=True)
    ]
    opt = optimizer_class(coefficients, FUNCTIONS, x=0, y=0, true=(0, 0, 0))(groups, skip_nonfinite=False)
    opt.step()
    actual = torch.tensor([[opt.state[g["params"][0]][key].item() for key in FUNCTIONS] for g in groups])
    special = ~true.isfinite() | (true == 0)
    assert_equal(actual[special], true[special].float())
    bounds = torch.stack([torch.full_like(x, 3), torch.full_like(x, 3), 3 + 3 * true[:, 2].abs().log().abs()], 1)
    assert (actual.abs() / bounds)[~special & (true.abs() > 1e-307)].max() <= 1


def saturating(w, g, state, hp, step):
    state.tanh, state.sigmoid, state.atan2 = w.tanh(), torch.sigmoid(w), torch.atan2(w, g)
    state.fixed_y, state.fixed_x = hp.fixed.atan2(g), w.atan2(hp.fixed)
    return w


Saturating = optimizer_class(saturating, ("tanh", "sigmoid", "atan2", "fixed_y", "fixed_x"), fixed=1.0)


def saturating_inputs(n):
    """Pairs at the edges, of any size, of like size, and around the places where the formulas change."""
    generator = torch.Generator().manual_seed(0)

    def uniform(low, high):
        return torch.empty(2, n).uniform_(low, high, generator=generator)

    signs, edges = uniform(-1, 1).sign(), torch.tensor(list(itertools.product([*EDGES, 0.75], EDGES))).T
    anywhere = signs * 2 ** uniform(-149, 128)
    return torch.cat([edges, anywhere, anywhere[0] * uniform(-1, 1), uniform(-2, 2), uniform(-110, 20)], 1)


@compiled_back_ends
@pytest.mark.parametrize("fixed", [-0.0, 0.75])
def test_tanh_sigmoid_and_atan2_of_elements_keep_their_bounds_and_edges(device, backend, fixed):
    w, g = saturating_inputs(500 if backend == "emulator" else 200_000)
    actual, (w, g) = outputs(Saturating, device, w, g, fixed=fixed), (w.double(), g.double())
    assert_like_torch(actual["tanh"], w.tanh(), 2)
    assert_like_torch(actual["sigmoid"], w.sigmoid(), 4)
    assert_like_torch(actual["atan2"], w.atan2(g), 4)
    assert_like_torch(actual["fixed_y"], torch.full_like(g, fixed).atan2(g), 4)
    assert_like_torch(actual["fixed_x"], w.atan2(torch.full_like(w, fixed)), 4)


def saturating_coefficients(w, g, state, hp, step):
    state.tanh, state.sigmoid, state.atan2 = state.y.tanh(), state.y.sigmoid(), state.y.atan2(state.x)
    return w


class SaturatingCoefficients(optimizer_class(saturating_coefficients)):
    slots: ClassVar = dict.fromkeys(("y", "x", "tanh", "sigmoid", "atan2"), "tensor")


def saturated_coefficients(device, n):
    """The operands, and the results by name. Slots of one number are float64, so they carry every bit."""
    edges = torch.tensor([*EDGES[:7], 5e-324, -1.7e308], dtype=torch.float64)
    drawn = torch.randn(2, 3, n, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    drawn[:, 1], drawn[:, 2] = 100 * drawn[:, 1], drawn[:, 0].sign() * 10 ** (20 * drawn[:, 2])
    pairs = torch.cat([torch.cartesian_prod(edges, edges), drawn.flatten(1).T])
    params = [parameter([0.0], device, grad=0.0) for _ in pairs]
    opt = SaturatingCoefficients(params, skip_nonfinite=False)
    opt.step()
    for p, (y, x) in zip(params, pairs.tolist(), strict=True):
        opt.state[p]["y"].fill_(y)
        opt.state[p]["x"].fill_(x)
    opt.step()
    return *pairs.T, {key: torch.stack([opt.state[p][key] for p in params]).cpu() for key in Saturating.moments[:3]}


@compiled_back_ends
def test_tanh_sigmoid_and_atan2_of_coefficients_are_float64s(device, backend):
    y, x, actual = saturated_coefficients(device, 10 if backend == "emulator" else 300)
    sigmoid = torch.where(y < -700, y.exp(), y.sigmoid())  # torch's is zero where the true one is subnormal
    for key, true in {"tanh": y.tanh(), "sigmoid": sigmoid, "atan2": y.atan2(x)}.items():
        torch.testing.assert_close(actual[key], true, rtol=3 * 2.0**-52, atol=0, equal_nan=True)
        assert torch.equal(actual[key].signbit()[~true.isnan()], true.signbit()[~true.isnan()])


def saturating_digest(device="cpu"):
    """Of the results for elements and for coefficients, with all NaNs made alike."""
    results = outputs(Saturating, device, *saturating_inputs(500)), saturated_coefficients(device, 10)[2]
    return hashlib.sha256(repr([x.tolist() for each in results for x in each.values()]).encode()).hexdigest()


@pytest.mark.backends("emulator", "cuda")
def test_tanh_sigmoid_and_atan2_give_the_cpus_bits(device):
    code = "from tests.kernels.test_compiler import saturating_digest; print(saturating_digest())"
    assert saturating_digest(device) == python(code, MPT_BACKEND=None)


def reducing(w, g, state, hp, step):
    state.mean, state.norm, state.spread = g.mean(), g.norm(), (g - g.mean()).norm()
    return w


Reducing = optimizer_class(reducing, ("mean", "norm", "spread"))


@compiled_back_ends
@pytest.mark.parametrize("size", [1e-42, 1e-30, 1.0, 1e25, 1e36])
def test_reductions_are_right_over_the_whole_range(device, size):
    """At either end the squares leave fp32, and at the upper one the sum does too."""
    g = torch.rand(1000).add(0.5).double().mul(size).float()
    actual, exact = outputs(Reducing, device, g, g), g.double()
    assert_ulps(actual["mean"], exact.mean(), 1)
    assert_ulps(actual["norm"], exact.norm(), 1)
    assert_ulps(actual["spread"], (g - exact.mean().float()).double().norm(), 1)


def cancelling(numel):
    """Values whose sum, even in float64 and rounded to fp32, shows the order of the additions."""
    half = torch.randn(numel // 2) * 2 ** torch.empty(numel // 2).uniform_(-20, 40)
    return torch.cat([half, -half])[torch.randperm(numel)]


def reduced_bits(device, grad, offset=0):
    p = parameter(torch.zeros_like(grad), device)
    p.grad = torch.cat([grad[:offset], grad]).to(device)[offset:]
    opt = Reducing([p], skip_nonfinite=False)
    opt.step()
    return tuple(bits(opt.state[p][key][0]).item() for key in Reducing.moments)


def test_thread_count_changes_no_bit_of_a_reduction():
    before, grad, found = torch.get_num_threads(), cancelling(700_002), set()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            found.add(reduced_bits("cpu", grad))
    finally:
        torch.set_num_threads(before)
    assert len(found) == 1


@compiled_back_ends
def test_alignment_changes_no_bit_of_a_reduction(device):
    grad = cancelling(8192 + 78)
    assert reduced_bits(device, grad) == reduced_bits(device, grad, offset=1) != reduced_bits(device, grad.flip(0))


@pytest.mark.parametrize("which", [slice(-1, None), pytest.param(slice(1, -1), marks=pytest.mark.slow)], ids=str)
def test_tuning_changes_no_bit_of_a_reduction(emulator, monkeypatch, request, which):
    reduce = importlib.import_module("mpt.kernels.gpu.reduce")

    request.addfinalizer(reduce.reduce_pass.cache_clear)
    grad = cancelling(8192 + 78)
    expected, ran = reduced_bits("cpu", grad), []
    monkeypatch.setattr(emulator, "run", lambda launch: (ran.append(launch.kernel), emulator.execute(launch)))
    for candidate in reduce.CANDIDATES[which]:
        monkeypatch.setattr(reduce, "CANDIDATES", (candidate,))
        reduce.reduce_pass.cache_clear()
        ran.clear()
        assert reduced_bits("cpu", grad) == expected
        used = {kernel.metadata.num_warps for kernel in ran if "_reduce_" in kernel.name}
        assert used == {candidate[1]}


def descending(factor):
    return optimizer_class(lambda w, g, state, hp, step: w - factor * hp.lr * g, lr=1.0)


def one_step(cls, device="cpu", **options):
    p = parameter([0.0], device, grad=1.0)
    cls([p], skip_nonfinite=False, **options).step()
    return p.item()


def test_an_edited_rule_or_constant_gets_its_own_kernel(device):
    """They have one name, so a cache on disk that went by it would hand back the first one's kernel."""
    edited = optimizer_class(lambda w, g, state, hp, step: w + 2 * hp.lr * g, lr=1.0)
    assert [one_step(cls, device) for cls in (descending(2), descending(3), edited)] == [-2, -3, 2]


@pytest.mark.slow
def test_the_disk_cache_is_keyed_by_what_a_rule_computes(tmp_path):
    code = """
import torch, mpt
class Mine(mpt.Optimizer):
    rule = staticmethod(lambda w, g, state, hp, step: {})
p = torch.nn.Parameter(torch.zeros(1))
p.grad = torch.ones(1)
Mine([p], skip_nonfinite=False).step()
print(p.item())
"""
    runs = [
        (python(code.format(text), NUMBA_CACHE_DIR=tmp_path), set(tmp_path.rglob("*.nbc")))
        for text in ("w - 2 * g", "w - 3 * g", "w.sub(2.0 * g)")
    ]
    assert [result for result, _ in runs] == ["-2.0", "-3.0", "-2.0"]
    assert set() < runs[0][1] < runs[1][1] == runs[2][1]


def test_an_equal_rule_and_new_numbers_compile_nothing(monkeypatch):
    def spelt_otherwise(weight, grad, state, hp, step):
        rate = 2 * hp.rate
        return torch.sub(weight, rate.mul(grad))

    assert one_step(descending(2)) == -2
    monkeypatch.setattr("numba.cfunc", None)
    assert one_step(optimizer_class(spelt_otherwise, rate=4)) == -8
    assert one_step(descending(2), lr=torch.tensor(0.25)) == -0.5
    with pytest.raises(TypeError, match="not callable"):
        one_step(descending(12345))


@compiled_back_ends
def test_twenty_hyperparameters_and_five_moments_in_a_rule_without_a_file(device):
    lines = [f"state.m{k} = hp.h{k} * state.m{k} + hp.h{k + 5} * g + hp.h{k + 10} * w" for k in range(5)]
    lines.append("return w" + "".join(f" - hp.h{k + 15} * state.m{k}" for k in range(5)))
    exec("\n    ".join(["def rule(w, g, state, hp, step):", *lines]), scope := {})
    cls = optimizer_class(scope["rule"], [f"m{k}" for k in range(5)], **{f"h{k}": 1 / (k + 2) for k in range(20)})
    eager = Eager(cls(random_parameters(device), skip_nonfinite=False))
    eager.train(2)
    eager.check()


@host_logic
def test_the_number_of_launches_does_not_depend_on_the_number_of_tensors(device):
    def count(tensors):
        params, seen = random_parameters(device, shapes=range(1, tensors + 1)), []
        for p in params:
            set_grad(p, 1.0)
        with launches.observed(seen.append):
            Centered([{"params": [p], "lr": 0.1 * len(p)} for p in params]).step()
        return len(seen)

    assert 3 < count(1) == count(200)


@compiled_back_ends
def test_a_rule_compiles_after_the_line_cache_is_cleared(device):
    """As debuggers, IPython and `importlib.reload` helpers clear it. No other test has compiled this rule."""
    p = parameter([1.0, 2.0], device, grad=[4.0, 8.0])
    opt = optimizer_class(lambda w, g, state, hp, step: w - 0.171875 * g)([p])
    linecache.clearcache()
    opt.step()
    assert p.tolist() == [0.3125, 0.625]
