"""The operations on lists of tensors. Results stay on the device. One that returns a `PreparedCall` has not run it."""

import functools
import math
from collections.abc import Sequence
from functools import partial

import torch

from mpt.engine import admission, recent
from mpt.engine.admission import DeviceScalar, Operand
from mpt.engine.binding import Operands, PreparedCall
from mpt.engine.distributed import shards
from mpt.engine.norms import each_norm, joint_norm
from mpt.engine.plan import Stages
from mpt.engine.recent import OpSpec
from mpt.engine.settings import GroupSettings, Scalar, Settings, StepSettings
from mpt.kernels import rules
from mpt.kernels.launches import HOST, Launch, Queue
from mpt.kernels.specs import Norm
from mpt.kernels.tables import OnNonfinite, Row

GRAD, WEIGHT, REFERENCE = map(int, (Row.GRAD, Row.WEIGHT, Row.REFERENCE))

_op = functools.cache(OpSpec)  # equal arguments give the same object
_NO_STEP, _NO_SETTINGS = StepSettings(), Settings()
_UPDATE, _DECIDE_AND_UPDATE = Stages(measure=False, decide=False), Stages(measure=False)

_GLOBAL_NORM = OpSpec(rules.COPY, Stages(update=False))
_COPY, _ADD, _ZERO = OpSpec(rules.COPY, _UPDATE), OpSpec(rules.ADD, _UPDATE), OpSpec(rules.ZERO, _UPDATE, in_place=True)
# Each pair holds the copying operation, then the in-place one, and is indexed by `in_place`.
_CLAMP = (
    OpSpec(rules.COPY, _UPDATE, clamps=True, copies=True),
    OpSpec(rules.SHRINK, _UPDATE, clamps=True, in_place=True),
)
_DIVIDE = (
    OpSpec(rules.DIVIDE, _DECIDE_AND_UPDATE, copies=True, copy_dtype=torch.float32),
    OpSpec(rules.DIVIDE, _DECIDE_AND_UPDATE, in_place=True),
)
_RESCALE = {
    measure: (
        OpSpec(rules.SCALED_COPY, Stages(measure), copies=True),
        OpSpec(rules.RESCALE, Stages(measure), in_place=True),
    )
    for measure in (False, True)
}


def _prepare(op: OpSpec, operands: Operands, settings: Settings = _NO_SETTINGS) -> PreparedCall:
    """Raises, with nothing written, unless the kernels can take the operands."""
    admission.check_not_tracing()
    for operand in operands.values():
        if shards.any_wrapped(operand.tensors):
            return _prepare_on_shards(op, operands, settings)
    return recent.bind(op, operands).prepare(operands, settings, op.stages)


def _prepare_on_shards(op: OpSpec, operands: Operands, settings: Settings) -> PreparedCall:
    """Redistributes every operand like the written one, or else like the gradient, after reducing any Partial."""
    leader = operands.get(WEIGHT, operands[GRAD])
    for operand in operands.values():
        for index, (tensor, partner) in enumerate(zip(operand.tensors, leader.tensors, strict=True)):
            shards.check(tensor, operand.name(index), may_be_partial=True)
            shards.check_partner(tensor, operand.name(index), partner, leader.name(index))
    wholes = list(map(shards.reduced, leader.tensors))
    local = {}
    for column, operand in operands.items():
        placed = wholes if operand is leader else map(shards.placed_like, operand.tensors, wholes)
        local[column] = Operand(list(map(shards.local, placed)), operand.name)
    call = recent.bind(op, local, wholes).prepare(local, settings, op.stages)
    launches = list(call.queue.launches)
    if op.in_place or WEIGHT in operands:
        pairs = zip(leader.tensors, wholes, strict=True)
        back = (partial(given.detach().copy_, whole) for given, whole in pairs if whole is not given)
        launches += [Launch(HOST, (copy,)) for copy in back]
        torch.autograd.graph.increment_version(leader.tensors)
    alive: Sequence[torch.Tensor] = [*call.copies, *(t for operand in local.values() for t in operand.tensors)]
    return PreparedCall(call.plan, Queue(launches), list(map(shards.wrapped_like, call.outputs, wholes)), alive)


def _norms(grads: Operand, order: float) -> torch.Tensor:
    kind = {2.0: Norm.SQUARES, 1.0: Norm.MAGNITUDES, math.inf: Norm.PEAK}.get(order, Norm.POWERS)
    op = _op(rules.COPY, Stages(decide=False, update=False), kind)
    return each_norm(_prepare(op, {GRAD: grads}, Settings(StepSettings(order=order))).run().plan, order)


def norms(grads: Operand, order: float) -> torch.Tensor:
    return _norms(grads, order).float()


def global_norm(grads: Operand, order: float) -> torch.Tensor:
    if order != 2:
        return joint_norm(_norms(grads, order), order).float()
    return _prepare(_GLOBAL_NORM, {GRAD: grads}).run().plan.status.last_norm()


def clip_by_value(grads: Operand, limit: float, in_place: bool) -> PreparedCall:
    return _prepare(_CLAMP[in_place], {GRAD: grads}, Settings(_NO_STEP, (GroupSettings(1.0, limit),)))


def clip_globally(grads: Operand, max_norm: float, order: float, in_place: bool) -> PreparedCall:
    """The plan's status has the norm. In place, it says `skipped` if nothing was clipped."""
    step = StepSettings(1.0, 0.0, _AFTER_GLOBAL_NORM[in_place], max_norm=max_norm)
    if order != 2:
        step = step._replace(has_norm=True, given_norm=DeviceScalar(global_norm(grads, order), "the norm"))
    return _prepare(_RESCALE[order == 2][in_place], {GRAD: grads}, Settings(step))


_AFTER_GLOBAL_NORM = OnNonfinite.NO_CLIP, OnNonfinite.SKIP_UNLESS_CLIPPING


def clip_units(
    grads: Operand, weights: Operand | None, ratio: float, floor: float, unitwise: bool, in_place: bool
) -> PreparedCall:
    """Holds each unit's norm to `ratio * max(its weights' norm, floor)`."""
    rule = rules.SHRINK if in_place else rules.COPY
    op = _op(rule, Stages(decide=False), Norm.UNITS, unitwise, in_place=in_place, copies=not in_place)
    operands = {GRAD: grads} if weights is None else {GRAD: grads, REFERENCE: weights}
    return _prepare(op, operands, Settings(_NO_STEP, (GroupSettings(ratio=ratio, floor=floor),)))


def divide(grads: Operand, divisor: Scalar, in_place: bool) -> PreparedCall:
    """In place, or into new fp32 tensors; see `overflowed`."""
    return _prepare(_DIVIDE[in_place], {GRAD: grads}, Settings(_NO_STEP, (GroupSettings(hypers=(divisor,)),)))


def overflowed(division: PreparedCall) -> torch.Tensor:
    """A 0-dim bool: whether any result of a `divide` that has run is not finite."""
    return division.plan.on_any_rank(division.plan.status.wrote_nonfinite())


def copy(targets: Operand, sources: Operand) -> PreparedCall:
    return _prepare(_COPY, {GRAD: sources, WEIGHT: targets})


def add(totals: Operand, grads: Operand) -> PreparedCall:
    return _prepare(_ADD, {GRAD: grads, WEIGHT: totals})


def zero(grads: Operand) -> PreparedCall:
    return _prepare(_ZERO, {GRAD: grads})
