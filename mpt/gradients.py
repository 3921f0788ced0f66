"""Functions on gradients: norms, clipping, unscaling and accumulation. See docs/clipping.md.

`grads` is one tensor, an iterable of tensors or a mapping of names to tensors, and `None` entries pass through.
A tensor that is listed twice counts once. Results stay on the device, and autograd does not see these calls.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from mpt.engine import operations, shards, transfer
from mpt.engine.jobs import Operand
from mpt.engine.scale import check_scale
from mpt.forms import Form, Tensors, limit

# From this order on, a norm rounds to the largest magnitude in fp32. The kernels could not hold much higher ones.
_AS_GOOD_AS_INFINITE = 2.0**30


def _operand(grads: Tensors) -> Operand:
    form = Form(grads, "grads")
    return form.operand(form.distinct())


def _order(norm_type: Any) -> float:
    try:
        order = float(norm_type)
    except (TypeError, ValueError):
        raise TypeError(f"Invalid norm_type: {norm_type!r}; pass a positive number or inf") from None
    if not order > 0:
        raise ValueError(f"Invalid norm_type: {norm_type!r}; pass a positive number or inf")
    return math.inf if order >= _AS_GOOD_AS_INFINITE else order


@torch._disable_dynamo
def global_norm(grads: Tensors, norm_type: float | str = 2.0) -> torch.Tensor:
    """One 0-dim fp32 norm over everything; 0 for nothing. It is right whenever the true value fits in fp32."""
    return operations.global_norm(_operand(grads), _order(norm_type))


@torch._disable_dynamo
def norms(grads: Tensors, norm_type: float | str = 2.0) -> torch.Tensor:
    """A 1-D fp32 tensor with each entry's norm, and 0 for `None`."""
    form = Form(grads, "grads")
    distinct = form.distinct()
    found = operations.norms(form.operand(distinct), _order(norm_type))
    if len(distinct) == len(form.values):
        return found
    places = np.array([len(distinct) if place is None else place for place in form.places(distinct)], np.int64)
    return torch.cat([found, found.new_zeros(1)])[transfer.to_device(places, found.device)]


def are_gradients_exploding(grads: Tensors, threshold: float = 1e6) -> torch.Tensor:
    """A 0-dim bool: the global norm is above the threshold, or is not finite."""
    threshold = limit(threshold, "threshold")
    norm = global_norm(grads)
    return (norm > threshold) | ~norm.isfinite()


def are_gradients_vanishing(grads: Tensors, threshold: float = 1e-7) -> torch.Tensor:
    """A 0-dim bool: the global norm is below the threshold."""
    threshold = limit(threshold, "threshold")
    return global_norm(grads) < threshold


@torch._disable_dynamo
def clip_by_value(grads: Tensors, max_value: float = 1.0) -> Any:
    """New tensors, clamped to ±`max_value`. A NaN stays one."""
    form = Form(grads, "grads")
    distinct = form.distinct()
    copies = operations.clip_by_value(form.operand(distinct), limit(max_value, "max_value"), in_place=False)
    return form.rebuild(distinct, copies)


@torch._disable_dynamo
def clip_by_value_(grads: Tensors, max_value: float = 1.0) -> None:
    """`clip_by_value` in place."""
    operations.clip_by_value(_operand(grads), limit(max_value, "max_value"), in_place=True)


def _clip_each(grads: Operand, max_norm: float, in_place: bool) -> operations.Clipped:
    return operations.clip_units(grads, None, 1.0, limit(max_norm, "max_norm"), unitwise=False, in_place=in_place)


@torch._disable_dynamo
def clip_by_norm(grads: Tensors, max_norm: float = 1.0) -> Any:
    """New tensors, each scaled down to an L2 norm of `max_norm` if its own is above that and finite."""
    form = Form(grads, "grads")
    distinct = form.distinct()
    return form.rebuild(distinct, _clip_each(form.operand(distinct), max_norm, in_place=False).copies)


@torch._disable_dynamo
def clip_by_norm_(grads: Tensors, max_norm: float = 1.0) -> torch.Tensor:
    """`clip_by_norm` in place. Returns a 0-dim bool: whether anything was clipped."""
    return _clip_each(_operand(grads), max_norm, in_place=True).job.batch.any_unit_clipped()


@torch._disable_dynamo
def clip_by_global_norm(grads: Tensors, max_norm: float = 1.0) -> Any:
    """New tensors, all times `max_norm / norm` if their joint L2 norm is above `max_norm` and finite."""
    form = Form(grads, "grads")
    distinct = form.distinct()
    clipped = operations.clip_globally(form.operand(distinct), limit(max_norm, "max_norm"), 2.0, in_place=False)
    return form.rebuild(distinct, clipped.copies)


