"""The host's time for a step on the Triton path: a stand-in driver takes the launches and does nothing."""

import itertools

import pytest
import torch

import mpt

standin = pytest.importorskip("mpt.kernels.gpu.standin")


class IdleDriver(standin.StandInDriver):
    def run(self, launch):
        pass


@pytest.mark.parametrize("moving", [False, True], ids=["still", "moving-gradients-and-lr"])
def test_host_time_for_300_tensors(benchmark, moving):
    params = [torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16)) for _ in range(300)]
    grads = itertools.cycle([[torch.ones_like(p) for p in params] for _ in range(1 + moving)])
    opt = mpt.AdamW(params, max_grad_norm=1.0)

    def backward():
        for p, grad in zip(params, next(grads), strict=True):
            p.grad = grad
        opt.param_groups[0]["lr"] *= 0.999 if moving else 1

    with standin.standing_in(IdleDriver()):
        benchmark.pedantic(opt.step, setup=backward, rounds=500, warmup_rounds=5)
