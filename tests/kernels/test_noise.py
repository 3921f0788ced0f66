"""Stochastic rounding, seen through optimizer steps. The noise has no seed to vary, so no test here is flaky."""

import math
from statistics import NormalDist

import pytest
import torch

import mpt
from tests.helpers import BF16, FP16, FP32, INF, NAN, assert_equal, cases, from_bits, host_logic, parameter

CHUNK = 8192
each_16_bit_dtype = cases("dtype", {"bf16": BF16, "fp16": FP16})
each_fraction = pytest.mark.parametrize("fraction", [0.5, 0.15])


def assert_by_chance(scores):
    """Standard normal scores stay below a limit that true randomness would pass 9,999 times in 10,000."""
    limit = NormalDist().inv_cdf(1 - 1e-4 / (2 * scores.numel()))
    assert scores.abs().max() < limit, f"{scores.abs().max():.1f} deviations, at {scores.abs().argmax()}"


def assert_uncorrelated(rows):
    first, second = torch.triu_indices(len(rows), len(rows), 1)
    assert_by_chance(torch.corrcoef(rows.double())[first, second] * math.sqrt(rows.shape[1]))


def assert_no_pattern(correlations, samples):
    """For one correlation at each of many shifts. The noise is a quadratic, so their tails are a little heavier than by
    chance. But their mean square, which is what adds to an error's variance, is chance's; and none is large."""
    assert_by_chance((correlations.square().mean() * samples - 1) * math.sqrt(correlations.numel() / 2))
    assert correlations.abs().max() < 10 / math.sqrt(samples)


def rounded(values, dtype, device="cpu", steps=1, copies=1):
    """How these fp32 values are stored, by step and parameter: a step of size 1 from zero arrives exactly there."""
    params = [parameter(torch.zeros_like(values), device, dtype, grad=-values, grad_dtype=FP32) for _ in range(copies)]
    opt, results = mpt.SGD(params, lr=1, master="none", skip_nonfinite=False), []
    for _ in range(steps):
        for p in params:
            p.detach().zero_()
        opt.step()
        results.append(torch.stack(params).detach().cpu())
    return torch.stack(results)


def went_up(fraction, size, dtype=BF16, **repeats):
    return rounded(torch.full((size,), 1 + fraction * torch.finfo(dtype).eps), dtype, **repeats) > 1


def finite_magnitudes(dtype):
    """All of them, ascending."""
    values = from_bits(torch.arange(2**15), dtype).double()
    return values[values.isfinite()]


@host_logic
@each_16_bit_dtype
@pytest.mark.parametrize("sign", [1, -1])
def test_the_chance_of_rounding_up_is_the_distance_from_below(device, dtype, sign):
    grid, info, draws = finite_magnitudes(dtype), torch.finfo(dtype), 2**14
    edges = torch.searchsorted(grid, torch.tensor([info.smallest_normal, 2 * info.smallest_normal, 1.0, 2.0]).double())
    cells = torch.cat([torch.tensor([0, 1, 37, len(grid) - 2]), edges - 1, edges])[:, None, None]
    fractions = torch.tensor([1 / 64, 1 / 4, 1 / 2, 7 / 8, 63 / 64]).double()[:, None]
    below, above = grid[cells], grid[cells + 1]
    values = (below + fractions * (above - below)).float().expand(-1, -1, draws).contiguous()

    stored = sign * rounded(sign * values, dtype, device)[0, 0].double()
    assert ((stored == below) | (stored == above)).all()
    scores = ((stored == above).double() - fractions).sum(2)
    scores /= (draws * fractions * (1 - fractions)).sqrt().T
    assert_by_chance(scores)
    assert_by_chance(scores.sum() / math.sqrt(scores.numel()))


@host_logic
@each_16_bit_dtype
def test_a_thousandth_of_an_ulp_is_not_lost(dtype):
    fraction, draws = 2.0**-10, 2**21
    count = went_up(fraction, draws, dtype).sum()
    assert_by_chance((count - draws * fraction) / math.sqrt(draws * fraction))


