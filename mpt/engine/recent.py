"""Bindings for single calls on lists of tensors. The last few are kept, so that a loop checks and builds once."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mpt.engine import admission, layouts
from mpt.engine.binding import Binding, Operands, Roles
from mpt.engine.distributed import shards
from mpt.engine.distributed.ranks import Ranks, Replication
from mpt.engine.entries import Entry
from mpt.engine.guard import any_nested
from mpt.engine.plan import Plan, Stages
from mpt.engine.status import StepStatus
from mpt.engine.units import UnitShape, cut_into_units
from mpt.kernels.specs import DTYPES, Master, Norm, NormSpec, Rule, UpdateSpec
from mpt.kernels.tables import ABSENT, Row

_KEPT = 32  # plans, for each thread. One holds tables of about 20 bytes for each chunk, and no operand.


@dataclass(frozen=True, eq=False)
class OpSpec:
    """What a call does with its operands: GRAD, and perhaps WEIGHT or REFERENCE. Compared by identity."""

    rule: Rule
    stages: Stages
    kind: Norm = Norm.SQUARES
    unitwise: bool = False
    clamps: bool = False
    # Without a WEIGHT operand the rule writes nothing, or else GRAD itself, or new tensors.
    in_place: bool = False
    copies: bool = False
    copy_dtype: torch.dtype | None = None


class CachedPlan(NamedTuple):
    op: OpSpec
    key: tuple[object, ...]
    launch_context: list[object]
    binding: Binding

    def is_free(self) -> bool:
        """A GPU's tables may be used again only in the stream that last used them, or two calls could overlap."""
        plan = self.binding.plan
        return not plan.on_gpu or (self.launch_context == plan.launch_context() and not plan.is_capturing())


class _Recent(threading.local):
    def __init__(self) -> None:
        self.plans: list[CachedPlan] = []


_recent = _Recent()


def bind(op: OpSpec, operands: Operands, wholes: Sequence[torch.Tensor] | None = None) -> Binding:
    """A binding that points at the operands. If they are shards, `wholes` are the gradients' DTensors."""
    # Meshes of process groups that were made anew are equal to the old ones, so compare them by id.
    sharding = [shard and (id(shard.mesh), shard.cuts) for shard in map(shards.shard_spec, wholes)] if wholes else None
    key, recent = (os.environ.get("MPT_BACKEND"), sharding, *operands), _recent.plans
    for operand in operands.values():
        if any_nested(operand.tensors):
            recent = []
    for cached in recent:
        if cached.op is op and cached.key == key and cached.is_free() and cached.binding.try_bind(operands):
            if cached is not recent[0]:
                _recent.plans = [cached, *(other for other in recent if other is not cached)]
            return cached.binding
    binding = _new_binding(op, operands, wholes or operands[Row.GRAD].tensors)
    if not binding.plan.is_capturing():  # a CUDA graph's tables must not be reused by other calls
        _recent.plans = [CachedPlan(op, key, binding.plan.launch_context(), binding), *recent[: _KEPT - 1]]
    return binding


def _new_binding(op: OpSpec, operands: Operands, wholes: Sequence[torch.Tensor]) -> Binding:
    grads = operands[Row.GRAD]
    for operand in operands.values():
        for index, (tensor, grad) in enumerate(zip(operand.tensors, grads.tensors, strict=True)):
            admission.check(tensor, operand.name(index))
            if tensor is not grad:
                layouts.check_partner(grad, grads.name(index), tensor, operand.name(index))
    if op.in_place:
        roles = Roles((Row.GRAD,), aliases={Row.WEIGHT: Row.GRAD})
    else:
        roles = Roles((Row.WEIGHT,) if Row.WEIGHT in operands else (), output=Row.WEIGHT if op.copies else None)
    entries = [_entry(op, operands, index, whole) for index, whole in enumerate(wholes)]
    ranks = Ranks({entry.position: entry.replication for entry in entries}, uneven=True)
    binding = Binding(Plan(entries, [op.rule], ranks, StepStatus({}, {}), torch.device("cpu")), roles)
    if not binding.try_bind(operands):
        raise ValueError("the tensors that this call writes have different strides; lay them out alike")
    return binding


def _entry(op: OpSpec, operands: Operands, index: int, whole: torch.Tensor) -> Entry:
    tensors = {column: operand.tensors[index] for column, operand in operands.items()}
    grad, by_units = tensors[Row.GRAD], op.kind == Norm.UNITS
    leader = tensors.get(Row.WEIGHT, grad)
    reference = DTYPES[tensors[Row.REFERENCE].dtype] if Row.REFERENCE in tensors else ABSENT
    return Entry(
        grad.device,
        layouts.layout_of(leader, by_units and op.unitwise),
        UpdateSpec(
            op.rule, DTYPES[grad.dtype], DTYPES[op.copy_dtype or leader.dtype], Master.PLAIN, by_units, op.clamps
        ),
        NormSpec(DTYPES[grad.dtype], op.kind, reference=reference),
        index,
        units=cut_into_units(whole, op.unitwise) if by_units else UnitShape(),
        replication=Replication(shards.shard_spec(whole)),
    )
