"""Runs a rule on `tracers`, and checks what it has recorded. A mistake is a `TypeError` that names the rule's line."""

import inspect
import linecache
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from mpt.kernels.compiler.graph import REDUCTIONS, Graph, Node, Op, in_order
from mpt.kernels.compiler.tracers import ALLOWED, RuleError, Tracer, being_traced
from mpt.kernels.slots import Extent, Form, Slot

LIVE = ...  # in place of a hyperparameter that is a number, which the kernels read at every step

_VALUES_FOR = {
    Extent.ELEMENT: "each element",
    Extent.ROW: "each row",
    Extent.COLUMN: "each column",
    Extent.MATRIX: "each matrix",
    Extent.TENSOR: "the whole parameter",
    Extent.GLOBAL: "the whole optimizer",
}


class _Names:
    """`state` or `hp`: a fixed set of attributes."""

    __about: tuple[str, list[str], str, Callable[[str, Any], Any]]

    def __init__(self, kind: str, values: Mapping[str, Any], declare: str, assign: Callable[[str, Any], Any]) -> None:
        """`assign` checks a new value, and gives what is read back."""
        vars(self).update(values, _Names__about=(kind, list(values), declare, assign))

    def __getattr__(self, name: str) -> NoReturn:
        kind, names, declare, _ = self.__about
        raise RuleError(f"{kind}.{name} is not declared; add it to {declare}, or use one of {names}")

    def __setattr__(self, name: str, value: Any) -> None:
        getattr(self, name)
        vars(self)[name] = self.__about[3](name, value)

    def __getitem__(self, name: str, *_: Any) -> NoReturn:
        raise RuleError(f"{self.__about[0]} has attributes, not keys; write {self.__about[0]}.{name}")

    __setitem__ = __getitem__


class Trace(NamedTuple):
    slots: list[Slot]  # those that the rule touches
    weight: Node
    state: dict[str, Node]  # the new value of each slot that the rule changes. A SLOT's detail is its name.
    totals: list[Node]  # all of them, since a parameter may add to one that only others use
    hypers: int  # how many are LIVE. A HYPER's detail counts them in their order, tuples flattened.
    form: Form | None  # None if it holds for every form

    @property
    def results(self) -> list[Node]:
        return [self.weight, *self.state.values(), *self.totals]


class FormError(TypeError):
    """A rule cannot be compiled for parameters of one form, and perhaps can for others."""


def with_numbers(hypers: Mapping[str, Any], next_number: Callable[[], Any]) -> dict[str, Any]:
    """With a number in place of each LIVE."""

    def replaced(hyper: Any) -> Any:
        return next_number() if hyper is LIVE else tuple(map(replaced, hyper)) if type(hyper) is tuple else hyper

    return {name: replaced(hyper) for name, hyper in hypers.items()}


def trace(
    rule: Callable[..., Any],
    slots: Sequence[Slot] = (),
    hypers: Mapping[str, Any] = {},
    form: Form = Form(),  # noqa: B008
    exact_division: bool = False,
) -> Trace:
    """A hyperparameter is LIVE, a constant, or a tuple of these."""
    first, second = (_trace_once(rule, slots, hypers, Graph(form, exact_division)) for _ in range(2))
    if _outline(first) != _outline(second):
        raise located(
            rule,
            None,
            "two calls computed different things, but a rule runs only when it is compiled; in place of a counter "
            "or a random number, use step or a hyperparameter",
        )
    return first


def _outline(traced: Trace) -> list[Any]:
    places = {node: place for place, node in enumerate(in_order(traced.results))}
    return [(node.op, repr(node.detail), [places[operand] for operand in node.operands]) for node in places]


def check_reads_weight(rule: Callable[..., Any], traced: Trace) -> None:
    """An optimizer's rule must, if only through its state. Those of the gradient functions need not."""
    if all(node.op != Op.WEIGHT for node in in_order([traced.weight, *traced.state.values()])):
        remedy = "return the new weight, not the update, as in `return w - update`"
        raise located(rule, None, f"it ignores w; {remedy}. If that is meant, as in dual averaging, add `+ 0 * w`")


