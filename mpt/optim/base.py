"""What all of mpt's optimizers share."""

import math
import numbers
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from mpt.engine import shards, transfer
from mpt.engine.batch import Phases
from mpt.engine.ledger import Ledger
from mpt.engine.settings import GroupSettings, Scalar, StepSettings
from mpt.kernels.layout import ALARM_STREAK, IGNORE, SKIP, Rule
from mpt.optim import checkpoint, masters
from mpt.optim.binding import Binding
from mpt.optim.options import Group, Plan, clip_settings, master_mode, members, state_dtype_of
from mpt.optim.sharding import shard_group_of
from mpt.optim.state import Store
from mpt.optim.watch import ParamState, State

# What others set on an optimizer for its step to read; the last two are torch's scaler's.
_SET_FROM_OUTSIDE = frozenset({"_max_grad_norm", "skip_nonfinite", "grad_scale", "found_inf"})


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its rule and reads its hyperparameters; everything else is here."""

    _required_options: ClassVar[tuple[str, ...]]  # by which a checkpoint of this kind of optimizer is known
    _foreign_options: ClassVar[tuple[str, ...]] = ()  # and by which one of another kind is

    def _rule(self, group: Group) -> tuple[Rule, tuple[str, ...]]:
        """The group's rule, and the keys of its moments. All groups' rules must share one `prepare`."""
        raise NotImplementedError

    def _hypers(self, group: Group) -> tuple[Scalar, ...]:
        """The group's hyperparameters, validated, in the order in which the rule's `prepare` takes them."""
        raise NotImplementedError

    def __init__(
        self, params: ParamsT, defaults: Group, max_grad_norm: float | None, skip_nonfinite: bool, shard_group: Any
    ) -> None:
        self._shard_group = shard_group_of(shard_group)
        defaults = {**defaults, "replicated": False}
        self.max_grad_norm, self.skip_nonfinite = max_grad_norm, skip_nonfinite
        self._read([defaults])
        super().__init__(params, {**defaults, checkpoint.FORMAT_KEY: checkpoint.FORMAT})
        self.state = State(dict)
        self._ledger, self._has_norm = Ledger(), False
        self._unbind()

    def _unbind(self) -> None:
        self._itself = weakref.ref(self)
        self._store = Store()
        # Filled by `LossScaler` for the length of a step. A dict, which it reaches through wrappers that forward
        # attribute reads but not writes.
        self._scaling: dict[str, torch.Tensor] = {}
        self._binding: Binding | None = None
        self._captured: set[Binding] = set()  # graphs point into their tables

    def _unwrapped(self) -> "FusedOptimizer":
        """Lightning's and Fabric's wrappers inherit our methods, and forward attribute reads but not writes."""
        return (self._itself() or self) if hasattr(self, "_itself") else self

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self._unwrapped() if name in _SET_FROM_OUTSIDE else self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self._unwrapped() if name in _SET_FROM_OUTSIDE else self, name)

    @property
    def max_grad_norm(self) -> float | None:
        """If the global L2 norm exceeds this, gradients count as `g * max_grad_norm / norm`."""
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        if limit is not None and not isinstance(limit, numbers.Real):
            raise TypeError(f"Invalid max_grad_norm: {limit!r}; use a positive number, or None not to clip")
        if limit is not None and not limit > 0:
            raise ValueError(f"Invalid max_grad_norm: {limit}; use a positive number, or None not to clip")
        self._max_grad_norm = None if limit is None else float(limit)

    # The step

    @torch._disable_dynamo  # `torch.compiler.disable`, without importing the compilers here
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, grad_norm: torch.Tensor | None = None
    ) -> Any:
        """Unscales, checks, clips and updates. It never writes `.grad`, and never waits for a GPU.

        A 0-dim tensor given as `grad_norm` (unscaled) replaces the measured norm for the clip and the skip.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        settings = self._step_settings(grad_norm)
        plans, groups = self._read(self.param_groups)
        binding, grads = self._bind(plans)
        capturing = binding.batch.is_capturing()
        measures = grad_norm is None and (settings.check == SKIP or self.max_grad_norm is not None)

        with binding.aimed_at(grads) as batch:
            batch.configure(settings, groups, Phases(measures), capturing)
            batch.measure()
            batch.decide(plans[0].rule.prepare)
            batch.update()

        self._has_norm = measures or grad_norm is not None
        if capturing:
            self._captured.add(binding)
        else:
            self._warn_if_stuck()
        return loss

    def _step_settings(self, grad_norm: torch.Tensor | None) -> StepSettings:
        if grad_norm is not None:
            if not isinstance(grad_norm, torch.Tensor) or not grad_norm.is_floating_point():
                raise TypeError("grad_norm must be a floating-point tensor; pass the norm as a 0-dim tensor")
            if grad_norm.numel() != 1:
                raise ValueError(f"grad_norm has shape {tuple(grad_norm.shape)}; pass one 0-dim norm")
        scale, overflow = self._scaling.get("scale"), self._scaling.get("overflow")
        if "found_inf" in self.__dict__:  # torch's scaler sets these two for the length of the call
            if self._shard_group.group is not None:
                raise RuntimeError(
                    "torch.amp.GradScaler sees only this rank's share of a shard_group, so the ranks' scales would "
                    "drift apart; use mpt.LossScaler"
                )
            scale, overflow = self.__dict__.get("grad_scale"), shards.local(self.__dict__["found_inf"])
        return StepSettings(
            scale=1.0 if scale is None else scale,
            overflow=0.0 if overflow is None else overflow,
            check=SKIP if self.skip_nonfinite or scale is not None or overflow is not None else IGNORE,
            has_norm=grad_norm is not None,
            given_norm=0.0 if grad_norm is None else shards.local(shards.reduced(grad_norm)),
            max_norm=math.inf if self.max_grad_norm is None else self.max_grad_norm,
        )

    def _read(self, groups: list[Group]) -> tuple[list[Plan], list[GroupSettings]]:
        plans, settings = [], []
        for group in groups:
            value, ratio, floor = clip_settings(group)
            plans.append(
                Plan(
                    *self._rule(group),
                    master_mode(group),
                    state_dtype_of(group),
                    value < math.inf,
                    ratio < math.inf,
                    bool(group["replicated"]),
                )
            )
            settings.append(GroupSettings(self._hypers(group), -1.0 if group["maximize"] else 1.0, value, ratio, floor))
        return plans, settings

    def _bind(self, plans: list[Plan]) -> tuple[Binding, list[torch.Tensor]]:
        binding = self._binding
        if binding and binding.holds(self.param_groups, plans, self.state):
            grads = binding.gradients()
            if grads is not None:
                return binding, grads
        if any(map(transfer.is_capturing, {member.weight.device for member in members(self.param_groups)})):
            raise RuntimeError(
                "step() cannot bind its buffers while a CUDA graph is captured; "
                "run one eager step first, with the same parameters and gradient dtypes"
            )
        self._binding = binding = None  # frees its tables first
        self._binding = binding = Binding(
            self.param_groups, plans, self.state, self._store, self._ledger, self._shard_group.group
        )
        return binding, binding.gradients() or []

    def _warn_if_stuck(self) -> None:
        if (at_fault := self._ledger.new_alarm()) is not None:
            labels = self._labels(at_fault)
            culprits = ", ".join(f"parameter {label!r}" for label in labels[:8]) + ", ..." * (len(labels) > 8)
            warnings.warn(
                f"mpt has skipped {ALARM_STREAK} steps in a row because the gradient norm was not finite "
                f"({culprits or 'from none of the gradients that it measured here'}). The weights are intact; "
                "look for an overflow or a NaN in the forward pass, or lower the learning rate.",
                RuntimeWarning,
                stacklevel=2,
            )

    # What the last steps came to

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last step's global norm, unscaled and before any clipping; None if nothing was measured."""
        return self._ledger.last_norm() if self._has_norm else None

    @property
    def step_skipped(self) -> torch.Tensor:
        """Whether the last step was skipped, as a 0-dim bool tensor."""
        if self._ledger.status:
            return self._ledger.skipped()
        first = next(members(self.param_groups), None)
        return torch.zeros((), dtype=torch.bool, device=first.weight.device if first else "cpu")

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped so far. Waits for the device."""
        return self._ledger.skips()

    def nonfinite_parameters(self) -> list[str | int]:
        """The names, else the indices, of the parameters that caused the last skip. Waits for the device."""
        return self._labels(self._ledger.at_fault())

    def _labels(self, positions: list[int]) -> list[str | int]:
        wanted = set(positions)
        return [member.label for member in members(self.param_groups) if member.position in wanted]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Asks torch's scaler to leave the unscaling to us. It refuses fp16 gradients otherwise; but with
        this set, Lightning refuses `gradient_clip_val` and Accelerate misses skips, so it is set only then."""
        if self._shard_group.group is not None:  # or one rank could skip the step that the others wait in
            return True
        params = (param for group in self.param_groups for param in group["params"])
        return any((p.grad_dtype if p.grad is None else p.grad.dtype) == torch.float16 for p in params)

    # Masters

    def master_weights(self, p: torch.Tensor) -> torch.Tensor:
        """A copy of the parameter's fp32 value."""
        return masters.get(self, masters.member_of(self, p))

    def set_master_weights(self, p: torch.Tensor, value: torch.Tensor) -> None:
        """Sets the parameter's fp32 value exactly, and the weight with it."""
        self._set_masters([(p, value)])

    def _set_masters(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        masters.set_all(self, self._store, self._read(self.param_groups)[0], pairs)

    def master_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """`model.state_dict()`, with copies of the optimized weights in full fp32. DTensors stay DTensors."""
        return masters.state_dict(self, model)

    def load_master_state_dict(self, model: torch.nn.Module, state: Mapping[str, Any]) -> None:
        """The exact inverse of `master_state_dict`. It raises, with nothing changed, unless all keys and shapes fit."""
        masters.load_state_dict(self, self._store, self._read(self.param_groups)[0], model, state)

    # The rest of torch's protocol

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._read([{**self.defaults, **param_group}])
            self._check_scope(param_group)
        super().add_param_group(param_group)

    def _check_scope(self, group: Group) -> None:
        """Wrappers such as `ZeroRedundancyOptimizer` repeat the optimizer's own keywords in every group."""
        own = {
            "max_grad_norm": self.max_grad_norm,
            "skip_nonfinite": self.skip_nonfinite,
            "shard_group": self._shard_group.group,
        }
        for key, value in own.items():
            if group.get(key) not in (None, value):
                raise ValueError(f"{key} holds for the whole optimizer, not for one group; pass it to the constructor")
        if "shard_group" in group:
            group["shard_group"] = None  # the wrapper copies this back, which keeps its checkpoints picklable

    def state_dict(self) -> dict[str, Any]:
        def export(_: Any, packed: dict[str, Any]) -> None:
            packed["state"] = {key: checkpoint.exported(own) for key, own in packed["state"].items()}
            for group in packed["param_groups"]:  # torch cannot gather a state dict that holds a dtype
                group["state_dtype"] = str(group["state_dtype"])

        with self.register_state_dict_post_hook(export, prepend=True):  # ahead of the user's hooks
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint of this optimizer or of its torch namesake, or raises and changes nothing."""
        if self._unwrapped() is not self:
            return FusedOptimizer.load_state_dict(self._unwrapped(), state_dict)
        loaded = []

        # torch loads the groups and runs the user's hooks. The state passes it by, between these two.
        def take_state(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups = checkpoint.merge_groups(self.param_groups, saved, self._required_options, self._foreign_options)
            plans, _ = self._read(groups)
            loaded.append(checkpoint.read_state(self.param_groups, self.state, saved, plans, self._store))
            return {"state": {}, "param_groups": groups}

        def put_state(_: Any) -> None:
            self.state = loaded[0]

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(self.state)
        kept = ("_max_grad_norm", "skip_nonfinite", "_ledger", "_has_norm", "_shard_group")
        return {**super().__getstate__(), "state": state, **{name: getattr(self, name) for name in kept}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.state = State(dict, {param: ParamState(own) for param, own in self.state.items()})
        self._binding = None
        if "_store" not in self.__dict__:
            self._unbind()
