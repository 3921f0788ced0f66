"""fp32 masters and working weights by name, for trainers that own their loop. See docs/context.md."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Set
from copy import deepcopy
from functools import partial
from typing import Any

import torch

from mpt.context import named
from mpt.context.config import MixedPrecisionConfig, new_scaler
from mpt.context.flat import FlatBuffer, check_sources, unknown_name
from mpt.context.named import NamedOptimizer
from mpt.context.weights import FlatWeights, Named, NamedWeights, not_none
from mpt.engine import admission, operations
from mpt.engine.admission import Operand
from mpt.engine.arguments import TensorArgs, Tensors, limit
from mpt.kernels import backends
from mpt.kernels.launches import ASSIGNMENT, Launch, Queue
from mpt.optim.optimizer import Optimizer
from mpt.optim.rules.sgd import SGD
from mpt.optim.state.checkpoint import FORMAT_KEY, check_format
from mpt.optim.stepper import StepInputs
from mpt.scaler import LossScaler

_FORMAT, _FORMAT_WITH_OPTIMIZER = 1, 2

Rates = float | torch.Tensor | Mapping[str, float | torch.Tensor]


class MixedPrecisionContext:
    """Holds fp32 masters and working weights in two flat buffers, with a loss scaler. The masters are the truth.

    An iteration is `prepare_gradients_for_update`, `update_master_weights` and `cast_weights`, or else `step`,
    which fuses them. Every call checks its arguments before it writes anything.

    `optimizer` is the class whose rule both apply, by default plain gradient descent, and `options` are its keywords.
    Any of those, and a `learning_rate`, may be a mapping by name.
    """

    def __init__(
        self, config: MixedPrecisionConfig | None = None, *, optimizer: type[Optimizer] | None = None, **options: Any
    ) -> None:
        if not isinstance(config, MixedPrecisionConfig | None):
            raise TypeError(
                f"config is a {type(config).__name__}; pass a MixedPrecisionConfig, "
                "such as MixedPrecisionConfig(dtype) or MixedPrecisionConfig.from_policy(policy, device)"
            )
        if optimizer is not None:
            named.check(optimizer, options)
        elif options:
            raise TypeError(f"{min(options)!r} is no argument of the context; to set an option, pass optimizer= too")
        self._rule = optimizer
        self._options = {key: dict(value) if isinstance(value, Mapping) else value for key, value in options.items()}
        self._config = config or MixedPrecisionConfig()
        self._scaler = new_scaler(self._config)
        self._buffers: FlatWeights | None = None
        self._optimizer: NamedOptimizer | None = None
        self._closed = False
        self._last_names = set[str]()  # of the last step

    @property
    def config(self) -> MixedPrecisionConfig:
        return self._config

    @property
    def loss_scaler(self) -> LossScaler:
        """Scale the loss with it. The context updates it."""
        return self._scaler

    @property
    def is_initialized(self) -> bool:
        return self._buffers is not None

    @property
    def parameter_count(self) -> int:
        """Elements, without the padding."""
        return sum(view.numel() for view in self._buffers.masters.buffer.values()) if self._buffers else 0

    @property
    def parameter_names(self) -> list[str]:
        return list(self._buffers.masters.leaves) if self._buffers else []

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last `step`'s global norm, unscaled and before any clipping; None before the first."""
        return self._optimizer.fused.grad_norm if self._optimizer else None

    def _new_optimizer(self, held: FlatWeights) -> NamedOptimizer:
        return NamedOptimizer(self._rule or SGD, self._options, held.masters.leaves, held.working.leaves)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this context is closed, and its buffers are freed; create a new one")

    def _ready(self) -> FlatWeights:
        self._check_open()
        if self._buffers is None:
            raise RuntimeError("this context is not initialized; call initialize() with the parameters first")
        return self._buffers

    @torch._disable_dynamo
    def initialize(self, parameters: torch.Tensor | Mapping[str, torch.Tensor], name: str = "params") -> None:
        """Copies a mapping of names to tensors, or one tensor under `name`, to the masters, and casts them."""
        self._check_open()
        admission.check_not_tracing()
        if self._buffers is not None:
            raise RuntimeError("this context is already initialized; call reset() first, or create a new one")
        sources = {name: parameters} if isinstance(parameters, torch.Tensor) else parameters
        _check_parameters(sources)
        masters = NamedWeights(FlatBuffer(sources, torch.float32), "master")
        working = NamedWeights(FlatBuffer(masters.buffer, self._config.dtype), "working weight")
        if self._config.dtype == torch.float16 and working.buffer.flat.isinf().any():
            warnings.warn(
                f"{[key for key, view in working.buffer.items() if view.isinf().any()]} have values beyond 65504, "
                "which are infinite in fp16; use MixedPrecisionConfig.for_bf16()",
                stacklevel=4,  # past the two wrappers of `_disable_dynamo`
            )
        held = FlatWeights(masters, working)
        masters.note_cast(sources)
        vars(self).update(_optimizer=self._new_optimizer(held), _buffers=held, _last_names=set())

    def get_master_weights(self, name: str = "params") -> torch.Tensor:
        """The live fp32 tensor, the same every time. After writing it in place, call `cast_weights`."""
        return self._ready().masters.leaf(name)

    def get_working_weights(self, name: str = "params") -> torch.Tensor:
        """The live tensor for the forward pass: the same leaf every time, so it may require gradients."""
        return self._ready().working.leaf(name)

    @torch._disable_dynamo
    def get_evaluated_weights(self, name: str = "params") -> torch.Tensor:
        """A new fp32 tensor of the weights to evaluate and publish: the optimizer's `evaluated`, else the master."""
        self._ready().masters.leaf(name)
        assert self._optimizer
        return self._optimizer.evaluated(name)

    @torch._disable_dynamo
    def cast_weights(self) -> None:
        """Rounds every master to its working weight, to nearest even."""
        masters, working = self._ready()
        names = list(masters.leaves)
        operations.copy(working.operand(names), masters.operand(names)).run()
        masters.note_cast(names)

    @torch._disable_dynamo
    def prepare_gradients_for_update(self, grads: Tensors) -> tuple[bool, Any]:
        """Returns whether all unscaled gradients are finite, and new fp32 tensors of them in the form given.

        It counts as one update of the scaler, so call it once an iteration, with all gradients. It waits for
        the device.
        """
        held, given = self._ready(), TensorArgs(grads, "grads")
        if isinstance(grads, Mapping):
            self._warn_if_same_backward(held.checked(grads).keys())
        present = not_none(given)
        division = operations.divide(given.operand(present), self._scaler._divisor(held.device), in_place=False).run()
        copies, overflow = division.outputs, operations.overflowed(division)
        Queue(self._scaler._recording(overflow)).run()
        # Not `given.rebuild`: a tensor that serves two parameters needs two copies, so that a clip counts both.
        values = list(map(dict(zip(present, copies, strict=True)).get, range(len(given.values))))
        return not overflow.item(), given.shaped(values)

    @torch._disable_dynamo
    def update_master_weights(
        self, grads: torch.Tensor | Named | None, learning_rate: Rates, name: str = "params"
    ) -> None:
        """Applies the rule, by default `master -= learning_rate * grad`, to a mapping of unscaled gradients or the
        one for `name`.

        It does not look for overflows, and leaves the working weights alone. The options' limits on the norm hold.
        """
        held = self._ready()
        if not isinstance(grads, torch.Tensor | Mapping | None):
            raise TypeError(f"grads is a {type(grads).__name__}; pass one tensor, or a mapping of names to tensors")
        present = held.checked(grads if isinstance(grads, Mapping) else {name: grads})
        assert self._optimizer
        self._optimizer.step(present, _learning_rates(learning_rate, present, held))

    @torch._disable_dynamo
    def step(self, grads: Named, learning_rate: Rates, *, max_grad_norm: float | None = None) -> torch.Tensor:
        """Unscales, checks, clips, updates the masters, casts them and updates the scaler, without waiting.

        `grads` maps names to scaled gradients, which are only read. A name without one is left alone. Returns a
        0-dim bool: false if the step was skipped, as when the unscaled global norm was not finite.
        """
        held = self._ready()
        if not isinstance(grads, Mapping):
            raise TypeError(
                f"grads is a {type(grads).__name__}; pass a mapping of names to gradients, "
                f"as in {{{self.parameter_names[0]!r}: grad}}"
            )
        present = held.checked(grads)
        rates = _learning_rates(learning_rate, present, held)
        max_norm = None if max_grad_norm is None else limit(max_grad_norm, "max_grad_norm")
        if max_norm == 0:
            raise ValueError("Invalid max_grad_norm: 0; pass a positive number, or None not to clip")
        held.working.operand(list(present))
        self._warn_if_same_backward(present.keys())
        scale = self._scaler._on(held.device).value if self._scaler.is_enabled() else None
        in_sync = list(filter(held.masters.is_as_cast, present))  # a skipped step would not cast the others
        assert self._optimizer
        self._optimizer.step(present, rates, StepInputs(scale, record=self._scaler._recording), max_norm)
        held.masters.note_cast(in_sync)
        return ~self._optimizer.fused.step_skipped

    def _warn_if_same_backward(self, names: Set[str]) -> None:
        """Each step may move the scale, and the next would then unscale the same backward pass by another."""
        scaler, others = self._scaler, self._last_names and names and self._last_names.isdisjoint(names)
        if not scaler._take_was_read() and others and scaler.is_enabled() and scaler._schedule.dynamic:
            warnings.warn(
                "the context got gradients for other names with no new scaled loss in between. Each call counts as an "
                "iteration and may change the loss scale, so these gradients may be unscaled wrongly; make one call "
                "with all gradients, and give learning_rate as a mapping of names to rates",
                stacklevel=5,
            )
        self._last_names = set(names)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the masters and of the scaler's and optimizer's state, which `torch.load` can read by default."""
        masters, working = self._ready()
        names = list(masters.leaves)
        copies = dict(zip(names, (master.detach().clone() for master in masters.operand(names).tensors), strict=True))
        for name in filter(masters.is_as_cast, names):
            weight = working.leaves[name].detach()
            if not torch.allclose(weight, copies[name].to(weight.dtype), rtol=0, atol=0, equal_nan=True):
                warnings.warn(
                    f"something has written the working weight {name!r}, but only masters are saved. To train with an "
                    "optimizer, pass its class to the context as optimizer=, and call context.step()",
                    stacklevel=2,
                )
                break
        state = {"dtype": str(self._config.dtype), "masters": copies, "loss_scaler": self._scaler.state_dict()}
        if self._rule and self._optimizer:
            return {FORMAT_KEY: _FORMAT_WITH_OPTIMIZER, **state, "optimizer": deepcopy(self._optimizer.state_dict())}
        return {FORMAT_KEY: _FORMAT, **state}

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads the masters in place and casts them, or raises and changes nothing.

        The scaler loads too, unless the checkpoint is from another dtype, whose scale means nothing here.
        """
        held = self._ready()
        _check_checkpoint(state_dict)
        names = self.parameter_names
        masters, working = held.masters.operand(names), held.working.operand(names)
        given = TensorArgs(held.masters.leaves, "the context").paired_with(
            state_dict["masters"], "state_dict['masters']"
        )
        for index, saved in enumerate(given.values):
            admission.check(saved, given.name(index))
            if saved.dtype != torch.float32:
                raise ValueError(f"{given.name(index)} is {saved.dtype}, so bits are lost; load it as it was saved")
        sources = Operand([saved.detach().to(held.device) for saved in given.values], given.name)
        scaler_state = state_dict["loss_scaler"]
        if scaler_state:
            LossScaler()._loading(scaler_state)  # it must be valid, whether or not it is used
        uses_scaler = scaler_state and state_dict["dtype"] == str(self._config.dtype)
        scaler = self._scaler._loading(scaler_state) if uses_scaler else []
        targets = Operand([*masters.tensors, *working.tensors], lambda k: masters.name(k % len(names)))
        # A copy of a master that is handed back: one row may not read what another writes.
        apart = [
            saved.clone() if saved.is_set_to(leaf) else saved
            for saved, leaf in zip(sources.tensors, masters.tensors, strict=True)
        ]
        if "optimizer" in state_dict and not self._rule:
            raise ValueError("the checkpoint has an optimizer's state; make the context with the same optimizer=")
        (optimizer := self._new_optimizer(held)).load(state_dict.get("optimizer"))
        replace = Launch(ASSIGNMENT, (partial(vars(self).update, _optimizer=optimizer),), native=True)
        operations.copy(targets, Operand(apart * 2, lambda k: sources.name(k % len(names)))).run(*scaler, replace)
        held.masters.note_cast(names)

    def reset(self) -> None:
        """Returns to the state before `initialize`: no buffers, the config's scale and no statistics."""
        self._check_open()
        self._buffers = self._optimizer = None
        self._scaler._become(new_scaler(self._config))

    def close(self) -> None:
        """Lets go of the buffers for good. Weights that were handed out stay valid, and keep theirs alive."""
        self._buffers, self._optimizer, self._closed = None, None, True

    def __enter__(self) -> MixedPrecisionContext:
        self._check_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        held = self._buffers and [weights.as_data() for weights in self._buffers]
        return {**vars(self), "_buffers": held, "_optimizer": self._optimizer and self._optimizer.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        held = state["_buffers"] and FlatWeights(*map(NamedWeights.from_data, state["_buffers"]))
        vars(self).update({"_rule": None, "_options": {}, "_last_names": set()} | state, _buffers=held, _optimizer=None)
        if held:
            self._optimizer = self._new_optimizer(held)
            self._optimizer.load(state.get("_optimizer"))

    def __repr__(self) -> str:
        if self._buffers is None:
            state = "closed" if self._closed else "not initialized"
        else:
            state = f"{len(self.parameter_names)} tensors, {self.parameter_count} elements on {self._buffers.device}"
        return f"MixedPrecisionContext(dtype={self._config.dtype}, {state})"


def _learning_rates(given: Any, names: Iterable[str], held: FlatWeights) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(held.masters.leaves, _learning_rate(given))
    if unknown := given.keys() - held.masters.leaves.keys():
        raise unknown_name(next(iter(unknown)), held.masters.leaves)
    if missing := [name for name in names if name not in given]:
        raise KeyError(f"learning_rate has no rate for {missing[0]!r}, which has a gradient; add one")
    return {name: _learning_rate(rate) for name, rate in given.items()}


def _learning_rate(value: Any) -> float | torch.Tensor:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_cpu:
        return value  # reading it would wait for the device
    rate = limit(value, "learning_rate")
    if rate > torch.finfo(torch.float32).max:
        raise ValueError(f"Invalid learning_rate: {rate}; it must be finite in float32")
    return rate


def _check_parameters(named: Mapping[str, torch.Tensor]) -> None:
    check_sources(named, "parameters")
    if not named:
        raise ValueError("parameters is empty; pass at least one tensor")
    for name, tensor in named.items():
        if not isinstance(name, str):
            raise TypeError(f"Invalid name: {name!r}; name the parameters with strings")
        if not tensor.is_floating_point():
            raise TypeError(f"parameters[{name!r}] is {tensor.dtype}; pass floating-point tensors only")
    backends.choose(tensor.device)


def _check_checkpoint(checkpoint: Any) -> None:
    remedy = "pass the state_dict() of a MixedPrecisionContext"
    if not isinstance(checkpoint, Mapping):
        raise TypeError(f"state_dict is a {type(checkpoint).__name__}; {remedy}")
    if isinstance(version := checkpoint.get(FORMAT_KEY), int):
        check_format(version, _FORMAT_WITH_OPTIMIZER)
    for key, kind in {FORMAT_KEY: int, "dtype": str, "masters": Mapping, "loss_scaler": Mapping}.items():
        if not isinstance(checkpoint.get(key), kind):
            raise ValueError(f"the checkpoint has no valid {key!r}; {remedy}")
