"""Which recipes run, which together, and what is said of the rest."""

import json
import math
import sys
import types
from importlib.machinery import ModuleSpec
from importlib.util import find_spec

import pytest
import torch

from mpt.bench import agreement, capacity, cases, compiled, cpu_adam, peers, planning, recipes, workloads
from mpt.bench.workloads import Problem, Workload
from mpt.cli import main

pytestmark = pytest.mark.backends("cpu", "cuda")
SMALL = Workload("small", ((24, 16), (24,), ()))


@pytest.fixture
def bench(device, tmp_path, capsys):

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
@pytest.mark.parametrize("name", [name for name, peer in peers.PEERS.items() if name == "timm" or not peer.on_request])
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


@pytest.mark.parametrize(
    ("where", "chosen", "runs"), [("cpu", None, False), ("cpu", ["all"], True), ("cuda", None, True)]
)
def test_foreach_runs_unasked_only_on_a_gpu_and_the_stock_recipe_always(where, chosen, runs):
    plan = planning.plan(Problem(SMALL, "bf16", torch.device(where)), ["step"], chosen, float("inf"))
    assert recipes.RECIPES["stock"] in plan.groups[0]
    assert (peers.Foreach in plan.groups[0]) == runs


def test_timm_repeats_foreach_only_on_request_but_stays_a_peer_of_the_functions(device):
    if not find_spec("timm"):
        pytest.skip("timm is not installed")
    problem = Problem(SMALL, "bf16", device)
    default = planning.plan(problem, ["step", "kernels"], None, float("inf"))
    assert "--recipe all" in default.left_out["timm"]
    assert peers.Timm in planning.plan(problem, ["step"], ["timm"], float("inf")).groups[0]
    assert "timm" in planning.plan(problem, ["functions"], None, float("inf")).function_peers


def test_missing_broken_and_wrong_peers_are_listed_with_the_reason(bench, monkeypatch):
    class NoDecay(recipes.RECIPES["stock"]):
        name = "foreach"

        def make_optimizer(self):
            return torch.optim.AdamW(self.masters, weight_decay=0)

    hollow = types.ModuleType("deepspeed")
    hollow.__spec__ = ModuleSpec("deepspeed", None)
    monkeypatch.setitem(sys.modules, "deepspeed", hollow)
    monkeypatch.delitem(sys.modules, "deepspeed.ops.adam", raising=False)
    monkeypatch.delitem(sys.modules, "deepspeed.ops", raising=False)
    monkeypatch.setitem(sys.modules, "apex", None)
    monkeypatch.setitem(peers.PEERS, "foreach", NoDecay)
    rows, left_out, output = bench("step --recipe apex deepspeed foreach")
    assert {recipe for case, recipe in rows if case == "step"} == {"mpt"}
    assert "ModuleNotFoundError" in left_out["deepspeed"]
    assert "disagree" in left_out["foreach"]
    assert "apex was left out: it is not installed." in output


class FakeAdamKernels:
    """The arguments and arithmetic of DeepSpeed 0.20.3's extension `cpu_adam`."""

    def __init__(self):
        self.called = set()

    def update(self, _id, step, lr, beta1, beta2, eps, decay, bias_correction, param, grad, first, second, scale=1.0):
        # The real kernel reads the gradient's memory as the parameter's dtype.
        assert {(t.dtype, t.shape) for t in (param, grad, first, second)} == {(torch.float32, param.shape)}
        grad = grad * scale
        first.mul_(beta1).add_(grad, alpha=1 - beta1)
        second.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        bias1, bias2 = (1 - beta**step if bias_correction else 1 for beta in (beta1, beta2))
        param.mul_(1 - lr * decay).addcdiv_(first, (second / bias2).sqrt() + eps, value=-lr / bias1)

    def adam_update(self, *arguments):
        assert len(arguments) == 12
        self.called.add("plain")
        self.update(*arguments)

    def adam_update_scaled(self, *arguments):
        assert len(arguments) == 13
        self.called.add("scaled")
        self.update(*arguments)

    def adam_update_scaled_copy(self, *arguments):
        *arguments, out = arguments
        assert (len(arguments), out.dtype) == (13, torch.bfloat16)
        self.called.add("copy")
        self.update(*arguments)
        out.copy_(arguments[8])


