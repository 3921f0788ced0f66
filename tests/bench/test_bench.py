"""The benchmark measures what it says, fairly. Nothing here asserts a time."""

import itertools
import json
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mpt.bench import (
    agreement,
    bandwidth,
    capacity,
    cases,
    footprint,
    memory,
    phases,
    recipes,
    report,
    startup,
    timing,
    toolkit,
    workloads,
)
from mpt.bench.results import Result
from mpt.bench.workloads import Problem, Workload
from mpt.cli import main
from mpt.engine.status import StepStatus
from mpt.reporting.errors import CheckFailed

pytestmark = pytest.mark.backends("cpu", "cuda")
SMALL = Workload("small", ((24, 16), (24,), (3, 2, 5)))


def grads_of(recipe):
    return [weight.grad for weight in recipe.weights]


def test_a_run_prints_tables_and_writes_every_sample(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bandwidth, "MIN_PARAMETERS", 0)
    path = tmp_path / "bench.json"
    call = (
        f"bench after-backward moving-grads kernels --recipe stock --workload 3x64 --repeats 3 --device {device} --json"
    )
    assert main([*call.split(), str(path)]) == 0
    output = capsys.readouterr().out
    for text in (
        "3x64, bf16: 192 parameters in 3 tensors",
        "share",
        "the data may stay in the",
        "copy" if device.type == "cuda" else "multiply",
    ):
        assert text in output

    document = json.loads(path.read_text())
    assert (document["format"], document["version"]) == ("mpt-bench", 1)
    assert document["environment"]["device"]["device"] == str(device)
    timed = {(r["case"], r["recipe"]): r for r in document["results"] if r["metric"] == "seconds"}
    expected = {(case, recipe) for case in cases.TIMED_CASES for recipe in ("mpt", "stock")}
    expected |= {(kernel, "mpt") for kernel in phases.KERNELS}
    assert set(timed) == expected | {("bandwidth", "copy" if device.type == "cuda" else "multiply")}
    assert all(len(result["samples"]) == 3 for result in timed.values())
    assert timed["step", "mpt"]["bytes_moved"] == 28 * 192
    assert [timed[kernel, "mpt"]["bytes_moved"] for kernel in phases.KERNELS] == [2 * 192, None, 26 * 192]
    assert {key for key, result in timed.items() if result["gated"]} == {key for key in timed if key[1] == "mpt"}
    assert timed["moving-grads", "mpt"]["reference"] == ["moving-grads", "stock"]
    assert timed["update", "mpt"]["reference"][0] == "bandwidth"
    assert timed["step", "stock"]["reference"] is None
    assert [timed[case, "mpt"]["launches"] for case in ("step", *phases.KERNELS)] == [3, 1, 1, 1]
    assert timed["step", "stock"]["launches"] > 3


def test_the_launch_count_leaves_out_the_occasional_copy_of_the_status(device, monkeypatch):
    if device.type == "cpu":  # which reads the status in place
        polls = itertools.count(1)

        def poll(status):
            return None if next(polls) % 8 else [counts.clone() for counts in status.counts.values()]

        monkeypatch.setattr(StepStatus, "_poll", poll)
    problem = Problem(SMALL, "bf16", device)
    trial = cases.trial("step", recipes.build("mpt", problem), cases.Gradients(problem))
    for _ in range(9):
        trial.prepare()
        trial.run()
        assert footprint.measure(trial, [], device).launches == 3


def test_functions_share_the_rounds_of_the_step_and_rows_show_their_peak(device, tmp_path, monkeypatch):
    rounds, interleave = [], timing.interleave
    monkeypatch.setattr(timing, "interleave", lambda trials, *rest: rounds.append(trials) or interleave(trials, *rest))
    monkeypatch.setattr(toolkit, "FUNCTIONS", {"clip_by_value": toolkit.FUNCTIONS["clip_by_value"]})
    path = tmp_path / "bench.json"
    call = f"bench step functions --recipe stock foreach --workload 2x65536 --repeats 1 --device {device} --json"
    assert main([*call.split(), str(path)]) == 0
    assert len(rounds) == 1
    rows = {(r["case"], r["recipe"]): r for r in json.loads(path.read_text())["results"]}
    assert rows["clip_by_value", "mpt"]["reference"] == ["clip_by_value", "torch"]
    peaks = {("step", "mpt"): 14, ("step", "stock"): 20, ("step", "foreach"): 24, ("clip_by_value", "torch"): 6}
    assert {key: rows[key]["peak_bytes"] / 2**17 for key in peaks} == pytest.approx(peaks, abs=0.2)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_only_the_update_kernel_writes_and_it_takes_a_true_step(device, dtype):
    problem = Problem(SMALL, dtype, device)
    gradients = cases.Gradients(problem)
    apart, whole = recipes.build("mpt", problem), recipes.build("mpt", problem)
    agreement.check([apart, whole], gradients)

    phases.trial("update", apart, gradients).once()
    cases.trial("step", whole, gradients).once()
    phases.trial("measure", apart, gradients).once()
    phases.trial("decide", apart, gradients).once()
    assert torch.equal(apart.master(0), whole.master(0))


