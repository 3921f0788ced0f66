"""A checkpoint that does not fit is refused, and nothing changes."""

import copy

import pytest
import torch

from tests.helpers import (
    assert_same_bits,
    cases,
    snapshot,
    through_a_file,
)
from tests.optim.tied_model import train, trained


def last(checkpoint):
    return checkpoint["state"][max(checkpoint["state"])]


def with_a_count_in_the_group(checkpoint):
    group = checkpoint["param_groups"][0]
    checkpoint["param_groups"] = [{key: group[key] for key in ("params", "lr", "betas", "eps")} | {"step": 1}]


@cases(
    ("spoil", "culprit"),
    {
        "no-state": (lambda c: c.pop("state"), "lacks"),
        "no-groups": (lambda c: c.pop("param_groups"), "lacks"),
        "no-step": (lambda c: last(c).pop("step"), "step"),
        "no-moment": (lambda c: last(c).pop("exp_avg_sq"), "exp_avg_sq"),
        "short-moment": (lambda c: last(c).update(exp_avg=torch.ones(7)), "shape"),
        "short-remainder": (lambda c: last(c).update(remainder=last(c)["remainder"][:1]), "shape"),
        "short-group": (lambda c: c["param_groups"][0]["params"].pop(), "sizes"),
        "stray-state": (lambda c: c["state"].update({99: {}}), "99"),
        "other-order": (lambda c: c["param_groups"][0]["param_names"].reverse(), "order"),
        "bad-option": (lambda c: c["param_groups"][0].update(clip_value=-1.0), "clip_value"),
        "other-kind": (lambda c: c.update(trained(name="SGD")[1].state_dict()), "another kind"),
        "count-in-group": (with_a_count_in_the_group, "another kind"),
        "newer": (lambda c: c["param_groups"][0].update(mpt_format=99), "upgrade mpt"),
    },
)
def test_a_spoiled_checkpoint_is_refused_and_the_run_goes_on(spoil, culprit):
    _, opt = trained(lr=0.1)
    untouched, checkpoint = copy.deepcopy(opt), through_a_file(trained(lr=0.5)[1].state_dict())
    spoil(checkpoint)
    with pytest.raises(ValueError, match=culprit):
        opt.load_state_dict(checkpoint)
    assert opt.state_dict()["param_groups"] == untouched.state_dict()["param_groups"]
    train(opt, 2)
    train(untouched, 2)
    assert_same_bits(snapshot(opt), snapshot(untouched))
