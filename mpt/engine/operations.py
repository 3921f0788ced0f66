"""The operations on lists of tensors, each a few phases of a batch. Results stay on the device."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from mpt.engine import shards
from mpt.engine.batch import Phases, joint_norm
from mpt.engine.jobs import Job, Operand, Task, job_for
from mpt.engine.settings import GroupSettings, Scalar, StepSettings
from mpt.kernels import rules
from mpt.kernels.layout import (
    GRAD,
    IDLE,
    LEAVE,
    MAGNITUDES,
    MASTER,
    PEAK,
    POWERS,
    REFERENCE,
    SKIP,
    SQUARES,
    UNITS,
    WEIGHT,
    Rule,
)

_MEASURE, _UPDATE, _BOTH = Phases(updates=False), Phases(measures=False), Phases()
_NO_STEP, _NO_GROUP = StepSettings(), GroupSettings()


def _run(
    task: Task,
    operands: dict[int, Operand],
    phases: Phases,
    step: StepSettings = _NO_STEP,
    group: GroupSettings = _NO_GROUP,
    decides: bool = True,
) -> tuple[Job, list[torch.Tensor]]:
    if any(shards.any_distributed(operand.tensors) for operand in operands.values()):
        return _run_on_shards(
            task, operands, partial(_run_locally, phases=phases, step=step, group=group, decides=decides)
        )
    return _run_locally(task, operands, operands[GRAD].tensors, phases, step, group, decides)


def _run_on_shards(
    task: Task, operands: dict[int, Operand], run: Callable[..., tuple[Job, list[torch.Tensor]]]
) -> tuple[Job, list[torch.Tensor]]:
    """All operands go where the one that is written lies, or else the gradient, with pending sums carried out."""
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
    job, copies = run(task, local, wholes)
    if task.in_place or WEIGHT in operands:
        for given, whole in zip(leader.tensors, wholes, strict=True):
            if whole is not given:
                given.detach().copy_(whole)
        torch.autograd.graph.increment_version(leader.tensors)
    return job, list(map(shards.wrapped_like, copies, wholes))


def _run_locally(
    task: Task,
    operands: dict[int, Operand],
    wholes: Sequence[torch.Tensor],
    phases: Phases,
    step: StepSettings,
    group: GroupSettings,
    decides: bool,
) -> tuple[Job, list[torch.Tensor]]:
    job = job_for(task, operands, wholes)
    with job.aimed_at(operands) as copies:
        job.batch.configure(step, [group], phases, job.batch.is_capturing())
        if phases.updates and not decides:
            job.batch.preset(group.clip_value)
        if task.kind == UNITS:
            job.batch.clip_units()
        else:
            job.batch.measure()
            if decides:
                job.batch.decide(task.rule.prepare)
            if phases.updates:
                job.batch.update()
    return job, copies


def _clip(in_place: bool, kind: int = SQUARES, unitwise: bool = True, clamps: bool = False) -> Task:
    return Task(rules.SHRINK if in_place else rules.COPY, kind, unitwise, clamps, in_place, copies=not in_place)


def _norms(grads: Operand, order: float) -> torch.Tensor:
    task = Task(rules.COPY, {2.0: SQUARES, 1.0: MAGNITUDES, math.inf: PEAK}.get(order, POWERS))
    return _run(task, {GRAD: grads}, _MEASURE, StepSettings(order=order), decides=False)[0].batch.norms(order)


def norms(grads: Operand, order: float) -> torch.Tensor:
    return _norms(grads, order).float()


def global_norm(grads: Operand, order: float) -> torch.Tensor:
    if order != 2:
        return joint_norm(_norms(grads, order), order).float()
    return _run(Task(rules.COPY), {GRAD: grads}, _MEASURE)[0].ledger.last_norm()


class Clipped(NamedTuple):
    copies: list[torch.Tensor]  # unless it worked in place
    job: Job


def clip_by_value(grads: Operand, limit: float, in_place: bool) -> list[torch.Tensor]:
    return _run(
        _clip(in_place, clamps=True), {GRAD: grads}, _UPDATE, group=GroupSettings(clip_value=limit), decides=False
    )[1]


def clip_globally(grads: Operand, max_norm: float, order: float, in_place: bool) -> Clipped:
    """In place, the job's ledger says `skipped` if nothing was clipped; and it has the norm."""
    step = StepSettings(check=IDLE if in_place else LEAVE, max_norm=max_norm)
    if order != 2:
        step = step._replace(has_norm=True, given_norm=global_norm(grads, order))
    task = _clip(in_place)._replace(rule=rules.RESCALE if in_place else rules.SCALED_COPY)
    job, copies = _run(task, {GRAD: grads}, Phases(measures=order == 2), step)
    return Clipped(copies, job)


def clip_units(
    grads: Operand, weights: Operand | None, ratio: float, floor: float, unitwise: bool, in_place: bool
) -> Clipped:
    """Holds each unit's norm to `ratio * max(its weights' norm, floor)`."""
    operands = {GRAD: grads} if weights is None else {GRAD: grads, REFERENCE: weights}
    group = GroupSettings(ratio=ratio, floor=floor)
    job, copies = _run(_clip(in_place, UNITS, unitwise), operands, _BOTH, group=group, decides=False)
    return Clipped(copies, job)


def divide(grads: Operand, divisor: Scalar, in_place: bool) -> tuple[list[torch.Tensor], torch.Tensor]:
    """In place, or into new fp32 tensors. Also gives a 0-dim bool: whether any result is not finite."""
    task = Task(rules.DIVIDE, in_place=in_place, copies=not in_place, copy_dtype=None if in_place else torch.float32)
    job, copies = _run(task, {GRAD: grads}, _UPDATE, group=GroupSettings((divisor,)))
    return copies, job.batch.on_any_rank(job.ledger.wrote_nonfinite())


def _apply(rule: Rule, targets: Operand, sources: Operand) -> None:
    _run(Task(rule), {GRAD: sources, WEIGHT: targets}, _UPDATE, decides=False)


def copy(targets: Operand, sources: Operand) -> None:
    _apply(rules.COPY, targets, sources)


def add(totals: Operand, grads: Operand) -> None:
    _apply(rules.ADD, totals, grads)


def zero(grads: Operand) -> None:
    _run(Task(rules.ZERO, in_place=True), {GRAD: grads}, _UPDATE, decides=False)


def descend(weights: Operand, grads: Operand, lr: Scalar) -> None:
    """`weight -= lr * grad`, unchecked."""
    _run(Task(rules.SGD), {GRAD: grads, WEIGHT: weights}, _UPDATE, group=GroupSettings((lr,)))


def descend_masters(
    masters: Operand, weights: Operand, grads: Operand, lr: Scalar, scale: Scalar, max_norm: float
) -> torch.Tensor:
    """Unscales, checks and clips, takes `lr * grad` from the masters and casts them to the weights.

    The masters are fp32, dense, aligned, and laid out like the weights. Gives a 0-dim bool: whether it skipped.
    """
    step = StepSettings(scale=scale, check=SKIP, max_norm=max_norm)
    operands = {GRAD: grads, WEIGHT: weights, MASTER: masters}
    return _run(Task(rules.SGD), operands, _BOTH, step, GroupSettings((lr,)))[0].ledger.skipped()
