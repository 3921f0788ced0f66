"""The benchmark measures what it says, fairly. Nothing here asserts a time."""

import json
import subprocess

import numpy as np
import pytest
import torch

from mpt.bench import agreement, cases, memory, recipes, report, speed, startup, timing, workloads
from mpt.bench.errors import CheckFailed
from mpt.bench.results import Result
from mpt.bench.workloads import Problem, Workload
from mpt.cli import main

pytestmark = pytest.mark.backends("cpu", "cuda")
SMALL = Workload("small", ((24, 16), (24,), (3, 2, 5)))


def grads_of(recipe):
    return [weight.grad for weight in recipe.weights]


def test_gpt2_small_has_the_size_of_the_real_model():
    workload = workloads.find("gpt2-small")
    assert (len(workload.shapes), workload.parameters) == (148, 124_439_808)


def test_a_run_prints_tables_and_writes_every_sample(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(speed, "BANDWIDTH_BUFFER_BYTES", 4096)
    monkeypatch.setattr(speed, "BANDWIDTH_MIN_PARAMETERS", 0)
    path = tmp_path / "bench.json"
    call = f"bench after-backward moving-grads --workload 3x64 --repeats 3 --device {device} --json"
    assert main([*call.split(), str(path)]) == 0
    output = capsys.readouterr().out
    for text in (
        "3x64, bf16: 192 parameters in 3 tensors",
        "vs floor",
        "copy" if device.type == "cuda" else "multiply",
    ):
        assert text in output

    document = json.loads(path.read_text())
    assert (document["format"], document["version"]) == ("mpt-bench", 1)
    assert document["environment"]["device"]["device"] == str(device)
    timed = {(r["case"], r["recipe"]): r for r in document["results"] if r["metric"] == "seconds"}
    expected = {(case, recipe) for case in cases.TIMED_CASES for recipe in recipes.RECIPES}
    assert set(timed) == expected | {("bandwidth", "copy" if device.type == "cuda" else "multiply")}
    assert all(len(result["samples"]) == 3 for result in timed.values())
    assert timed["step", "mpt"]["bytes_moved"] == 28 * 192


@pytest.mark.parametrize("dtype", workloads.DTYPES)
def test_the_recipes_agree_and_every_step_clips_normal_numbers(device, dtype):
    problem = Problem(SMALL, dtype, device)
    gradients = cases.Gradients(problem)
    contenders = [recipes.build(name, problem) for name in recipes.RECIPES]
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
    class Faulty(recipes.Mpt):
        def step(self):
            fault(self.optimizer)
            super().step()

    monkeypatch.setitem(recipes.RECIPES, "mpt", Faulty)
    path = tmp_path / "bench.json"
    assert main(["bench", "--workload", "2x64", "--json", str(path)]) == 1
    assert f"the {what} of tensor 0 differs" in capsys.readouterr().err
    assert not path.exists()


def test_trials_take_turns_and_each_is_prepared_directly_before_it_runs(device):
    log = []
    trials = {
        key: timing.Trial(lambda key=key: log.append(key), lambda key=key: log.append(key.upper())) for key in "ab"
    }
    samples = timing.interleave(trials, device, repeats=3, label="")
    assert "".join(log).endswith("aAbB" + "bBaA" + "aAbB")
    assert [len(values) for values in samples.values()] == [3, 3]


def test_the_table_derives_its_ratios_from_medians():
    problem = Problem(workloads.find("1000x1000"), "bf16", torch.device("cpu"))
    results = [
        Result.of(problem, "step", "mpt", "seconds", [0.001, 0.002, 0.003], 28_000_000),
        Result.of(problem, "step", "stock", "seconds", [0.005], 52_000_000),
        Result.of(problem, "moving-grads", "mpt", "seconds", [0.003], 28_000_000),
        Result.of(problem, "moving-grads", "stock", "seconds", [0.006], 52_000_000),
        Result.of(problem, "bandwidth", "multiply", "seconds", [0.1], 2_100_000_000),
    ]
    lines = [" ".join(line.split()) for line in report.tables(results).splitlines()]
    assert "step mpt 2.000 50.0% 14.0 2.00 2.50x 1.00x 1.50x" in lines
    assert "moving-grads mpt 3.000 - 9.3 3.00 2.00x 1.50x 2.25x" in lines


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


def test_startup_shares_one_new_cache_between_its_processes(device, monkeypatch):
    caches = []

    def run_here(command, env, **_):
        caches.append(env["NUMBA_CACHE_DIR"])
        return subprocess.CompletedProcess(command, 0, json.dumps(startup.first_step(*command[3:])), "")

    monkeypatch.setenv("NUMBA_CACHE_DIR", "the user's")
    monkeypatch.setattr(startup.subprocess, "run", run_here)
    results = startup.measure(Problem(workloads.find("2x64"), "bf16", device))
    assert len(set(caches)) == 1
    assert "the user's" not in caches
    assert "startup-cold  mpt" in report.tables(results)


def test_startup_passes_on_a_failure_of_its_process(device, monkeypatch):
    failed = subprocess.CompletedProcess([], 1, "", "the cause")
    monkeypatch.setattr(startup.subprocess, "run", lambda *_, **__: failed)
    with pytest.raises(CheckFailed, match="the cause"):
        startup.measure(Problem(SMALL, "bf16", device))


@pytest.mark.slow
def test_startup_in_real_processes(device, capsys):
    assert main(["bench", "startup", "--workload", "2x64", "--device", str(device)]) == 0
    assert "startup-warm  stock" in capsys.readouterr().out
