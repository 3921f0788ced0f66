"""`mpt tune`."""

import pytest
import torch

import mpt
from mpt import cli
from mpt.audit.survey import kernels_of
from tests.helpers import BF16, parameter

pytest.importorskip("triton")

from mpt.kernels.gpu import (
    jit,
    measure_pass,
    tuning,
)
from mpt.kernels.specs import Dtype, NormSpec
from tests.kernels.tuning.common import GPU, IDLE, LARGE, MEDIUM, RECIPES, SGD, TOO_LARGE


def test_mpt_tune_fills_the_cache_and_prints_speeds(driver, clock, capsys):
    assert cli.main(["tune", "--optimizer", "sgd", "--dtype", "fp32"]) == 0
    printed, trials_run = capsys.readouterr().out, clock.trials
    assert trials_run == 2 * (len(SGD.candidates) + len(measure_pass(NormSpec(Dtype.FP32)).candidates))
    assert printed.count("chosen") == printed.count("GB/s") == 4
    assert f"{12 * 4 * GPU.cache_bytes / 8 / 0.5e6:.1f}  chosen" in printed  # 12 bytes moved for 8 of scratch
    for size in (2 * MEDIUM, 2 * LARGE):
        tuning._chosen.clear()
        mpt.SGD([parameter(torch.ones(size), "cpu", grad=1.0)]).step()
    assert clock.trials == trials_run


def test_mpt_tune_shows_what_was_dropped_and_why(driver, clock, capsys):
    clock.failing = {SGD.candidates[1]: TOO_LARGE, SGD.candidates[2]: RuntimeError("ptxas was killed")}
    assert cli.main(["tune", "--optimizer", "sgd", "--dtype", "fp32"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for setting, text in (
        (SGD.candidates[1], f"cannot run on this GPU: OutOfResources: {TOO_LARGE}"),
        (SGD.candidates[2], "will be tried again: RuntimeError: ptxas was killed"),
    ):
        assert {tuple(map(int, line.split()[:2])) for line in lines if line.endswith(text)} == {setting[:2]}


def test_mpt_tune_covers_the_clips(monkeypatch, driver, clock):
    def search(job, size, *_):
        tuned.add(job.kernel.name)
        return tuning.Search(job.kernel.name, size, {}, job.candidates[0], "somewhere", {})

    tuned = set()
    monkeypatch.setattr(tuning, "_search", search)
    monkeypatch.setattr(jit.Kernel, "bind", lambda *_, **__: IDLE)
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


@pytest.mark.thorough
def test_mpt_tune_times_the_reductions_too_and_a_step_then_times_nothing(driver, clock, capsys):
    assert cli.main(["tune", "--optimizer", "lamb", "rmsprop", "--dtype", "fp32"]) == 0
    printed, trials_run = capsys.readouterr().out, clock.trials
    for kernel in ("reduce_0_lamb", "update_lamb", "update_rmsprop"):
        assert printed.count(f"\n{kernel}_fp32_fp32_plain, ") == 2
    for kind in (mpt.Lamb, mpt.RMSprop):
        tuning._chosen.clear()
        kind([parameter(torch.ones(2 * LARGE), "cpu", grad=1.0)]).step()
    assert clock.trials == trials_run


def test_mpt_tune_covers_muon_averages_and_the_master_optimizer(monkeypatch, driver, clock):
    def search(job, size, *_):
        tuned.add(job.kernel.name)
        return tuning.Search(job.kernel.name, size, {}, job.candidates[0], "somewhere", {})

    def bind(kernel, *_, **__):
        return IDLE._replace(name=kernel.name)

    tuned = set()
    monkeypatch.setattr(tuning, "_search", search)
    monkeypatch.setattr(jit.Kernel, "bind", bind)
    assert cli.main(["tune", "--optimizer", "adam", "muon", "master-optimizer", "--dtype", "bf16", "--ema"]) == 0
    monkeypatch.setenv("MPT_AUTOTUNE", "0")
    steps = [make([parameter(torch.ones(2, 3), "cpu", BF16, grad=1.0)]).step for make in RECIPES.values()]
    assert tuned == {call.name for step in steps for call in kernels_of(step) if call.walk}


@pytest.mark.parametrize(
    ("name", "kind"),
    [("adafactor", mpt.Adafactor), ("schedule-free", mpt.AdamWScheduleFree), ("prodigy", mpt.Prodigy)],
)
def test_mpt_tune_covers_a_model_of_matrices_and_vectors(monkeypatch, driver, clock, name, kind):
    def search(job, size, *_):
        tuned.add(job.kernel)
        return tuning.Search(job.kernel.name, size, {}, job.candidates[0], "somewhere", {})

    tuned = set()
    monkeypatch.setattr(tuning, "_search", search)
    monkeypatch.setattr(jit.Kernel, "bind", lambda *_, **__: IDLE)
    assert cli.main(["tune", "--optimizer", name, "--dtype", "bf16"]) == 0
    by_command = set(tuned)
    with tuning.searching_afresh():
        tuned.clear()
        kind([parameter(torch.ones(shape), "cpu", BF16, grad=1.0) for shape in ((48, 64), (48,))]).step()
    assert by_command == tuned != set()


def test_mpt_tune_without_a_gpu_says_so(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(["tune"]) == 2
    assert "no GPU" in capsys.readouterr().err