@torch._disable_dynamo
def clip_by_global_norm_(grads: Tensors, max_norm: float = 1.0) -> torch.Tensor:
    """`clip_by_global_norm` in place. Returns a 0-dim bool: whether anything was clipped."""
    clipped = operations.clip_globally(_operand(grads), limit(max_norm, "max_norm"), 2.0, in_place=True)
    return ~clipped.job.ledger.skipped()


def _clip_adaptively(
    grads: Tensors, params: Tensors, clip_ratio: float, eps: float, unitwise: bool, in_place: bool
) -> Any:
    form = Form(grads, "grads")
    weights = form.paired_with(params, "params")
    distinct = form.distinct(weights)
    if in_place:
        form.check_written_once(distinct, weights)
    ratio, floor = limit(clip_ratio, "clip_ratio"), limit(eps, "eps")
    clipped = operations.clip_units(
        form.operand(distinct), weights.operand(distinct), ratio, floor, bool(unitwise), in_place
    )
    return clipped.job.batch.any_unit_clipped() if in_place else form.rebuild(distinct, clipped.copies, weights)


@torch._disable_dynamo
def clip_adaptive(
    grads: Tensors, params: Tensors, clip_ratio: float = 0.01, *, eps: float = 1e-3, unitwise: bool = True
) -> Any:
    """New tensors, with each unit's norm held to `clip_ratio * max(‖w‖, eps)` (Brock et al., 2021).

    A unit is one index of dimension 0; it is the whole tensor if that has at most one dimension, or with
    `unitwise=False`. A unit whose norm is not finite is left alone.
    """
    return _clip_adaptively(grads, params, clip_ratio, eps, unitwise, in_place=False)


@torch._disable_dynamo
def clip_adaptive_(
    grads: Tensors, params: Tensors, clip_ratio: float = 0.01, *, eps: float = 1e-3, unitwise: bool = True
) -> torch.Tensor:
    """`clip_adaptive` in place. Returns a 0-dim bool: whether anything was clipped."""
    return _clip_adaptively(grads, params, clip_ratio, eps, unitwise, in_place=True)


@torch._disable_dynamo
def unscale_(grads: Tensors, scale: float | torch.Tensor) -> torch.Tensor:
    """Divides in place, and returns a 0-dim bool: whether any result is not finite. fp16 loses its small values."""
    if isinstance(scale, torch.Tensor):
        if scale.numel() != 1:
            raise ValueError(f"scale has shape {tuple(scale.shape)}; pass a number or a 0-dim tensor")
        scale = scale.item() if scale.is_cpu else scale
    divisor = scale if isinstance(scale, torch.Tensor) else check_scale(scale, "scale")
    return operations.divide(_operand(grads), divisor, in_place=True)[1]


@torch._disable_dynamo
def accumulate_(totals: Tensors, grads: Tensors) -> None:
    """`total += grad`, added in fp32 and rounded to nearest even, for any pair of dtypes."""
    form = Form(grads, "grads")
    targets = form.paired_with(totals, "totals")
    distinct = form.distinct(targets)
    targets.check_written_once(distinct, form)
    operations.add(targets.operand(distinct), form.operand(distinct))


@torch._disable_dynamo
def zero_(grads: Tensors) -> None:
    """Clears in place."""
    operations.zero(_operand(grads))


def _gradients_of(parameters: torch.Tensor | Iterable[torch.Tensor]) -> Operand:
    form = Form(parameters, "parameters")
    for index, param in enumerate(form.values):
        shards.check(param, form.name(index))
    form.values = [None if p is None else p.grad for p in form.values]
    operand = form.operand(form.distinct())
    return Operand(operand.tensors, lambda k: f"the gradient of {operand.name(k)}")


@torch._disable_dynamo
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Stands in for `torch.nn.utils.clip_grad_norm_`, and returns the norm in fp32.

    Unlike torch's, it adds no epsilon, and leaves the gradients alone if the norm is not finite.
    """
    grads, order = _gradients_of(parameters), _order(norm_type)
    norm = operations.clip_globally(grads, limit(max_norm, "max_norm"), order, in_place=True).job.ledger.last_norm()
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(
            f"The total norm of order {order} for gradients from `parameters` is non-finite, so it cannot be "
            "clipped; the gradients are untouched. Skip this step, or set `error_if_nonfinite=False`"
        )
    return norm


@torch._disable_dynamo
def clip_grad_value_(
    parameters: torch.Tensor | Iterable[torch.Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Stands in for `torch.nn.utils.clip_grad_value_`."""
    operations.clip_by_value(_gradients_of(parameters), limit(clip_value, "clip_value"), in_place=True)