def test_a_sweep_stops_where_the_memory_does_and_is_drawn(device, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    room = capacity.needed(Problem(workloads.find("16x4096"), "bf16", device), [recipes.RECIPES["mpt"], recipes.Stock])
    monkeypatch.setattr(capacity, "available", lambda _: room)
    path = tmp_path / "bench.svg"
    assert main(["bench", "sweep", "--recipe=stock", "--repeats=1", f"--device={device}", f"--plot={path}"]) == 0
    output = capsys.readouterr().out
    assert "65,536" in output
    assert "left out of 16x16384 in bf16" in output
    for text in ("Time for each parameter", "Time of a step", "stock"):
        assert text in path.read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--plot a.txt", "must end in"),
        ("--plot missing/a.png", "--plot missing/a.png: the directory"),
        ("--plot a.png", "needs matplotlib"),
        ("--recipe adamax", "invalid choice"),
    ],
)
def test_a_wrong_plot_or_recipe_is_refused_before_any_work(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["bench", *arguments.split()]) == 2
    output = capsys.readouterr()
    assert cause in output.err
    assert not output.out


@pytest.mark.parametrize("dtype", workloads.DTYPES)
def test_the_recipes_agree_and_every_step_clips_normal_numbers(device, dtype):
    problem = Problem(SMALL, dtype, device)
    gradients = cases.Gradients(problem)
    contenders = [recipes.build(name, problem) for name, kind in recipes.RECIPES.items() if dtype in kind.dtypes]
    agreement.check(contenders, gradients)
    for recipe in contenders:
        for case in [*cases.TIMED_CASES] * 2:
            trial = cases.trial(case, recipe, gradients)
            trial.prepare()
            norm = torch.cat([grad.flatten() for grad in grads_of(recipe)]).double().norm()
            assert 2 * workloads.MAX_GRAD_NORM < norm / (problem.loss_scale or 1) < 100
            before = recipe.master(0).clone()
            trial.run()
            assert not torch.equal(recipe.master(0), before)
        for state in recipe.optimizer.state.values():
            assert state["exp_avg_sq"].min() > torch.finfo(torch.float32).smallest_normal


@pytest.mark.parametrize(("case", "moves"), [("step", False), ("moving-grads", True)])
def test_gradients_move_only_in_the_case_that_says_so(device, case, moves):
    problem = Problem(SMALL, "bf16", device)
    recipe = recipes.build("stock", problem)
    trial = cases.trial(case, recipe, cases.Gradients(problem))
    trial.prepare()
    before = {grad.data_ptr() for grad in grads_of(recipe)}
    trial.prepare()
    after = {grad.data_ptr() for grad in grads_of(recipe)}
    assert before.isdisjoint(after) if moves else before == after


@pytest.mark.parametrize(
    ("fault", "what"),
    [
        (lambda optimizer: setattr(optimizer, "max_grad_norm", 1e6), "first moment"),
        (lambda optimizer: optimizer.param_groups[0].update(weight_decay=0.0), "master"),
    ],
    ids=["no clip", "no decay"],
)
def test_a_recipe_that_does_less_fails_the_run_with_status_1(monkeypatch, capsys, tmp_path, fault, what):
    class Faulty(recipes.RECIPES["mpt"]):
        def step(self):
            fault(self.optimizer)
            super().step()

    monkeypatch.setitem(recipes.RECIPES, "mpt", Faulty)
    path = tmp_path / "bench.json"
    assert main(["bench", "--workload", "2x64", "--json", str(path)]) == 1
    assert f"the {what} of tensor 0 differs" in capsys.readouterr().err
    assert not path.exists()


@pytest.mark.parametrize("error", [1e-3, -1e-3, float("inf"), float("nan")])
def test_the_last_element_of_a_large_tensor_is_compared(device, error):
    problem = Problem(workloads.find("1x300000"), "bf16", device)
    ours, stock = recipes.build("mpt", problem), recipes.build("stock", problem)
    agreement.check([ours, stock], cases.Gradients(problem))
    stock.master(0).view(-1)[-1] += error
    with pytest.raises(CheckFailed, match="the master of tensor 0 differs"):
        agreement.compare(ours, stock)


def test_trials_take_turns_and_each_is_prepared_and_evicted_before_it_runs(device, monkeypatch):
    log = []
    monkeypatch.setattr(timing, "evict", lambda _: log.append("-"))
    trials = {
        key: timing.Trial(lambda key=key: log.append(key), lambda key=key: log.append(key.upper())) for key in "ab"
    }
    samples = timing.interleave(trials, device, repeats=3, label="")
    assert "".join(log).endswith("a-Ab-B" + "b-Ba-A" + "a-Ab-B")
    assert [len(values) for values in samples.values()] == [3, 3]


