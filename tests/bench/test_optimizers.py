"""`mpt bench --optimizer`: each built-in beside its own stock recipe."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mpt.bench import agreement, cases, memory, phases, planning, recipes, workloads
from mpt.bench.optimizers import OPTIMIZERS
from mpt.bench.workloads import Problem, Workload
from mpt.cli import main
from mpt.gate.bench_json import parse
from mpt.kernels.backends import backend_for
from mpt.reporting.errors import CheckFailed

pytestmark = pytest.mark.backends("cpu", "cuda")
SMALL = Workload("small", ((24, 16), (24,), (3, 2, 5)))
OTHERS = [name for name in OPTIMIZERS if name != "adamw"]
# Each of their modes takes seconds to compile, so most tests use only the default one.
COSTLY = ["adafactor", "schedule-free", "prodigy", "muon"]


def problem_for(optimizer, device, dtype="bf16"):
    if package := OPTIMIZERS[optimizer].stock_package:
        pytest.importorskip(package)
    return Problem(SMALL, dtype, device, optimizer)


def bench(device, path, arguments):
    assert main(f"bench {arguments} --workload 2x64 --repeats 2 --device {device} --json {path}".split()) == 0
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [*((name, "bf16") for name in OTHERS if name not in COSTLY), ("lamb", "fp16"), ("sgd", "fp16"), ("lamb", "fp32")],
)
def test_all_recipes_agree_and_mpts_bytes_are_those_of_its_kernels(device, optimizer, dtype, monkeypatch):
    problem, backend, moved = problem_for(optimizer, device, dtype), backend_for(device), {}

    def note(stage):
        prepare = getattr(backend, stage)
        monkeypatch.setattr(
            backend, stage, lambda t, spec, *rest: moved.update({stage: spec.bytes_moved}) or prepare(t, spec, *rest)
        )

    for stage in ("measure", "reduce", "update"):
        note(stage)
    gradients, contenders = cases.Gradients(problem), []
    for kind in planning.plan(problem, ["step"], None, float("inf")).groups[0]:
        moved.clear()
        contenders.append(recipe := kind(problem, problem.weights()))
        agreement.advance(recipe, gradients)
        agreement.compare(contenders[0], recipe)
        if isinstance(recipe, recipes.Mpt):
            counted = {kernel: row.bytes_moved for (kernel, _), row in phases.rows(recipe, gradients).items()}
            assert counted == {"decide": None} | {stage: each * SMALL.parameters for stage, each in moved.items()}
    assert [recipe.name for recipe in contenders[:2]] == ["mpt", "stock"]


@pytest.mark.parametrize(
    ("dtype", "chosen"),
    [
        ("bf16", ["stock", "foreach"]),
        *(pytest.param(dtype, None, marks=pytest.mark.slow) for dtype in workloads.DTYPES),
    ],
)
@pytest.mark.parametrize("optimizer", COSTLY)
def test_the_costly_optimizers_agree(device, optimizer, dtype, chosen, capsys):
    problem = problem_for(optimizer, device, dtype)
    kinds = planning.plan(problem, ["step"], chosen, float("inf")).groups[0]
    agreement.check([kind(problem, problem.weights()) for kind in kinds], cases.Gradients(problem))
    assert [kind.name for kind in kinds[:2]] == ["mpt", "stock"]
    assert capsys.readouterr().out == ""


# By element of a matrix and of a vector: the bytes moved in each kernel, and those kept.
@pytest.mark.parametrize(
    ("optimizer", "matrix", "vector"),
    [
        ("adafactor", {"reduce": 2 + 6, "update": 10, "held": 6}, {"reduce": 10, "update": 18, "held": 10}),
        ("schedule-free", *[{"update": 26, "held": 14}] * 2),
        ("prodigy", *[{"reduce": 14, "update": 38, "held": 22}] * 2),
        ("muon", {"update": 8 + 20, "held": 10}, {"update": 26, "held": 14}),
    ],
)
def test_mpts_bytes_follow_the_shapes(device, optimizer, matrix, vector):
    for shape, expected in (((4096, 4096), matrix), ((4096 * 4096,), vector)):
        problem = Problem(Workload("one", (shape,) * 3), "bf16", device, optimizer)
        counted = recipes.Mpt.moved_by_phase(problem) | {"held": recipes.Mpt.resident_bytes(problem)}
        each = {key: count / problem.workload.parameters for key, count in counted.items()}
        assert each == pytest.approx({"measure": 2, **expected}, abs=0.02)


def test_adafactors_resident_bytes_are_those_allocated_also_where_rows_are_short(device):
    problem = Problem(Workload("filters", ((256, 256, 3, 3), (256,))), "bf16", device, "adafactor")
    measured = memory.measure(problem, ["mpt"])[0].median
    assert measured == pytest.approx(recipes.Mpt.resident_bytes(problem), rel=0.1)


class Traffic(TorchDispatchMode):
    """Adds up the bytes of the tensors that torch's operators read and write."""

    moved = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "_unsafe_view" not in func.name():
            read = {arg.data_ptr(): arg for arg in args if torch.is_tensor(arg)}.values()
            self.moved += sum(tensor.nbytes for tensor in (*read, result) if torch.is_tensor(tensor))
        return result


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("shape", [(256, 256), (65536,), (64, 64, 3, 3)])
@pytest.mark.parametrize("optimizer", ["adafactor", "schedule-free", "prodigy"])
def test_the_stock_bytes_are_those_of_its_operators(device, optimizer, shape):
    problem = replace(problem_for(optimizer, device, "fp32"), workload=Workload("one", (shape,)))
    stock = recipes.build("stock", problem)
    agreement.advance(stock, cases.Gradients(problem))
    with Traffic() as traffic:
        stock.optimizer.step()
    clip = 12 * problem.workload.parameters
    assert stock.total_moved(problem) - clip == pytest.approx(traffic.moved, rel=0.005)


