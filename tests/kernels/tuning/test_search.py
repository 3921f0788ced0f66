"""The search for a launch setting, and its cache."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import mpt
from mpt.engine import transfer
from tests.helpers import parameter

triton = pytest.importorskip("triton")

from mpt.kernels import clock as timer  # noqa: E402
from mpt.kernels.gpu import (  # noqa: E402
    passes,
    trials,
    tuning,
)
from mpt.kernels.gpu.passes import Walk  # noqa: E402
from mpt.kernels.tables import CHUNK, Row  # noqa: E402
from tests.kernels.tuning.common import (  # noqa: E402
    CUDA,
    GPU,
    IDLE,
    LARGE,
    MEDIUM,
    SGD,
    TOO_LARGE,
    first_step,
)


def last_setting(driver):
    launch = driver.launches[-1]
    return (launch.arguments[-2], launch.kernel.metadata.num_warps, launch.arguments[-1])


def test_the_fastest_candidate_is_used_and_remembered_for_other_models_of_its_size(driver, clock):
    first_step()
    assert clock.trials == len(SGD.candidates)
    assert last_setting(driver) == SGD.candidates[-1][:3] != SGD.candidates[0][:3]
    first_step(MEDIUM + 777)
    assert clock.trials == len(SGD.candidates)
    assert last_setting(driver) == SGD.candidates[-1][:3]


@pytest.mark.parametrize("change", ["size", "gpu", "triton"])
def test_another_size_class_gpu_or_triton_is_tuned_again(driver, clock, change, monkeypatch):
    first_step()
    if change == "gpu":
        driver.hardware = GPU._replace(name="Other GPU")
    elif change == "triton":
        monkeypatch.setattr(triton, "__version__", "99.0")
    first_step(LARGE if change == "size" else MEDIUM)
    assert clock.trials == 2 * len(SGD.candidates)


def test_trials_run_on_bounded_scratch_beyond_the_cache_and_never_on_the_model(driver, clock):
    driver.free_bytes = 12 * GPU.cache_bytes
    p = first_step(LARGE)
    rows = [launch.arguments[0][0] for launch in driver.launches if "update" in launch.kernel.name]
    ours = {p.data_ptr(), p.grad.data_ptr()}
    assert [bool(ours & set(row.tolist())) for row in rows] == [False] * (len(rows) - 1) + [True]
    assert all(2 * GPU.cache_bytes <= 8 * row[Row.NUMEL] <= driver.free_bytes / 4 for row in rows[:-1])


@pytest.mark.parametrize("reason", ["disabled", "small", "short of memory", "out of memory", "late"])
def test_defaults_are_used_and_not_saved(driver, clock, cache, reason, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    if reason == "disabled":
        monkeypatch.setenv("MPT_AUTOTUNE", "0")
    elif reason == "short of memory":
        driver.free_bytes = GPU.cache_bytes
    elif reason == "out of memory":
        monkeypatch.setattr(trials, "_scratch", out_of_memory)
    elif reason == "late":
        monkeypatch.setattr(tuning, "_BUDGET_SECONDS", -1.0)
    first_step(100 if reason == "small" else MEDIUM)
    assert (clock.trials, last_setting(driver), cache.exists()) == (0, SGD.candidates[0][:3], False)


def test_each_process_goes_on_where_the_last_one_stopped_and_times_the_default_again(driver, clock, monkeypatch):
    default, *others = SGD.candidates
    clock.fast = {others[1]: 0.8, others[4]: 0.7, others[6]: 0.9}
    monkeypatch.setattr(tuning, "_BUDGET_SECONDS", 2.5)
    monkeypatch.setattr(time, "monotonic", lambda: float(len(clock.tried)))
    # The GPU is not as fast in one process as in another, so only ratios find the best.
    for slowdown, new, best in ((1, others[:2], 1), (0.1, others[2:4], 1), (5, others[4:6], 4), (1, others[6:], 4)):
        clock.slowdown, clock.timed = slowdown, []
        first_step()
        assert (set(clock.timed), clock.tried[-1]) == ({default, *new}, others[best])
    clock.timed = []
    first_step()
    assert (clock.timed, clock.tried[-1]) == ([], others[4])


def test_a_host_that_spends_the_budget_on_the_default_still_finishes(driver, clock, monkeypatch):
    monkeypatch.setattr(tuning, "_BUDGET_SECONDS", 0.5)
    monkeypatch.setattr(time, "monotonic", lambda: float(len(clock.tried)))
    for _ in SGD.candidates:
        first_step()
    assert (clock.trials, clock.tried[-1]) == (2 * (len(SGD.candidates) - 1), SGD.candidates[-1])


def test_the_best_so_far_is_used_when_a_search_cannot_go_on(driver, clock):
    tuning._save(SGD, {SGD.candidates[2]: tuning.Score(1.5, trials.ROUNDS)}, tuning._path(SGD, "medium", GPU))
    driver.free_bytes = 0
    first_step()
    assert clock.tried == [SGD.candidates[2]]


@pytest.mark.parametrize(("failing", "fast", "chosen"), [(7, 7, 0), (3, 7, 7), (0, 7, 7), (0, 0, 1)])
def test_a_candidate_that_cannot_run_is_dropped_for_good(driver, clock, failing, fast, chosen):
    clock.failing, clock.fast = {SGD.candidates[failing]: TOO_LARGE}, {SGD.candidates[fast]: 0.5}
    for _ in range(2):
        first_step()
        assert (clock.trials, clock.tried[-1]) == (len(SGD.candidates) - 1, SGD.candidates[chosen])


@pytest.mark.parametrize(
    "error",
    [triton.runtime.errors.PTXASError("killed"), RuntimeError("Triton Error"), torch.OutOfMemoryError()],
    ids=lambda error: type(error).__name__,
)
def test_a_candidate_with_a_passing_fault_is_tried_again_by_the_next_process(driver, clock, error):
    default, fastest = SGD.candidates[0], SGD.candidates[-1]
    clock.failing = {fastest: error}
    first_step()
    assert clock.tried[-1] == default
    clock.failing, clock.timed = {}, []
    first_step()
    assert (set(clock.timed), clock.tried[-1]) == ({default, fastest}, fastest)


def test_scores_are_not_saved_while_the_default_has_a_passing_fault(driver, clock, cache):
    """Against the slow setting that stood in for it, one that is no faster than the default wins."""
    default, slow, *others = SGD.candidates
    clock.failing, clock.fast = {default: RuntimeError("Triton Error")}, {slow: 2.0}
    first_step()
    assert (clock.tried[-1], cache.exists()) == (others[0], False)
    clock.failing = {}
    first_step()
    assert clock.tried[-1] == default


def test_if_no_candidate_can_run_the_step_shows_why(driver, clock, cache):
    clock.failing = dict.fromkeys(SGD.candidates, RuntimeError("no C compiler"))
    with pytest.raises(RuntimeError, match="no C compiler"):
        first_step()
    assert not cache.exists()


@pytest.mark.parametrize(
    ("gain", "noise", "chosen", "least"),
    [(1.0, 0.02, 0, 0.97), (1.0, 0.2, 0, 0.97), (1.005, 0.0, 0, 1.0), (1.02, 0.003, 5, 0.9), (1.1, 0.02, 5, 0.9)],
)
def test_a_candidate_must_win_by_more_than_the_noise(driver, clock, monkeypatch, gain, noise, chosen, least):
    """Taking the best median would leave the default in seven of eight searches among equals."""

    def noisy(*arguments, **options):
        hiccup = 3 if noise and generator.random() < 0.02 else 1
        drift = 1 + len(clock.timed) // len(SGD.candidates) % 5  # the same for a whole round
        return clock.seconds(*arguments, **options) * generator.lognormvariate(0, noise) * hiccup * drift

    generator, clock.fast, clock.real_bind = random.Random(0), {SGD.candidates[5]: 1 / gain}, lambda *_: IDLE
    monkeypatch.setattr(timer, "seconds", noisy)
    monkeypatch.setattr(tuning, "_save", lambda *_: None)
    choices = [tuning._search(SGD, "medium", GPU, torch.device("cpu"), math.inf, {}).best for _ in range(300)]
    assert choices.count(SGD.candidates[chosen]) >= least * len(choices)


@pytest.fixture
def cuda_calls(cuda_clock, monkeypatch):
    """Stands in for an MI300X in `torch.cuda`, and logs what is asked of it. Its tensors take no memory."""

    def zeros(size, *, dtype, device):
        return SimpleNamespace(sum=lambda: log.append(f"read {size * dtype.itemsize >> 20} MiB"))

    log, card = cuda_clock, SimpleNamespace(name="MI300X", multi_processor_count=304, L2_cache_size=4 << 20)
    card.gcnArchName = "gfx942:sramecc+:xnack-"
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch, "zeros", zeros)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 36, 1 << 37))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: log.append("empty_cache"))
    monkeypatch.setattr(trials, "_scratch", lambda job, chunks, device: (log.append(chunks), None))
    monkeypatch.setattr(Walk, "bind", lambda walk, setting: IDLE._replace(run=lambda: log.append(setting)))
    return log


def test_on_a_gpu_candidates_take_turns_after_a_read_and_a_head_start(cuda_calls):
    a, b = SGD.candidates[:2]
    speeds, _ = trials.run(SGD, (a, b), GPU, 8 * 1000 * CHUNK, CUDA, math.inf)
    before = ["read 512 MiB", "cuda:0", "idle", "head start", "record"]
    samples = [[*before, each, "record", "wait"] for each in (a, b, b, a)]
    two_rounds = [call for sample in samples for call in sample]
    assert cuda_calls == [1000, a, b, *two_rounds * 9, "empty_cache"]
    assert speeds[a] == speeds[b] == [pytest.approx(12 * 1000 * CHUNK / 4e6)] * 16


@pytest.mark.parametrize(
    ("architecture", "l2", "size", "free", "scratch", "eviction"),  # in MiB
    [
        ("gfx942:sramecc+:xnack-", 4, "medium", 65536, 1024, 512),
        ("gfx942:sramecc+:xnack-", 4, "large", 65536, 1024, 512),
        ("gfx942:sramecc+:xnack-", 4, "large", 2560, 512, 512),
        ("gfx942:sramecc+:xnack-", 4, "large", 2556, None, None),
        ("gfx1100", 6, "medium", 65536, 384, 256),
        ("gfx90a:sramecc+:xnack-", 8, "large", 65536, 128, 256),
        (None, 50, "large", 65536, 800, 256),
    ],
)
def test_buffers_are_sized_by_the_last_cache_level_and_the_free_memory(
    cuda_calls, monkeypatch, architecture, l2, size, free, scratch, eviction
):
    card = torch.cuda.get_device_properties(CUDA)
    card.gcnArchName, card.L2_cache_size = architecture, l2 << 20
    monkeypatch.setattr(torch.version, "hip", architecture and "7.0")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free << 20, 1 << 37))
    tuning._search(SGD, size, passes._gpu.__wrapped__(CUDA), CUDA, math.inf, {})
    if scratch:
        assert 8 * CHUNK * cuda_calls[0] == scratch << 20
        assert f"read {eviction} MiB" in cuda_calls
    else:
        assert not cuda_calls


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[[[1024, 4, fal",
        b"\xff\xfe\xfd",
        b"[1]",
        b'{"block": 1024, "warps": 4, "streams": false, "per_multiprocessor": 0}',
        b"[[[3, 99, false, 0], 9.0, 16]]",
        b"[[[1024, 4, true, 0], null, 16]]",
        b"[[[1024, 4, true, 0], 9.0, Infinity]]",
    ],
)
def test_a_corrupt_cache_is_replaced(driver, clock, cache, content):
    first_step()
    (path,) = cache.iterdir()
    intact = path.read_bytes()
    path.write_bytes(content)
    first_step()
    assert (clock.trials, path.read_bytes()) == (2 * len(SGD.candidates), intact)


def test_a_cache_that_cannot_be_written_costs_only_time(driver, clock, cache):
    cache.touch()  # a file in the folder's place stops root too
    first_step()
    assert last_setting(driver) == SGD.candidates[-1][:3]


def test_readers_never_see_half_of_a_concurrent_write(cache):
    path = cache / "entry.json"

    def write_then_read(k):
        tuning._save(SGD, {SGD.candidates[k % len(SGD.candidates)]: tuning.Score(1.0, k)}, path)
        return tuning._load_scores(SGD, path)

    with ThreadPoolExecutor(4) as pool:
        assert all(list(pool.map(write_then_read, range(200))))
    assert list(cache.iterdir()) == [path]


def test_a_slower_process_does_not_undo_the_progress_of_another(cache):
    complete = dict.fromkeys(SGD.candidates, tuning.Score(1.0, 8))
    for scores in (complete, dict(list(complete.items())[:2])):
        tuning._save(SGD, scores, cache / "entry.json")
    assert tuning._load_scores(SGD, cache / "entry.json") == complete


def test_tuning_during_capture_is_an_error(driver, clock, monkeypatch):
    p = parameter(torch.ones(MEDIUM), "cpu", grad=1.0)
    opt = mpt.SGD([p], skip_nonfinite=False)
    opt.step()
    opt.max_grad_norm = 1.0
    monkeypatch.setattr(transfer, "is_capturing", lambda device: True)
    with pytest.raises(RuntimeError, match=r"cannot tune.*eagerly first"):
        opt.step()
