"""Loss scaling for fp16 training."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch

from mpt.engine import operations, transfer
from mpt.engine.admission import DeviceScalar, Operand
from mpt.engine.distributed import ranks
from mpt.engine.scale import Counters, Scale, Schedule, check_scale
from mpt.kernels.launches import ASSIGNMENT, HOST, Launch, Queue
from mpt.optim import backward, frameworks, text
from mpt.optim.base import FusedOptimizer
from mpt.optim.groups import ParamRef, param_refs
from mpt.optim.optimizer import Optimizer
from mpt.optim.state.checkpoint import FORMAT_KEY
from mpt.optim.stepper import StepInputs

_FORMAT = 1
_FP16_REMEDY = (
    "use an mpt optimizer, which unscales in its step and clips with max_grad_norm=, "
    "or fp32 gradients: cast_model(..., grad_dtype=torch.float32)"
)
_COUNTER_KEYS = ("_growth_tracker", "overflow_streak", "total_updates", "skipped_updates")


class LossScaler(torch.amp.GradScaler):
    """Stands wherever a `torch.amp.GradScaler` does, and finds its device from the loss.

    With an mpt optimizer, `step` unscales inside the fused step. The scale grows after `growth_interval`
    clean updates, backs off once `hysteresis` overflows have come in a row and at each further one, and
    stays within `min_scale` and `max_scale`. With `dynamic=False` it is fixed, and overflows still skip.
    """

    # Since the last update, by optimizer: whether its gradients overflowed; None from when they are unscaled until
    # that is known.
    _overflows: dict[int, torch.Tensor | None]
    _stepped: set[int]
    _was_read = False
    _before_first_use: tuple[float, Counters]

    def __init__(
        self,
        device: str | torch.device | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        min_scale: float = 1.0,
        max_scale: float = 2.0**24,
        hysteresis: int = 1,
        dynamic: bool = True,
    ) -> None:
        # torch's scaler is a base only for `isinstance`: every public method is replaced.
        self._enabled, dynamic = text.as_flag(enabled, "enabled"), text.as_flag(dynamic, "dynamic")
        self._device = "cpu" if device is None else torch.device(device).type
        self._schedule = Schedule(
            growth_factor, backoff_factor, growth_interval, min_scale, max_scale, hysteresis, dynamic
        )
        self._init_scale = check_scale(init_scale, "init_scale")
        self._state: Scale | None = None
        self.reset()

    def reset(self) -> None:
        """Returns to the initial scale, and clears the statistics."""
        Queue(self._writing(self._init_scale, Counters(), self._schedule)).run()

    def _assigning(self, **attributes: Any) -> Launch:
        """Assigns together with the launches beside it, so that an interrupt leaves the scaler all old or all new."""
        return Launch(ASSIGNMENT, (partial(vars(self).update, attributes),), native=True)

    def _ending_iteration(self) -> Launch:
        return self._assigning(_overflows={}, _stepped=set())

    def _writing(self, value: float, counters: Counters, schedule: Schedule) -> list[Launch]:
        launches = [self._assigning(_before_first_use=(value, counters), _schedule=schedule), self._ending_iteration()]
        return [*launches, self._state.write(value, counters)] if self._state else launches

    def _read(self) -> tuple[float, Counters]:
        return self._state.read() if self._state else self._before_first_use

    def _on(self, device: torch.device) -> Scale:
        if self._state is None:
            self._state = Scale(*self._before_first_use, device)
        return self._state

    def _beside(self, optimizer: torch.optim.Optimizer) -> Scale:
        first = next(param_refs(optimizer.param_groups), None)
        return self._on(first.weight.device if first else torch.device("cpu"))

    # For `MixedPrecisionContext`, which checks gradients without an optimizer

    def _divisor(self, device: torch.device) -> float | DeviceScalar:
        return DeviceScalar(self._on(device).value, "the loss scale") if self._enabled else 1.0

    def _recording(self, overflow: torch.Tensor) -> list[Launch]:
        """Count one update, on gradients that were divided by `_divisor`."""
        return self._on(overflow.device).update(overflow, self._schedule) if self._enabled else []

    def _take_was_read(self) -> bool:
        """Whether a loss may have been scaled since the last call."""
        was_read, self._was_read = self._was_read, False
        return was_read

    def _become(self, other: "LossScaler") -> None:
        """Unlike `reset`, this also replaces the settings and forgets the device."""
        self.__dict__.update(other.__dict__)

    # The interface of torch's scaler

    @torch._disable_dynamo
    def scale(self, outputs: Any) -> Any:
        """Multiplies a loss, or each in a list, tuple or other iterable of them, by the scale."""
        if not self._enabled:
            return outputs
        self._was_read = True
        if isinstance(outputs, torch.Tensor):
            # A copy, because autograd keeps it and `update` writes the original.
            scaled = outputs * self._on(outputs.device).value.to(outputs.device, copy=True)
            if scaled.requires_grad:
                scaled.register_hook(backward.refuse_scaled_loss)
            return scaled
        if isinstance(outputs, str | Mapping) or not isinstance(outputs, Iterable):
            raise ValueError(f"cannot scale a {type(outputs).__name__}; pass a tensor or an iterable of tensors")
        each = map(self.scale, outputs)
        return list(each) if isinstance(outputs, list) else tuple(each) if isinstance(outputs, tuple) else each

    @torch._disable_dynamo
    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divides the optimizer's gradients by the scale, in place, for code that must see them unscaled."""
        if not self._enabled:
            return
        key = _identity(optimizer)
        if key in self._stepped:
            raise RuntimeError("unscale_() is being called after step(); call it before, or update() first")
        if self._overflows.get(key) is not None:
            raise RuntimeError("unscale_() has already been called on this optimizer since the last update()")
        self._unscale(optimizer)

    def _unscale(self, optimizer: torch.optim.Optimizer) -> torch.Tensor:
        """Once in an iteration, however often it is called or interrupted. Gives whether they overflowed."""
        key = _identity(optimizer)
        if (found := self._overflows.get(key)) is not None:
            return found
        scale = self._beside(optimizer).value
        scale = torch.ones_like(scale) if key in self._overflows else scale
        grads, doubles = _gradients(_with_gradients(optimizer))
        divisions = [partial(grad.detach().div_, scale.to(grad.device)) for grad in doubles]
        rest = Launch(HOST, (*divisions, partial(self._overflows.__setitem__, key, None)), native=True)
        found = operations.overflowed(operations.divide(grads, DeviceScalar(scale, "the scale"), True).run(rest))
        for grad in doubles:
            found = found | ~grad.isfinite().all().to(found.device)
        self._overflows[key] = found
        return found

    @torch._disable_dynamo
    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Steps the optimizer on unscaled gradients, unless they overflowed."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        key = _identity(optimizer)
        if key in self._stepped:
            raise RuntimeError("step() has already been called since the last update(); call update() first")
        if kwargs.get("closure") is not None or (args and callable(args[0])):
            raise RuntimeError("a closure cannot be used with loss scaling; run it yourself before step()")
        layers = frameworks.layers(optimizer)
        if (fused := _fused_within(optimizer)) is None:
            result = None if self._unscale(optimizer).item() else optimizer.step(*args, **kwargs)
        elif all(frameworks.is_transparent(layer, Optimizer.step) for layer in layers):
            result = self._step_fused(optimizer, fused, partial(optimizer.step, *args, **kwargs))
        else:
            result = self._step_via_unknown_wrapper(optimizer, fused, partial(optimizer.step, *args, **kwargs))
        self._stepped.add(key)
        return result

    def _step_fused(self, optimizer: torch.optim.Optimizer, fused: FusedOptimizer, step: Any, **given: Any) -> Any:
        key, inputs = _identity(optimizer), StepInputs(**given)
        if key not in self._overflows:
            inputs = inputs._replace(scale=self._beside(optimizer).value)
        elif inputs.overflow is None:
            inputs = inputs._replace(overflow=self._unscale(optimizer))

        def record(overflow: torch.Tensor) -> list[Launch]:
            """Records the step in the same uninterruptible queue as its kernels."""
            notes = partial(self._overflows.__setitem__, key, overflow), partial(self._stepped.add, key)
            return [Launch(ASSIGNMENT, notes, native=True)]

        result = fused._stepper.given(inputs._replace(record=record), step)
        if key in self._stepped:
            self._overflows[key] = fused._stepper.status.live_nonfinite.clone()  # which no later step overwrites
        else:  # a wrapper has not called it
            Queue(record(torch.zeros_like(fused.step_skipped))).run()
        return result

    def _step_via_unknown_wrapper(self, optimizer: torch.optim.Optimizer, fused: FusedOptimizer, step: Any) -> Any:
        """Code that mpt does not know runs before its step, and may read or edit the gradients.

        So they are unscaled first, and on an overflow that code is not run. float16 gradients cannot be unscaled in
        place: then the step unscales, but refuses if they were edited.
        """
        key, owners = _identity(optimizer), _with_gradients(optimizer)
        if not owners:  # it brings the gradients itself, as from a 16-bit copy of the model, and they are scaled
            return self._step_fused(optimizer, fused, step)
        waits = not transfer.is_capturing(self._beside(optimizer).value.device)
        check: Callable[[], None]
        if key in self._overflows or all(owner.param.grad.dtype != torch.float16 for owner in owners):  # type: ignore[union-attr]
            overflow, check = self._unscale(optimizer), partial(_check_none_added, optimizer, owners)
        elif waits:
            before = _Fingerprint(optimizer)
            overflow, check = ~before.norms.isfinite().all(), before.check
        else:
            return self._step_fused(optimizer, fused, step)
        if (group := fused._stepper.shard_group) is not None:
            overflow = ranks.all_reduce_(overflow.float().reshape(1), group)[0] != 0
        if waits and overflow.item():  # mpt's own step still counts the skip, and finds its cause
            return self._step_fused(optimizer, fused, fused._step, overflow=overflow)
        return self._step_fused(optimizer, fused, step, check=check)

    @torch._disable_dynamo
    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """Moves the scale, or sets it to `new_scale`. Call it once an iteration, after every `step`."""
        if not self._enabled:
            return
        if new_scale is None and not self._overflows:
            raise RuntimeError("update() found no gradients checked since the last one; call step() first")
        if isinstance(new_scale, torch.Tensor):
            if new_scale.numel() != 1:
                raise ValueError(f"new_scale has shape {tuple(new_scale.shape)}; pass one value")
            given = DeviceScalar(new_scale, "new_scale").tensor
            new_scale = given.item() if given.is_cpu else given.detach().reshape(()).clone()
        if new_scale is not None and not isinstance(new_scale, torch.Tensor):
            new_scale = check_scale(new_scale, "new_scale")

        launches = []
        if self._state and (flags := [flag for flag in self._overflows.values() if flag is not None]):
            found = (flag.to(self._state.value.device) for flag in flags)
            launches += self._state.update(functools.reduce(torch.logical_or, found), self._schedule)
        if isinstance(new_scale, torch.Tensor):
            launches.append(Launch(HOST, (partial(self._on(new_scale.device).value.copy_, new_scale),), native=True))
        elif new_scale is not None:
            launches.append(self._assigning(_before_first_use=(new_scale, self._before_first_use[1])))
            if self._state:
                launches.append(Launch(HOST, (partial(self._state.value.fill_, new_scale),), native=True))
        Queue([*launches, self._ending_iteration()]).run()

    def get_scale(self) -> float:
        """The scale, or 1 if disabled. Waits for the device, as the statistics do."""
        self._was_read = True
        return self._read()[0] if self._enabled else 1.0

    def is_enabled(self) -> bool:
        return self._enabled

    @property
    def total_updates(self) -> int:
        return self._read()[1].updates

    @property
    def skipped_updates(self) -> int:
        return self._read()[1].skips

    @property
    def overflow_rate(self) -> float:
        counters = self._read()[1]
        return counters.skips / max(counters.updates, 1)

    def get_growth_factor(self) -> float:
        return self._schedule.growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._schedule = dataclasses.replace(self._schedule, growth_factor=new_factor)

    def get_backoff_factor(self) -> float:
        return self._schedule.backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._schedule = dataclasses.replace(self._schedule, backoff_factor=new_factor)

    def get_growth_interval(self) -> int:
        return self._schedule.growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._schedule = dataclasses.replace(self._schedule, growth_interval=new_interval)

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, under torch's keys and some more; empty if disabled."""
        if not self._enabled:
            return {}
        value, counters = self._read()
        named = dict(zip(_COUNTER_KEYS, counters, strict=True))
        return {"scale": value, **dataclasses.asdict(self._schedule), **named, FORMAT_KEY: _FORMAT}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint of this scaler or of torch's, or raises and changes nothing."""
        Queue(self._loading(state_dict)).run()

    def _loading(self, state_dict: Mapping[str, Any]) -> list[Launch]:
        if not self._enabled:
            return []
        if not state_dict:
            raise RuntimeError("the state dict is empty, as a disabled scaler's is; skip loading it")
        if state_dict.get(FORMAT_KEY, 0) > _FORMAT:
            raise ValueError(f"the scaler's checkpoint has the newer format {state_dict[FORMAT_KEY]}; upgrade mpt")
        fields = [field.name for field in dataclasses.fields(Schedule)]
        needed = (*fields, *_COUNTER_KEYS) if FORMAT_KEY in state_dict else (*fields[:3], _COUNTER_KEYS[0])
        if missing := [key for key in ("scale", *needed) if key not in state_dict]:
            raise ValueError(f"the scaler's checkpoint has no {missing[0]!r}; pass a scaler's state_dict()")
        value = check_scale(state_dict["scale"], "scale")
        counters = Counters(*(int(state_dict.get(key, 0)) for key in _COUNTER_KEYS))
        schedule = dataclasses.replace(self._schedule, **{k: state_dict[k] for k in fields if k in state_dict})
        return self._writing(value, counters, schedule)

    def __getstate__(self) -> dict[str, Any]:
        if self._overflows:
            raise RuntimeError("a scaler cannot be pickled between step() and update(); call update() first")
        value, counters = self._read()
        as_data = {"_before_first_use": (value, tuple(counters)), "_schedule": dataclasses.asdict(self._schedule)}
        return {**vars(self), "_state": None, "_overflows": {}, "_stepped": set(), **as_data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        (value, counters), schedule = state["_before_first_use"], state["_schedule"]
        schedule = Schedule(**schedule) if isinstance(schedule, dict) else schedule  # release 0.1.0 kept the object
        vars(self).update(state, _before_first_use=(value, Counters(*counters)), _schedule=schedule)


def _fused_within(optimizer: torch.optim.Optimizer) -> FusedOptimizer | None:
    """The mpt optimizer that does the work, if this is one or wraps one."""
    return next((layer for layer in frameworks.layers(optimizer) if isinstance(layer, FusedOptimizer)), None)


def _identity(optimizer: torch.optim.Optimizer) -> int:
    """The same for an mpt optimizer and its wrappers, or gradients could be unscaled once through each."""
    fused = _fused_within(optimizer)
    return id(optimizer if fused is None else fused._unwrapped())


def _with_gradients(optimizer: torch.optim.Optimizer) -> list[ParamRef]:
    """One parameter for each gradient. After `accumulate()`, stand-ins whose gradients are the sums."""
    if (fused := _fused_within(optimizer)) and fused._stepper.sums.are_used:
        return fused._stepper.sums.stand_ins(fused._parameters().refs)
    return list(
        {id(ref.param.grad): ref for ref in param_refs(optimizer.param_groups) if ref.param.grad is not None}.values()
    )


def _gradients(owners: list[ParamRef]) -> tuple[Operand, list[torch.Tensor]]:
    """To unscale in place: those that the kernels take, and those in float64, which other optimizers take too."""
    names, grads, doubles = [], [], []
    for ref in owners:
        grad: Any = ref.param.grad
        if grad.dtype == torch.float16:
            raise ValueError(
                f"unscaling the float16 gradient of {ref.name} in place would flush its small values to zero; "
                + _FP16_REMEDY
            )
        grad = grad._values() if grad.is_sparse else grad
        if grad.dtype == torch.float64:
            doubles.append(grad)
        else:
            names.append(f"the gradient of {ref.name}")
            grads.append(grad)
    return Operand(grads, names.__getitem__), doubles


def _check_none_added(optimizer: torch.optim.Optimizer, owners: list[ParamRef]) -> None:
    unscaled = {id(each) for owner in owners for each in (owner.param, owner.param.grad)}
    for owner in _with_gradients(optimizer):
        if unscaled.isdisjoint((id(owner.param), id(owner.param.grad))):
            raise RuntimeError(
                f"{owner.name} got its gradient within a wrapper's step(), after the others were unscaled; "
                "the weights are untouched. Set all gradients before scaler.step()"
            )


class _Fingerprint:
    """Of an optimizer's gradients. The norms show an edit through `.data`, which no version counter does."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, owners = optimizer, _with_gradients(optimizer)
        grads: list[Any] = [owner.param.grad for owner in owners]
        self._grads, self._versions = grads, [(id(grad), grad._version) for grad in grads]
        self.norms = operations.norms(Operand(grads, lambda k: f"the gradient of {owners[k].name}"), 2.0)

    def check(self) -> None:
        now = _Fingerprint(self._optimizer)
        if now._versions != self._versions or not torch.equal(now.norms, self.norms):
            raise RuntimeError(
                "a wrapper or subclass of the optimizer has edited float16 gradients that were still scaled, "
                "since unscaling them in place would flush their small values to zero; the weights are untouched. "
                "Remove it and " + _FP16_REMEDY
            )
