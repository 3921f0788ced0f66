"""An optimizer from an update rule: torch's protocol around the stepper."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from mpt.engine import transfer
from mpt.engine.admission import check_not_tracing
from mpt.engine.distributed import shards
from mpt.engine.settings import GroupSettings
from mpt.kernels.launches import run_uninterrupted
from mpt.optim import averages, backward, declaration, evaluation, frameworks, text
from mpt.optim.base import FusedOptimizer
from mpt.optim.groups import Group, GroupSpec, ParamRef, clip_settings, master_mode, param_refs, state_dtype_of
from mpt.optim.hyperparameters import Range, read_hyperparameters
from mpt.optim.state import checkpoint, foreign
from mpt.optim.state.tensors import State
from mpt.optim.stepper import Stepper
from mpt.optim.swap import Weights, write_weights


class Optimizer(FusedOptimizer):
    """An optimizer from an update rule in plain torch, with fp32 masters, clipping and skipping; see docs/rules.md.

    A subclass declares `hyperparameters`, `moments`, `squares` and `slots`, and writes `rule`. The constructor takes
    the hyperparameters, and the keywords that docs/api.md lists for all of mpt's optimizers.
    """

    hyperparameters: ClassVar[dict[str, Any]] = {}  # names and defaults
    moments: ClassVar[tuple[str, ...]] = ()  # state of either sign
    squares: ClassVar[tuple[str, ...]] = ()  # state that is never negative
    slots: ClassVar[dict[str, str]] = {}  # other state: "row", "column", "weight", "tensor" or "global"
    rule: ClassVar[Callable[..., Any]]  # a static method: (w, g, state, hp, step) to the new weight

    # What only the built-in optimizers say
    _positional: ClassVar[tuple[str, ...]] = ()  # the arguments after `params`, if they are not the hyperparameters
    _ranges: ClassVar[dict[str, Range]] = {}
    _own_options: ClassVar[Group] = {}  # further group keys, with their defaults
    # Groups hold these only if they are not None, since a distributed checkpoint fails on a key that it lacks.
    _omitted_if_none: ClassVar[tuple[str, ...]] = ("ema_decay",)
    _fixed_options: ClassVar[Group] = {}  # whatever a subclass or a checkpoint says
    _kept_flags: ClassVar[tuple[str, ...]] = ()  # those of `TORCH_FLAGS` that its groups hold
    _required_options: ClassVar[tuple[str, ...]] = ()  # group keys that every checkpoint of this optimizer has
    _foreign_options: ClassVar[tuple[str, ...]] = ()  # group keys that mark another optimizer's checkpoint
    _checkpoint_defaults: ClassVar[Group] = {}  # for options that a checkpoint lacks, as torch's namesake has them
    _lazy_buffers: ClassVar[tuple[str, ...]] = ()  # see `GroupSpec`

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_positional" in vars(cls):
            cls.__init__ = declaration.with_signature(cls, Optimizer.__init__)  # type: ignore[method-assign]
        for name in ("eval", "train") if evaluation.is_declared(cls) else ():  # trainers look for them
            setattr(cls, name, getattr(cls, name, getattr(Optimizer, f"_{name}")))

    def __init__(
        self,
        params: ParamsT,
        *values: Any,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = True,
        shard_group: "torch.distributed.ProcessGroup | None" = None,
        skip_grad_norm: float | None = None,
        replica_group: "torch.distributed.ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        declaration.check(kind := type(self))
        names, known = self._positional or list(self.hyperparameters), declaration.keywords(kind)
        positional = dict(zip(names, values, strict=False))
        if len(values) > len(positional) or positional.keys() & options.keys():
            raise TypeError(f"{kind.__name__} takes each of {list(names)} once, in this order")
        if unknown := options.keys() - known.keys():
            raise TypeError(
                f"{kind.__name__} has no hyperparameter {min(unknown)!r}; "
                f"use one of {list(self.hyperparameters)}, or declare it in `hyperparameters`"
            )
        master_mode(given := known | self._fixed_options | positional | options)
        left_out = declaration.TORCH_FLAGS.keys() - self._kept_flags
        left_out |= {key for key in self._omitted_if_none if given[key] is None}
        self.defaults = {key: value for key, value in given.items() if key not in left_out}
        self.defaults |= {"replicated": False, checkpoint.FORMAT_KEY: checkpoint.FORMAT}
        self.defaults |= dict.fromkeys(declaration.globals_of(kind), 0.0)
        self.defaults |= {evaluation.MODE_KEY: True} if evaluation.is_declared(kind) else {}
        self.max_grad_norm, self.skip_grad_norm = max_grad_norm, skip_grad_norm
        self.skip_nonfinite = text.as_flag(skip_nonfinite, "skip_nonfinite")
        self._start(Stepper(frameworks.shard_group_of(shard_group), replica_group))
        self._read([self.defaults])
        super().__init__(params, self.defaults)
        self.state = State(dict)

    def _start(self, stepper: Stepper) -> None:
        super()._start(stepper)
        self._rules: dict[tuple[Any, ...], declaration.Compiled] = {}
        self._backward = backward.InBackward(stepper, self._swap)

    def _read_group(self, group: Group, check: bool = True) -> tuple[GroupSpec, GroupSettings]:
        return self._read_as(type(self), {**self.defaults, **group}, check)  # a group may be put in by hand

    def _read_as(
        self, kind: type["Optimizer"], group: Group, check: bool, **constants: Any
    ) -> tuple[GroupSpec, GroupSettings]:
        """By that class's rule, which finds the `constants` among its hyperparameters."""
        shape, live = read_hyperparameters(kind.hyperparameters | group, kind.hyperparameters, kind._ranges, check)
        decay = averages.decay_of(group)
        if (found := self._rules.get(key := (kind, shape, decay is None, *constants.values()))) is None:
            hypers = dict(zip(kind.hyperparameters, shape, strict=True)) | constants
            found = self._rules[key] = declaration.compiled(kind, hypers, decay is not None)
        value, ratio, floor = clip_settings(group)
        storage, clips = (master_mode(group), state_dtype_of(group)), (value < math.inf, ratio < math.inf)
        replicated, evaluates = bool(group["replicated"]), evaluation.MODE_KEY in self.defaults
        spec = GroupSpec(found.rule, kind._lazy_buffers, *storage, *clips, replicated, found.variant, evaluates)
        live += () if decay is None else (decay,)
        return spec, GroupSettings(-1.0 if group["maximize"] else 1.0, value, ratio, floor, live)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._read([param_group])
            self._take_over_group_keys(param_group)
        super().add_param_group(param_group)
        try:
            self._check_parameters(param_group)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        shared = self.defaults.keys() & {*declaration.globals_of(self), evaluation.MODE_KEY}
        param_group.update({key: self.param_groups[0].get(key, self.defaults[key]) for key in shared})

    def _check_parameters(self, group: Group) -> None:
        """Raises unless the rule takes their shapes."""
        spec = self._read_group(group)[0]
        for ref in param_refs([group]) if spec.variant or spec.rule.matrix_passes else ():
            name = ref.name if "param_names" in group else f"{ref.name} of the group"
            for each in spec.of(ref.param).rule.matrix_passes if not torch.nn.parameter.is_lazy(ref.param) else ():
                each.function.matrix_shape(ref.param.shape, name)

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
                loss = self._backward.within_step(closure)
        if self._swap.is_evaluating and not self.state and frameworks.is_distributed_checkpoint_calling():
            run_uninterrupted(self._train, self._step, self._eval)  # its step with `lr=0`, which only makes the state
        elif not self._backward.has_taken_step():
            self._step(grad_norm)
        self._backward.forget_step()
        return loss

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:  # type: ignore[override]
        """torch puts this around each class's `step`, to run the hooks. `in_backward` may have run them already."""
        with_hooks = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: "Optimizer", *args: Any, **kwargs: Any) -> Any:
            is_repeat = self._backward.has_taken_step() and not any(args) and not kwargs.get("closure")
            return (func if is_repeat else with_hooks)(self, *args, **kwargs)

        return step

    @contextlib.contextmanager
    def in_backward(self) -> Iterator[None]:
        """Around `loss.backward()`, in place of `step()` and `zero_grad()`: parameters are checked, clipped and
        updated in buckets soon after their gradients are whole, and those are then freed. See docs/modes.md."""
        self = self._unwrapped()
        self._backward.check(self)
        with self._backward.hooks(self):
            specs, groups = self._read(self.param_groups)
            params = self._stepper.parameters(self.param_groups, specs, self.state)
            with self._backward.updating(params, lambda: self.state, groups, bool(self.skip_nonfinite)):
                yield
            self._opt_called = True  # by which torch's schedulers know that a step has come before theirs
        if not any(map(transfer.is_capturing, self._stepper.status.counts)):
            self._warn_if_stuck()

    def ema_weights(self) -> contextlib.AbstractContextManager[None]:
        """Within this block the model holds the averages. After it, also on an exception, every bit is back."""
        self._swap.check_not_swapped()
        return self._swapped(lambda: averages.stored(self._masters()))

    @contextlib.contextmanager
    def _swapped(self, weights: Callable[[], Weights]) -> Iterator[None]:
        self._backward.check_not_updating()
        with self._swap.swapped(weights()):
            yield

    def _evaluation(self) -> evaluation.Evaluation:
        return evaluation.Evaluation(type(self._unwrapped()), self.defaults, self._masters(), self._swap)

    def _eval(self) -> None:
        """Puts the weights to evaluate and publish into the model, until `train()`."""
        self._backward.check_not_updating()
        self._evaluation().begin()

    def _train(self) -> None:
        """Puts the training weights back, with every bit."""
        if self._swap.is_evaluating:  # trainers call it before every step
            self._evaluation().end()

    def _master_reader(self, of: torch.Tensor | None = None) -> Callable[[ParamRef], torch.Tensor]:
        return self._evaluation().read if self._swap.is_evaluating else super()._master_reader(of)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        def export(_: Any, packed: dict[str, Any]) -> None:
            self._swap.undo_loaded_swap()
            for group in packed["param_groups"]:
                group.update(checkpoint.plain({**self.defaults, **group}))
                group.update({name: float(self.param_groups[0].get(name, 0)) for name in declaration.globals_of(self)})
            checkpoint.export(packed, self._masters(), self._lazy_buffers, self._swap.training_weights)

        with self.register_state_dict_post_hook(export, prepend=True):  # ahead of the user's hooks
            return super().state_dict()

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint of this rule, be it mpt's or another tool's, or raises and changes nothing."""
        if self._unwrapped() is not self:
            return Optimizer.load_state_dict(self._unwrapped(), state_dict)
        check_not_tracing()
        if not self._swap.is_evaluating:
            self._swap.check_not_swapped()
        state_dict = checkpoint.through_pre_hooks(self, state_dict)
        ours = [{**self.defaults, **group} for group in self.param_groups]
        state_dict = foreign.translated(self, ours, state_dict)
        kinds = self._required_options, self._foreign_options
        groups = checkpoint.merge_groups(ours, state_dict, *kinds, self._checkpoint_defaults, self.hyperparameters)
        groups = [group | self._fixed_options for group in groups]
        # As in torch, a hyperparameter may be out of range: a schedule's last value is never used.
        specs = [self._read_group(group, check=False)[0] for group in groups]
        state, training_weights = checkpoint.read_state(ours, self.state, state_dict, specs)
        loaded = {"state": state, "param_groups": groups, "_training_weights": training_weights}
        # The model's part of the checkpoint may have been loaded already. Whatever has not goes back to training.
        put_back = self._evaluation().untouched() if self._swap.is_evaluating else {}
        if evaluation.is_saved_evaluating(type(self), groups):
            put_back = {param: kept for param, kept in put_back.items() if "step" not in state.get(param, ())}
        run_uninterrupted(functools.partial(write_weights, put_back), functools.partial(self.__setstate__, loaded))
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        self._swap.undo_loaded_swap()
        state = {**super().__getstate__(), **checkpoint.pickled(self.state)}
        return state | {"_training_weights": _InCopy(self._swap.training_weights or {})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (ledger := state.pop("_ledger", None)) is not None:  # the first release's; see `legacy`
            tensors = {"counts": ledger.status.values(), "norms": ledger.norm.values()}
            status = {**tensors, "has_norm": state.pop("_has_norm"), "alarms_seen": ledger._alarms_seen}
            state.update(_status=status, _shard_group=None, _skip_grad_norm=None)
        if not isinstance(state.get("state", State(dict)), State):
            state["state"] = checkpoint.unpickled(state["state"], state.pop("_pending_masters", None))
        training_weights = state.pop("_training_weights", None)
        super().__setstate__(state)
        self._swap.forget_loaded(unless_in=self.state)
        is_evaluating = evaluation.is_saved_evaluating(type(self), self.param_groups)
        if is_evaluating or self._swap.is_evaluating:
            self._swap.hold(dict(training_weights or {}) if is_evaluating else None)
        if training_weights and not is_evaluating:
            found = {p: shards.local(self.state[p].get(averages.SLOT.name)) for p in training_weights}
            swapped = {param: average for param, average in found.items() if average is not None}
            self._swap.resume(training_weights, swapped, now=not isinstance(training_weights, _InCopy))


class _InCopy(dict[torch.Tensor, torch.Tensor]):
    """Training weights that a pickle puts back at once, and a copy only when it trains: a copy of a model that holds
    its optimizer is mostly made for the weights that it has at that moment."""

    def __deepcopy__(self, memo: Any) -> "_InCopy":
        return _InCopy(copy.deepcopy(dict(self), memo))

    def __reduce__(self) -> Any:
        return dict, (list(self.items()),)
