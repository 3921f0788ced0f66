"""Steps in CUDA graphs."""

import pytest
import torch

import mpt
from tests.gpu.helpers import Loop, capture, on_a_side_stream
from tests.helpers import (
    FP16,
    INF,
    assert_equal,
    assert_ulps,
    cases,
    parameter,
)

pytestmark = pytest.mark.backends("cuda")


def test_a_tensor_lr_stays_live_in_a_graph(device):
    p, lr = parameter([1.0], device, grad=1.0), torch.zeros((), device=device)
    opt = mpt.SGD([p], lr=lr)
    opt.step()
    replay = capture(opt.step)
    for value in (0.1, 0.01):
        lr.fill_(value)
        replay()
    assert_ulps(p, 0.89, 2)


@pytest.mark.parametrize("eager_steps", [(), (2, 5, 6)], ids=["replays only", "eager steps between"])
@cases("options", {"plain": {}, "scaler": {"dtype": FP16, "scaler": mpt.LossScaler}})
def test_a_replayed_iteration_equals_an_eager_one(device, options, eager_steps):
    """The gradients are allocated inside the capture. One batch overflows."""
    expected, loop = Loop(device, **options), Loop(device, **options)
    batches = loop.batches[:10]
    batches[3][1][7:8].fill_(INF)
    for batch in batches:
        expected.learn(batch)

    with on_a_side_stream():  # as torch asks of the backward pass before a capture
        loop.learn(batches[0])
    inputs = [torch.zeros_like(x) for x in batches[0]]
    replay = capture(lambda: loop.learn(inputs))
    for index, batch in enumerate(batches[1:], 1):
        if index in eager_steps:
            loop.learn(batch)
        else:
            for target, x in zip(inputs, batch, strict=True):
                target.copy_(x)
            replay()
    loop.assert_same_as(expected)
    assert loop.opt.skipped_steps == 1


def test_graphs_and_eager_steps_each_keep_their_own_gradients_and_numbers(device):
    p = parameter([0.0], device, grad=0.0)
    opt = mpt.SGD([p], lr=1.0)
    opt.step()
    grads, replays = [torch.full_like(p, value) for value in (1.0, 4.0, 16.0)], []
    for grad, lr in zip(grads, (1.0, 2.0), strict=False):
        p.grad, opt.param_groups[0]["lr"] = grad, lr
        replays.append(capture(opt.step))
    p.grad, opt.param_groups[0]["lr"] = grads[2], 4.0
    for _ in range(2):
        for step in (replays[0], opt.step, replays[1], opt.step):
            step()
    assert_equal(p, -2 * (1 + 64 + 8 + 64))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("steps_before", [0, 1], ids=["first step", "new storage"])
def test_binding_during_a_capture_is_an_error_that_changes_nothing(device, steps_before):
    p = parameter([4.0], device, grad=1.0)
    opt = mpt.SGD([p], lr=1.0)
    for _ in range(steps_before):
        opt.step()
    p.data = p.data.clone()
    with pytest.raises(RuntimeError, match="eager step"):
        capture(opt.step)
    opt.step()
    assert_equal(p, 3 - steps_before)
