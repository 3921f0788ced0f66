"""DeepSpeed's CPU Adam kernel, with the clip and the casts arranged around it to cost as little as they can."""

import math
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mpt.bench.optimizers import ADAMW
from mpt.bench.recipes import ManualAdam
from mpt.bench.workloads import MAX_GRAD_NORM, Problem

# 2 MiB in fp32: small enough to stay in cache from one call to the next, and large enough to hide a call's cost.
CHUNK_ELEMENTS = 2**19
ROW_ELEMENTS = 4096


class _Chunk(NamedTuple):
    weight: Tensor
    master: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


def _split(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).split(CHUNK_ELEMENTS)


def _row_norms(tensor: Tensor) -> list[Tensor]:
    """The norms of short rows and of the rest. Threads share the rows, and their roundings to bf16 average out."""
    flat = tensor.view(-1)
    end = len(flat) - len(flat) % ROW_ELEMENTS
    parts = (flat[:end].view(-1, ROW_ELEMENTS), flat[end:].unsqueeze(0))
    return [torch.linalg.vector_norm(part, dim=1) for part in parts if part.numel()]


class CpuAdam(ManualAdam):
    """Two passes: the norm, then the update with the clip and the loss scale as `grad_scale`.

    The kernel takes only fp32 gradients beside fp32 masters. `DeepSpeedCPUAdam.step` would need them all in
    memory, so this calls the kernel as `step` does, but on one chunk at a time, cast into a buffer that stays in
    cache. A step whose norm is not finite is skipped.
    """

    name = package = "deepspeed"

    def __init__(self, problem: Problem, weights: list[nn.Parameter]) -> None:
        super().__init__(problem, weights)
        self.chunks = [
            _Chunk(*views)
            for weight, *state in zip(weights, self.masters, self.firsts, self.seconds, strict=True)
            for views in zip(*map(_split, (weight.detach(), *state)), strict=True)
        ]
        buffer = torch.empty(max(len(chunk.master) for chunk in self.chunks))
        self.buffers = [buffer[: len(chunk.master)] for chunk in self.chunks]
        self.steps = 0
        # It builds the extension, and owns the kernel's C++ object.
        self.adam = import_module("deepspeed.ops.adam").DeepSpeedCPUAdam(self.masters, adamw_mode=True, **ADAMW)
        # Older releases have neither feature. The bf16 write needs AVX-512 or NEON.
        self.scales_grads = hasattr(self.adam, "grad_scale_supported") and self.adam.grad_scale_supported()
        self.writes_bf16 = (
            problem.dtype == torch.bfloat16 and hasattr(self.adam, "copy_supported") and self.adam.copy_supported()
        )

    @torch.no_grad()
    def step(self) -> None:
        whole: list[Any] = [weight.grad for weight in self.weights]
        grads = [view for grad in whole for view in _split(grad)]
        loss_scale = self.problem.loss_scale or 1.0
        # In fp16 torch's norm is slower than a cast and an fp32 norm together, and its result may overflow.
        measured = map(Tensor.copy_, self.buffers, grads) if self.problem.dtype == torch.float16 else whole
        norm = torch.cat([rows for values in measured for rows in _row_norms(values)]).double().norm().item()
        if not math.isfinite(norm):
            return
        grad_scale = min(1.0, MAX_GRAD_NORM / (norm / loss_scale + 1e-6)) / loss_scale

        self.steps += 1
        kernels, bias_correction = self.adam.ds_opt_adam, True
        hyperparameters = (ADAMW["lr"], *ADAMW["betas"], ADAMW["eps"], ADAMW["weight_decay"], bias_correction)
        settings = (self.adam.opt_id, self.steps, *hyperparameters)
        for chunk, grad, buffer in zip(self.chunks, grads, self.buffers, strict=True):
            values = grad if grad.dtype == torch.float32 else buffer.copy_(grad)
            moments = (chunk.exp_avg, chunk.exp_avg_sq)
            if self.writes_bf16:
                kernels.adam_update_scaled_copy(*settings, chunk.master, values, *moments, grad_scale, chunk.weight)
                continue
            if self.scales_grads:
                kernels.adam_update_scaled(*settings, chunk.master, values, *moments, grad_scale)
            else:
                kernels.adam_update(*settings, chunk.master, torch.mul(values, grad_scale, out=buffer), *moments)
            if chunk.weight.dtype != torch.float32:
                chunk.weight.copy_(chunk.master)

    def state(self) -> list[Tensor]:
        return [*super().state(), *self.buffers]
