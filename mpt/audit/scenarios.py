"""The calls of the public API that the audit makes, and through which it reaches the kernels.

The product of rules and formats is too large to compile. This set covers every rule, every gradient dtype, every
pair of weight dtype and master format, and the variants with the most streams, which need the most registers.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import bfloat16, float16, float32, int8

import mpt
from mpt.kernels.backends import backend_for
from mpt.kernels.launches import Queue
from mpt.kernels.tables import Partial, Segment

Scenario = Callable[[], object]


def parameters(
    dtype: torch.dtype, grad_dtype: torch.dtype | None = None, shapes: Sequence[Any] = (3, 40, 500)
) -> list[torch.nn.Parameter]:
    """Several parameters, so that a launch for each would show. No kernel is specialised on a size."""
    params = [torch.nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in shapes]
    for p in params:
        p.grad_dtype = grad_dtype or dtype
        p.grad = torch.ones_like(p, dtype=p.grad_dtype)
    return params


def step(optimizer: Any, dtype: torch.dtype, grad_dtype: torch.dtype | None = None, **options: Any) -> Scenario:
    return lambda: optimizer(parameters(dtype, grad_dtype), **options).step()


def muon_step(dtype: torch.dtype, grad_dtype: torch.dtype | None = None, **options: Any) -> Scenario:
    """Matrices of one shape, which make one batch."""
    return lambda: mpt.Muon(parameters(dtype, grad_dtype, [(4, 10)] * 3), **options).step()


def adafactor_step(shape: tuple[int, ...], dtype: torch.dtype, **options: Any) -> Scenario:
    """The shape decides which kernels take the sums over rows and columns."""
    return lambda: mpt.Adafactor(parameters(dtype, None, [shape] * 3), **options).step()


def scaled_step(optimizer: Any, dtype: torch.dtype, unscale_first: bool = False, **options: Any) -> Scenario:
    def run() -> None:
        scaler, opt = mpt.LossScaler(), optimizer(parameters(dtype), **options)
        if unscale_first:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()

    return run


def tensors(dtype: torch.dtype) -> list[torch.Tensor]:
    return [p.detach() for p in parameters(dtype)]


def context_step(**options: Any) -> None:
    context = mpt.MixedPrecisionContext(**options)
    context.initialize({str(k): weight for k, weight in enumerate(tensors(float32))})
    grads = {name: torch.ones_like(context.get_working_weights(name)) for name in context.parameter_names}
    context.step(grads, 0.1, max_grad_norm=1.0)


def step_with_two_rules() -> None:
    first, *others = parameters(bfloat16)
    groups: list[dict[str, Any]] = [{"params": [first]}, {"params": others, "momentum": 0.9}]
    mpt.SGD(groups).step()


def norm_of_a_large_model() -> None:
    """Large enough that its chunks' sums are folded first. Nothing touches the memory, so it takes none."""
    mpt.global_norm([torch.empty(300_000_000, dtype=bfloat16)])


def sum_segments() -> None:
    """Calls the back end directly, since the public API launches this only for several devices or ranks."""
    values, sums, faults = torch.zeros((3, 1, Partial.COUNT), dtype=torch.float64)
    segments = torch.zeros((1, Segment.COUNT), dtype=torch.int64)
    Queue([backend_for(values.device).sum_segments(values, segments, sums, faults)]).run()


