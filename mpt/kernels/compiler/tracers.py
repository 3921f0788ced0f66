"""What a rule gets in place of its tensors and numbers while it is traced. They record what is done with them, and
refuse whatever a kernel could not do as torch would."""

import numbers
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import torch

from mpt.kernels.compiler.graph import Graph, Node, Op
from mpt.kernels.slots import Extent
from mpt.kernels.specs import Gain, MatrixFunction, Size

# Each with its operands' names in torch.
_OPERATIONS = {
    **dict.fromkeys(("neg", "sqrt", "rsqrt", "square", "abs", "sign", "exp", "log", "bitwise_not"), ("input",)),
    **dict.fromkeys(("tanh", "sigmoid"), ("input",)),
    "sum": ("input", "dim", "keepdim"),
    "mean": ("input", "dim", "keepdim"),
    "norm": ("input", "p", "dim", "keepdim"),
    **dict.fromkeys(("add", "sub", "mul", "div", "maximum", "minimum", "atan2"), ("input", "other")),
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne", "bitwise_and", "bitwise_or"), ("input", "other")),
    "pow": ("input", "exponent"),
    "clamp": ("input", "min", "max"),
    "lerp": ("input", "end", "weight"),
    "where": ("condition", "input", "other"),
}
_REDUCTIONS = ("sum", "mean", "norm")
_OPERATORS = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow"}
_OPERATORS |= {"and": "bitwise_and", "or": "bitwise_or"}
ALLOWED = (
    "a rule may use + - * / **, comparisons, & | ~, sqrt, rsqrt, square, abs, sign, clamp, lerp, maximum, minimum, "
    "where, exp, log, tanh, sigmoid, atan2, sum, mean, norm, shapes, mpt.total and mpt.orthogonalize"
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
    **dict.fromkeys(
        ("unsqueeze", "squeeze", "view", "reshape", "flatten"), "reduce with keepdim=True; results broadcast"
    ),
    **dict.fromkeys(
        ("T", "mT", "t", "transpose"), "reduce over the other dimension; mpt.orthogonalize takes any shape"
    ),
    **dict.fromkeys(("float", "to", "type_as"), "values are fp32; for a mask, write torch.where(mask, 1.0, 0.0)"),
    **dict.fromkeys(("clone", "detach", "data"), "leave it out: no operation in a rule writes its operands"),
}


class RuleError(TypeError, AttributeError):  # the latter for `hasattr`, and `getattr` with a default
    """In a rule. `trace` adds the line."""


