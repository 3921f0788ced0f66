"""`MixedPrecisionContext` refuses bad calls and bad checkpoints, and nothing changes."""

import pytest
import torch

import mpt
from tests.helpers import INF, NAN, assert_same_bits, cases
from tests.test_context import context_of, half, weights


def assert_refused(context, call, error, message):
    before, scaler = weights(context), context.loss_scaler.state_dict()
    with pytest.raises(error, match=message):
        call(context)
    assert_same_bits(weights(context), before)
    assert context.loss_scaler.state_dict() == scaler


@cases(
    ("damage", "message"),
    {
        "newer": (lambda state: state.update(mpt_format=3), "upgrade mpt"),
        "foreign": (lambda state: state.pop("masters"), "no valid 'masters'"),
        "missing": (lambda state: state["masters"].pop("b"), "context has 'b'"),
        "extra": (lambda state: state["masters"].update(c=torch.ones(1)), "has 'c'"),
        "shape": (lambda state: state["masters"].update(b=torch.ones(1)), "same shape"),
        "rounded": (lambda state: state["masters"].update(b=half(1, 2, 3)), "bits are lost"),
        "meta": (lambda state: state["masters"].update(b=torch.ones(3, device="meta")), "meta"),
        "scale": (lambda state: state["loss_scaler"].update(scale=NAN), "Invalid scale"),
    },
)
def test_a_bad_checkpoint_changes_nothing(damage, message):
    state = context_of(parameters={"a": torch.zeros(2), "b": torch.zeros(3)}, init_scale=2).state_dict()
    damage(state)
    assert_refused(context_of(), lambda context: context.load_state_dict(state), ValueError, message)


GOOD = {"a": half(1, 1)}
UNKNOWN, MISSHAPEN = GOOD | {"c": None}, GOOD | {"b": half(1)}


@cases(
    ("call", "error", "message"),
    {
        "again": (lambda c: c.initialize(torch.ones(1)), RuntimeError, r"reset\(\)"),
        "get": (lambda c: c.get_working_weights(), KeyError, r"'params'.*\['a', 'b'\]"),
        "step-name": (lambda c: c.step(UNKNOWN, 1), KeyError, r"'c'.*\['a', 'b'\]"),
        "step-shape": (lambda c: c.step(MISSHAPEN, 1), ValueError, r"grads\['b'\] has shape"),
        "step-tensor": (lambda c: c.step(half(1, 1), 1), TypeError, "mapping"),
        "step-double": (lambda c: c.step({"a": torch.ones(2).double()}, 1), TypeError, "float64"),
        "step-rate": (lambda c: c.step(GOOD, -1), ValueError, "learning_rate"),
        "step-tensor-rate": (lambda c: c.step(GOOD, torch.tensor(NAN)), ValueError, "learning_rate"),
        "step-nan-limit": (lambda c: c.step(GOOD, 1, max_grad_norm=NAN), ValueError, "max_grad_norm"),
        "step-zero-limit": (lambda c: c.step(GOOD, 1, max_grad_norm=0), ValueError, "positive"),
        "prepare-name": (lambda c: c.prepare_gradients_for_update(UNKNOWN), KeyError, "'c'"),
        "prepare-shape": (lambda c: c.prepare_gradients_for_update(MISSHAPEN), ValueError, "same shape"),
        "update-name": (lambda c: c.update_master_weights(half(1, 1), 1), KeyError, "'params'"),
        "update-shape": (lambda c: c.update_master_weights(MISSHAPEN, 1), ValueError, "same shape"),
        "update-list": (lambda c: c.update_master_weights([half(1, 1)], 1), TypeError, "mapping"),
        "update-rate": (lambda c: c.update_master_weights(GOOD, INF), ValueError, "finite"),
    },
)
def test_a_bad_call_changes_nothing(call, error, message):
    assert_refused(context_of(), call, error, message)


def test_a_master_that_left_its_buffer_is_refused():
    context = context_of()
    context.get_master_weights("a").data = torch.ones(3)[1:]
    assert_refused(context, lambda c: c.step(GOOD, 1), RuntimeError, "master 'a' has left")


@cases(
    ("parameters", "error", "message"),
    {
        "empty": ({}, ValueError, "at least one"),
        "list": ([torch.ones(1)], TypeError, "mapping"),
        "integers": (torch.arange(2), TypeError, "floating-point"),
        "key": ({0: torch.ones(1)}, TypeError, "strings"),
        "meta": (torch.ones(1, device="meta"), ValueError, "no kernels"),
    },
)
def test_bad_parameters_leave_it_uninitialized(parameters, error, message):
    context = mpt.MixedPrecisionContext()
    with pytest.raises(error, match=message):
        context.initialize(parameters)
    assert not context.is_initialized


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("get_master_weights", ()),
        ("get_working_weights", ()),
        ("cast_weights", ()),
        ("prepare_gradients_for_update", (GOOD,)),
        ("update_master_weights", (GOOD, 1)),
        ("step", (GOOD, 1)),
        ("state_dict", ()),
        ("load_state_dict", ({},)),
    ],
)
def test_use_before_initialize_and_after_close(method, arguments):
    with mpt.MixedPrecisionContext() as context, pytest.raises(RuntimeError, match=r"call initialize\(\)"):
        getattr(context, method)(*arguments)
    with pytest.raises(RuntimeError, match="closed"):
        getattr(context, method)(*arguments)
