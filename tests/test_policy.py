"""Policies, configs and what they resolve to. No test here needs the device that it names."""

import dataclasses
import json

import pytest
import torch
from torch import nn

import mpt
from mpt import MixedPrecisionConfig, PrecisionConfig, PrecisionPolicy
from tests.helpers import BF16, FP16, FP32, cases

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    for module in (torch.cuda, torch.xpu, torch.backends.mps, torch.accelerator):
        monkeypatch.setattr(module, "is_available", lambda: False)


@pytest.fixture
def volta_and_ampere(monkeypatch, no_gpu):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7 + (device.index or 0), 0))
    monkeypatch.setattr(torch.version, "hip", None)


def on(*devices):
    """A model that only says where its parameters are."""
    model = nn.Module()
    stand_ins = [type("Parameter", (), {"device": torch.device(device)}) for device in devices]
    model.parameters = lambda: iter(stand_ins)
    return model


@cases(
    ("policy", "config", "on_gpu"),
    {
        "default": (PrecisionPolicy.DEFAULT, PrecisionConfig(), BF16),
        "memory": (PrecisionPolicy.MEMORY_EFFICIENT, PrecisionConfig.memory_efficient(), FP16),
        "precision": (PrecisionPolicy.MAXIMUM_PRECISION, PrecisionConfig.maximum_precision(), FP32),
    },
)
def test_each_policy_in_each_form(policy, config, on_gpu):
    assert policy.config == config
    for precision in (policy, config, policy.name, json.loads(json.dumps(policy.to_dict()))):
        assert mpt.select_dtype("cpu", precision) == FP32
        assert mpt.cast_model(nn.Linear(1, 1).half(), precision).weight.dtype == FP32
        for gpu in ("cuda", "cuda:3", "mps", torch.device("xpu"), 0):
            assert mpt.select_dtype(gpu, precision) == on_gpu
    scaled = MixedPrecisionConfig.from_policy(policy, "cuda")
    assert (scaled.dtype, scaled.dynamic, scaled.init_scale > 1) == (on_gpu, on_gpu == FP16, on_gpu == FP16)


@pytest.mark.parametrize("name", ["memory-efficient", "MemoryEfficient", "MEMORY_EFFICIENT", " memory efficient"])
def test_spellings(name):
    assert PrecisionPolicy.parse(name).to_dict() == {"MemoryEfficient": None}


def test_an_override_wins():
    assert mpt.select_dtype("cpu", override=BF16) == BF16
    assert mpt.select_dtype("cuda", PrecisionConfig(allow_override=False)) == BF16


def test_a_gpu_without_bf16_gets_fp16_and_a_warning_at_the_caller(volta_and_ampere):
    with pytest.warns(UserWarning, match="LossScaler") as caught:  # noqa: PT031
        assert mpt.select_dtype("cuda:0") == FP16
        assert MixedPrecisionConfig.from_policy("default", "cuda") == MixedPrecisionConfig()
        mpt.cast_model(on("cuda:0"))
    assert [warning.filename for warning in caught] == [__file__] * 3
    assert mpt.select_dtype("cuda:1") == mpt.select_dtype("cuda:2") == BF16
    assert mpt.select_dtype("cuda:0", "maximum_precision") == FP32


def test_cast_model_takes_a_config():
    assert mpt.cast_model(nn.Linear(1, 1), PrecisionConfig(cpu_dtype=BF16)).weight.dtype == BF16


def test_a_model_on_two_devices_needs_a_policy_that_agrees_on_both():
    mpt.cast_model(on("cpu", "cuda:0"), "maximum_precision")
    with pytest.raises(ValueError, match="cpu and cuda:0"):
        mpt.cast_model(on("cpu", "cuda:0"))


def test_presets():
    default = MixedPrecisionConfig()
    assert mpt.MixedPrecisionContext(default).loss_scaler.state_dict() == mpt.LossScaler().state_dict()
    assert default.conservative() == MixedPrecisionConfig(FP16, 4096, 1.5, 0.25, 4000)
    assert default.aggressive() == MixedPrecisionConfig(init_scale=2**17, growth_interval=1000)
    assert default.for_bf16() == MixedPrecisionConfig(BF16, init_scale=1, dynamic=False)


@cases(
    ("call", "error", "message"),
    {
        "name": (lambda: PrecisionPolicy.parse("fast"), ValueError, "memory_efficient"),
        "kind": (lambda: PrecisionPolicy.parse(None), TypeError, "PrecisionPolicy"),
        "two": (lambda: PrecisionPolicy.parse({"Default": None, "x": None}), ValueError, "one name"),
        "payload": (lambda: PrecisionPolicy.parse({"Default": 1}), ValueError, "to None"),
        "config": (lambda: PrecisionConfig(gpu_dtype=torch.int8), ValueError, "gpu_dtype"),
        "device": (lambda: mpt.select_dtype("abacus"), ValueError, "Invalid device"),
        "override": (lambda: mpt.select_dtype("cpu", override="fp17"), TypeError, "override"),
        "locked": (lambda: mpt.select_dtype("cpu", PrecisionConfig(FP32, FP32, False), BF16), ValueError, "allow_"),
        "dtype": (lambda: MixedPrecisionConfig(torch.float64), ValueError, "dtype"),
        "scale": (lambda: MixedPrecisionConfig(init_scale=-1), ValueError, "init_scale"),
        "frozen": (lambda: setattr(PrecisionConfig(), "cpu_dtype", FP16), dataclasses.FrozenInstanceError, "cpu"),
    },
)
def test_bad_arguments_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
