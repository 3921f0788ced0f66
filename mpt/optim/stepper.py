"""The one step under `Optimizer`, `in_backward`, `MasterOptimizer` and the context."""

import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from mpt.engine import norms, transfer
from mpt.engine.binding import PreparedCall
from mpt.engine.distributed import ranks
from mpt.engine.plan import Stages
from mpt.engine.settings import Settings
from mpt.engine.status import StepStatus
from mpt.kernels.decisions import has_finite_norm
from mpt.kernels.launches import ASSIGNMENT, Launch
from mpt.kernels.tables import Partial
from mpt.optim import frameworks
from mpt.optim.accumulation import Sums
from mpt.optim.groups import Group, GroupSpec
from mpt.optim.parameters import BoundParameters, Grads, ParamList, Subset
from mpt.optim.state.tensors import States

Result = TypeVar("Result")


class StepInputs(NamedTuple):
    """What a scaler or a context adds to one step. It reaches the stepper past any wrappers and subclasses."""

    scale: torch.Tensor | None = None  # of the gradients
    overflow: torch.Tensor | None = None  # whether they are already known to have overflowed
    check: Callable[[], None] | None = None  # raises if the step must not run
    record: Callable[[torch.Tensor], list[Launch]] | None = None  # from the overflow flag to what ends the step's queue
    grads: Grads | None = None  # for each parameter, in place of its `.grad`
    working: Sequence[torch.Tensor] | None = None  # if the parameters are masters: the weights that it writes too


_NO_INPUTS = StepInputs()

# For each subset, the `Totals.sums` of each of its steps: a row for each parameter, and one more.
Measured = dict[tuple[int, ...], list[torch.Tensor]]


