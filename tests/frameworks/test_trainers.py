"""The recipes of docs/trainers.md, as printed there. Where a trainer is not installed, a test does what it does."""

import ast
import copy
import functools
import importlib
import re
import shlex

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import mpt
from tests.helpers import BF16, assert_same_bits, parameter, random_parameters, set_random_grads, snapshot, train
from tests.processes import ROOT

PAGE = (ROOT / "docs" / "trainers.md").read_text(encoding="utf-8")
HUGGING_FACE, VERL, TORCHTITAN, KOHYA, TIMM, NANOCHAT = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)


def run(code, **names):
    exec(code, scope := {"torch": torch, "mpt": mpt, "functools": functools, **names})
    return scope


def weights():
    torch.manual_seed(0)
    return random_parameters("cpu", BF16, [(64, 64), (3,)])


def assert_trains_like(opt, expected, between_steps=lambda: None):
    for seed in range(3):
        train(opt, seed)
        between_steps()
        train(expected, seed)
    assert_same_bits(snapshot(opt), snapshot(expected))


def test_the_trainers_command_line(tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5.3")
    from tests.frameworks.huggingface.common import forget_accelerate

    words = [*shlex.split(HUGGING_FACE), "--output_dir", str(tmp_path), "--use_cpu", "--report_to", "none"]
    try:
        (args,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses(words)
    finally:
        forget_accelerate()
    kind, options = mpt.TrainerMixin.get_optimizer_cls_and_kwargs(args)
    assert_trains_like(kind(weights(), **options), mpt.AdamW(weights(), 5e-5, state_dtype=torch.int8, master="none"))


@pytest.mark.parametrize("state_dtype", ["bf16", "int8"])
def test_verl_imports_the_class_and_moves_its_state_between_steps(state_dtype):
    config = pytest.importorskip("yaml").safe_load(VERL.replace("bf16", state_dtype))["optim"]
    kind = getattr(importlib.import_module(config["optimizer_impl"]), config["optimizer"])
    opt = kind(weights(), lr=1e-2, weight_decay=0.01, betas=[0.9, 0.99], **config["override_optimizer_config"])

    def offload():
        for state in opt.state.values():
            for key, value in state.items():
                state[key] = value.to("cpu", copy=True)  # as a move between devices does

    expected = mpt.AdamW(weights(), 1e-2, (0.9, 0.99), state_dtype={"bf16": BF16, "int8": torch.int8}[state_dtype])
    assert_trains_like(opt, expected, offload)


def prime_as_torchtitan(opt):
    (group,) = opt.param_groups
    for p in group["params"]:
        p.grad = torch.zeros_like(p)
    rate, group["lr"] = group["lr"], 0.0
    opt.step(closure=None)
    group["lr"] = rate
    if isinstance(opt, torch.optim.Adam | torch.optim.AdamW):
        for p in group["params"]:
            for key in ("step", "exp_avg", "exp_avg_sq"):
                opt.state[p][key].zero_()


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_after_torchtitans_priming_the_first_step_is_a_first_step(name):
    p = parameter([0.0], "cpu")
    prime_as_torchtitan(opt := getattr(mpt, name)([p], lr=1.0))
    p.grad = torch.ones(1)
    opt.step()
    assert p.item() == pytest.approx(-1.0)


def test_torchtitans_priming_leaves_no_trace_in_8_bit_state():
    kind = run(TORCHTITAN)["_resolve_optimizer_cls"]("AdamW")
    named = list(zip("ab", weights(), strict=True))
    prime_as_torchtitan(opt := kind([{"params": named, "lr": 1e-2, "fused": True, "foreach": False}]))
    assert_trains_like(opt, mpt.AdamW(weights(), 1e-2, state_dtype=torch.int8))


def test_kohya_imports_a_dotted_name_and_evaluates_literals():
    _, dotted, _, *pairs = shlex.split(KOHYA)
    options = {key: ast.literal_eval(value) for key, value in (pair.split("=") for pair in pairs)}
    module, _, name = dotted.rpartition(".")
    opt = getattr(importlib.import_module(module), name)([{"params": weights()}], lr=1e-2, **options)
    assert_trains_like(opt, mpt.AdamW(weights(), 1e-2, (0.9, 0.99), state_dtype=torch.int8))


@pytest.mark.thorough
def test_timm_builds_it_from_its_registry(monkeypatch):
    factory = pytest.importorskip("timm.optim._optim_factory")
    monkeypatch.setattr(factory, "default_registry", factory.OptimizerRegistry())
    twin = copy.deepcopy(model := torch.nn.Linear(8, 8).bfloat16())
    groups = [{"params": [twin.bias], "weight_decay": 0.0}, {"params": [twin.weight], "weight_decay": 0.05}]
    assert_trains_like(run(TIMM, model=model)["optimizer"], mpt.AdamW(groups, state_dtype=BF16))


@pytest.mark.thorough
def test_nanochat_schedules_the_rate_and_muons_momentum_of_two_optimizers():
    def moved(build):
        torch.manual_seed(0)
        embedding, matrix = params = random_parameters("cpu", shapes=[(8, 8), (32, 16)])
        before = [p.detach().clone() for p in params]
        adamw, muon = build([{"params": [embedding], "lr": 0.2}], [matrix])
        for step in range(3):
            set_random_grads(params, step)
            muon.param_groups[0]["momentum"] = 0.85 + 0.05 * step
            for opt in (adamw, muon):
                opt.param_groups[0]["lr"] *= 0.5
                opt.step()
        return [p.detach() - start for p, start in zip(params, before, strict=True)]

    adams, muons = {"betas": (0.8, 0.95), "eps": 1e-10, "weight_decay": 0.0}, {"lr": 0.02, "momentum": 0.95}

    def recipe(groups, matrices):
        names = {"adam_groups": groups, "matrix_params": matrices, "adamw_kwargs": adams, "muon_kwargs": muons}
        scope = run(NANOCHAT, ddp=False, **names)
        return scope["adamw_optimizer"], scope["muon_optimizer"]

    def stock(groups, matrices):
        """nanochat's Muon is torch's without weight decay."""
        return torch.optim.AdamW(groups, **adams), torch.optim.Muon(matrices, **muons, weight_decay=0.0)

    for found, expected, tolerance in zip(moved(recipe), moved(stock), (1e-5, 0.03), strict=True):  # Muon is in bf16
        assert (found - expected).norm() < tolerance * expected.norm()


def test_wrapper_tensors_and_trainable_float8_are_refused():
    for values in (TwoTensor(torch.ones(2), torch.ones(2)), torch.ones(2).to(torch.float8_e4m3fn)):
        p = torch.nn.Parameter(values)
        p.grad = values.clone()
        with pytest.raises(TypeError, match=r"TwoTensor|float8"):
            mpt.AdamW([p]).step()


def test_a_frozen_float8_weight_is_left_alone():
    frozen = torch.nn.Parameter(torch.ones(2).to(torch.float8_e4m3fn), requires_grad=False)
    p = parameter([0.0], "cpu", grad=1.0)
    mpt.AdamW([frozen, p], lr=1.0).step()
    assert (frozen.float().tolist(), p.item()) == ([1.0, 1.0], pytest.approx(-1.0))
