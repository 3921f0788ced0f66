"""Checks a traced rule against a run of the same function on small real tensors.

Python can tell a tracer from a tensor in ways that no tracer sees, such as `type()`. A rule that then takes
another branch would compile to a kernel that silently computes something else.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from mpt.kernels.compiler.graph import REDUCTIONS, Node, Op, in_order
from mpt.kernels.compiler.tracing import Trace, located, with_numbers
from mpt.kernels.slots import Form, Slot

_STEPS = (1, 7)
# Literals in a rule may make fp32 values, as in `torch.where(mask, 1.0, 0.1)`. All else here is float64.
_TOLERANCE = 1e-5
_TIES = 0.1  # the share of elements that may differ all the same, where a last bit decides a comparison


class _Number:
    """A Python number that also takes a tensor's methods and functions, as a tracer of one does."""

    __array_ufunc__ = None

    def __init__(self, value: float) -> None:
        self.value = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(_call, getattr(torch.Tensor, name), self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return _call(function, *args, **(kwargs or {}))


def _tensor(value: Any) -> Any:
    if not isinstance(value, int | float):
        return value
    dtype = torch.bool if isinstance(value, bool) else torch.float64
    return torch.tensor(getattr(value, "value", value), dtype=dtype, device="cpu")


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A torch function, on numbers too. If it is given nothing but numbers, it returns one."""
    result = function(*map(_tensor, args), **{key: _tensor(value) for key, value in kwargs.items()})
    return result if any(map(torch.is_tensor, (*args, *kwargs.values()))) else _Number(result.item())


def _arithmetic(function: Callable[..., Any], *operands: Any) -> Any:
    """Among numbers, a bool counts as 0 or 1."""
    if any(map(torch.is_tensor, operands)):
        return _call(function, *operands)
    return _Number(function(*(_tensor(each).double() for each in operands)).item())


def _define_operators() -> None:
    for name in ("add", "sub", "mul", "truediv", "pow", "neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
        function = getattr(operator, name)
        setattr(_Number, f"__{name}__", lambda *both, function=function: _arithmetic(function, *both))
        setattr(_Number, f"__r{name}__", lambda a, b, function=function: _arithmetic(function, b, a))
    for name, function in {"and": operator.and_, "or": operator.or_, "invert": operator.invert}.items():
        for side in ("", "r"):
            setattr(_Number, f"__{side}{name}__", lambda *both, function=function: _call(function, *both))


_define_operators()

_IN_TORCH: dict[Op, Callable[..., torch.Tensor]] = {
    **{op: getattr(torch, op.name.lower()) for op in Op if hasattr(torch, op.name.lower())},
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.NOT: operator.invert,
    Op.TOTAL: lambda x: x,
    Op.GLOBAL: lambda x: x,
}


def _evaluate(results: Sequence[Node], inputs: Mapping[Op, Any]) -> list[torch.Tensor]:
    """`inputs` has a value for each kind of input; for slots and hyperparameters, one for each `detail`."""
    values: dict[Node, torch.Tensor] = {}
    shape = inputs[Op.WEIGHT].shape
    for node in in_order(results):
        operands = [values[operand] for operand in node.operands]
        if node.op in inputs:
            value = inputs[node.op] if node.detail is None else inputs[node.op][node.detail]
        elif node.op == Op.MATRIX:
            value = node.detail(*operands)
        elif node.op == Op.FACT:
            value = node.detail(shape)
        elif node.op in REDUCTIONS:
            value = (operands[0].expand(shape) ** (1 if node.op == Op.SUM else 2)).sum()
        elif node.op == Op.AXIS_SUM:
            value = operands[0].sum(node.detail, keepdim=True)
        elif node.op == Op.TO_THE_STEP:
            value = operands[0] ** inputs[Op.STEP]
        else:
            value = node.detail if node.op == Op.CONSTANT else _IN_TORCH[node.op](*operands)
        values[node] = _tensor(value)
    return [values[node] for node in results]


def _shape_of(form: Form) -> torch.Size:
    sizes = (*[2] * form.ndim, *((1, 1) if form.is_pointwise else (6, 8) if form.ndim > 1 else (48,)))
    return torch.Size(sizes[len(sizes) - form.ndim :])


def _agrees(
    rule: Callable[..., Any],
    traced: Trace,
    declared: Sequence[Slot],
    hypers: Mapping[str, Any],
    step: int,
    number: type,
) -> bool:
    generator = torch.Generator().manual_seed(step)
    draw = partial(torch.rand, generator=generator, dtype=torch.float64, device="cpu")
    shape = _shape_of(traced.form or Form())
    w, g = 4 * draw(shape) - 2, 4 * draw(shape) - 2
    old = {slot.name: draw(slot.extent.shape(shape)) for slot in declared}
    # Distinct, and all large enough to show.
    numbers = [0.3 + 0.5 * (0.618 * (k + 1) % 1) for k in range(traced.hypers)]
    inputs = {Op.WEIGHT: w, Op.GRAD: g, Op.SLOT: old, Op.HYPER: numbers, Op.STEP: step}
    expected = _evaluate([traced.weight, *traced.state.values()], inputs)

    state, index = SimpleNamespace(**{name: value.clone() for name, value in old.items()}), itertools.count()
    hp = SimpleNamespace(**with_numbers(hypers, lambda: number(numbers[next(index)])))
    found = [rule(w.clone(), g.clone(), state, hp, _Number(step)), *(getattr(state, name) for name in old)]
    new = old | dict(zip(traced.state, expected[1:], strict=True))
    close = partial(torch.isclose, rtol=_TOLERANCE, atol=_TOLERANCE, equal_nan=True)
    pairs = zip(found, (expected[0], *new.values()), strict=True)
    return all(close(_tensor(a).double(), b.double()).double().mean() >= 1 - _TIES for a, b in pairs)


def check(rule: Callable[..., Any], traced: Trace, declared: Sequence[Slot], hypers: Mapping[str, Any]) -> None:
    """The hyperparameters are real floats, unless the rule needs more of them. Tracers take more than torch does, such
    as `g.maximum(0.0)`; a rule that runs in neither way has nothing to be compared with."""
    for number in (float, _Number):
        try:
            with torch.no_grad():
                agrees = all(_agrees(rule, traced, declared, hypers, step, number) for step in _STEPS)
        except Exception:
            continue
        if agrees:
            return
        raise located(
            rule,
            None,
            "it computes something else on real tensors than when it is traced, as when it asks for a value's exact "
            "type; in place of type(x), write isinstance(x, float) or torch.is_tensor(x)",
        )
