"""The 8-bit recipes of `mpt bench`: mpt's two, bitsandbytes and torchao."""

import json

import pytest
import torch

from mpt.bench import agreement, cases, footprint, planning, recipes
from mpt.bench.optimizers import OPTIMIZERS
from mpt.bench.workloads import Problem, Workload
from mpt.cli import main
from mpt.reporting.errors import CheckFailed

pytestmark = pytest.mark.backends("cpu", "cuda")
OURS = ["mpt-8bit", "mpt-8bit-no-master"]
PEERS = ["bitsandbytes", pytest.param("torchao", marks=pytest.mark.slow)]
# The peers quantize only the first.
MIXED = Workload("mixed", ((256, 256), (24,)))
# Each optimizer compiles an 8-bit kernel. AdamW stands for those with a first moment, and RMSprop for those without.
MARKS = dict.fromkeys(("adam", "sgd-momentum", "lion", "lamb"), pytest.mark.thorough)
MARKS |= dict.fromkeys(("adafactor", "schedule-free", "prodigy", "muon"), pytest.mark.slow)


def build(name, problem):
    kind = planning.known(problem.optimizer)[name]
    if kind.package:
        pytest.importorskip(kind.package)
    return kind(problem, problem.weights())


def test_they_run_only_on_request(device):
    problem = Problem(MIXED, "bf16", device)
    default, everything = (planning.plan(problem, ["step"], chosen, float("inf")) for chosen in (None, ["all"]))
    assert default.left_out.keys() >= {*OURS, "bitsandbytes", "torchao"}
    assert all("--recipe all" in default.left_out[name] for name in OURS)
    assert {recipe.name for recipe in everything.groups[0]} >= set(OURS)


def test_their_bytes_count_the_headers(device, tmp_path):
    path = tmp_path / "bench.json"
    call = f"bench kernels memory --workload 2x2097152 --repeats 1 --device {device} --json {path} --recipe"
    assert main([*call.split(), *OURS]) == 0
    rows = {(r["recipe"], r["case"], r["metric"]): r for r in json.loads(path.read_text())["results"]}
    for name, moved, resident in zip(OURS, (16.25, 12.25), (8.125, 6.125), strict=True):
        assert rows[name, "step", "seconds"]["bytes_moved"] == moved * 2**22
        assert rows[name, "update", "seconds"]["bytes_moved"] == (moved - 2) * 2**22
        assert resident <= rows[name, "memory", "resident_bytes"]["median"] / 2**22 <= resident + 0.025
        problem = Problem(Workload("one", ((2**22,),)), "bf16", device)
        assert recipes.RECIPES[name].resident_bytes(problem) == resident * 2**22


@pytest.mark.parametrize(
    "optimizer",
    [pytest.param(name, marks=MARKS.get(name, ())) for name, algorithm in OPTIMIZERS.items() if algorithm.moments],
)
def test_each_optimizer_agrees_and_reading_its_moments_changes_nothing(device, optimizer):
    problem = Problem(MIXED, "bf16", device, optimizer)
    recipe, gradients = build("mpt-8bit", problem), cases.Gradients(problem)
    agreement.check([build("mpt", problem), recipe], gradients)
    unread = build("mpt-8bit", problem)
    agreement.advance(unread, gradients)
    assert all(torch.equal(*pair) for pair in zip(recipe.tensors(), unread.tensors(), strict=True))


@pytest.mark.parametrize("name", [*OURS, *PEERS])
def test_the_decoded_moments_agree_and_show_a_missing_clip(device, name):
    problem = Problem(MIXED, "bf16", device)
    recipe, unclipped, gradients = build(name, problem), build("mpt", problem), cases.Gradients(problem)
    agreement.check([build("mpt", problem), recipe], gradients)
    unclipped.optimizer.max_grad_norm = 1e6
    agreement.advance(unclipped, gradients)
    with pytest.raises(CheckFailed, match="the first moment of tensor 0"):
        agreement.compare(unclipped, recipe)


@pytest.mark.parametrize("name", PEERS)
def test_a_peer_holds_about_six_bytes_a_parameter(device, name):
    problem = Problem(MIXED, "bf16", device)
    recipe = build(name, problem)
    agreement.advance(recipe, cases.Gradients(problem))
    idle = cases.Trial(lambda: None, lambda: None)
    assert 6 < footprint.measure(idle, recipe.tensors(), device).peak_bytes / MIXED.parameters < 6.1
