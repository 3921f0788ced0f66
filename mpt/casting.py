"""Casts a model's parameters to the precision that it will train in."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from mpt.kernels import backends, eager
from mpt.optim.base import FusedOptimizer
from mpt.optim.groups import ParamRef, param_refs
from mpt.optim.optimizer import Optimizer
from mpt.optim.text import as_dtype, as_flag
from mpt.optim.wrapping import MasterOptimizer
from mpt.policy import DTYPE_NAMES, DTYPES, POLICY_NAMES, Precision, PrecisionPolicy, config_of, resolve

Model = TypeVar("Model", bound=nn.Module)
Matcher = type[nn.Module] | str

# Floats of 8 bits and fewer are left out: they are quantised values that belong with a scale.
_SOURCES = (torch.float64, *DTYPES)


@dataclass(frozen=True)
class _Cast:
    """What becomes of one parameter."""

    name: str
    dtype: torch.dtype
    grad_dtype: torch.dtype | None


def cast_model(
    model: Model,
    precision: torch.dtype | Precision = PrecisionPolicy.DEFAULT,
    *,
    device: torch.device | str | int | None = None,
    keep_fp32: Matcher | Iterable[Matcher] | None = (_BatchNorm,),
    buffers: bool = False,
    grad_dtype: torch.dtype | str | None = None,
    optimizer: Optimizer | MasterOptimizer | None = None,
) -> Model:
    """Casts the parameters of `model` in place and returns it.

    Parameters keep their identity, so ties and existing optimizers stay valid, and existing gradients are
    cast with them. Integer, complex and 8-bit parameters are left alone. No activation casts are inserted.
    Everything is checked before the first write.

    Args:
        model: The module to cast.
        precision: `torch.float32`, `torch.bfloat16` or `torch.float16`, or its name; or a policy, its name or a
            `PrecisionConfig`, which `select_dtype` resolves for the device that the model is on after the move.
        device: Moves the model there first.
        keep_fp32: Module classes, or globs over the names in `model.named_modules()`. A module that matches
            is fp32 afterwards, with its children, its buffers and any parameter tied to it. The default is
            the batch norms; a value given here replaces that. Other fp32 modules need `torch.autocast` to take
            16-bit inputs. That includes `nn.LayerNorm`, which takes them on a CPU but raises on CUDA.
        buffers: Whether to cast the other floating-point buffers too. Off by default, because a rotary
            table in bf16 is silently wrong.
        grad_dtype: The dtype in which autograd accumulates the gradients of the parameters outside
            `keep_fp32`. With `None` it follows the parameter, unless `p.grad_dtype` was set before.
            DDP and FSDP2 do not support it; use the optimizer's `accumulate()` there.
        optimizer: An mpt optimizer over the model's parameters. The values before the cast become its
            masters, so that no bit is lost.

    Raises:
        TypeError: An argument is of the wrong kind.
        ValueError: A dtype or device cannot be used, or a parameter cannot be cast.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"cast_model needs a torch.nn.Module, got {type(model).__name__}; pass the model itself, not its parameters"
        )
    gradients, buffers = as_dtype(grad_dtype), as_flag(buffers, "buffers")
    if gradients is not None and gradients not in DTYPES:
        raise ValueError(f"grad_dtype must be None, {DTYPE_NAMES}, got {grad_dtype!r}")
    destination = None if device is None else _usable_device(device)
    dtype = _resolve(as_dtype(precision), model, destination)
    kept = _kept_modules(model, keep_fp32)
    casts = _plan(model, kept, dtype, gradients)
    if gradients not in (None, dtype) and torch.distributed.is_available() and torch.distributed.is_initialized():
        warnings.warn(
            f"grad_dtype={gradients} does not work with FSDP2, whose new parameters sum their gradients in {dtype}, "
            "nor with DDP, which raises in the backward pass; leave it out, and sum micro-batches in fp32 with the "
            "optimizer's accumulate()",
            stacklevel=2,
        )
    if destination is not None:
        _check_move(model, destination)
    values = [] if optimizer is None else _masters(optimizer, casts, destination)

    if destination is not None:
        model.to(destination)
    before = [] if optimizer is None else [(p, p.data, p.grad) for p in casts]
    try:
        for parameter, cast in casts.items():
            _cast_parameter(parameter, cast)
        if optimizer is not None:
            optimizer._changing_masters(lambda masters: masters.set(values))
    except BaseException:  # out of memory for the state, say: the rounded weights must not be all that is left
        for parameter, data, grad in before:
            parameter.grad, parameter.data = None, data
            parameter.grad = None if grad is None else grad.to(parameter.grad_dtype or data.dtype)
        raise
    _cast_buffers(model, kept, dtype if buffers else None)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants an RNN's weights in one allocation again.
    return model