@pytest.mark.parametrize(
    ("optimizer", "group", "fault"),
    [
        *((name, 0, {"weight_decay": 0.0}) for name in COSTLY),
        *((name, 0, {"lr": 0.0}) for name in COSTLY),
        ("muon", 1, {"weight_decay": 0.0}),
        ("muon", 0, {"ns_steps": 1}),
        ("prodigy", 0, {"d_coef": 2.0}),
    ],
    ids=str,
)
def test_a_wrong_setting_is_found(device, optimizer, group, fault):
    problem = problem_for(optimizer, device)
    ours, stock = recipes.build("mpt", problem), recipes.build("stock", problem)
    stock.optimizer.param_groups[group].update(fault)
    with pytest.raises(CheckFailed, match="disagree"):
        agreement.check([ours, stock], cases.Gradients(problem))


@pytest.mark.parametrize("arguments", ["step --workload 2x64", "sweep"])
def test_muon_is_refused_without_matrices(device, arguments, capsys):
    assert main(f"bench {arguments} --optimizer muon --device {device}".split()) == 2
    assert "has no matrix for muon" in capsys.readouterr().err


@pytest.mark.parametrize("optimizer", OTHERS)
def test_a_missing_clip_is_found(device, optimizer):
    problem = problem_for(optimizer, device)
    ours, stock = recipes.build("mpt", problem), recipes.build("stock", problem)
    ours.optimizer.max_grad_norm = 1e6
    with pytest.raises(CheckFailed, match="disagree"):
        agreement.check([ours, stock], cases.Gradients(problem))


@pytest.mark.parametrize("optimizer", ["lamb", *COSTLY])
def test_the_kernels_one_by_one_take_a_true_step(device, optimizer):
    problem = Problem(SMALL, "bf16", device, optimizer)
    gradients, apart, whole = cases.Gradients(problem), recipes.build("mpt", problem), recipes.build("mpt", problem)
    agreement.check([apart, whole], gradients)
    for trial in (phases.trial("update", apart, gradients), cases.trial("step", whole, gradients)):
        trial.once()
    assert all(torch.equal(*pair) for pair in zip(apart.tensors(), whole.tensors(), strict=True))


def test_lamb_has_a_reduce_row_and_says_why_others_are_missing(device, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    document = bench(device, tmp_path / "run.json", "kernels --optimizer lamb --recipe stock optimi")
    moved = {row["case"]: row["bytes_moved"] for row in document["results"] if row["recipe"] == "mpt"}
    assert moved == {"step": 42 * 128, "measure": 2 * 128, "decide": None, "reduce": 14 * 128, "update": 26 * 128}
    reasons = {entry["recipe"]: entry["reason"] for entry in document["left_out"]}
    assert reasons == {"stock": "timm is not installed", "optimi": "there is none for lamb"}


def test_the_gate_tells_optimizers_apart_and_takes_an_older_file_for_adamws(device, tmp_path):
    adamw, adam = (
        bench(device, tmp_path / "run.json", f"step --recipe stock --optimizer {o}") for o in ("adamw", "adam")
    )
    names = parse(adamw).cases.keys()
    assert "2x64 bf16 step mpt" in names
    assert not names & parse(adam).cases.keys()
    assert parse(adam).cases["adam 2x64 bf16 step mpt"].reference == "adam 2x64 bf16 step stock"
    for row in adamw["results"]:
        del row["optimizer"]
    assert parse(adamw).cases.keys() == names


def test_functions_take_no_optimizer(capsys):
    assert main(["bench", "functions", "--optimizer", "lion"]) == 2
    assert "without --optimizer" in capsys.readouterr().err
