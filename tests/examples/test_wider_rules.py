"""The examples with rows and columns do what their published packages do."""

import importlib

import adam_mini
import came_pytorch
import pytest
import pytorch_optimizer
import torch

from tests.helpers import BF16, FP32, parameter, random_parameters, set_random_grads
from tests.processes import ROOT
from tests.rules import MUON_TOLERANCE, assert_near

SHAPES = (90, 41), (12, 70), (37,), (6, 4, 3, 3)
OPTIONS = {"lr": 0.01, "weight_decay": 0.1}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("wider_rules")


def trained(make_ours, make_theirs, shapes=SHAPES, dtype=torch.float64):
    """For each parameter its start, our result and theirs. Rows differ in size, so that a wrong mean shows."""
    params = random_parameters("cpu", BF16, shapes)
    starts, twins = [p.detach().double() for p in params], [parameter(p, "cpu", dtype) for p in params]
    ours, theirs = make_ours(params), make_theirs(twins)
    for seed in range(4):
        set_random_grads(params, seed)
        for p, twin in zip(params, twins, strict=True):
            p.grad.transpose(0, -1).mul_(torch.linspace(0.2, 2, len(p)))
            twin.grad = p.grad.to(dtype)
        ours.step()
        theirs.step()
    return [
        (start, ours.master_weights(p), twin.detach()) for start, p, twin in zip(starts, params, twins, strict=True)
    ]


@pytest.mark.thorough
def test_came_is_its_authors(example):
    options = {**OPTIONS, "betas": (0.9, 0.95, 0.99), "clip_threshold": 0.9}
    for _, found, expected in trained(lambda p: example.CAME(p, **options), lambda p: came_pytorch.CAME(p, **options)):
        assert_near(found, expected)


def authors_adam_mini(params):
    """It chooses the blocks by the parameters' names."""
    names = ("mlp.up", "mlp.down", "gain", "conv", "bias")
    opt = adam_mini.Adam_mini(zip(names, params, strict=True), **OPTIONS, verbose=False)
    opt.world_size = 1  # it counts the machine's GPUs
    return opt


def adam_mini_pairs(example, **options):
    def ours(params):
        groups = [{"params": params[:-1]}, {"params": params[-1:], "block": "element", "weight_decay": 0.0}]
        return example.AdamMini(groups, **OPTIONS, **options)

    return trained(ours, authors_adam_mini, (*SHAPES, (37,)))


@pytest.mark.thorough
def test_adam_mini_is_its_authors(example):
    for _, found, expected in adam_mini_pairs(example):
        assert_near(found, expected)


@pytest.mark.thorough
def test_adam_mini_with_8_bit_moments_stays_within_a_few_percent(example):
    errors = [(a - b).norm() / (b - start).norm() for start, a, b in adam_mini_pairs(example, state_dtype=torch.int8)]
    assert 1e-3 < max(errors) < 0.05


def test_normuon_is_pytorch_optimizers(example):
    def theirs(params):
        groups = [{"params": params[:2], "use_muon": True}, {"params": params[2:], "use_muon": False}]
        adamw = {"adamw_lr": 0.01, "adamw_wd": 0.1, "adamw_betas": (0.95, 0.95)}
        return pytorch_optimizer.NorMuon(groups, **OPTIONS, **adamw)

    results = trained(lambda params: example.NorMuon(params, **OPTIONS), theirs, dtype=FP32)
    for start, found, expected in results[:2]:
        assert (found - expected).norm() < MUON_TOLERANCE * (expected - start).norm()
    for _, found, expected in results[2:]:
        assert_near(found, expected)
