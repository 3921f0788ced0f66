"""An optimizer is an instance of its namesake in torch.optim, and runs none of that class's code."""

import copy
import inspect

import pytest
import torch

import mpt

NAMES = ["SGD", "Adam", "AdamW", "RMSprop", "Adafactor", "Muon"]


def matrix():
    return [torch.nn.Parameter(torch.ones(2, 2))]


def test_every_namesake_is_listed():
    assert set(mpt.__all__) & set(vars(torch.optim)) == {*NAMES, "Optimizer"}


@pytest.mark.parametrize("name", NAMES)
def test_it_is_of_the_torch_classes_that_its_namesake_is_of(name):
    ours, theirs = getattr(mpt, name)(matrix()), getattr(torch.optim, name)(matrix())
    assert isinstance(ours, mpt.Optimizer)
    for other in NAMES:
        assert isinstance(ours, getattr(torch.optim, other)) == isinstance(theirs, getattr(torch.optim, other))


@pytest.mark.parametrize("name", NAMES)
def test_building_loading_and_copying_run_none_of_the_namesakes_methods(name, monkeypatch):
    for other in NAMES:
        for key, value in vars(kind := getattr(torch.optim, other)).items():
            if inspect.isfunction(value):
                monkeypatch.setattr(kind, key, lambda *_, key=key, **__: pytest.fail(f"torch's {key} has run"))
    opt = getattr(mpt, name)(matrix())
    opt.add_param_group({"params": matrix()})
    opt.load_state_dict(opt.state_dict())
    opt.zero_grad()
    copy.deepcopy(opt).step()


def test_a_users_later_base_class_is_still_reached():
    calls = []

    class Noting(torch.optim.Optimizer):
        def __init__(self, params, defaults):
            calls.append("init")
            super().__init__(params, defaults)

        def __setstate__(self, state):
            calls.append("setstate")
            super().__setstate__(state)

    copy.deepcopy(type("Both", (mpt.AdamW, Noting), {})(matrix()))
    assert calls == ["init", "setstate"]
