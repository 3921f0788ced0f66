"""Functions on gradients: norms, clipping, unscaling and accumulation. See docs/clipping.md.

`grads` is one tensor, an iterable of tensors or a mapping of names to tensors, and `None` entries pass through.
A tensor that is listed twice counts once. Results stay on the device, and autograd does not see these calls.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from mpt.engine import operations, transfer
from mpt.engine.admission import DeviceScalar, Operand
from mpt.engine.arguments import TensorArgs, Tensors, limit
from mpt.engine.binding import PreparedCall
from mpt.engine.distributed import shards
from mpt.engine.norms import any_unit_clipped
from mpt.engine.scale import check_scale
from mpt.engine.settings import Scalar

# From this order on, a norm rounds to the largest magnitude in fp32. The kernels could not hold much higher ones.
_AS_GOOD_AS_INFINITE = 2.0**30


def _operand(grads: Tensors) -> Operand:
    given = TensorArgs(grads, "grads")
    return given.operand(given.distinct())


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
    given = TensorArgs(grads, "grads")
    distinct = given.distinct()
    found = operations.norms(given.operand(distinct), _order(norm_type))
    if len(distinct) == len(given.values):
        return found
    places = np.array([len(distinct) if place is None else place for place in given.places(distinct)], np.int64)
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
    given = TensorArgs(grads, "grads")
    distinct = given.distinct()
    clipped = operations.clip_by_value(given.operand(distinct), limit(max_value, "max_value"), in_place=False).run()
    return given.rebuild(distinct, clipped.outputs)


@torch._disable_dynamo
def clip_by_value_(grads: Tensors, max_value: float = 1.0) -> None:
    """`clip_by_value` in place."""
    operations.clip_by_value(_operand(grads), limit(max_value, "max_value"), in_place=True).run()


def _clip_each(grads: Operand, max_norm: float, in_place: bool) -> PreparedCall:
    return operations.clip_units(grads, None, 1.0, limit(max_norm, "max_norm"), unitwise=False, in_place=in_place).run()


@torch._disable_dynamo
def clip_by_norm(grads: Tensors, max_norm: float = 1.0) -> Any:
    """New tensors, each scaled down to an L2 norm of `max_norm` if its own is above that and finite."""
    given = TensorArgs(grads, "grads")
    distinct = given.distinct()
    return given.rebuild(distinct, _clip_each(given.operand(distinct), max_norm, in_place=False).outputs)


@torch._disable_dynamo
def clip_by_norm_(grads: Tensors, max_norm: float = 1.0) -> torch.Tensor:
    """`clip_by_norm` in place. Returns a 0-dim bool: whether anything was clipped."""
    return any_unit_clipped(_clip_each(_operand(grads), max_norm, in_place=True).plan)


@torch._disable_dynamo
def clip_by_global_norm(grads: Tensors, max_norm: float = 1.0) -> Any:
    """New tensors, all times `max_norm / norm` if their joint L2 norm is above `max_norm` and finite."""
    given = TensorArgs(grads, "grads")
    distinct = given.distinct()
    clipped = operations.clip_globally(given.operand(distinct), limit(max_norm, "max_norm"), 2.0, in_place=False).run()
    return given.rebuild(distinct, clipped.outputs)


@torch._disable_dynamo
def clip_by_global_norm_(grads: Tensors, max_norm: float = 1.0) -> torch.Tensor:
    """`clip_by_global_norm` in place. Returns a 0-dim bool: whether anything was clipped."""
    clipped = operations.clip_globally(_operand(grads), limit(max_norm, "max_norm"), 2.0, in_place=True).run()
    return ~clipped.plan.status.skipped()


def _clip_adaptively(
    grads: Tensors, params: Tensors, clip_ratio: float, eps: float, unitwise: bool, in_place: bool
) -> Any:
    given = TensorArgs(grads, "grads")
    weights = given.paired_with(params, "params")
    distinct = given.distinct(weights, written=given if in_place else None)
    ratio, floor = limit(clip_ratio, "clip_ratio"), limit(eps, "eps")
    clipped = operations.clip_units(
        given.operand(distinct), weights.operand(distinct), ratio, floor, bool(unitwise), in_place
    ).run()
    return any_unit_clipped(clipped.plan) if in_place else given.rebuild(distinct, clipped.outputs, weights)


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


def _divisor(scale: float | torch.Tensor) -> Scalar:
    if not isinstance(scale, torch.Tensor):
        return check_scale(scale, "scale")
    if scale.numel() != 1:
        raise ValueError(f"scale has shape {tuple(scale.shape)}; pass a number or a 0-dim tensor")
    live = DeviceScalar(scale, "scale")
    return check_scale(live.tensor.item(), "scale") if live.tensor.is_cpu else live


@torch._disable_dynamo
def unscale_(grads: Tensors, scale: float | torch.Tensor) -> torch.Tensor:
    """Divides in place, and returns a 0-dim bool: whether any result is not finite. fp16 loses its small values."""
    divisor = _divisor(scale)
    return operations.overflowed(operations.divide(_operand(grads), divisor, in_place=True).run())


@torch._disable_dynamo
def accumulate_(totals: Tensors, grads: Tensors) -> None:
    """`total += grad`, added in fp32 and rounded to nearest even, for any pair of dtypes."""
    given = TensorArgs(grads, "grads")
    targets = given.paired_with(totals, "totals")
    distinct = given.distinct(targets, written=targets)
    operations.add(targets.operand(distinct), given.operand(distinct)).run()


@torch._disable_dynamo
def zero_(grads: Tensors) -> None:
    """Clears in place."""
    operations.zero(_operand(grads)).run()


def _gradients_of(parameters: torch.Tensor | Iterable[torch.Tensor]) -> Operand:
    given = TensorArgs(parameters, "parameters")
    shards.check_each(given.values, given.name)
    grads = TensorArgs([None if p is None else p.grad for p in given.values], "")
    distinct = grads.distinct()
    return Operand(grads.operand(distinct).tensors, lambda k: f"the gradient of {given.name(distinct[k])}")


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
    norm = (
        operations.clip_globally(grads, limit(max_norm, "max_norm"), order, in_place=True).run().plan.status.last_norm()
    )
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
    operations.clip_by_value(_gradients_of(parameters), limit(clip_value, "clip_value"), in_place=True).run()