class Stepper:
    """Takes weights, gradients, state and settings to one queue of launches, and keeps what its steps come to."""

    def __init__(self, shard_group: Any, replica_group: Any = None, status: StepStatus | None = None) -> None:
        self.shard_group, self.status = shard_group, status or StepStatus({}, {})
        self.replica_group = frameworks.checked_group(replica_group, "replica_group")
        self.inputs, self.sums = _NO_INPUTS, Sums(replica_group, shard_group)
        # Gives positions, and the norms that the last step found there.
        self.last_norms: Callable[[], tuple[torch.Tensor, torch.Tensor]] | None = None
        self._params: ParamList | None = None
        self._bound: dict[Subset, BoundParameters] = {}
        self._captured: set[BoundParameters] = set()  # CUDA graphs point into their tables

    def given(self, inputs: StepInputs, step: Callable[[], Result]) -> Result:
        """Calls `step`, which is to reach this stepper."""
        try:
            self.inputs = inputs
            return step()
        finally:
            self.inputs = _NO_INPUTS

    def parameters(self, groups: list[Group], specs: list[GroupSpec], state: States) -> ParamList:
        if not self._params or not self._params.holds(groups, specs, self.inputs.working):
            vars(self).update(_params=ParamList(groups, specs, state, self.inputs.working), _bound={})
        return self._params  # type: ignore[return-value]

    def prepare(
        self, params: ParamList, subset: Subset, grads: Grads, state: States, settings: Settings, measures: bool
    ) -> PreparedCall:
        """Checks everything, and changes no value. `grads` has one for each parameter of the subset."""
        bound = self._bound.get(subset)
        if not bound or not (operands := bound.try_bind(grads, state)):
            self._bound.pop(subset, None)
            bound = BoundParameters(params, subset, grads, state)
            operands = bound.bind(grads, state, self.shard_group, self.replica_group, self.status)
            self.status = self.status if subset else bound.binding.plan.status
            self._bound[subset] = bound
        call = bound.binding.prepare(operands, bound.settings_of_groups(settings), Stages(measures))
        bound.mark_written(grads)
        if call.plan.is_capturing():
            self._captured.add(bound)
        return call

    def step(
        self,
        params: ParamList,
        groups: list[Group],
        state: States,
        settings: Settings,
        measures: bool,
        keeps_sums: bool = False,
    ) -> PreparedCall:
        """On all parameters."""
        grads, record, ending = self.inputs.grads, self.inputs.record, []
        if self.sums.are_used and not self.sums.wait_out_priming():
            if grads is not None:
                raise ValueError("a context takes its gradients as they are; leave replica_group out, and average them")
            grads, ending = self.sums.close(params.refs), [] if keeps_sums else [self.sums.clearing()]
        grads = params.grads() if grads is None else grads
        call = self.prepare(params, None, grads, state, settings, measures)
        if call.plan.joint:
            _share_globals(call.plan.joint.globals, groups)
        call.run(*ending, *(record(self.status.live_nonfinite) if record else ()))
        self.last_norms = partial(norms.by_position, call.plan) if measures else None
        self.status.has_norm = measures or settings.step.has_norm
        return call

    def step_subset(
        self,
        params: ParamList,
        subset: tuple[int, ...],
        grads: Grads,
        state: States,
        settings: Settings,
        measured: Measured | None,
        then: Callable[[], object],
    ) -> None:
        """Given `measured`, it adds its sums to that, and leaves out each parameter whose norm is not finite.

        `then` is a C function, which no interrupt can part from the launches.
        """
        call = self.prepare(params, subset, grads, state, settings, measured is not None)
        assignments = [then]
        if measured is not None:
            assert call.plan.totals
            if sums := measured.setdefault(subset, []):
                sums[-1] = sums[-1].clone()  # this step may overwrite it
            assignments.append(partial(sums.append, call.plan.totals.sums))
        call.run(Launch(ASSIGNMENT, tuple(assignments), native=True))

    def record_subsets(self, params: ParamList, measured: Measured | None) -> None:
        """Counts the steps of subsets as one step, which is skipped if any of their parameters was."""
        steps = [(subset, sums) for subset, each in (measured or {}).items() for sums in each]
        devices = list(dict.fromkeys(sums.device for _, sums in steps)) or list(self.status.counts)
        with torch.inference_mode(False):
            status = self.status.moved_to(devices or [params.home], max(params.positions, default=-1) + 1)
        if status is not self.status:
            self._bound.pop(None, None)
            self.status = status
        home = status.live_norm.device
        squares = _squares(steps, len(params.refs), home)
        each_norm, skipped = squares.sqrt().float(), ~has_finite_norm(squares)
        squares = each_norm.double().square()
        if self.shard_group is not None:
            counted = [ranks.reports(params.replication(ref), self.shard_group) for ref in params.refs]
            squares = torch.where(transfer.to_device(np.array(counted, bool), home), squares, 0.0)
        totals = torch.stack([squares.sum(), skipped.sum().double()])
        if self.shard_group is not None:
            ranks.all_reduce_(totals, self.shard_group)
        positions = transfer.to_device(np.array(params.positions, np.int64), home)
        status.record(totals[0].sqrt(), totals[1] != 0, positions, skipped)
        status.has_norm, self.last_norms = measured is not None, lambda: (positions, each_norm)


def _share_globals(live: dict[str, torch.Tensor], groups: list[Group]) -> None:
    """Every group holds the tensors that the kernels use. Anything else in the first one is a value to go on from."""
    for name, tensor in live.items():
        if (given := groups[0].get(name, 0.0)) is not tensor:
            if not isinstance(given, numbers.Real) and not (torch.is_tensor(given) and given.numel() == 1):
                raise TypeError(f"Invalid {name}: {given!r}; the rule keeps one number there")
            with torch.no_grad():
                tensor.copy_(given.reshape(())) if torch.is_tensor(given) else tensor.fill_(float(given))
        for group in groups:
            group[name] = tensor


def _squares(steps: list[tuple[tuple[int, ...], torch.Tensor]], count: int, device: torch.device) -> torch.Tensor:
    """Each parameter's sum of squares. A step in which it had no gradient adds zero."""
    squares = torch.zeros(count + 1, dtype=torch.float64, device=device)
    if steps:
        indices = np.array([index for subset, _ in steps for index in (*subset, count)], np.int64)
        found = torch.cat([sums.to(device) for _, sums in steps])
        squares.index_add_(0, transfer.to_device(indices, device), found[:, Partial.RAW])
    return squares[:count]