# The names are keys in the JSON file: a renamed scenario reads as one that has vanished.
SCENARIOS: dict[str, Scenario] = {
    "adamw-bf16": step(mpt.AdamW, bfloat16, max_grad_norm=1.0),
    "adamw-bf16-unchecked": step(mpt.AdamW, bfloat16, skip_nonfinite=False),
    "adamw-fp32": step(mpt.AdamW, float32, max_grad_norm=1.0),
    "adamw-fp32-unscale": scaled_step(mpt.AdamW, float32, unscale_first=True),
    "adamw-fp16-scaler": scaled_step(mpt.AdamW, float16, max_grad_norm=1.0),
    "adam-bf16": step(mpt.Adam, bfloat16, weight_decay=0.1),
    "amsgrad-bf16-fp32-grads": step(mpt.Adam, bfloat16, float32, amsgrad=True),
    "amsgrad-bf16-fp32-grads-full-master": step(mpt.Adam, bfloat16, float32, amsgrad=True, master="fp32"),
    "sgd-fp32": step(mpt.SGD, float32),
    "sgd-momentum-bf16-unscale": scaled_step(mpt.SGD, bfloat16, unscale_first=True, momentum=0.9),
    "adamw-bf16-bf16-moments": step(mpt.AdamW, bfloat16, state_dtype=bfloat16),
    "adamw-bf16-no-master": step(mpt.AdamW, bfloat16, master="none", state_dtype=bfloat16),
    "amsgrad-fp16-no-master": step(mpt.Adam, float16, amsgrad=True, master="none", state_dtype=bfloat16),
    "adamw-bf16-int8-moments": step(mpt.AdamW, bfloat16, state_dtype=int8),
    "adamw-bf16-no-master-int8-moments": step(mpt.AdamW, bfloat16, master="none", state_dtype=int8),
    "lion-bf16-int8-moments": step(mpt.Lion, bfloat16, state_dtype=int8),
    "lamb-bf16-int8-moments": step(mpt.Lamb, bfloat16, state_dtype=int8),
    "lion-bf16": step(mpt.Lion, bfloat16),
    "lamb-bf16": step(mpt.Lamb, bfloat16, max_grad_norm=1.0),
    "lamb-fp32": step(mpt.Lamb, float32),
    "lamb-bf16-fp32-grads-adaptive": step(mpt.Lamb, bfloat16, float32, clip_value=1.0, adaptive_clip=0.01),
    "rmsprop-bf16": step(mpt.RMSprop, bfloat16),
    "rmsprop-centered-bf16-fp32-grads": step(mpt.RMSprop, bfloat16, float32, centered=True, momentum=0.9),
    "adamw-bf16-clip-value": step(mpt.AdamW, bfloat16, clip_value=1.0, max_grad_norm=1.0),
    "amsgrad-bf16-fp32-grads-adaptive": step(
        mpt.Adam, bfloat16, float32, amsgrad=True, clip_value=1.0, adaptive_clip=0.01
    ),
    "clip-adaptive-bf16": lambda: mpt.clip_adaptive_(tensors(bfloat16), tensors(bfloat16)),
    "clip-by-norm-fp16-copying": lambda: mpt.clip_by_norm(tensors(float16)),
    "clip-by-value-fp32": lambda: mpt.clip_by_value_(tensors(float32)),
    "clip-by-global-norm-bf16": lambda: mpt.clip_by_global_norm_(tensors(bfloat16)),
    "clip-by-global-norm-fp32-copying": lambda: mpt.clip_by_global_norm(tensors(float32)),
    "norm-1-fp16": lambda: mpt.global_norm(tensors(float16), 1),
    "norm-inf-fp32": lambda: mpt.global_norm(tensors(float32), math.inf),
    "norm-3-bf16": lambda: mpt.global_norm(tensors(bfloat16), 3),
    "accumulate-bf16-into-fp32": lambda: mpt.accumulate_(tensors(float32), tensors(bfloat16)),
    "zero-bf16": lambda: mpt.zero_(tensors(bfloat16)),
    "context-step": context_step,
    "sgd-two-rules": step_with_two_rules,
    "norm-large-bf16": norm_of_a_large_model,
    "sum-segments": sum_segments,
    "context-adamw": partial(context_step, optimizer=mpt.AdamW),
    "adamw-bf16-ema": step(mpt.AdamW, bfloat16, ema_decay=0.999),
    "adamw-fp16-fp32-grads-ema": step(mpt.AdamW, float16, float32, ema_decay=0.999),
    "adamw-bf16-adaptive-ema": step(mpt.AdamW, bfloat16, adaptive_clip=0.01, ema_decay=0.999),
    "adamw-bf16-int8-moments-ema": step(mpt.AdamW, bfloat16, state_dtype=int8, ema_decay=0.999),
    "adamw-bf16-bf16-moments-ema": step(mpt.AdamW, bfloat16, state_dtype=bfloat16, ema_decay=0.999),
    "amsgrad-bf16-fp32-grads-full-master-ema": step(
        mpt.Adam, bfloat16, float32, amsgrad=True, master="fp32", ema_decay=0.999
    ),
    "muon-bf16": muon_step(bfloat16, max_grad_norm=1.0),
    "muon-bf16-int8-moments": muon_step(bfloat16, state_dtype=int8),
    "muon-bf16-fp32-grads-full-master-ema": muon_step(bfloat16, float32, master="fp32", ema_decay=0.999),
    "adafactor-bf16": adafactor_step((300, 300), bfloat16, max_grad_norm=1.0),
    "adafactor-bf16-no-master-adaptive": adafactor_step((300, 300), bfloat16, master="none", adaptive_clip=0.01),
    "adafactor-fp32-convolution": adafactor_step((4, 4, 3, 3), float32),
    "adafactor-bf16-pointwise": adafactor_step((4, 4, 1, 1), bfloat16),
    "adafactor-bf16-vector": adafactor_step((40,), bfloat16),
    "schedule-free-bf16": step(mpt.AdamWScheduleFree, bfloat16, max_grad_norm=1.0),
    "prodigy-bf16": step(mpt.Prodigy, bfloat16, max_grad_norm=1.0),
    "prodigy-bf16-int8-moments": step(mpt.Prodigy, bfloat16, state_dtype=int8),
    "master-optimizer-bf16": step(partial(mpt.MasterOptimizer, torch.optim.SGD), bfloat16, max_grad_norm=1.0),
    "master-optimizer-fp32": step(partial(mpt.MasterOptimizer, torch.optim.SGD), float32),
}
