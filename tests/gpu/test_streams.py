"""A step runs in the current stream, and its uploads do not race."""

import contextlib

import pytest
import torch

import mpt
from tests.gpu.helpers import Loop, each_loop, keep_busy, on_a_side_stream
from tests.helpers import (
    FP16,
    NAN,
    cases,
)

pytestmark = pytest.mark.backends("cuda")


@each_loop
def test_a_host_far_ahead_of_the_gpu_neither_races_nor_waits(device, options):
    """All uploads are queued before the first one runs. This also sees waits outside torch, in the driver."""
    patient = Loop(device, **options)
    for grads in patient.batches:
        patient.feed(grads)
        torch.cuda.synchronize()

    for _ in range(2):  # The first time, torch's allocators may have to grow, for which the driver may wait.
        hasty = Loop(device, **options)
        hasty.feed(hasty.batches[0])
        free = keep_busy()
        hasty.feed_the_rest()
        waited = free.query()
        hasty.assert_same_as(patient)
    assert not waited


@cases("options", {"plain": {}, "scaler": {"dtype": FP16, "scaler": mpt.LossScaler}})
def test_a_step_runs_in_the_current_stream(device, options):
    """In any other stream it would run before its gradients are written."""
    expected, loop = Loop(device, **options), Loop(device, **options)
    for grads in expected.batches[:3]:
        expected.feed(grads)

    late = [[torch.full_like(p, NAN) for p in loop.params] for _ in range(2)]
    with on_a_side_stream():
        loop.feed(loop.batches[0])
        keep_busy()
        for grads, values in zip(late, loop.batches[1:], strict=False):
            for grad, value in zip(grads, values, strict=True):
                grad.copy_(value)
            loop.feed(grads)
    loop.assert_same_as(expected)


@cases("count", {"alone": 4, "in-buckets": 128})
def test_updates_in_backward_follow_each_gradients_stream(device, count):
    def run(in_backward):
        torch.manual_seed(0)
        params = [torch.nn.Parameter(torch.randn(512, 512, device=device)) for _ in range(count)]
        opt = mpt.AdamW(params)
        for _ in range(3):
            with on_a_side_stream():
                aside = sum(p.square().sum() for p in params[: count // 2 - 1])
            torch.cuda.synchronize()
            loss = aside + sum(p.square().sum() for p in params[count // 2 - 1 :])
            with opt.in_backward() if in_backward else contextlib.nullcontext():
                loss.backward()
            if not in_backward:
                opt.step()
                opt.zero_grad()
            torch.cuda.synchronize()
        return torch.stack(params)

    assert torch.equal(run(True), run(False))