def _refuse(name: str) -> NoReturn:
    if (plain := name.removesuffix("_")) in _OPERATIONS:
        raise RuleError(f"{name} works in place; write x = x.{plain}(...), and assign state as in state.exp_avg = ...")
    raise RuleError(f"{name} cannot be used in a rule; {_INSTEAD.get(plain.removeprefix('linalg_'), ALLOWED)}")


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
        return type(self) if not node.is_number else bool if node.is_bool else int if _is_count(node) else float

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("_graph", "_node"):
            raise RuleError(f".{name} cannot be set; return the new weight, and assign state as in state.exp_avg = ...")
        vars(self)[name] = value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> "Tracer":
        name, kwargs = func.__name__, kwargs or {}
        this = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tracer)), None)
        if this is not None and name.startswith("__") and (method := vars(Tracer).get(name)):
            return method(Tracer(this._graph, this._operand(args[0])), *args[1:])  # with a tensor on the left
        if this is not None and name == "numel":
            return this.numel()
        if this is None or name not in _OPERATIONS:
            _refuse(name)
        if name == "where" and func is not torch.where:
            args = (args[1], args[0], *args[2:])
        return this._apply(name, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _OF_SHAPE:
            return _OF_SHAPE[name](self)
        if name not in _OPERATIONS:
            _refuse(name)
        if name == "where":
            return lambda condition, other: self._apply(name, condition, self, other)
        return lambda *args, **kwargs: self._apply(name, self, *args, **kwargs)

    def _apply(self, name: str, *args: Any, **kwargs: Any) -> "Tracer":
        names = _OPERATIONS[name]
        given = dict(zip(names, args, strict=False)) | kwargs
        required = 1 if name in ("clamp", *_REDUCTIONS) else len(names)
        if name == "norm":  # `torch.norm` passes its defaults on
            given = {key: value for key, value in given.items() if value is not None}
        if len(args) > len(names) or not set(names[:required]) <= given.keys() <= set(names):
            scaled = "; for alpha=, write a + alpha * b" * ("alpha" in kwargs)
            raise RuleError(f"in a rule, {name} takes ({', '.join(names)}) and nothing else{scaled}")
        if name in _REDUCTIONS:
            return self._reduce(name, **given)
        nodes = [None if name == "clamp" and given.get(key) is None else self._operand(given[key]) for key in names]
        _check_types(name, nodes)
        return Tracer(self._graph, getattr(self._graph, name)(*nodes))

    def _reduce(self, name: str, input: Any, dim: Any = None, keepdim: bool = False, p: Any = 2) -> "Tracer":
        x = self._operand(input)
        _check_types(name, [x])
        if type(p) not in (int, float, str) or p not in (2, "fro"):
            raise RuleError("in a rule, norm is of order 2; for order 1, write x.abs().sum()")
        if dim is None or x.is_scalar:
            return Tracer(self._graph, getattr(self._graph, name)(x))
        ndim, listed = self._graph.form.ndim, dim if isinstance(dim, tuple | list) else [dim]
        dims = {each - ndim if each >= 0 else each for each in map(operator.index, listed)}
        if not dims or not dims <= {-1, -2} or not keepdim:
            raise RuleError(
                f"in a rule, {name} spans the whole parameter, or else takes dim=-1 or dim=-2 with keepdim=True"
            )
        if -2 in dims and ndim < 2:
            raise RuleError(f"a parameter of {ndim} dimensions has no dim=-2; write `if w.ndim >= 2:` around this")
        return Tracer(self._graph, getattr(self._graph, name)(x, sorted(dims, reverse=True)))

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


being_traced: ContextVar[Graph | None] = ContextVar("being_traced", default=None)
_EMPTY = torch.empty(0, device="cpu")


def _is_count(node: Node) -> bool:
    return node.op == Op.STEP or isinstance(node.detail, Size)


def _ndim(x: Tracer) -> int:
    return 0 if x._node.is_scalar else x._graph.form.ndim


def _shape(x: Tracer) -> tuple[Any, ...]:
    return tuple(
        1 if dim in x._node.extent.dims else Tracer(x._graph, x._graph.size([dim])) for dim in range(-_ndim(x), 0)
    )


_OF_SHAPE: dict[str, Callable[[Tracer], Any]] = {
    "ndim": _ndim,
    "dim": lambda x: lambda: _ndim(x),
    "shape": _shape,
    "size": lambda x: lambda dim=slice(None): _shape(x)[dim],
    "numel": lambda x: lambda: Tracer(x._graph, x._graph.numel(x._node)),
}


def total(x: Any) -> Any:
    """In a rule, the sum of one number for each parameter that has a gradient, on all ranks. On plain tensors, `x`."""
    if not isinstance(x, Tracer):
        if (graph := being_traced.get()) is None:
            return x
        x = Tracer(graph, Tracer(graph, graph.constant(0))._operand(x))  # a constant, as in counting the parameters
    if not x._node.is_scalar:
        raise RuleError("mpt.total takes one number for each parameter; write mpt.total(x.sum())")
    return Tracer(x._graph, x._graph.total(x._node))


def with_gain(function: MatrixFunction, x: Any) -> Any:
    """`function(x)` times its gain for the parameter's shape, on a tensor or a tracer."""
    if not isinstance(x, Tracer):
        return function(x) * function.gain(x.shape)
    graph = x._graph
    if not x._node.is_elementwise:
        raise RuleError("a matrix function needs a value for each element; pass it the update")
    result = graph.node(Op.MATRIX, graph.as_float(x._node), detail=function, extent=Extent.ELEMENT)
    return Tracer(graph, graph.mul(result, graph.node(Op.FACT, detail=Gain(function))))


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
