"""From what a subclass of `Optimizer` declares to its constructor's signature and a compiled rule."""

import contextlib
import functools
import inspect
import keyword
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from mpt.kernels.compiler import plain_run
from mpt.kernels.compiler.codegen import compile_rule
from mpt.kernels.compiler.graph import PASSES, Op, in_order
from mpt.kernels.compiler.tracing import LIVE, FormError, check_reads_weight, located, trace
from mpt.kernels.slots import Coding, Extent, Form, Slot
from mpt.kernels.specs import Rule
from mpt.optim import averages
from mpt.optim.state import master_bits

# The keywords of group scope that every optimizer takes, with their defaults.
GROUP_OPTIONS = {
    "maximize": False,
    "master": "auto",
    "state_dtype": torch.float32,
    "clip_value": None,
    "adaptive_clip": None,
    "adaptive_clip_eps": 1e-3,
    "ema_decay": None,
}
# Accepted, so that mpt's optimizers stand in for torch's.
TORCH_FLAGS = {"foreach": None, "capturable": False, "differentiable": False, "fused": None}
_RESERVED = {*GROUP_OPTIONS, *TORCH_FLAGS, "params", "param_names", "replicated"}
_RESERVED |= {"max_grad_norm", "skip_nonfinite", "shard_group", "replica_group", "skip_grad_norm"}
_KINDS_OF_SLOT = {
    "row": Extent.ROW,
    "column": Extent.COLUMN,
    "weight": Extent.ELEMENT,
    "tensor": Extent.TENSOR,
    "global": Extent.GLOBAL,
}


def keywords(cls: Any) -> dict[str, Any]:
    """Those of group scope that a class takes, with their defaults."""
    return {**cls.hyperparameters, **cls._own_options, **GROUP_OPTIONS, **TORCH_FLAGS}


def with_signature(cls: Any, base_init: Callable[..., None]) -> Callable[..., None]:
    """The class's constructor, with its keywords spelt out for `help` and for trainers that look for one."""
    init = cls.__init__

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)

    def parameter(name: str, kind: Any) -> inspect.Parameter:
        return inspect.Parameter(name, kind, default=defaults[name])

    base, defaults = list(inspect.signature(base_init).parameters.values()), keywords(cls)
    positional = [parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in cls._positional]
    named = [parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in defaults if name not in cls._positional]
    shared = [each for each in base if each.kind == each.KEYWORD_ONLY]
    __init__.__signature__ = inspect.Signature([*base[:2], *positional, *named, *shared])  # type: ignore[attr-defined]
    return __init__


def check(cls: Any) -> None:
    name = cls.__name__
    if not callable(getattr(cls, "rule", None)):
        raise TypeError(f"{name} has no rule; in a subclass, write `@staticmethod` `def rule(w, g, state, hp, step)`")
    if not isinstance(cls.hyperparameters, Mapping):
        raise TypeError(f"{name}.hyperparameters must map names to defaults, as in {{'lr': 1e-3}}")
    for kind in ("moments", "squares"):
        if not isinstance(getattr(cls, kind), tuple | list):
            raise TypeError(f"{name}.{kind} must be a tuple of names, as in ('exp_avg',) with its comma")
    if not isinstance(cls.slots, Mapping) or any(kind not in tuple(_KINDS_OF_SLOT) for kind in cls.slots.values()):
        raise TypeError(f"{name}.slots must map names to one of {list(_KINDS_OF_SLOT)}, as in {{'row_sq': 'row'}}")
    taken: Collection[str]
    for kind, names, taken in (
        ("state", [*cls.moments, *cls.squares, *cls.slots], ("step", averages.SLOT.name, *master_bits.FIELDS)),
        ("hp", [*cls.hyperparameters, *globals_of(cls)], _RESERVED),
    ):
        for each in names:
            if not isinstance(each, str) or not each.isidentifier() or keyword.iskeyword(each):
                raise TypeError(f"{name} declares {each!r}, which cannot follow `{kind}.` in a rule; rename it")
            if each in taken or names.count(each) > 1:
                owner = "mpt keeps by itself" if each in taken else "it declares twice"
                raise TypeError(f"{name} declares {each!r}, which {owner}; rename or remove it")


def slots(cls: Any) -> list[Slot]:
    return [
        *(Slot(name, Coding.SIGNED) for name in cls.moments),
        *(Slot(name, Coding.SQUARE) for name in cls.squares),
        *(Slot(name, Coding.FP32, kind == "weight", _KINDS_OF_SLOT[kind]) for name, kind in cls.slots.items()),
    ]


def globals_of(cls: Any) -> list[str]:
    return [name for name, kind in cls.slots.items() if kind == "global"]


class Compiled(NamedTuple):
    """The fields of a `GroupSpec`."""

    rule: Rule
    variant: Callable[[Form], Rule] | None


def compiled(cls: Any, hypers: Mapping[str, Any], keeps_average: bool) -> Compiled:
    """For such hyperparameters; see `trace`. A user's rule is traced for each optimizer, since what it closes over
    may have changed."""
    compile_ = _compile_built_in if cls.__module__.startswith("mpt.") else _compile
    for_form = functools.cache(functools.partial(compile_, cls, cls.rule, tuple(hypers.items()), keeps_average))
    try:
        rule, is_for_all = for_form(Form())
    except FormError:
        for ndim in (1, 3, 4, 5):  # it may be meant for vectors or convolutions alone
            with contextlib.suppress(FormError):
                return Compiled(for_form(Form(ndim))[0], lambda form: for_form(form)[0])
        raise
    return Compiled(rule, None if is_for_all else lambda form: for_form(form)[0])


def _check_evaluated(evaluated: Callable[..., Any], declared: list[Slot], hypers: dict[str, Any], form: Form) -> None:
    """It runs in torch on each rank's shard, where a sum or a size would be that of the shard."""

    def as_rule(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        return evaluated(w, state, hp)

    as_rule.__qualname__ = getattr(evaluated, "__qualname__", "evaluated")
    if any(node.op in (*PASSES, Op.FACT) for node in in_order([trace(as_rule, declared, hypers, form).weight])):
        raise located(evaluated, None, "it must be elementwise; let the rule keep any sum or size in a slot")


def _compile(
    cls: Any, rule: Callable[..., Any], items: tuple[tuple[str, Any], ...], keeps_average: bool, form: Form
) -> tuple[Rule, bool]:
    """The rule, and whether it holds for all forms. It is named after the class and what is switched on."""
    hypers, declared = dict(items), slots(cls)
    optional = [key for key, allowed in cls._ranges.items() if allowed.none_if_zero]
    switches = [key for key, value in hypers.items() if value is True or (key in optional and value is not None)]
    switches = [key for key in switches if key not in cls._fixed_options]
    author = next(base for base in cls.__mro__ if "rule" in vars(base))
    traced = trace(rule, declared, hypers, form)
    check_reads_weight(rule, traced)
    plain_run.check(rule, traced, declared, hypers)
    if callable(getattr(cls, "evaluated", None)):
        _check_evaluated(cls.evaluated, declared, hypers, form)
    if traced.form and (form.ndim < 2 or form.is_pointwise):
        switches.append("vector" if form.ndim < 2 else "pointwise")
    if keeps_average:
        switches.append(averages.SLOT.name)
        traced = trace(averages.averaging(rule), [*declared, averages.SLOT], {**hypers, "ema_decay": LIVE}, form)
    name = re.sub(r"[^a-z0-9]", "_", "_".join((author.__name__, *switches)).lower())
    return compile_rule(name, traced), traced.form is None


_compile_built_in = functools.lru_cache(128)(_compile)
