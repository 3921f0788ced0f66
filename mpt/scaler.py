"""Loss scaling for fp16 training."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from mpt.engine import operations
from mpt.engine.jobs import Operand
from mpt.engine.scale import Counters, Scale, Schedule, check_scale
from mpt.optim.base import FusedOptimizer
from mpt.optim.checkpoint import FORMAT_KEY
from mpt.optim.options import members

_FORMAT = 1
_COUNTER_KEYS = ("_growth_tracker", "overflow_streak", "total_updates", "skipped_updates")


class LossScaler(torch.amp.GradScaler):
    """Stands wherever a `torch.amp.GradScaler` does, and finds its device from the loss.

    With an mpt optimizer, `step` unscales inside the fused step. The scale grows after `growth_interval`
    clean updates, backs off once `hysteresis` overflows have come in a row and at each further one, and
    stays within `min_scale` and `max_scale`. With `dynamic=False` it is fixed, and overflows still skip.
    """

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
        self._enabled = bool(enabled)
        self._device = "cpu" if device is None else torch.device(device).type
        self._schedule = Schedule(
            growth_factor, backoff_factor, growth_interval, min_scale, max_scale, hysteresis, bool(dynamic)
        )
        self._init_scale = check_scale(init_scale, "init_scale")
        self._state: Scale | None = None
        self.reset()

    def reset(self) -> None:
        """Returns to the initial scale, and clears the statistics."""
        self._write(self._init_scale, Counters())

    def _write(self, value: float, counters: Counters) -> None:
        self._before_first_use = value, counters
        if self._state:
            self._state.write(value, counters)
        self._overflows: dict[int, torch.Tensor] = {}  # by optimizer, since the last update
        self._stepped: set[int] = set()

    def _read(self) -> tuple[float, Counters]:
        return self._state.read() if self._state else self._before_first_use

    def _on(self, device: torch.device) -> Scale:
        if self._state is None:
            self._state = Scale(*self._before_first_use, device)
        return self._state

    def _beside(self, optimizer: torch.optim.Optimizer) -> Scale:
        first = next(members(optimizer.param_groups), None)
        return self._on(first.weight.device if first else torch.device("cpu"))

    # For `MixedPrecisionContext`, which checks gradients without an optimizer

    def _divisor(self, device: torch.device) -> float | torch.Tensor:
        return self._on(device).value if self._enabled else 1.0

    def _record(self, overflow: torch.Tensor) -> None:
        """Counts one update, on gradients that were divided by `_divisor`."""
        if self._enabled:
            self._on(overflow.device).update(overflow, self._schedule)

    def _become(self, other: "LossScaler") -> None:
        """Unlike `reset`, this also replaces the settings and forgets the device."""
        self.__dict__.update(other.__dict__)

    # The interface of torch's scaler

    @torch._disable_dynamo
    def scale(self, outputs: Any) -> Any:
        """Multiplies a loss, or each in a list, tuple or other iterable of them, by the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, torch.Tensor):
            # A copy, because autograd keeps it and `update` writes the original.
            return outputs * self._on(outputs.device).value.to(outputs.device, copy=True)
        if isinstance(outputs, str | Mapping) or not isinstance(outputs, Iterable):
            raise ValueError(f"cannot scale a {type(outputs).__name__}; pass a tensor or an iterable of tensors")
        scaled = map(self.scale, outputs)
        return list(scaled) if isinstance(outputs, list) else tuple(scaled) if isinstance(outputs, tuple) else scaled

    @torch._disable_dynamo
    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Divides the optimizer's gradients by the scale, in place, for code that must see them unscaled."""
        if not self._enabled:
            return
        key = _identity(optimizer)
        if key in self._stepped:
            raise RuntimeError("unscale_() is being called after step(); call it before, or update() first")
        if key in self._overflows:
            raise RuntimeError("unscale_() has already been called on this optimizer since the last update()")
        self._overflows[key] = _unscale_(optimizer, self._beside(optimizer).value)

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
        if fused := _fused_within(optimizer):
            result = self._step_fused(optimizer, fused, args, kwargs)
        else:
            if key not in self._overflows:
                self.unscale_(optimizer)
            result = None if self._overflows[key].item() else optimizer.step(*args, **kwargs)
        self._stepped.add(key)
        return result

    def _step_fused(self, optimizer: torch.optim.Optimizer, fused: FusedOptimizer, args: Any, kwargs: Any) -> Any:
        key = _identity(optimizer)
        found = self._overflows.get(key)
        fused._scaling.update({"scale": self._beside(optimizer).value} if found is None else {"overflow": found})
        try:
            result = optimizer.step(*args, **kwargs)
        finally:
            fused._scaling.clear()
        self._overflows[key] = fused.step_skipped
        return result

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
            new_scale = new_scale.item() if new_scale.is_cpu else new_scale.detach().reshape(()).clone()
        if new_scale is not None and not isinstance(new_scale, torch.Tensor):
            new_scale = check_scale(new_scale, "new_scale")

        if self._state and self._overflows:
            found = (flag.to(self._state.value.device) for flag in self._overflows.values())
            self._state.update(functools.reduce(torch.logical_or, found), self._schedule)
        if isinstance(new_scale, torch.Tensor):
            self._on(new_scale.device).value.copy_(new_scale)
        elif new_scale is not None:
            self._before_first_use = new_scale, self._before_first_use[1]
            if self._state:
                self._state.value.fill_(new_scale)
        self._overflows, self._stepped = {}, set()

    def get_scale(self) -> float:
        """The scale, or 1 if disabled. Waits for the device, as the statistics do."""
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
        if not self._enabled:
            return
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
        self._schedule = dataclasses.replace(self._schedule, **{k: state_dict[k] for k in fields if k in state_dict})
        self._write(value, counters)

    def __getstate__(self) -> dict[str, Any]:
        if self._overflows:
            raise RuntimeError("a scaler cannot be pickled between step() and update(); call update() first")
        return {**self.__dict__, "_state": None, "_before_first_use": self._read()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


def _fused_within(optimizer: Any) -> FusedOptimizer | None:
    """The mpt optimizer that does the work: this one, or what `ZeroRedundancyOptimizer` or Accelerate has wrapped."""
    while optimizer is not None and not isinstance(optimizer, FusedOptimizer):
        optimizer = getattr(optimizer, "optim", None) or getattr(optimizer, "optimizer", None)
    return optimizer


def _identity(optimizer: Any) -> int:
    """The same for an mpt optimizer and its wrappers, or gradients could be unscaled once through each."""
    fused = _fused_within(optimizer)
    return id(optimizer if fused is None else fused._unwrapped())


def _unscale_(optimizer: torch.optim.Optimizer, scale: torch.Tensor) -> torch.Tensor:
    owners = {id(m.param.grad): m for m in members(optimizer.param_groups) if m.param.grad is not None}
    names, grads, doubles = [], [], []
    for member in owners.values():
        grad: Any = member.param.grad
        if grad.dtype == torch.float16:
            raise ValueError(
                f"unscaling the float16 gradient of {member.name} in place would flush its small values to zero; "
                "use an mpt optimizer, which unscales in its step and clips with max_grad_norm=, "
                "or fp32 gradients: cast_model(..., grad_dtype=torch.float32)"
            )
        grad = grad._values() if grad.is_sparse else grad
        if grad.dtype == torch.float64:  # other optimizers take these; the kernels do not
            doubles.append(grad)
        else:
            names.append(f"the gradient of {member.name}")
            grads.append(grad)
    found = operations.divide(Operand(grads, names.__getitem__), scale, in_place=True)[1]
    for grad in doubles:
        found = found | ~grad.detach().div_(scale.to(grad.device)).isfinite().all().to(found.device)
    return found
