"""Parameter groups: their options, read and validated, and their parameters."""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from mpt.engine import admission
from mpt.engine.distributed import shards
from mpt.kernels.slots import Form
from mpt.kernels.specs import STATE_DTYPES, Master, Rule
from mpt.optim.state.formats import StateFormat, format_of
from mpt.optim.text import as_dtype, as_flag, check_not_number_text

Group = dict[str, Any]


class GroupSpec(NamedTuple):
    """The options of a group that decide which state and which kernel its parameters need."""

    rule: Rule
    # Slots that torch's namesake makes at their first use, and counts no steps for. Without one, the count starts anew.
    lazy_buffers: tuple[str, ...] = ()
    master: str = "auto"
    state_dtype: torch.dtype = torch.float32
    clamps: bool = False
    by_units: bool = False
    replicated: bool = False
    variant: Callable[[Form], Rule] | None = None  # if the rule depends on a parameter's form; `rule` is then one
    evaluates: bool = False  # the optimizer has `eval()`

    def of(self, param: torch.Tensor) -> "GroupSpec":
        """With the rule for this parameter."""
        if self.variant is None or torch.nn.parameter.is_lazy(param):
            return self
        return self._replace(rule=self.variant(Form.of(param.shape)))

    @property
    def format(self) -> StateFormat:
        return format_of(self.rule, self.state_dtype)

    def master_format(self, dtype: torch.dtype, name: str) -> Master:
        if dtype == torch.float32:
            return Master.PLAIN
        if self.master == "none":
            return Master.NONE
        if dtype == torch.float16 and self.master == "split":
            raise ValueError(f"{name} is float16, and only bfloat16 can be split; use master='auto' or 'fp32'")
        return Master.SPLIT if dtype == torch.bfloat16 and self.master != "fp32" else Master.FULL


class ParamRef(NamedTuple):
    """A parameter and its place in the optimizer."""

    param: torch.Tensor
    position: int  # counted over all groups, as in a state dict
    group: int
    label: str | int  # its name if it has one, else its position

    @property
    def weight(self) -> torch.Tensor:
        """What kernels work on: the parameter, or this rank's shard of it."""
        return shards.local(self.param)

    @property
    def name(self) -> str:
        return f"parameter {self.label!r}"

    def summed(self, dims: tuple[int, ...]) -> "ParamRef":
        """Stands in for it beside state for each row or column: its `param` has the shape and the shards of that."""
        if not dims:
            return self
        shape = [1 if dim in dims else size for dim, size in enumerate(self.weight.shape, -self.param.ndim)]
        blank = torch.empty((), device=self.weight.device).expand(shape)
        return self._replace(param=shards.reduced_like(self.param, blank, dims))

    def check(self) -> None:
        shards.check(self.param, self.name)
        admission.check(self.weight, self.name)

    def check_state(self, key: str, value: Any, shape: torch.Size | None = None) -> None:
        """Raises unless `value` can be copied into its state, as a tensor like the parameter or else of this shape."""
        remedy = "load a checkpoint of this model, or delete the parameter's state to start it afresh"
        name = f"'{key}' of {self.name}"
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested or value.is_meta:
            raise ValueError(f"{name} is not a dense tensor with data; {remedy}")
        if value.shape != self.param.shape if shape is None else value.numel() != shape.numel():
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, but the parameter has {tuple(self.param.shape)}; {remedy}"
            )
        if shape is None and shards.is_distributed(value) and shards.is_distributed(self.param):
            shards.check_partner(value, name, self.param, "the parameter")
        admission.check_plain(shards.local(value), name)

    def shard_of(self, key: str, value: Any) -> torch.Tensor:
        """This rank's part of state that is like the parameter, checked."""
        self.check_state(key, value)
        return shards.local(shards.placed_like(value, self.param))


def _ref_at(groups: list[Group], index: int, at: int, position: int) -> ParamRef:
    params, names = groups[index]["params"], groups[index].get("param_names", ())
    # A wrapper may have taken some of the parameters, and all the names.
    return ParamRef(params[at], position, index, names[at] if len(names) == len(params) else position)


def _places(groups: list[Group]) -> Iterator[tuple[int, int, int]]:
    """Of every parameter, once: its group, its index there, and its position."""
    seen, position = set(), 0
    for index, group in enumerate(groups):
        for at, param in enumerate(group["params"]):
            if id(param) not in seen:
                seen.add(id(param))
                yield index, at, position
            position += 1


def param_refs(groups: list[Group]) -> Iterator[ParamRef]:
    return (_ref_at(groups, *place) for place in _places(groups))


class ParamIndex:
    """Finds a parameter in the groups without a search, although they may have been edited since the last time."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[int, int, int]] = {}

    def find(self, groups: list[Group], param: torch.Tensor) -> ParamRef:
        with contextlib.suppress(LookupError):
            if (ref := _ref_at(groups, *self._places[id(param)])).param is param:
                return ref
        self._places = {id(groups[place[0]]["params"][place[1]]): place for place in _places(groups)}
        if id(param) not in self._places:
            raise ValueError("that tensor is not one of this optimizer's parameters; pass one from param_groups")
        return _ref_at(groups, *self._places[id(param)])


def clip_settings(group: Group) -> tuple[float, float, float]:
    """`clip_value`, `ratio` and `floor` of `GroupSettings`."""
    limits = []
    for key in ("clip_value", "adaptive_clip", "adaptive_clip_eps"):
        value, optional = group[key], key != "adaptive_clip_eps"
        if not isinstance(value, numbers.Real) and not (optional and value is None):
            check_not_number_text(value, key)
            raise TypeError(f"Invalid {key}: {value!r}; pass a number")
        if value is not None and not (float(value) > 0 if optional else 0 <= float(value) < math.inf):
            remedy = "a positive number, or None not to clip" if optional else "a finite number of at least 0"
            raise ValueError(f"Invalid {key}: {value}; use {remedy}")
        limits.append(math.inf if value is None else float(value))
    return limits[0], limits[1], limits[2]


def master_mode(group: Group) -> str:
    if as_flag(group.get("differentiable"), "differentiable"):
        raise ValueError("differentiable=True is not supported, since kernels bypass autograd; use torch.optim")
    mode = group["master"].lower() if isinstance(group["master"], str) else None
    if mode not in ("auto", "split", "fp32", "none"):  # None could mean the default as well as no master
        raise ValueError(
            f"Invalid master: {group['master']!r}; use 'auto', 'split', 'fp32', or the string 'none' to keep no master"
        )
    return mode


def state_dtype_of(group: Group) -> torch.dtype:
    if (dtype := as_dtype(group["state_dtype"])) not in tuple(STATE_DTYPES):
        raise ValueError(
            f"Invalid state_dtype: {group['state_dtype']!r}; use torch.float32, torch.bfloat16 or torch.int8, "
            "or its name (float16 lacks the range for squared gradients)"
        )
    return dtype
