"""The gradient functions do not wait, and replay in a graph."""

import pytest
import torch

import mpt
from tests.gpu.helpers import capture, draws, waits_are_errors
from tests.helpers import (
    BF16,
    assert_equal,
)

pytestmark = pytest.mark.backends("cuda")


def all_kinds_of_call(grads, weights):
    """Short and long units, both kinds of norm, and a clip that decides on the device."""
    found = [mpt.norms(grads), mpt.global_norm(grads, 3), mpt.clip_adaptive_(grads, weights, 0.5)]
    return [*found, mpt.clip_by_global_norm_(grads, 1.0), mpt.unscale_(grads, 2.0), *grads]


def test_gradient_functions_do_not_wait(device):
    first, second, weights = draws(device, BF16, 3, seed=0)
    all_kinds_of_call(first, weights)
    with waits_are_errors():
        all_kinds_of_call(second, weights)


def test_gradient_functions_replay_in_a_graph(device):
    values, grads, weights = draws(device, BF16, 3, seed=0)
    expected, captured = all_kinds_of_call([value.clone() for value in values], weights), []
    replay = capture(lambda: captured.extend(all_kinds_of_call(grads, weights)))
    for _ in range(2):
        torch._foreach_copy_(grads, values)
        replay()
        for actual, wanted in zip(captured, expected, strict=True):
            assert_equal(actual, wanted)