def _usable_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three for absent devices.
        raise ValueError(
            f"device={device!r} cannot be used; `mpt info` lists the devices that can. torch says: {error}"
        ) from error


def _check_move(model: nn.Module, destination: torch.device) -> None:
    """Refuses the moves in which torch replaces the parameters, which would undo ties and optimizers."""
    for name, p in model.named_parameters():
        if p.is_meta != (destination.type == "meta"):
            raise ValueError(
                f"parameter {name!r} cannot move from {p.device} to {destination} in place; "
                "move the model first, with model.to() or model.to_empty(), and leave device= out"
            )


def _resolve(precision: Any, model: nn.Module, destination: torch.device | None) -> torch.dtype:
    if isinstance(precision, torch.dtype) and precision in DTYPES:
        return precision
    try:
        config = config_of(precision)
    except (TypeError, ValueError) as error:
        kind = ValueError if isinstance(precision, torch.dtype) else type(error)
        raise kind(
            f"precision must be a policy ({POLICY_NAMES}), a PrecisionConfig, {DTYPE_NAMES}, got {precision!r}"
        ) from None
    devices = {p.device for p in model.parameters()} if destination is None else {destination}
    dtypes = set()
    for device in devices:  # a comprehension would be a frame of its own before Python 3.12, and move the warning
        dtypes.add(resolve(device, config, stacklevel=4))
    if len(dtypes) > 1:
        raise ValueError(
            f"this policy gives different dtypes on {' and '.join(sorted(map(str, devices)))}, and the model is "
            "partly on each; pass a dtype as precision, or move the model with device="
        )
    return dtypes.pop() if dtypes else config.cpu_dtype


def _kept_modules(model: nn.Module, keep_fp32: Any) -> set[nn.Module]:
    """The modules that match `keep_fp32`, and all modules below them."""
    if keep_fp32 is None:
        return set()
    single = isinstance(keep_fp32, str | type | nn.Module) or not isinstance(keep_fp32, Iterable)
    modules = list(model.named_modules(remove_duplicate=False))
    kept: set[nn.Module] = set()
    for matcher in [keep_fp32] if single else keep_fp32:
        if isinstance(matcher, str):
            matches = [module for name, module in modules if fnmatchcase(name, matcher)]
            if not matches:
                warnings.warn(
                    f"keep_fp32 pattern {matcher!r} matches no module; it must match a whole name in "
                    "model.named_modules(), as '*.bn' matches 'blocks.0.bn'",
                    stacklevel=3,
                )
        elif isinstance(matcher, type) and issubclass(matcher, nn.Module):
            matches = [module for _, module in modules if isinstance(module, matcher)]
        else:
            raise TypeError(
                f"keep_fp32 takes module classes and name globs, as in [nn.BatchNorm2d, '*.bn'], got {matcher!r}"
            )
        kept.update(child for match in matches for child in match.modules())
    return kept


def _plan(
    model: nn.Module, kept: set[nn.Module], dtype: torch.dtype, grad_dtype: torch.dtype | None
) -> dict[Tensor, _Cast]:
    kept_parameters = {p for module in kept for p in module.parameters(recurse=False)}
    casts: dict[Tensor, _Cast] = {}
    for name, p in model.named_parameters():
        if p.dtype in _SOURCES:
            cast = _Cast(name, torch.float32, None) if p in kept_parameters else _Cast(name, dtype, grad_dtype)
            _check_parameter(p, cast)
            casts[p] = cast
    return casts


