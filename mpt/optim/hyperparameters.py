"""Reads a group's hyperparameters: which the kernels read at every step, and which are compiled into them."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from mpt.engine.admission import DeviceScalar
from mpt.engine.settings import Scalar
from mpt.kernels.compiler.tracers import Tracer
from mpt.kernels.compiler.tracing import LIVE
from mpt.optim.text import as_flag, check_not_number_text


class Range(NamedTuple):
    """Says that a hyperparameter is a finite number in [low, below), or a tuple of such."""

    label: str  # for errors, with {} for the index in a tuple
    low: float = 0.0
    below: float = math.inf
    none_if_zero: bool = False  # the rule then gets None, so that it can leave out some state
    at_most: float = math.inf
    may_be_none: bool = False


LEARNING_RATE, EPSILON, WEIGHT_DECAY = Range("learning rate (lr)"), Range("epsilon (eps)"), Range("weight_decay")
BETAS = Range("beta parameter at index {} (betas)", below=1.0)
MOMENTUM = Range("momentum", none_if_zero=True)
LIVE_FLAG = Range("flag")  # a bool that the rule gets as 0 or 1, so that groups which differ in it share a launch
FLAG = Range("compiled flag")  # any value counts as true or false, as in torch's optimizers


class Hyperparameters(NamedTuple):
    shape: tuple[Any, ...]  # for each: LIVE, a constant, or a tuple of these
    live: tuple[Scalar, ...]


def read_hyperparameters(
    group: Mapping[str, Any], declared: Mapping[str, Any], ranges: Mapping[str, Range], check: bool
) -> Hyperparameters:
    """`declared` has the defaults. Values are held to their ranges only with `check`."""
    shape, live = [], list[Scalar]()
    for name in ("maximize", "replicated"):
        as_flag(group.get(name), name)
    for name, default in declared.items():
        value, allowed = group[name], ranges.get(name)
        if allowed is LIVE_FLAG:
            value, allowed = float(as_flag(value, name)), None
        elif allowed is FLAG or isinstance(value, np.bool_):
            value, allowed = as_flag(value, name), None
        if allowed and isinstance(default, tuple):
            if not _is_sequence(value) or len(value := tuple(value)) != len(default):
                raise ValueError(f"Invalid {name}: {value!r}; pass a pair such as {default}")
            shape.append(
                tuple(_number(each, allowed.label.format(k), allowed, check, live) for k, each in enumerate(value))
            )
        elif allowed:
            shape.append(_number(value, allowed.label, allowed, check, live))
        else:
            _check_text(value, default, name)
            shape.append(_anything(value, name, live))
    return Hyperparameters(tuple(shape), tuple(live))


def _is_sequence(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim == 1 and len(value) > 1
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | set)


def _check_text(value: Any, default: Any, name: str) -> None:
    """A user's rule may take strings, but not one that was meant as the number or the bool that the default is."""
    if isinstance(default, bool):
        if isinstance(value, str):
            as_flag(value, name)
    elif isinstance(default, int | float):
        check_not_number_text(value, name)
    elif isinstance(default, tuple) and isinstance(value, tuple | list):
        for pair in zip(value, default, strict=False):
            _check_text(*pair, name)


def _anything(value: Any, name: str, live: list[Scalar]) -> Any:
    if type(value) is not float:
        if value is None or isinstance(value, bool | str):
            return value
        if _is_sequence(value):
            return tuple(_anything(each, name, live) for each in value)
        if not isinstance(value, numbers.Real | torch.Tensor):
            raise TypeError(f"Invalid {name}: {value!r}; pass a number, a bool, a string, None, or a tuple of these")
    return _number(value, name, None, True, live)


def _number(value: Any, name: str, allowed: Range | None, check: bool, live: list[Scalar]) -> Any:
    """Adds it to `live`, unless it stands for None. A tensor on a GPU is passed unread, since reading would wait."""
    if value is None and allowed and allowed.may_be_none:
        return None
    plain = value
    if type(value) is not float:
        if isinstance(value, torch.Tensor):
            value = DeviceScalar(value, name)
            if not value.tensor.is_cpu:
                live.append(value)
                return LIVE
            plain = value.tensor.item()
        elif isinstance(value, numbers.Real):
            plain = value = float(value)
        else:
            check_not_number_text(value, name)
            raise TypeError(f"Invalid {name}: {value!r}; pass a number or a 1-element tensor")
    if check and allowed and not (allowed.low <= plain < allowed.below and -math.inf < plain <= allowed.at_most):
        within = (
            f"in [{allowed.low:g}, {allowed.below:g})" if allowed.below < math.inf else f"of at least {allowed.low:g}"
        )
        within = f"of at most {allowed.at_most:g}" if allowed.at_most < math.inf else within
        raise ValueError(f"Invalid {name}: {plain}; use a finite value {within}")
    if check and plain != plain:
        raise ValueError(f"Invalid {name}: nan; pass a number")
    if allowed and allowed.none_if_zero and plain == 0:
        return None
    live.append(value)
    return LIVE


def select(condition: Any, a: Any, b: Any) -> Any:
    """`torch.where` on a condition among hyperparameters, which is a plain bool when a rule runs on plain tensors."""
    return (a if condition else b) if type(condition) is not Tracer else torch.where(condition, a, b)  # type: ignore[call-overload]


def with_l2(g: Any, w: Any, strength: Any) -> Any:
    """Selected, not multiplied by zero: an infinite weight (a mask, say) must not poison its gradient."""
    return select(strength == 0, g, g + strength * w)