# What each build answers to `grad_scale_supported` and `copy_supported`. Old releases have neither method.
FAKE_BUILDS = {"avx512": (True, True), "avx2": (True, False), "rvv": (False, False), "old": None}
CHUNKED = Workload("chunked", ((25, 31), (256,), (24,), ()))


@pytest.fixture(params=["installed", *FAKE_BUILDS])
def deepspeed_build(request, device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("CPUAdam runs on a CPU")
    monkeypatch.setattr(cpu_adam, "CHUNK_ELEMENTS", 256)
    monkeypatch.setattr(cpu_adam, "ROW_ELEMENTS", 64)
    if request.param == "installed":
        pytest.importorskip("deepspeed")
        return request.param

    def make(params, *, lr, betas, eps, weight_decay, adamw_mode):
        assert adamw_mode
        adam = types.SimpleNamespace(opt_id=0, ds_opt_adam=FakeAdamKernels())
        if features := FAKE_BUILDS[request.param]:
            adam.grad_scale_supported, adam.copy_supported = lambda: features[0], lambda: features[1]
        return adam

    fake = types.SimpleNamespace(DeepSpeedCPUAdam=make, __spec__=ModuleSpec("deepspeed", None))
    for name in ("deepspeed", "deepspeed.ops.adam"):
        monkeypatch.setitem(sys.modules, name, fake)
    return request.param


@pytest.mark.parametrize("dtype", workloads.DTYPES)
@pytest.mark.parametrize("norm", [0.25, 4.0])
def test_cpu_adam_agrees_with_the_best_kernel_of_its_build(deepspeed_build, device, dtype, norm, monkeypatch):
    monkeypatch.setattr(workloads, "GRAD_NORM", norm)
    problem = Problem(CHUNKED, dtype, device)
    ours, peer = recipes.build("mpt", problem), peers.DeepSpeed(problem, problem.weights())
    agreement.check([ours, peer], cases.Gradients(problem))
    rtol = 2**-8 if dtype == "bf16" and norm > 1 else 1e-5  # The clip uses row norms that are rounded to bf16.
    for index, weight in enumerate(peer.weights):
        torch.testing.assert_close(peer.first_moment(index), ours.first_moment(index), rtol=rtol, atol=0)
        assert torch.equal(weight, peer.master(index).to(problem.dtype))
    if deepspeed_build != "installed":
        best = {"avx512": "copy" if dtype == "bf16" else "scaled", "avx2": "scaled", "rvv": "plain", "old": "plain"}
        assert peer.adam.ds_opt_adam.called == {best[deepspeed_build]}


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_cpu_adam_skips_a_step_that_overflowed(deepspeed_build, device, bad):
    problem = Problem(CHUNKED, "fp16", device)
    peer, gradients = peers.DeepSpeed(problem, problem.weights()), cases.Gradients(problem)
    gradients.in_place(peer)
    peer.weights[0].grad[-1, -1] = bad
    peer.step()
    agreement.check([recipes.build("mpt", problem), peer], gradients)


@pytest.mark.parametrize(("dtype", "each"), [("bf16", 2 + 2 + 24 + 2), ("fp32", 4 + 4 + 24)])
def test_cpu_adam_is_reported_with_its_own_bytes(deepspeed_build, bench, dtype, each):
    rows, left_out, _ = bench(f"step --recipe deepspeed --dtype {dtype}")
    assert not left_out
    assert rows["step", "deepspeed"]["bytes_moved"] == each * 128


def test_another_configuration_is_one_entry(bench, monkeypatch):
    variant = recipes.configured("mpt-full", ["bf16"], master="fp32")
    monkeypatch.setitem(recipes.RECIPES, variant.name, variant)
    rows, _, output = bench("kernels --recipe mpt-full stock")
    assert (rows["step", "mpt-full"]["gated"], rows["step", "mpt-full"]["reference"]) == (True, ["step", "stock"])
    assert rows["update", "mpt-full"]["bytes_moved"] == 30 * 128
    assert "* mpt-full does less work in bf16: master='fp32'." in output
    assert bench("step --recipe mpt-full --dtype fp32")[1] == {"mpt-full": "it does not apply to fp32"}


def test_peers_that_do_not_fit_together_take_turns_beside_mpt(bench, device, monkeypatch):
    room = capacity.needed(Problem(workloads.find("2x64"), "bf16", device), [recipes.RECIPES["mpt"], peers.Foreach])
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
