"""An optimizer's parameters, gradients and state as the operands of a binding."""

import contextlib
from collections.abc import Sequence
from itertools import chain, compress, count
from operator import attrgetter, is_
from typing import Any

import torch

from mpt.engine import admission, layouts, transfer
from mpt.engine.admission import Operand
from mpt.engine.binding import Binding, Operands, Roles
from mpt.engine.buffers import Scratch
from mpt.engine.distributed import shards
from mpt.engine.distributed.ranks import Ranks, Replication
from mpt.engine.entries import Entry
from mpt.engine.matrices import Batches, Matrices
from mpt.engine.plan import Plan
from mpt.engine.settings import Settings
from mpt.engine.status import StepStatus
from mpt.engine.units import UnitShape, cut_into_units
from mpt.kernels.launches import run_atomically
from mpt.kernels.specs import DTYPES, Master, Norm, NormSpec, UpdateSpec
from mpt.kernels.tables import Row
from mpt.optim import frameworks
from mpt.optim.groups import Group, GroupSpec, ParamRef, param_refs
from mpt.optim.state.allocation import StateSpec, is_ready, materialize, state_spec
from mpt.optim.state.formats import Values
from mpt.optim.state.tensors import States
from mpt.optim.state.watch import Watch

Grads = Sequence[torch.Tensor | None]
Subset = tuple[int, ...] | None  # indices in a `ParamList`; None for all of it

_ROLES = Roles(written=(Row.WEIGHT,), aliases={Row.REFERENCE: Row.WEIGHT})
_ROLES_WITH_WORKING_WEIGHTS = _ROLES._replace(written=(Row.WEIGHT, Row.MASTER))
_grad = attrgetter("grad")


class ParamList:
    """An optimizer's parameters, each once and as its groups list them, and what each group needs."""

    def __init__(
        self, groups: list[Group], specs: list[GroupSpec], state: States, working: Sequence[torch.Tensor] | None
    ) -> None:
        self.specs, self.refs, self.working = specs, list(param_refs(groups)), working
        self.tensors, self.positions = [ref.param for ref in self.refs], [ref.position for ref in self.refs]
        frameworks.check_not_orphaned(self.tensors, state)
        self.scratch: Scratch = {}
        self._sizes = [len(group["params"]) for group in groups]
        self._listed = list(chain.from_iterable(group["params"] for group in groups))
        self.clamps = any(spec.clamps for spec in specs)  # then all do, with no limit if need be, in one launch
        # Ranks of a shard group list different parameters, so the replicated ones are counted among themselves.
        replicated = count(-1, -1)
        self._numbers = [next(replicated) if specs[ref.group].replicated else ref.position for ref in self.refs]

    def holds(self, groups: list[Group], specs: list[GroupSpec], working: Sequence[torch.Tensor] | None) -> bool:
        return (
            specs == self.specs
            and working is self.working
            and [len(group["params"]) for group in groups] == self._sizes
            and all(map(is_, chain.from_iterable(group["params"] for group in groups), self._listed))
        )

    def grads(self) -> Grads:
        return list(map(_grad, self.tensors))

    @property
    def home(self) -> torch.device:
        return self.refs[0].weight.device if self.refs else torch.device("cpu")

    def replication(self, ref: ParamRef) -> Replication:
        shard = shards.shard_spec(ref.param)
        # Tensor parallelism may leave parameters on meshes without this rank; they never have a gradient here.
        is_here = shard and shard.mesh.get_coordinate() is not None
        return Replication(shard if is_here else None, self.specs[ref.group].replicated)

    def noise(self, index: int) -> int:
        """See `Row.NOISE`. A parameter's replicas share it, and its shards do not."""
        shard = self.replication(self.refs[index]).shard
        return self._numbers[index] ^ (shard.shard_number() << 18 if shard else 0)


