"""What `Optimizer` and `MasterOptimizer` share: a stepper, the limits on a step, its results, and the masters."""

import functools
import math
import numbers
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from mpt.engine.admission import DeviceScalar, check_not_tracing
from mpt.engine.settings import GroupSettings, Scalar, Settings, StepSettings
from mpt.engine.status import StepStatus
from mpt.kernels.tables import ALARM_STREAK, OnNonfinite
from mpt.optim import averages, frameworks
from mpt.optim.groups import Group, GroupSpec, ParamIndex, ParamRef, param_refs
from mpt.optim.masters import Masters
from mpt.optim.parameters import ParamList
from mpt.optim.state.tensors import States
from mpt.optim.stepper import Stepper
from mpt.optim.swap import Swap

# What others set on an optimizer for its step to read; the last two are torch's scaler's.
_SET_FROM_OUTSIDE = frozenset({"_max_grad_norm", "_skip_grad_norm", "skip_nonfinite", "grad_scale", "found_inf"})


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass says how to read a group, and where the state of its kernels is."""

    def _read_group(self, group: Group, check: bool = True) -> tuple[GroupSpec, GroupSettings]:
        """Hyperparameters are held to their ranges only with `check`."""
        raise NotImplementedError

    def _fused_state(self) -> States:
        return self.state

    def _start(self, stepper: Stepper) -> None:
        """Sets the attributes that pickles leave out."""
        self._itself, self._stepper = weakref.ref(self), stepper
        self._index, self._swap = ParamIndex(), Swap()
        self._scaled_wrapper: Any = None  # see `_step_supports_amp_scaling`

    def _unwrapped(self) -> Any:
        """Lightning's and Fabric's wrappers inherit our methods, and forward attribute reads but not writes."""
        return (self._itself() or self) if hasattr(self, "_itself") else self

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self._unwrapped() if name in _SET_FROM_OUTSIDE else self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self._unwrapped() if name in _SET_FROM_OUTSIDE else self, name)

    # What holds for a whole step

    skip_nonfinite = True

    @property
    def max_grad_norm(self) -> float | None:
        """If the global L2 norm exceeds this, gradients count as `g * max_grad_norm / norm`."""
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        self._max_grad_norm = _norm_limit(limit, "max_grad_norm", "clip")

    @property
    def skip_grad_norm(self) -> float | None:
        """A step whose global norm exceeds this is skipped. That is no overflow, so a scaler does not back off."""
        return self._skip_grad_norm

    @skip_grad_norm.setter
    def skip_grad_norm(self, limit: float | None) -> None:
        self._skip_grad_norm = _norm_limit(limit, "skip_grad_norm", "skip")

    def _process_groups(self) -> dict[str, Any]:
        return {"shard_group": self._stepper.shard_group, "replica_group": self._stepper.replica_group}

    def _take_over_group_keys(self, group: Group, leave: Iterable[str] = ()) -> None:
        keywords = {key: getattr(self, key) for key in ("max_grad_norm", "skip_grad_norm", "skip_nonfinite")}
        keywords = {key: value for key, value in keywords.items() if key not in leave}
        frameworks.take_over_group_keys(group, keywords | self._process_groups())

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Asks torch's scaler to leave the unscaling to us. It refuses fp16 gradients otherwise; but with
        this set, Lightning refuses `gradient_clip_val` and Accelerate misses skips, so it is set only then."""
        if self._stepper.sums.are_used and frameworks.stepped_by_grad_scaler() is not None:
            raise RuntimeError(
                "torch.amp.GradScaler looks at .grad, and sees neither the sums of accumulate() nor other replicas' "
                "gradients; use mpt.LossScaler"
            )
        params = (param for group in self.param_groups for param in group["params"])
        dtypes = (param.grad_dtype if param.grad is None else param.grad.dtype for param in params)
        # With a shard group, one rank could otherwise skip the step that the others wait in.
        if self._stepper.shard_group is None and torch.float16 not in dtypes:
            return False
        if (stepped := frameworks.stepped_by_grad_scaler()) is not (self := self._unwrapped()):
            self._scaled_wrapper = stepped
        return True

    def _scale_and_overflow(self) -> tuple[Any, Any]:
        """From `LossScaler`, and by torch's protocol: the attributes `grad_scale` and `found_inf`."""
        given, inputs = vars(self), self._stepper.inputs
        if (wrapper := self._scaled_wrapper) is not None:
            vars(self._unwrapped())["_scaled_wrapper"] = None
            given = vars(wrapper) if getattr(wrapper, "__dict__", {}).keys() & {"found_inf", "grad_scale"} else given
        if "found_inf" in given and self._stepper.shard_group is not None:
            raise RuntimeError(
                "torch.amp.GradScaler sees only this rank's share of a shard_group, so the ranks' scales would "
                "drift apart; use mpt.LossScaler"
            )
        scale = inputs.scale
        if (theirs := given.get("grad_scale")) is not None:
            scale = theirs if scale is None else scale * theirs
        return scale, given.get("found_inf") if inputs.overflow is None else inputs.overflow

    def _step_settings(self, grad_norm: torch.Tensor | None) -> StepSettings:
        if grad_norm is not None:
            if not isinstance(grad_norm, torch.Tensor) or not grad_norm.is_floating_point():
                raise TypeError("grad_norm must be a floating-point tensor; pass the norm as a 0-dim tensor")
            if grad_norm.numel() != 1:
                raise ValueError(f"grad_norm has shape {tuple(grad_norm.shape)}; pass one 0-dim norm")
        scale, overflow = self._scale_and_overflow()
        skips = self.skip_nonfinite or scale is not None or overflow is not None
        return StepSettings(
            scale=_scalar(scale, "grad_scale", 1.0),
            overflow=_scalar(overflow, "found_inf", 0.0),
            on_nonfinite=OnNonfinite.SKIP if skips else OnNonfinite.IGNORE,
            has_norm=grad_norm is not None,
            given_norm=_scalar(grad_norm, "grad_norm", 0.0),
            max_norm=self._max_grad_norm or math.inf,
            skip_norm=self._skip_grad_norm or math.inf,
        )

    # The step

    def _read(self, groups: list[Group]) -> tuple[list[GroupSpec], tuple[GroupSettings, ...]]:
        found, known = [], dict[tuple[Any, ...], tuple[GroupSpec, GroupSettings]]()
        for group in groups:  # of which there may be hundreds, mostly with the very same options
            options = tuple([(key, id(value)) for key, value in group.items() if key not in ("params", "param_names")])
            found.append(known.get(options) or known.setdefault(options, self._read_group(group)))
        specs, settings = zip(*found, strict=True)
        return list(specs), settings

    @torch._disable_dynamo
    def accumulate(self) -> None:
        """Adds every `.grad` to a sum in fp32, and frees it. `step()` takes the sums; see docs/distributed.md."""
        check_not_tracing()
        self._stepper.sums.accumulate(self._parameters())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Also drops the sums of `accumulate()`."""
        self._stepper.sums.clear()
        super().zero_grad(set_to_none)

    def _parameters(self) -> ParamList:
        return self._stepper.parameters(self.param_groups, self._read(self.param_groups)[0], self._fused_state())

    def _step(self, grad_norm: torch.Tensor | None = None, keeps_sums: bool = False) -> None:
        check_not_tracing()
        self._swap.before_update()
        stepper, state = self._stepper, self._fused_state()
        if stepper.inputs.check:
            stepper.inputs.check()
        step, (specs, groups) = self._step_settings(grad_norm), self._read(self.param_groups)
        has_limit = self._max_grad_norm is not None or self._skip_grad_norm is not None
        measures = grad_norm is None and (step.on_nonfinite == OnNonfinite.SKIP or has_limit)
        params = stepper.parameters(self.param_groups, specs, state)
        call = stepper.step(params, self.param_groups, state, Settings(step, groups), measures, keeps_sums)
        if not call.plan.is_capturing():
            self._warn_if_stuck()

    # What the steps have come to

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last step's global norm, unscaled and before any clipping; None if nothing was measured."""
        return self._stepper.status.last_norm() if self._stepper.status.has_norm else None

    @property
    def grad_norms(self) -> torch.Tensor | None:
        """The same for each parameter, in their order, and 0 for one without a gradient."""
        if self._stepper.last_norms is None or not self._stepper.status.has_norm:
            return None
        positions, found = self._stepper.last_norms()
        count = sum(len(group["params"]) for group in self.param_groups)
        return found.new_zeros(max(count, self._stepper.status.positions)).index_copy_(0, positions, found)[:count]

    @property
    def step_skipped(self) -> torch.Tensor:
        """Whether the last step was skipped, as a 0-dim bool tensor."""
        if self._stepper.status.counts:
            return self._stepper.status.skipped()
        first = next(param_refs(self.param_groups), None)
        return torch.zeros((), dtype=torch.bool, device=first.weight.device if first else "cpu")

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped so far. Waits for the device."""
        return self._stepper.status.skips()

    def nonfinite_parameters(self) -> list[str | int]:
        """The names, else the indices, of the parameters that caused the last skip. Waits for the device."""
        return self._labels(self._stepper.status.at_fault())

    def _labels(self, positions: list[int]) -> list[str | int]:
        wanted = set(positions)
        return [ref.label for ref in param_refs(self.param_groups) if ref.position in wanted]

    def _warn_if_stuck(self) -> None:
        if (at_fault := self._stepper.status.new_alarm()) is not None:
            labels = self._labels(at_fault)
            culprits = ", ".join(f"parameter {label!r}" for label in labels[:8]) + ", ..." * (len(labels) > 8)
            warnings.warn(
                f"mpt has skipped {ALARM_STREAK} steps in a row because the gradient norm was not finite"
                f"{', or above skip_grad_norm' * (self._skip_grad_norm is not None)} "
                f"({culprits or 'from none of the gradients that it measured here'}). The weights are intact; "
                "look for an overflow or a NaN in the forward pass, or lower the learning rate.",
                RuntimeWarning,
                stacklevel=2,
            )

    # Masters

    def _masters(self) -> Masters:
        spec_of = functools.cache(lambda index: self._read_group(self.param_groups[index], check=False)[0])
        return Masters(self.param_groups, self._fused_state(), spec_of)

    def _changing_masters(self, change: Callable[[Masters], None]) -> None:
        self._swap.check_not_swapped()
        change(self._masters())

    def _master_reader(self, of: torch.Tensor | None = None) -> Callable[[ParamRef], torch.Tensor]:
        self._swap.require_training_weights(of)
        return self._masters().get

    def master_weights(self, p: torch.Tensor) -> torch.Tensor:
        """A copy of the parameter's fp32 value."""
        return self._master_reader(of=p)(self._index.find(self.param_groups, p))

    def set_master_weights(self, p: torch.Tensor, value: torch.Tensor) -> None:
        """Sets the parameter's fp32 value exactly, and the weight with it."""
        self._changing_masters(lambda masters: masters.set([(self._index.find(self.param_groups, p), value)]))

    def master_state_dict(self, model: torch.nn.Module, ema: bool = False) -> dict[str, Any]:
        """`model.state_dict()`, with copies of the optimized weights in full fp32, or with `ema` of their averages.
        DTensors stay DTensors."""
        masters = self._masters()
        if self._stepper.shard_group is not None:
            ours = {id(ref.param) for ref in param_refs(self.param_groups)}
            if any(p.requires_grad and p.itemsize < 4 and id(p) not in ours for p in model.parameters()):
                warnings.warn(
                    "other ranks of the shard_group keep the masters of some of this model's parameters, which have "
                    "only their 16 bits here; call master_state_dict on every rank, and join the entries in fp32",
                    stacklevel=2,
                )
        read = masters.get if ema and not self._swap.is_evaluating else self._master_reader()
        return masters.state_dict(model, averages.reader(masters, read) if ema else read)

    def load_master_state_dict(self, model: torch.nn.Module, state: Mapping[str, Any]) -> None:
        """The exact inverse of `master_state_dict`. It raises, with nothing changed, unless all keys and shapes fit."""
        self._changing_masters(lambda masters: masters.load_state_dict(model, state))

    # Pickles

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: getattr(self, name) for name in ("_max_grad_norm", "_skip_grad_norm", "skip_nonfinite")}
        kept |= {f"_{name}": group and _CopiedOnly(group, name) for name, group in self._process_groups().items()}
        return {**super().__getstate__(), **kept, "_status": self._stepper.status.as_data()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """As in torch, loading a checkpoint comes here too, with only the state and the groups."""
        state = dict(state)
        copied, status = (
            [state.pop(key, None) for key in ("_shard_group", "_replica_group")],
            state.pop("_status", None),
        )
        super().__setstate__(state)  # which puts state and groups in place at once
        if "_itself" not in vars(self):
            shard_group, replica_group = (each and each.group for each in copied)
            self._start(Stepper(shard_group, replica_group, StepStatus.from_data(status)))


class _CopiedOnly:
    """A process group, which a copy of the optimizer can stay in, and a pickle cannot."""

    def __init__(self, group: Any, name: str) -> None:
        self.group, self._name = group, name

    def __deepcopy__(self, memo: Any) -> "_CopiedOnly":
        return self

    def __reduce__(self) -> Any:
        raise TypeError(f"an optimizer with a {self._name} cannot be pickled; save its state_dict()")


def _norm_limit(limit: Any, name: str, verb: str) -> float | None:
    if limit is not None and not (isinstance(limit, numbers.Real) and float(limit) > 0):
        kind = ValueError if isinstance(limit, numbers.Real) else TypeError
        raise kind(f"Invalid {name}: {limit!r}; use a positive number, or None not to {verb}")
    return None if limit is None else float(limit)


def _scalar(value: Any, name: str, default: float) -> Scalar:
    if isinstance(value, torch.Tensor):
        return DeviceScalar(value, name)
    return default if value is None else float(value)
