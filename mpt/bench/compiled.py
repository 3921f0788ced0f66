"""The peer that leaves the fusing to `torch.compile`."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mpt.bench.optimizers import ADAMW
from mpt.bench.recipes import ManualAdam
from mpt.bench.workloads import MAX_GRAD_NORM, Problem


def _step(weights: Any, grads: Any, masters: Any, firsts: Any, seconds: Any, count: Tensor, scale: float) -> None:
    """Multi-tensor operations, which the compiler also fuses across tensors on a GPU."""
    lr, (beta1, beta2) = ADAMW["lr"], ADAMW["betas"]
    grads = [grad.float() for grad in grads]
    norm = torch.stack([grad.square().sum() for grad in grads]).sum().sqrt() / scale
    grads = torch._foreach_mul(grads, (MAX_GRAD_NORM / norm).clamp(max=1.0) / scale)
    count += 1
    torch._foreach_lerp_(firsts, grads, 1 - beta1)
    torch._foreach_lerp_(seconds, torch._foreach_mul(grads, grads), 1 - beta2)
    roots = torch._foreach_sqrt(torch._foreach_mul(seconds, (1 / (1 - beta2**count)).float()))
    directions = torch._foreach_div(firsts, torch._foreach_add(roots, ADAMW["eps"]))
    torch._foreach_mul_(masters, 1 - lr * ADAMW["weight_decay"])
    torch._foreach_sub_(masters, torch._foreach_mul(directions, (lr / (1 - beta1**count)).float()))
    if weights:
        torch._foreach_copy_(weights, masters)


class Compiled(ManualAdam):
    """Unscale, clip, AdamW and both casts as one graph. The bytes are those of two fully fused passes."""

    name = "compile"
    less_work: ClassVar = {"fp16": "a fixed loss scale, with no check for overflow"}
    temporary_bytes = 12
    on_request = "compiling the step of a whole model is slow"

    def __init__(self, problem: Problem, weights: list[nn.Parameter]) -> None:
        super().__init__(problem, weights)
        self.copies = [] if problem.dtype == torch.float32 else [weight.detach() for weight in weights]
        self.count = torch.zeros((), dtype=torch.float64, device=problem.device)
        torch.compiler.reset()  # Each problem is a recompilation, and torch allows only a few.
        self.compiled = torch.compile(_step, fullgraph=True, dynamic=False)

    @torch.no_grad()
    def step(self) -> None:
        grads, scale = [weight.grad for weight in self.weights], self.problem.loss_scale or 1.0
        self.compiled(self.copies, grads, self.masters, self.firsts, self.seconds, self.count, scale)