def _takes_part(ref: ParamRef, grad: torch.Tensor | None, group: GroupSpec, state: States) -> bool:
    """One with a gradient does, and is checked. So does one that is ready for it, so that its return costs nothing."""
    if grad is None:
        with contextlib.suppress(TypeError, ValueError):
            if ref.param in state:
                ref.check()
                return is_ready(state_spec(ref, group), state[ref.param])
        return False
    ref.check()
    name = f"the gradient of {ref.name}"
    shards.check_partner(grad, name, ref.param, "the parameter")
    admission.check(shards.local(grad), name)
    if not shards.is_distributed(grad):
        layouts.check_partner(grad, name, ref.weight, "the parameter")
    return True


class BoundParameters:
    """A subset of a `ParamList`. Call `bind` once, and `try_bind` before each later step."""

    binding: Binding
    _watch: Watch

    def __init__(self, params: ParamList, subset: Subset, grads: Grads, state: States) -> None:
        self._list, self._subset, indices = params, subset, subset or range(len(params.refs))
        self._candidates = refs = [params.refs[index] for index in indices]
        if any(map(transfer.is_capturing, {ref.weight.device for ref in refs})):
            raise RuntimeError(
                "mpt cannot bind its buffers while a CUDA graph is captured; "
                "run one eager step first, with the same parameters and gradient dtypes"
            )
        self._is_bound = [_takes_part(r, g, params.specs[r.group], state) for r, g in zip(refs, grads, strict=True)]
        self._unbound = [k for k, is_bound in enumerate(self._is_bound) if not is_bound]
        self._indices, self._refs = list(compress(indices, self._is_bound)), list(compress(refs, self._is_bound))
        self._params = [ref.param for ref in self._refs]
        self._working = params.working and [params.working[index] for index in self._indices]
        self._is_sharded = shards.any_distributed(self._params)
        # A parameter whose gradient has just been finished is no longer on its way to the GPU.
        self._offloaded = [] if subset else list(filter(shards.is_offloaded, self._params))
        # All parameters together have all groups, so that every rank makes the same collectives.
        self._groups = sorted({ref.group for ref in refs}) if subset else list(range(len(params.specs)))

    def bind(self, grads: Grads, state: States, shard_group: Any, replica_group: Any, status: StepStatus) -> Operands:
        """Gives state to those that lack it, once all else has been checked."""
        params, bound_grads = self._list, list(compress(grads, self._is_bound))
        specs = [state_spec(ref, params.specs[ref.group]) for ref in self._refs]
        # A subset knows nothing of the other parameters, nor of the ranks that hold those.
        positions = {ref.position: k if self._subset else ref.position for k, ref in enumerate(self._candidates)}
        replications = {positions[ref.position]: params.replication(ref) for ref in self._candidates}
        ranks, status = (
            (Ranks(replications), StepStatus({}, {})) if self._subset else (Ranks(replications, shard_group), status)
        )
        with torch.inference_mode(False):
            batches = Batches([_matrices(spec, replica_group) for spec in specs], params.scratch)
        change, groups = materialize(specs, state, bound_grads), {group: k for k, group in enumerate(self._groups)}
        entries = [
            self._entry(row, spec, bound_grads[row])._replace(
                position=(position := positions[spec.ref.position]),
                group=groups[spec.ref.group],
                replication=replications[position],
                batch=batches.numbers[row],
                state=_addresses(spec, change.values[row], batches.scratch_of[row]),
            )
            for row, spec in enumerate(specs)
        ]
        rules = [params.specs[group].rule for group in self._groups]
        variants = {
            positions[ref.position]: (groups[ref.group], params.specs[ref.group].of(ref.param).rule)
            for ref, is_bound in zip(self._candidates, self._is_bound, strict=True)
            if is_bound or ref.param.requires_grad
        }
        plan = Plan(entries, rules, ranks, status, params.home, batches, bool(self._subset), variants, params.scratch)
        self.binding = Binding(plan, _ROLES_WITH_WORKING_WEIGHTS if self._working else _ROLES)
        if not self.binding.try_bind(operands := self._operands(grads)):
            raise ValueError("a gradient's shard differs from its parameter's in shape; distribute them alike")
        run_atomically(change.commit)
        self._watch = Watch(state, specs)
        return operands

    def _entry(self, row: int, state: StateSpec, grad: torch.Tensor | None) -> Entry:
        ref, param, group, clamps = state.ref, state.ref.param, state.group, self._list.clamps
        weight = DTYPES[(self._working[row] if self._working else param).dtype]
        grad_dtype = DTYPES.get(param.grad_dtype if grad is None else grad.dtype, weight)  # type: ignore[arg-type]
        master = Master.OWNED if self._working else group.master_format(param.dtype, ref.name)
        return Entry(
            ref.weight.device,
            state.layout,
            UpdateSpec(group.rule, grad_dtype, weight, master, group.by_units, clamps, group.format.narrowest),
            NormSpec(grad_dtype, Norm.UNITS, clamps, weight) if group.by_units else NormSpec(grad_dtype, clamps=clamps),
            ref.position,
            units=cut_into_units(param) if group.by_units else UnitShape(),
            noise=self._list.noise(self._indices[row]),
            facts=tuple(fact(param.shape) for fact in group.rule.facts),
        )

    def _name(self, row: int) -> str:
        return self._refs[row].name

    def _gradient_name(self, row: int) -> str:
        return f"the gradient of {self._name(row)}"

    def _operands(self, grads: Grads) -> Operands:
        weights, grads = self._params, list(compress(grads, self._is_bound)) if self._unbound else grads
        if self._is_sharded:
            grads = list(grads)
            for row in shards.placed_otherwise(grads, weights):
                shards.check_partner(grads[row], self._gradient_name(row), weights[row], "the parameter")
                grads[row] = shards.placed_like(grads[row], weights[row])
            grads, weights = shards.local_each(grads), shards.local_each(weights)
        operands: dict[int, Operand] = {Row.WEIGHT: Operand(self._working or weights, self._name)}
        if self._working:
            operands[Row.MASTER] = Operand(weights, self._name)
        return operands | {Row.GRAD: Operand(grads, self._gradient_name)}

    def try_bind(self, grads: Grads, state: States) -> Operands | None:
        """This step's operands, to which the binding now points; or None if a new binding is needed."""
        if any(grads[k] is not None for k in self._unbound) or not self._watch.holds(state):
            return None
        try:
            return operands if self.binding.try_bind(operands := self._operands(grads)) else None
        except (TypeError, ValueError):  # a new binding raises too, unless the culprit has no gradient
            return None

    def settings_of_groups(self, settings: Settings) -> Settings:
        return Settings(settings.step, tuple(settings.groups[k] for k in self._groups)) if self._subset else settings

    def mark_written(self, grads: Grads) -> None:
        """The binding tells autograd of the shards, but not of their DTensors or of the state."""
        if self._is_sharded:
            written = [ref.param for ref, grad in zip(self._candidates, grads, strict=True) if grad is not None]
            torch.autograd.graph.increment_version(written)
            shards.wait_for_uploads(self._offloaded)
        self._watch.mark_written()


def _addresses(spec: StateSpec, values: Values, scratch: dict[int, torch.Tensor]) -> dict[int, int]:
    tensors = {field.column: shards.local(values[key]) for key, field in spec.fields.items()} | scratch
    name = f"the state of {spec.ref.name}"
    return {column: admission.admit(tensor, name, [tensor.dtype]) for column, tensor in tensors.items()}


def _matrices(state: StateSpec, replica_group: Any) -> Matrices | None:
    ref, rule = state.ref, state.group.rule
    for each in rule.matrix_passes:
        each.function.matrix_shape(ref.param.shape, ref.name)
    replicas = None if shards.is_distributed(ref.param) else replica_group
    return Matrices(ref.param, state.layout, rule, replicas) if rule.matrix_passes else None
