"""Which recipes run, which together, and what is said of the rest."""

import json
import sys
import types
from importlib.machinery import ModuleSpec

import pytest
import torch

from mpt.bench import agreement, bandwidth, capacity, cases, compiled, peers, planning, recipes, workloads
from mpt.bench.workloads import Problem, Workload
from mpt.cli import main

pytestmark = pytest.mark.backends("cpu", "cuda")
SMALL = Workload("small", ((24, 16), (24,), ()))


@pytest.fixture
def bench(device, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(bandwidth, "BUFFER_BYTES", 4096)
    monkeypatch.setattr(cases, "_SETTLE_SECONDS", 0)

    def run(arguments):
        path = tmp_path / "bench.json"
        assert (
            main(["bench", *f"{arguments} --workload 2x64 --repeats 2 --device {device} --json".split(), str(path)])
            == 0
        )
        document = json.loads(path.read_text())
        rows = {(row["case"], row["recipe"]): row for row in document["results"]}
        assert len(rows) == len(document["results"])
        return rows, {entry["recipe"]: entry["reason"] for entry in document["left_out"]}, capsys.readouterr().out

    return run


def check_agreement(kind, problem):
    agreement.check([recipes.build("mpt", problem), kind(problem, problem.weights())], cases.Gradients(problem))


@pytest.mark.parametrize("dtype", workloads.DTYPES)
@pytest.mark.parametrize("name", [name for name in peers.PEERS if name != "compile"])
def test_a_peer_that_can_run_agrees(device, name, dtype):
    problem = Problem(SMALL, dtype, device)
    if reason := planning.plan(problem, ["step"], [name], float("inf")).left_out.get(name):
        pytest.skip(reason)
    check_agreement(peers.PEERS[name], problem)


@pytest.mark.parametrize("dtype", workloads.DTYPES)
def test_the_mathematics_given_to_the_compiler_agrees(device, dtype, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    check_agreement(compiled.Compiled, Problem(SMALL, dtype, device))


@pytest.mark.slow
def test_the_compiled_peer_runs(bench):
    rows, left_out, _ = bench("step --recipe compile")
    assert not left_out
    assert ("step", "compile") in rows


def test_compile_runs_only_on_request(device):
    problem = Problem(SMALL, "bf16", device)
    assert "--recipe all" in planning.plan(problem, ["step"], None, float("inf")).left_out["compile"]
    assert compiled.Compiled in planning.plan(problem, ["step"], ["all"], float("inf")).groups[0]


def test_missing_broken_and_wrong_peers_are_listed_with_the_reason(bench, monkeypatch):
    class NoDecay(recipes.Stock):
        name = "foreach"

        def make_optimizer(self):
            return torch.optim.AdamW(self.masters, weight_decay=0)

    hollow = types.ModuleType("deepspeed")
    hollow.__spec__ = ModuleSpec("deepspeed", None)
    monkeypatch.setitem(sys.modules, "deepspeed", hollow)
    monkeypatch.setitem(sys.modules, "apex", None)
    monkeypatch.setitem(peers.PEERS, "foreach", NoDecay)
    rows, left_out, output = bench("step --recipe apex deepspeed foreach")
    assert {recipe for case, recipe in rows if case == "step"} == {"mpt"}
    assert "ModuleNotFoundError" in left_out["deepspeed"]
    assert "disagree" in left_out["foreach"]
    assert "apex was left out: it is not installed." in output


def test_another_configuration_is_one_entry(bench, monkeypatch):
    variant = recipes.configured("full", {"bf16": 32}, master="fp32")
    monkeypatch.setitem(recipes.RECIPES, variant.name, variant)
    rows, _, output = bench("kernels --recipe mpt-full stock")
    assert (rows["step", "mpt-full"]["gated"], rows["step", "mpt-full"]["reference"]) == (True, ["step", "stock"])
    assert rows["update", "mpt-full"]["bytes_moved"] == 30 * 128
    assert "* mpt-full does less work in bf16: master='fp32'." in output
    assert bench("step --recipe mpt-full --dtype fp32")[1] == {"mpt-full": "it does not apply to fp32"}


def test_peers_that_do_not_fit_together_take_turns_beside_mpt(bench, device, monkeypatch):
    room = capacity.needed(Problem(workloads.find("2x64"), "bf16", device), [recipes.Mpt, peers.Foreach])
    monkeypatch.setattr(capacity, "available", lambda _: room)
    rows, _, output = bench("step --recipe stock foreach")
    assert rows["step", "stock"]["beside_mpt"] is None
    assert len(rows["step", "foreach"]["beside_mpt"]) == 2
    assert "for want of memory" in output

    monkeypatch.setattr(capacity, "available", lambda _: room - 1)
    assert "does not fit" in bench("step --recipe stock foreach")[1]["foreach"]


def test_a_workload_too_big_is_refused_before_any_work(monkeypatch, capsys):
    monkeypatch.setattr(capacity, "available", lambda _: 4 * 2**30)
    assert main(["bench", "--workload", "2x64", "gpt2-medium"]) == 2
    output = capsys.readouterr()
    assert "gpt2-medium in bf16 needs about" in output.err
    assert not output.out
