"""Runs a rule on tracers in place of its tensors and numbers, which record what is done with them.

Whatever a kernel could not do as torch would is a `TypeError` that names the rule's line.
"""

import inspect
import linecache
import numbers
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from mpt.kernels.compiler.graph import REDUCTIONS, Graph, Node, Op, in_order
from mpt.kernels.slots import Extent, Slot
from mpt.kernels.specs import MatrixFunction

LIVE = ...  # in place of a hyperparameter that is a number, which the kernels read at every step

# Each with its operands' names in torch.
_OPERATIONS = {
    **dict.fromkeys(("neg", "sqrt", "rsqrt", "square", "abs", "sign", "exp", "log", "bitwise_not"), ("input",)),
    **dict.fromkeys(("sum", "mean", "norm"), ("input",)),
    **dict.fromkeys(("add", "sub", "mul", "div", "maximum", "minimum"), ("input", "other")),
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne", "bitwise_and", "bitwise_or"), ("input", "other")),
    "pow": ("input", "exponent"),
    "clamp": ("input", "min", "max"),
    "lerp": ("input", "end", "weight"),
    "where": ("condition", "input", "other"),
}
_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow"}
_OPERATORS |= {"and": "bitwise_and", "or": "bitwise_or"}
_ALLOWED = (
    "a rule may use + - * / **, comparisons, & | ~, sqrt, rsqrt, square, abs, sign, clamp, lerp, maximum, minimum, "
    "where, exp, log, sum, mean and norm"
)
_INSTEAD = {
    "addcmul": "write x + value * a * b",
    "addcdiv": "write x + value * a / b",
    "reciprocal": "write 1 / x",
    "clip": "write x.clamp(min, max)",
    "clamp_min": "write x.clamp(min=...)",
    "clamp_max": "write x.clamp(max=...)",
    "max": "for the larger of two, write torch.maximum(a, b); the only reductions are sum(), mean() and norm()",
    "min": "for the smaller of two, write torch.minimum(a, b); the only reductions are sum(), mean() and norm()",
    **dict.fromkeys(("norm", "vector_norm"), "write x.norm()"),
    **dict.fromkeys(("rand_like", "randn_like"), "a rule has no random numbers; add noise to .grad before the step"),
    "item": "leave it out, and compute with the tensor itself",
    "copy": "assign the value, as in state.exp_avg = value",
    **dict.fromkeys(("zeros_like", "ones_like", "full_like"), "write the number itself"),
    **dict.fromkeys(("numel", "shape", "size", "dim", "ndim"), "use mean(), or a group with options for such shapes"),
    **dict.fromkeys(("float", "to", "type_as"), "values are fp32; for a mask, write torch.where(mask, 1.0, 0.0)"),
    **dict.fromkeys(("clone", "detach", "data"), "leave it out: no operation in a rule writes its operands"),
}


class RuleError(TypeError, AttributeError):  # the latter for `hasattr`, and `getattr` with a default
    """In a rule. `trace` adds the line."""


def _refuse(name: str) -> NoReturn:
    if (plain := name.removesuffix("_")) in _OPERATIONS:
        raise RuleError(f"{name} works in place; write x = x.{plain}(...), and assign state as in state.exp_avg = ...")
    raise RuleError(f"{name} cannot be used in a rule; {_INSTEAD.get(plain.removeprefix('linalg_'), _ALLOWED)}")