def test_each_trial_follows_every_other(device, monkeypatch):
    log = []
    monkeypatch.setattr(timing, "evict", lambda _: None)
    trials = {key: timing.Trial(lambda: None, lambda key=key: log.append(key)) for key in "abcdef"}
    timing.interleave(trials, device, repeats=4, label="")
    assert set(itertools.pairwise(log)) >= set(itertools.permutations(trials, 2))


def test_the_table_derives_its_ratios_from_medians_and_gives_no_share_near_the_cache(monkeypatch):
    monkeypatch.setattr("mpt.bench.results.cache_bytes", lambda _: 10**6)
    problem = Problem(workloads.find("1000x1000"), "bf16", torch.device("cpu"))
    results = [
        Result.of(problem, "step", "mpt", "seconds", [0.001, 0.002, 0.003], 28_000_000),
        Result.of(problem, "step", "stock", "seconds", [0.005], 52_000_000),
        Result.of(problem, "moving-grads", "mpt", "seconds", [0.003], 28_000_000),
        Result.of(problem, "moving-grads", "stock", "seconds", [0.006], 52_000_000),
        Result.of(problem, "measure", "mpt", "seconds", [0.0001], 2_000_000),
        Result.of(problem, "bandwidth", "multiply", "seconds", [0.1], 2_100_000_000),
    ]
    lines = [" ".join(line.split()) for line in report.tables(results).splitlines()]
    assert "step mpt 2.000 50.0% 28.0 14.0 67% - - 1.00x 1.00x 2.00" in lines
    assert "moving-grads stock 6.000 - 52.0 8.7 41% - - 2.00x 1.20x 6.00" in lines
    assert "measure mpt 0.100 - 2.0 20.0 cache - - 1.00x 0.05x 0.10" in lines
    assert "choose a larger --workload: a call must move 4 MB" in report.notes(results, [])
    assert not report.notes(results[:2], [])
    assert replace(results[1], peak_bytes=3_000_000).may_stay_in_cache  # many passes over little


def test_resident_memory_is_14_bytes_against_20_with_no_large_temporary(device, tmp_path, capsys):
    path = tmp_path / "bench.json"
    assert main(["bench", "memory", "--workload", "2x524288", f"--device={device}", f"--json={path}"]) == 0
    assert "bytes/parameter" in capsys.readouterr().out
    results = json.loads(path.read_text())["results"]
    sizes = {(r["recipe"], r["metric"]): r["median"] / r["parameters"] for r in results}
    assert sizes["mpt", "resident_bytes"] == pytest.approx(14, abs=0.1)
    assert sizes["stock", "resident_bytes"] == pytest.approx(20, abs=0.1)
    assert sizes["mpt", "temporary_bytes"] < 0.1


@pytest.mark.parametrize("allocate", [torch.ones, lambda size: np.ones(size, np.float32)], ids=["torch", "numpy"])
def test_a_temporary_is_seen_whoever_allocates_it(allocate):
    with memory.track(torch.device("cpu")) as usage:
        allocate(2**20)
        allocate(2**20)
    assert usage.peak == pytest.approx(2**22, rel=0.01)
    assert usage.kept < 2**15


def replace_child_processes(monkeypatch, run):
    """For `startup` alone: Triton needs the real `subprocess.run` for its assembler."""
    monkeypatch.setattr(startup, "subprocess", SimpleNamespace(run=run))


def test_startup_shares_one_new_cache_between_its_processes(device, monkeypatch):
    caches = []

    def run_here(command, env, **_):
        caches.append(env["NUMBA_CACHE_DIR"])
        return subprocess.CompletedProcess(command, 0, json.dumps(startup.first_step(*command[3:])), "")

    monkeypatch.setenv("NUMBA_CACHE_DIR", "the user's")
    replace_child_processes(monkeypatch, run_here)
    results = startup.measure(Problem(workloads.find("2x64"), "bf16", device))
    assert len(set(caches)) == 1
    assert "the user's" not in caches
    assert "startup-cold  mpt" in report.tables(results)


def test_startup_passes_on_a_failure_of_its_process(device, monkeypatch):
    failed = subprocess.CompletedProcess([], 1, "", "the cause")
    replace_child_processes(monkeypatch, lambda *_, **__: failed)
    with pytest.raises(CheckFailed, match="the cause"):
        startup.measure(Problem(SMALL, "bf16", device))


@pytest.mark.slow
def test_startup_in_real_processes(device, capsys):
    assert main(["bench", "startup", "--workload", "2x64", "--device", str(device)]) == 0
    assert "startup-warm  stock" in capsys.readouterr().out