def _old_value(graph: Graph, slot: Slot) -> Node:
    stored = graph.node(Op.SLOT, detail=slot.name, extent=slot.extent)
    if not slot.starts_from_weight:
        return stored
    return graph.where(graph.ne(stored, stored), graph.node(Op.WEIGHT, extent=Extent.ELEMENT), stored)


def _refuse_assignment(name: str, value: Any) -> NoReturn:
    raise RuleError(f"hp.{name} cannot be set by a rule; use a local variable")


def _new_value(graph: Graph, slot: Slot, value: Node) -> Node:
    """Checked. One number may fill a slot of elements."""
    if value.extent != slot.extent and not (value.is_scalar and slot.extent not in (Extent.ROW, Extent.COLUMN)):
        raise RuleError(
            f"state.{slot.name} has a number for {_VALUES_FOR[slot.extent]}, and is given one for "
            f"{_VALUES_FOR[value.extent]}; reduce the value to that shape, or declare another kind in `slots`"
        )
    if slot.extent != Extent.GLOBAL or (value.op, value.detail) == (Op.GLOBAL, slot.name):
        return graph.as_float(value)
    for node in in_order([value], lambda each: each.op not in (Op.TOTAL, Op.GLOBAL)):
        if node.op in (Op.STEP, Op.FACT, *REDUCTIONS) or (node.op == Op.SLOT and node.extent != Extent.GLOBAL):
            raise RuleError(
                f"state.{slot.name} is global, so it may depend only on totals, globals and hyperparameters; put "
                "mpt.total() around what belongs to one parameter, and count the steps in another global"
            )
    return graph.node(Op.GLOBAL, graph.as_float(value), detail=slot.name, extent=Extent.TENSOR)


def _trace_once(rule: Callable[..., Any], declared: Sequence[Slot], hypers: Mapping[str, Any], graph: Graph) -> Trace:
    live, slots = list[Tracer](), {slot.name: slot for slot in declared}
    for slot in declared:
        if slot.extent in (Extent.ROW, Extent.COLUMN) and graph.form.is_pointwise:
            slots[slot.name] = slot._replace(extent=Extent.ELEMENT)

    def next_hyper() -> Tracer:
        live.append(Tracer(graph, graph.node(Op.HYPER, detail=len(live))))
        return live[-1]

    def assign(name: str, value: Any) -> Any:
        node = _new_value(graph, slots[name], w._operand(value))
        return Tracer(graph, node) if node.op == Op.GLOBAL else value

    old = {name: _old_value(graph, slot) for name, slot in slots.items()}
    tracers = {name: Tracer(graph, node) for name, node in old.items()}
    state = _Names("state", tracers, "`moments`, `squares` or `slots`", assign)
    hp = _Names("hp", with_numbers(hypers, next_hyper), "`hyperparameters`", _refuse_assignment)
    w, g = (Tracer(graph, graph.node(op, extent=Extent.ELEMENT)) for op in (Op.WEIGHT, Op.GRAD))
    step = Tracer(graph, graph.node(Op.STEP))
    try:
        inspect.signature(rule).bind(w, g, state, hp, step)
    except TypeError:
        raise located(rule, None, "write it as `@staticmethod` `def rule(w, g, state, hp, step)`") from None
    token = being_traced.set(graph)
    try:
        result = rule(w, g, state, hp, step)
        if not isinstance(result, Tracer) or not result._node.is_elementwise or result._node.is_bool:
            kind = "a reduced value, or a comparison" if isinstance(result, Tracer) else type(result).__name__
            raise RuleError(f"it returns {kind}; return the new weight, as in `return w - hp.lr * update`")
        given = {name: w._operand(vars(state)[name]) for name in old}
        new = {name: _new_value(graph, slots[name], node) for name, node in given.items() if node is not old[name]}
        nodes = in_order([w._operand(result), *new.values(), *graph.totals])
        touched = {*new, *(node.detail for node in nodes if node.op == Op.SLOT)}
        # A slot that starts from the weight is written even if the rule only reads it.
        new = {k: new.get(k, old[k]) for k in old if k in new or (k in touched and slots[k].starts_from_weight)}
        _check_state(graph, nodes, new, [slot for slot in declared if slot.name in touched])
    except Exception as error:
        problem = str(error) if isinstance(error, RuleError) else f"{type(error).__name__}: {error}; {ALLOWED}"
        raise (FormError if graph.has_read_form else TypeError)(*located(rule, error, problem).args) from error
    finally:
        being_traced.reset(token)
    stands = {k for k in new if slots[k].starts_from_weight and _mostly_stands(old[k], new[k])}
    used = [slot._replace(changes_often=slot.name not in stands) for slot in slots.values() if slot.name in touched]
    return Trace(used, result._node, new, graph.totals, len(live), graph.form if graph.has_read_form else None)


