"""Autotuning, with Triton's real autotuner and a stand-in driver whose clock the tests control."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mpt
from mpt import cli
from mpt.engine import transfer
from tests import scenario
from tests.helpers import BF16, assert_equal, parameter

triton = pytest.importorskip("triton")

from mpt.bench import standin  # noqa: E402
from mpt.kernels import layout, rules  # noqa: E402
from mpt.kernels.gpu import jit, measure_pass, trials, tuning, update_pass  # noqa: E402
from mpt.kernels.gpu.passes import Hardware, Pass, Setting  # noqa: E402

GPU = Hardware("Toy GPU", multiprocessors=1, l2_bytes=1 << 16)
SGD = update_pass(layout.Variant(rules.SGD, layout.FP32, layout.FP32))
UNITS = measure_pass(layout.Gauge(layout.BF16, layout.UNITS, reference=layout.BF16))
SHRINK = update_pass(layout.Variant(rules.SHRINK, layout.BF16, layout.BF16, units=True))
MEDIUM, LARGE = 10_000, 200_000  # elements, for the update above on that GPU


class Clock:
    """Runs each trial once, and finds `fastest` twice as fast as the other candidates."""

    def __init__(self, driver, monkeypatch):
        self.trials, self.fastest = 0, len(SGD.candidates) - 1
        monkeypatch.setattr(driver, "hardware", GPU)
        monkeypatch.setattr(driver, "free_bytes", 1 << 30)
        monkeypatch.setattr(driver, "get_benchmarker", lambda: self.time, raising=False)

    def time(self, call, warmup, rep, quantiles):
        call()
        self.trials += 1
        return [0.5 if (self.trials - 1) % len(SGD.candidates) == self.fastest else 1.0] * len(quantiles)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("MPT_AUTOTUNE", "1")
    monkeypatch.setattr(tuning, "_chosen", {})
    monkeypatch.setattr(tuning, "_BUDGET_SECONDS", 1e6)
    return tmp_path / "mpt"


@pytest.fixture
def driver():
    with standin.standing_in(recording := standin.StandInDriver()):
        yield recording


@pytest.fixture
def clock(driver, monkeypatch):
    return Clock(driver, monkeypatch)


def first_step(size=MEDIUM):
    """As in a new process: only the disk remembers. Returns the parameter."""
    tuning._chosen.clear()
    p = parameter(torch.ones(size), "cpu", grad=1.0)
    mpt.SGD([p], lr=0.25, skip_nonfinite=False).step()
    return p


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


def test_trials_run_on_bounded_scratch_beyond_the_l2_and_never_on_the_model(driver, clock):
    driver.free_bytes = 12 * GPU.l2_bytes
    p = first_step(LARGE)
    rows = [launch.arguments[0][0] for launch in driver.launches if "update" in launch.kernel.name]
    ours = {p.data_ptr(), p.grad.data_ptr()}
    assert [bool(ours & set(row.tolist())) for row in rows] == [False] * (len(rows) - 1) + [True]
    assert all(2 * GPU.l2_bytes <= 8 * row[layout.NUMEL] <= driver.free_bytes / 4 for row in rows[:-1])


@pytest.mark.parametrize("reason", ["disabled", "small", "short of memory", "out of memory", "late"])
def test_defaults_are_used_and_not_saved(driver, clock, cache, reason, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    if reason == "disabled":
        monkeypatch.setenv("MPT_AUTOTUNE", "0")
    elif reason == "short of memory":
        driver.free_bytes = GPU.l2_bytes
    elif reason == "out of memory":
        monkeypatch.setattr(trials, "_scratch", out_of_memory)
    elif reason == "late":
        monkeypatch.setattr(tuning, "_BUDGET_SECONDS", -1.0)
    first_step(100 if reason == "small" else MEDIUM)
    assert (clock.trials, last_setting(driver), cache.exists()) == (0, SGD.candidates[0][:3], False)


def test_a_search_that_runs_out_of_time_keeps_the_best_so_far_and_is_not_saved(driver, clock, cache, monkeypatch):
    clock.fastest = 2
    monkeypatch.setattr(tuning, "_BUDGET_SECONDS", 2.5)
    monkeypatch.setattr(time, "monotonic", lambda: float(clock.trials))
    first_step()
    assert (clock.trials, last_setting(driver), cache.exists()) == (3, SGD.candidates[2][:3], False)


@pytest.mark.parametrize(
    "content", [b"", b'{"block": 10', b"\xff\xfe\xfd", b"[1]", b'{"block": 3, "warps": 99, "streams": 0}']
)
def test_a_corrupt_cache_is_replaced(driver, clock, cache, content):
    first_step()
    (path,) = cache.iterdir()
    path.write_bytes(content)
    first_step()
    assert clock.trials == 2 * len(SGD.candidates)
    assert json.loads(path.read_text()) == SGD.candidates[-1]._asdict()


def test_a_cache_that_cannot_be_written_costs_only_time(driver, clock, cache):
    cache.touch()  # a file in the folder's place stops root too
    first_step()
    assert last_setting(driver) == SGD.candidates[-1][:3]


def test_readers_never_see_half_of_a_concurrent_write(cache):
    path = cache / "entry.json"

    def write_then_read(k):
        tuning._save(SGD.candidates[k % len(SGD.candidates)], path)
        return tuning._recall(SGD, path)

    with ThreadPoolExecutor(4) as pool:
        assert None not in list(pool.map(write_then_read, range(200)))
    assert list(cache.iterdir()) == [path]


def test_tuning_during_capture_is_an_error(driver, clock, monkeypatch):
    p = parameter(torch.ones(MEDIUM), "cpu", grad=1.0)
    opt = mpt.SGD([p], skip_nonfinite=False)
    opt.step()
    opt.max_grad_norm = 1.0
    monkeypatch.setattr(transfer, "is_capturing", lambda device: True)
    with pytest.raises(RuntimeError, match=r"cannot tune.*eagerly first"):
        opt.step()


def test_mpt_tune_fills_the_cache_and_prints_speeds(driver, clock, capsys):
    assert cli.main(["tune", "--optimizer", "sgd", "--dtype", "fp32"]) == 0
    printed, trials_run = capsys.readouterr().out, clock.trials
    assert trials_run == 2 * (len(SGD.candidates) + len(measure_pass(layout.Gauge(layout.FP32)).candidates))
    assert printed.count("chosen") == printed.count("GB/s") == 4
    assert f"{12 * 4 * GPU.l2_bytes / 8 / 0.5e6:.1f}  chosen" in printed  # 12 bytes moved for 8 of scratch
    for size in (2 * MEDIUM, 2 * LARGE):
        tuning._chosen.clear()
        mpt.SGD([parameter(torch.ones(size), "cpu", grad=1.0)]).step()
    assert clock.trials == trials_run


def test_mpt_tune_covers_the_clips(monkeypatch, driver, clock):
    def search(job, size, *_):
        tuned.add(job.kernel.name)
        return tuning.Search(job.kernel.name, size, {}, job.candidates[0], "somewhere")

    tuned = set()
    monkeypatch.setattr(tuning, "_search", search)
    monkeypatch.setattr(jit.Kernel, "compiled", lambda *_: None)
    monkeypatch.setattr(jit.Kernel, "launch", lambda *_, **__: None)
    assert cli.main(["tune", "--optimizer", "sgd", "--dtype", "fp32", "--clips"]) == 0
    measures = ("fp32", "fp32_clamped", "units_fp32", "units_fp32_fp32", "units_fp32_fp32_clamped")
    kinds = {
        "sgd": ("", "_clamped", "_units", "_units_clamped"),
        "copy": ("_units",),
        "shrink": ("_clamped", "_units"),
        "scaled_copy": ("",),
        "rescale": ("",),
    }
    updates = (f"{rule}_fp32_fp32_plain{kind}" for rule in kinds for kind in kinds[rule])
    assert tuned == {f"measure_{name}" for name in measures} | {f"update_{name}" for name in updates}


def test_mpt_tune_without_a_gpu_says_so(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["tune"]) == 2
    assert "no GPU" in capsys.readouterr().err


@pytest.mark.backends("emulator")
def test_the_first_step_with_tuning_is_exactly_one_update(emulator, monkeypatch):
    clock = Clock(emulator, monkeypatch)
    before = torch.get_rng_state()
    p = first_step()
    assert clock.trials == len(SGD.candidates)
    assert_equal(p, 0.75)
    assert_equal(p.grad, 1.0)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.backends("emulator", "cuda")
def test_every_candidate_gives_the_same_bits(device, backend, request, monkeypatch):
    if backend == "emulator":
        monkeypatch.setattr(request.getfixturevalue("emulator"), "hardware", GPU)
    # With more chunks than some settings have programs, so that those loop.
    sizes = (5, 8192, 8192 + 3000, *[3] * (14 if backend == "emulator" else 2000))
    digests = set()
    for k in range(max(len(SGD.candidates), len(measure_pass(layout.Gauge(layout.BF16)).candidates))):
        monkeypatch.setattr(tuning, "_chosen", {})
        monkeypatch.setattr(tuning, "_choose", lambda job, *_, k=k: job.candidates[k % len(job.candidates)])
        digests.add(scenario.train(device, sizes, [(mpt.AdamW, BF16, {"state_dtype": BF16})], measure=True))
        assert set(tuning._chosen.values()) >= {SGD.candidates[k % len(SGD.candidates)]}
    assert len(digests) == 1


@pytest.mark.backends("emulator")
@pytest.mark.parametrize("job", [UNITS, SHRINK], ids=["units", "shrink"])
def test_the_trials_of_a_unit_wise_clip_stay_within_their_scratch_and_do_its_work(emulator, monkeypatch, job):
    Clock(emulator, monkeypatch)
    table, streams = trials._scratch(job, 2, torch.device("cpu"))
    monkeypatch.setattr(trials, "_scratch", lambda *_: (table, streams))
    speeds = trials._time(job._replace(candidates=job.candidates[:2]), 2, torch.device("cpu"), float("inf"))
    assert tuple(speeds) == job.candidates[:2]
    if job is UNITS:
        assert_equal(table.factors[:-1], 0.25)
    else:
        assert (streams[1] < 1).all()


@pytest.mark.backends("emulator", "cuda")
def test_units_have_the_same_bits_for_every_candidate_and_alignment(device, backend, request, monkeypatch):
    if backend == "emulator":
        monkeypatch.setattr(request.getfixturevalue("emulator"), "hardware", GPU)
    shapes = ((9, 8), (5, 68), (5, 147), (3, 600), (2, 2500), (1, 8200))  # every tile shape, and a unit in pieces
    launch, found = Pass.launch, []

    def shifted(seed, by):
        tensors = [scenario.values(rows * length, seed, BF16, device) for rows, length in shapes]
        return [torch.cat([t[:by], t])[by:].view(shape) for t, shape in zip(tensors, shapes, strict=True)]

    def measure_only(job, table, span, _):
        if job.kernel.name == UNITS.kernel.name:
            launch(job, table, span, setting)
            sums = (table.partials[:, layout.RAW], table.pieces, table.factors[:-2])
            found.append(b"".join(each.cpu().numpy().tobytes() for each in sums))

    monkeypatch.setenv("MPT_AUTOTUNE", "0")
    monkeypatch.setattr(Pass, "launch", measure_only)
    default = UNITS.candidates[0]
    runs = [
        *((each, 0, 0) for each in UNITS.candidates),
        (default, 1, 0),
        (default, 0, 1),
        (Setting(1024, 4, False), 0, 0),
    ]
    for setting, grad_shift, weight_shift in runs:  # noqa: B007
        mpt.clip_adaptive_(shifted(1, grad_shift), shifted(2, weight_shift))
    assert (len(found), len(set(found))) == (len(runs), 1)