@host_logic
@each_16_bit_dtype
def test_any_value_goes_to_one_of_its_two_neighbours(device, dtype):
    grid = finite_magnitudes(dtype)
    values = from_bits(torch.randint(2**32, (2**20,)), FP32)
    values = values[values.abs() <= grid[-1]]
    stored, sizes = rounded(values, dtype, device)[0, 0].double(), values.abs().double()
    below, above = grid[torch.searchsorted(grid, sizes, right=True) - 1], grid[torch.searchsorted(grid, sizes)]
    assert ((stored == below * values.sign()) | (stored == above * values.sign())).all()


@host_logic
@each_16_bit_dtype
def test_representable_values_stay(device, dtype):
    values = from_bits(torch.arange(2**16), dtype)
    stored = rounded(values.float(), dtype, device, steps=8)
    assert_equal(stored, values.expand_as(stored))


@each_16_bit_dtype
def test_inf_and_nan_stay_and_finite_values_stay_finite(device, dtype):
    largest = torch.finfo(dtype).max
    beyond = torch.tensor([largest, largest * 1.0001, largest * 1.003, torch.finfo(FP32).max])
    nans = from_bits([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], FP32)
    values = torch.cat([beyond, -beyond, torch.tensor([INF, -INF]), nans]).repeat(41)
    expected = torch.tensor([*[largest] * 4, *[-largest] * 4, INF, -INF, NAN, NAN, NAN], dtype=dtype).repeat(41)
    assert_equal(rounded(values, dtype, device)[0, 0], expected)


@each_fraction
@each_16_bit_dtype
def test_no_correlation_between_elements_at_any_distance(dtype, fraction):
    size = 16 * CHUNK
    errors = went_up(fraction, size, dtype).flatten().double()
    errors = (errors - errors.mean()) / errors.std()
    by_distance = torch.fft.irfft(torch.fft.rfft(errors).abs().square())
    assert_no_pattern(by_distance[1 : size // 2] / size, size)


@each_fraction
def test_no_correlation_between_any_two_chunks_of_any_steps_or_parameters(fraction):
    assert_uncorrelated(went_up(fraction, 6 * CHUNK, steps=12, copies=6).reshape(-1, CHUNK))


def test_no_chunk_repeats_the_noise_of_another_with_a_shift():
    signs = went_up(0.5, 3 * CHUNK, steps=3, copies=3).reshape(-1, CHUNK).double() * 2 - 1
    spectra = torch.fft.rfft(signs)
    first, second = torch.triu_indices(len(signs), len(signs), 1)
    assert_no_pattern(torch.fft.irfft(spectra[first] * spectra[second].conj()) / CHUNK, CHUNK)


@each_fraction
def test_each_element_is_unbiased_over_time(fraction):
    steps = 1024
    counts = went_up(fraction, 256, steps=steps).sum(0)
    assert_by_chance((counts - steps * fraction) / math.sqrt(steps * fraction * (1 - fraction)))


@pytest.mark.parametrize("grad", [0.3, 0.7, 1.3])
def test_no_correlation_between_the_tensors_of_a_parameter(grad):
    p = parameter(torch.ones(2**19), "cpu", FP16, grad=grad)
    opt = mpt.Adam([p], lr=grad / 4000, amsgrad=True, master="none", state_dtype=BF16)
    opt.step()
    tensors = [p, *(opt.state[p][key] for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"))]
    assert_uncorrelated(torch.stack([tensor == tensor.max() for tensor in tensors]))


@host_logic
def test_the_noise_neither_uses_nor_depends_on_torchs_generator(device):
    values, runs = torch.randn(1000), []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        runs.append(rounded(values, BF16, device, steps=2))
        assert torch.equal(torch.get_rng_state(), before)
    assert_equal(*runs)


@host_logic
def test_a_bf16_second_moment_decays_where_rounding_to_nearest_would_hold_it(device):
    p = parameter(torch.zeros(4096), device, BF16, grad=0.0)
    opt = mpt.AdamW([p], state_dtype=BF16)
    opt.step()
    opt.state[p]["exp_avg_sq"].fill_(1)
    for _ in range(1000):
        opt.step()
    moment = opt.state[p]["exp_avg_sq"].double()
    assert_by_chance((moment.mean() - 0.999**1000) / (moment.std() / math.sqrt(moment.numel())))