def _mostly_stands(old: Node, new: Node) -> bool:
    """Whether a slot keeps its value, unless perhaps a condition on scalars sets it anew."""
    return new is old or (new.op == Op.WHERE and new.operands[0].is_scalar and old in new.operands[1:])


def _check_state(graph: Graph, nodes: list[Node], new: Mapping[str, Node], touched: list[Slot]) -> None:
    for slot in touched:
        if slot.extent == Extent.COLUMN and graph.form.ndim < 2:
            raise RuleError(f"a vector or a scalar has no columns; write `if w.ndim >= 2:` around state.{slot.name}")
    for node in nodes:
        if node.op == Op.GLOBAL and node is not new[node.detail]:
            raise RuleError(f"state.{node.detail} is global, and is assigned twice; keep the first value in a variable")
    # State has a value for each element, so one number that is assigned to it would be summed that many times.
    filled = {name for name, node in new.items() if node.is_scalar}
    uses = [(node, operand) for node in nodes for operand in node.operands] + [(None, each) for each in new.values()]
    for user, total in uses:
        is_mean = user is not None and user.op == Op.DIV and user.operands[1].op == Op.FACT
        if total.op in (*REDUCTIONS, Op.AXIS_SUM) and not is_mean and (user is None or user.op != Op.AXIS_SUM):
            spanned = in_order(total.operands, lambda each: not each.is_scalar)
            inputs = [each for each in spanned if not each.is_scalar and not each.operands]
            if inputs and all(each.op == Op.SLOT and each.detail in filled for each in inputs):
                raise RuleError(
                    f"state.{inputs[0].detail} holds one number in every element; declare it as 'tensor' in `slots`, "
                    "or read it back with mean()"
                )


_LIBRARIES = (f"{Path(__file__).parents[2]}{os.sep}", os.path.dirname(torch.__file__))  # mpt and torch


def located(rule: Any, cause: BaseException | None, problem: str) -> TypeError:
    """At the innermost line of the user's that `cause` went through; else at the rule's `def`."""
    frames = traceback.walk_tb(cause.__traceback__ if cause else None)
    places = [(frame.f_code.co_filename, line) for frame, line in frames]
    places = [place for place in places if not place[0].startswith(_LIBRARIES)]
    code = getattr(inspect.unwrap(rule), "__code__", None)
    file, line = places[-1] if places else (code.co_filename, code.co_firstlineno) if code else ("?", 0)
    while not places and linecache.getline(file, line).lstrip().startswith("@"):
        line += 1
    text = linecache.getline(file, line).strip()
    name = getattr(rule, "__qualname__", "the rule")
    return TypeError(f'{name} cannot be compiled: {problem}\n  File "{file}", line {line}\n    {text}'.rstrip())