class Tracer:
    """Stands for a tensor, a hyperparameter or the step count."""

    __array_ufunc__ = None  # NumPy's scalars then leave their operators to ours
    __hash__, __repr__, __format__ = object.__hash__, object.__repr__, object.__format__

    def __new__(cls, graph: Graph, node: Node) -> "Tracer":
        return object.__new__(Tracer) if node.is_number else torch.Tensor._make_subclass(_TensorTracer, _EMPTY)

    def __init__(self, graph: Graph, node: Node) -> None:
        self._graph, self._node = graph, node

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` falls back on. A number says what it would be in a plain run."""
        node = self._node
        return type(self) if not node.is_number else bool if node.is_bool else int if node.op == Op.STEP else float

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("_graph", "_node"):
            raise RuleError(f".{name} cannot be set; return the new weight, and assign state as in state.exp_avg = ...")
        vars(self)[name] = value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> "Tracer":
        name, kwargs = func.__name__, kwargs or {}
        this = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tracer)), None)
        if this is not None and name.startswith("__") and (operator := vars(Tracer).get(name)):
            return operator(Tracer(this._graph, this._operand(args[0])), *args[1:])  # with a tensor on the left
        if this is None or name not in _OPERATIONS:
            _refuse(name)
        if name == "where" and func is not torch.where:
            args = (args[1], args[0], *args[2:])
        return this._apply(name, *args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., "Tracer"]:
        if name not in _OPERATIONS:
            _refuse(name)
        if name == "where":
            return lambda condition, other: self._apply(name, condition, self, other)
        return lambda *args, **kwargs: self._apply(name, self, *args, **kwargs)

    def _apply(self, name: str, *args: Any, **kwargs: Any) -> "Tracer":
        names = _OPERATIONS[name]
        if name == "norm":  # of order 2; `torch.norm` passes its defaults on
            kwargs = {k: v for k, v in kwargs.items() if v is not None and (k, v) not in _NORM_DEFAULTS}
            args = args[:1] if len(args) == 2 and type(args[1]) in (int, float) and args[1] == 2 else args
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(args) > len(names) or not given.keys() <= set(names) or (name != "clamp" and len(given) < len(names)):
            extent = ", and spans the whole parameter" * (name in ("sum", "mean", "norm"))
            scaled = "; for alpha=, write a + alpha * b" * ("alpha" in kwargs)
            raise RuleError(f"in a rule, {name} takes ({', '.join(names)}) and nothing else{extent}{scaled}")
        nodes = [None if name == "clamp" and given.get(key) is None else self._operand(given[key]) for key in names]
        _check_types(name, nodes)
        return Tracer(self._graph, getattr(self._graph, name)(*nodes))

    def _operand(self, value: Any) -> Node:
        if isinstance(value, Tracer):
            if value._graph is not self._graph:
                raise RuleError("this value was kept from an earlier call; keep what must last in state")
            return value._node
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.item()
        if isinstance(value, bool):
            return self._graph.flag(value)
        if isinstance(value, numbers.Real):
            return self._graph.constant(float(value))
        raise RuleError(
            f"a {type(value).__name__} cannot be an operand; a rule computes with w, g, state, hp, step and single "
            "numbers. Unpack a tuple, and test a hyperparameter that may be None with `is None`"
        )

    def __bool__(self) -> NoReturn:
        raise RuleError(
            "this value is not known until the step runs, so if, and, or, not, min() and max() cannot use it; write "
            "torch.where(condition, a, b), & | ~, torch.minimum or clamp, or branch on a hyperparameter that is a "
            "bool, a string or None"
        )

    def __float__(self) -> NoReturn:
        raise RuleError(
            "this value is not known until the step runs, so float(), round(), range(), an index and the math module "
            "cannot use it; write x ** 0.5, x.exp() or x.log(), and make a count a constant"
        )

    __int__ = __index__ = __round__ = __float__

    def __getitem__(self, *_: Any) -> NoReturn:
        raise RuleError("a rule treats all elements alike, and cannot index them; write torch.where(mask, a, b)")

    __setitem__ = __iter__ = __len__ = __getitem__


class _TensorTracer(Tracer, torch.Tensor):  # type: ignore[misc]
    """A tensor to `isinstance`, with none of a tensor's own methods."""

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else Tracer.__getattr__(self, name)


_EMPTY = torch.empty(0, device="cpu")
_NORM_DEFAULTS = (("p", "fro"), ("p", 2), ("keepdim", False))


def with_gain(function: MatrixFunction, x: Any) -> Any:
    """`function(x)` times its gain for the parameter's shape, on a tensor or a tracer."""
    if not isinstance(x, Tracer):
        return function(x) * function.gain(x.shape)
    graph = x._graph
    if not x._node.is_elementwise:
        raise RuleError("a matrix function needs a value for each element; pass it the update")
    if graph.details(Op.MATRIX) - {function}:
        raise RuleError("its matrix functions have different options; give each of them the rule's own hp")
    result = graph.node(Op.MATRIX, graph.as_float(x._node), detail=function)
    return Tracer(graph, graph.mul(result, graph.node(Op.GAIN, detail=function)))


def _check_types(name: str, nodes: Sequence[Any]) -> None:
    conditions = nodes if name.startswith("bitwise") else nodes[:1] if name == "where" else ()
    if not all(node.is_bool for node in conditions):
        raise RuleError("where, & | and ~ need comparisons; write (x > 0) & (y > 0), with the brackets")
    if name in ("mean", "norm", "neg", "sub") and any(node.is_bool and not node.is_number for node in nodes):
        raise RuleError(f"torch has no {name} of a comparison; write torch.where(condition, 1.0, 0.0) first")


def _define_operators() -> None:
    def define(method: str, function: Callable[..., Any]) -> None:
        setattr(Tracer, f"__{method}__", function)

    def in_place(value: Tracer, name: str, other: Any) -> Tracer:
        """As in torch, `x += y` shows through every name of a tensor, and through no other name of a number."""
        result = value._apply(name, value, other)
        if value._node.is_number:
            return result
        value._node = result._node
        return value

    for method, name in _OPERATORS.items():
        define(method, lambda a, b, name=name: a._apply(name, a, b))
        define(f"r{method}", lambda a, b, name=name: a._apply(name, b, a))
        define(f"i{method}", lambda a, b, name=name: in_place(a, name, b))
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        define(name, lambda a, b, name=name: a._apply(name, a, b))
    for method, name in {"neg": "neg", "abs": "abs", "invert": "bitwise_not"}.items():
        define(method, lambda a, name=name: a._apply(name, a))
    define("pos", lambda a: a)
    for method, symbol in {"mod": "%", "floordiv": "//", "matmul": "@", "xor": "^"}.items():
        for side in ("", "r"):
            define(side + method, lambda a, b, symbol=symbol: _refuse(symbol))


_define_operators()


class _Names:
    """`state` or `hp`: a fixed set of attributes."""

    __about: tuple[str, list[str], str]

    def __init__(self, kind: str, values: Mapping[str, Any], declare: str) -> None:
        vars(self).update(values, _Names__about=(kind, list(values), declare))

    def __getattr__(self, name: str) -> NoReturn:
        kind, names, declare = self.__about
        raise RuleError(f"{kind}.{name} is not declared; add it to {declare}, or use one of {names}")

    def __setattr__(self, name: str, value: Any) -> None:
        getattr(self, name)
        if self.__about[0] == "hp":
            raise RuleError(f"hp.{name} cannot be set by a rule; use a local variable")
        vars(self)[name] = value

    def __getitem__(self, name: str, *_: Any) -> NoReturn:
        raise RuleError(f"{self.__about[0]} has attributes, not keys; write {self.__about[0]}.{name}")

    __setitem__ = __getitem__


class Trace(NamedTuple):
    declared: Sequence[Slot]
    weight: Node
    state: dict[str, Node]  # the new value of each slot that the rule changes. A SLOT's detail is its name.
    hypers: int  # how many are LIVE. A HYPER's detail counts them in their order, tuples flattened.


def with_numbers(hypers: Mapping[str, Any], next_number: Callable[[], Any]) -> dict[str, Any]:
    """With a number in place of each LIVE."""

    def replaced(hyper: Any) -> Any:
        return next_number() if hyper is LIVE else tuple(map(replaced, hyper)) if type(hyper) is tuple else hyper

    return {name: replaced(hyper) for name, hyper in hypers.items()}


def trace(
    rule: Callable[..., Any], slots: Sequence[Slot] = (), hypers: Mapping[str, Any] = {}, exact_division: bool = False
) -> Trace:
    """A hyperparameter is LIVE, a constant, or a tuple of these."""
    first, second = (_trace_once(rule, slots, hypers, exact_division) for _ in range(2))
    if _outline(first) != _outline(second):
        raise located(
            rule,
            None,
            "two calls computed different things, but a rule runs only when it is compiled; in place of a counter "
            "or a random number, use step or a hyperparameter",
        )
    return first


def _outline(traced: Trace) -> list[Any]:
    places = {node: place for place, node in enumerate(in_order([traced.weight, *traced.state.values()]))}
    return [(node.op, repr(node.detail), [places[operand] for operand in node.operands]) for node in places]


def check_reads_weight(rule: Callable[..., Any], traced: Trace) -> None:
    """An optimizer's rule must, if only through its state. Those of the gradient functions need not."""
    if all(node.op != Op.WEIGHT for node in in_order([traced.weight, *traced.state.values()])):
        remedy = "return the new weight, not the update, as in `return w - update`"
        raise located(rule, None, f"it ignores w; {remedy}. If that is meant, as in dual averaging, add `+ 0 * w`")


def _old_value(graph: Graph, slot: Slot) -> Node:
    assert slot.extent == Extent.ELEMENT, "tiles would stream it past its end"
    stored = graph.node(Op.SLOT, detail=slot.name)
    return graph.where(graph.ne(stored, stored), graph.node(Op.WEIGHT), stored) if slot.starts_from_weight else stored


def _trace_once(
    rule: Callable[..., Any], slots: Sequence[Slot], hypers: Mapping[str, Any], exact_division: bool
) -> Trace:
    graph, live = Graph(exact_division), list[Tracer]()

    def next_hyper() -> Tracer:
        live.append(Tracer(graph, graph.node(Op.HYPER, detail=len(live))))
        return live[-1]

    old = {slot.name: _old_value(graph, slot) for slot in slots}
    moments = _Names("state", {name: Tracer(graph, node) for name, node in old.items()}, "`moments` or `squares`")
    hp = _Names("hp", with_numbers(hypers, next_hyper), "`hyperparameters`")
    w, g, step = (Tracer(graph, graph.node(op)) for op in (Op.WEIGHT, Op.GRAD, Op.STEP))
    try:
        inspect.signature(rule).bind(w, g, moments, hp, step)
    except TypeError:
        raise located(rule, None, "write it as `@staticmethod` `def rule(w, g, state, hp, step)`") from None
    try:
        result = rule(w, g, moments, hp, step)
        if not isinstance(result, Tracer) or not result._node.is_elementwise or result._node.is_bool:
            kind = "one number, or a comparison" if isinstance(result, Tracer) else type(result).__name__
            raise RuleError(f"it returns {kind}; return the new weight, as in `return w - hp.lr * update`")
        new = {name: graph.as_float(w._operand(vars(moments)[name])) for name in old}
        changed = {name: node for name, node in new.items() if node is not old[name]}
        _check_assigned([w._operand(result), *changed.values()], changed)
    except Exception as error:
        problem = str(error) if isinstance(error, RuleError) else f"{type(error).__name__}: {error}; {_ALLOWED}"
        raise located(rule, error, problem) from error
    return Trace(slots, result._node, changed, len(live))


def _check_assigned(results: list[Node], changed: Mapping[str, Node]) -> None:
    for node in in_order(results):
        if node.op == Op.SLOT and node.detail not in changed:
            raise RuleError(
                f"state.{node.detail} is read but never assigned, so it stays zero; write state.{node.detail} = ..."
            )
    # State has a value for each element, so one number that is assigned to it would be summed that many times.
    for node in in_order(results):
        is_mean = node.op == Op.DIV and node.operands[1].op == Op.NUMEL
        for total in (operand for operand in node.operands if operand.op in REDUCTIONS and not is_mean):
            spanned = in_order(total.operands, lambda each: each.is_elementwise)
            inputs = [each for each in spanned if each.is_elementwise and not each.operands]
            if inputs and all(each.op == Op.SLOT and not changed[each.detail].is_elementwise for each in inputs):
                raise RuleError(f"state.{inputs[0].detail} holds one number in every element; read it back with mean()")


_LIBRARIES = (os.path.dirname(__file__), os.path.dirname(torch.__file__))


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