def _check_parameter(p: Tensor, cast: _Cast) -> None:
    if nn.parameter.is_lazy(p):
        raise ValueError(f"parameter {cast.name!r} is not initialized yet; run one forward pass first")
    if p.dtype == cast.dtype:
        return
    if is_traceable_wrapper_subclass(p):
        raise ValueError(
            f"parameter {cast.name!r} is a {type(p).__name__}, whose dtype cannot change in place; "
            "cast the model before sharding or quantising it"
        )
    may_overflow = cast.dtype == torch.float16 and not p.is_meta and p.layout == torch.strided
    if may_overflow and any((part.half().isinf() & part.isfinite()).any() for (part,) in eager.pieces(p.detach())):
        raise ValueError(
            f"parameter {cast.name!r} has values beyond 65504, which are infinite in fp16; "
            "use torch.bfloat16, or list its module in keep_fp32 and run the model under torch.autocast"
        )


def _masters(
    optimizer: FusedOptimizer, casts: dict[Tensor, _Cast], destination: torch.device | None
) -> list[tuple[ParamRef, Tensor]]:
    """The fp32 value of each parameter that is to have a master, once the optimizer is known to accept the cast."""
    if not isinstance(optimizer, FusedOptimizer):
        kind = type(optimizer)
        raise TypeError(
            f"optimizer must be an mpt optimizer such as mpt.AdamW, got {kind.__module__}.{kind.__name__}; "
            "other optimizers keep no masters, so wrap them in mpt.MasterOptimizer or leave the argument out"
        )
    optimizer._swap.require_training_weights()
    masters, refs = optimizer._masters(), list(param_refs(optimizer.param_groups))
    if not any(ref.param in casts for ref in refs):
        raise ValueError(
            "optimizer holds none of this model's parameters; build it from model.parameters() of this model"
        )
    kept = [ref for ref in refs if masters.is_kept(ref.param) and (ref.param in casts or ref.param.dtype in DTYPES)]
    for device in {destination if destination and ref.param in casts else ref.param.device for ref in kept}:
        backends.choose(device)
    for ref in kept:
        group, cast = masters.spec_of(ref.group), casts.get(ref.param)
        if cast and cast.dtype == torch.float16 and group.master == "split":
            raise ValueError(
                f"parameter {cast.name!r} would be fp16 in a group with master='split', which needs "
                "bf16; use master='auto', or cast to torch.bfloat16"
            )
    return [(ref, masters.best_value(ref)) for ref in kept]


def _cast_parameter(p: Tensor, cast: _Cast) -> None:
    # torch refuses a gradient whose dtype is not `p.grad_dtype`, so it steps aside while that changes.
    grad, p.grad = p.grad, None
    p.data = p.data.to(cast.dtype)
    # Once assigned, `grad_dtype` stops following the parameter for good: assign it only where it differs.
    if cast.grad_dtype is not None and p.grad_dtype != cast.grad_dtype:
        p.grad_dtype = cast.grad_dtype
    if grad is not None:
        p.grad = grad.to(p.grad_dtype or cast.dtype)


def _cast_buffers(model: nn.Module, kept: set[nn.Module], dtype: torch.dtype | None) -> None:
    """Casts the buffers of kept modules to fp32, and the others to `dtype` if there is one."""
    kept_buffers = {buffer for module in kept for buffer in module.buffers(recurse=False)}
    replacements: dict[Tensor, Tensor] = {}  # A buffer that modules share stays shared.
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            target = torch.float32 if buffer in kept_buffers else dtype
            if target is not None and buffer.dtype in _SOURCES and buffer.dtype != target:
                if buffer not in replacements:
                    replacements[buffer] = buffer.to(target)
                setattr(module, name, replacements[buffer])
