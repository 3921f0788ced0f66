"""A rule as a graph of a few operations. What torch has beyond those is spelt out in them here."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any

from mpt.kernels.slots import Extent, Form
from mpt.kernels.specs import Size


class Op(Enum):
    """The value of each is how `codegen` writes it. Operands come first, then a node's `detail`."""

    # Inputs
    WEIGHT = "w"
    GRAD = "g"
    SLOT = "slot"
    HYPER = "h[{}]"
    STEP = "double(step)"
    FACT = "fact"  # its detail gives a number for the parameter's shape
    CONSTANT = "{}"
    # Floats
    ADD = "{} + {}"
    SUB = "{} - {}"
    MUL = "{} * {}"
    DIV = "div({}, {})"
    SQRT = "sqrt({})"
    ABS = "magnitude({})"
    WHERE = "where({}, {}, {})"
    EXP = "exp({})"
    LOG = "log({})"
    TANH = "tanh({})"
    SIGMOID = "sigmoid({})"
    ATAN2 = "atan2({}, {})"
    POW = "raised({}, {})"
    TO_THE_STEP = "power({}, step)"
    # Bools
    LT = "{} < {}"
    LE = "{} <= {}"
    EQ = "{} == {}"
    NE = "{} != {}"
    AND = "{} & {}"
    OR = "{} | {}"
    NOT = "{} ^ True"
    MATRIX = "matrix function"  # the `MatrixFunction` in its detail, which torch runs between two kernels
    AXIS_SUM = "sum over a dimension"  # which is its detail
    TOTAL = "total"  # over all parameters. Its detail counts the rule's totals.
    GLOBAL = "({})"  # the new value of the one that its detail names, by the first group's hyperparameters
    # Reductions over all of a parameter's elements, to which their operand is broadcast. They accumulate in float64.
    SUM = "sum"
    SUM_OF_SQUARES = "sum of squares"


_BOOLS = {Op.LT, Op.LE, Op.EQ, Op.NE, Op.AND, Op.OR, Op.NOT}
REDUCTIONS = {Op.SUM, Op.SUM_OF_SQUARES}
PASSES = {*REDUCTIONS, Op.MATRIX, Op.AXIS_SUM, Op.TOTAL}  # these need all of their operand before they give a result
_LONGEST_PRODUCT = 16  # whole powers up to this are multiplied out


class Node:
    """A scalar is a float64, and any other value fp32."""

    def __init__(self, op: Op, operands: tuple["Node", ...], detail: Any, extent: Extent | None) -> None:
        """Without an `extent`, it has the one that its operands are broadcast to."""
        self.op, self.operands, self.detail = op, operands, detail
        broadcast = functools.reduce(operator.and_, (x.extent for x in operands), int(Extent.TENSOR))
        self.extent: Extent = Extent(broadcast) if extent is None else extent
        self.is_elementwise, self.is_scalar = self.extent == Extent.ELEMENT, self.extent >= Extent.TENSOR
        self.is_bool = op in _BOOLS
        # On plain tensors, it would be a Python number.
        self.is_number: bool = extent is None and all(x.is_number for x in operands)


class Graph:
    """Equal expressions are one node, so nothing is computed twice."""

    def __init__(self, form: Form, exact_division: bool = False) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._form, self._exact_division = form, exact_division
        self.has_read_form = False  # if not, it is the graph for every form
        self.totals: list[Node] = []

    @property
    def form(self) -> Form:
        self.has_read_form = True
        return self._form

    def node(self, op: Op, *operands: Node, detail: Any = None, extent: Extent | None = None) -> Node:
        return self._nodes.setdefault((op, operands, repr(detail)), Node(op, operands, detail, extent))

    def size(self, dims: Iterable[int] | None = None) -> Node:
        return self.node(Op.FACT, detail=Size(None if dims is None else tuple(dims)))

    def constant(self, value: float) -> Node:
        if repr(value) == "-0.0":  # Triton makes any constant that equals zero +0
            return self.neg(self.constant(0))
        return self.node(Op.CONSTANT, detail=float(value))

    def flag(self, value: bool) -> Node:
        return self.node(Op.NE, self.constant(value), self.constant(0))

    def as_float(self, x: Node) -> Node:
        return self.node(Op.WHERE, x, self.constant(1), self.constant(0)) if x.is_bool else x

    def on_floats(self, op: Op, *operands: Node) -> Node:
        return self.node(op, *map(self.as_float, operands))

    # torch's operations

    def add(self, a: Node, b: Node) -> Node:
        """True + True is True in torch, and 2 in Python."""
        is_or = a.is_bool and b.is_bool and not (a.is_number and b.is_number)
        return self.node(Op.OR, a, b) if is_or else self.on_floats(Op.ADD, a, b)

    def sub(self, a: Node, b: Node) -> Node:
        return self.on_floats(Op.SUB, a, b)

    def mul(self, a: Node, b: Node) -> Node:
        return self.node(Op.AND, a, b) if a.is_bool and b.is_bool else self.on_floats(Op.MUL, a, b)

    def div(self, a: Node, b: Node) -> Node:
        """Dividing elements by a hyperparameter is multiplying by its reciprocal, as in torch on a GPU. A reduction's
        result may lie anywhere in fp32's range, where its reciprocal need not."""
        if not a.is_scalar and b.is_number and not self._exact_division:
            return self.mul(a, self.on_floats(Op.DIV, self.constant(1), b))
        return self.on_floats(Op.DIV, a, b)

    def neg(self, x: Node) -> Node:
        return self.mul(x, self.constant(-1))  # Triton negates by subtracting from zero, which loses -0

    def sqrt(self, x: Node) -> Node:
        return self.on_floats(Op.SQRT, x)

    def rsqrt(self, x: Node) -> Node:
        return self.div(self.constant(1), self.sqrt(x))

    def square(self, x: Node) -> Node:
        return self.on_floats(Op.MUL, x, x)

    def abs(self, x: Node) -> Node:
        return self.on_floats(Op.ABS, x)

    def exp(self, x: Node) -> Node:
        return self.on_floats(Op.EXP, x)

    def log(self, x: Node) -> Node:
        return self.on_floats(Op.LOG, x)

    def tanh(self, x: Node) -> Node:
        return self.on_floats(Op.TANH, x)

    def sigmoid(self, x: Node) -> Node:
        return self.on_floats(Op.SIGMOID, x)

    def atan2(self, y: Node, x: Node) -> Node:
        return self.on_floats(Op.ATAN2, y, x)

    def pow(self, base: Node, exponent: Node) -> Node:
        if exponent.op == Op.STEP and base.is_scalar:
            return self.on_floats(Op.TO_THE_STEP, base)
        fixed = exponent.detail if exponent.op == Op.CONSTANT else math.nan
        if abs(fixed) == 0.5:
            return self.sqrt(base) if fixed > 0 else self.rsqrt(base)
        if not (1 <= abs(fixed) <= _LONGEST_PRODUCT and fixed.is_integer()):
            return self.on_floats(Op.POW, base, exponent)
        product = base = self.as_float(base if fixed > 0 else self.div(self.constant(1), base))
        for digit in f"{int(abs(fixed)):b}"[1:]:
            product = self.mul(self.square(product), base) if digit == "1" else self.square(product)
        return product

    def lt(self, a: Node, b: Node) -> Node:
        return self.on_floats(Op.LT, a, b)

    def le(self, a: Node, b: Node) -> Node:
        return self.on_floats(Op.LE, a, b)

    def gt(self, a: Node, b: Node) -> Node:
        return self.lt(b, a)

    def ge(self, a: Node, b: Node) -> Node:
        return self.le(b, a)

    def eq(self, a: Node, b: Node) -> Node:
        return self.on_floats(Op.EQ, a, b)

    def ne(self, a: Node, b: Node) -> Node:
        return self.on_floats(Op.NE, a, b)

    def bitwise_and(self, a: Node, b: Node) -> Node:
        return self.node(Op.AND, a, b)

    def bitwise_or(self, a: Node, b: Node) -> Node:
        return self.node(Op.OR, a, b)

    def bitwise_not(self, x: Node) -> Node:
        return self.node(Op.NOT, x)

    def where(self, condition: Node, a: Node, b: Node) -> Node:
        if a.is_bool and b.is_bool:
            return self.bitwise_or(self.mul(condition, a), self.mul(self.bitwise_not(condition), b))
        return self.node(Op.WHERE, condition, self.as_float(a), self.as_float(b))

    def sign(self, x: Node) -> Node:
        zero = self.constant(0)
        return self.where(self.gt(x, zero), self.constant(1), self.where(self.lt(x, zero), self.constant(-1), zero))

    def _extreme(self, a: Node, b: Node, b_wins: Node) -> Node:
        """A NaN on either side is the result."""
        cannot_be_nan = b.op == Op.CONSTANT and not math.isnan(b.detail)
        return self.where(b_wins if cannot_be_nan else self.bitwise_or(b_wins, self.ne(b, b)), b, a)

    def maximum(self, a: Node, b: Node) -> Node:
        return self._extreme(a, b, self.gt(b, a))

    def minimum(self, a: Node, b: Node) -> Node:
        return self._extreme(a, b, self.lt(b, a))

    def clamp(self, x: Node, min: Node | None = None, max: Node | None = None) -> Node:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def lerp(self, start: Node, end: Node, weight: Node) -> Node:
        """From the nearer end, as torch does, so that weights of 0 and 1 are exact."""
        near = self.lt(self.abs(weight), self.constant(0.5))
        share = self.where(near, weight, self.sub(weight, self.constant(1)))
        return self.add(self.where(near, start, end), self.mul(share, self.sub(end, start)))

    def numel(self, x: Node) -> Node:
        if x.is_scalar:
            return self.constant(1)
        return self.size() if x.is_elementwise else self._without_copies(self.size(), x)

    def _without_copies(self, total: Node, x: Node) -> Node:
        """A sum over the elements counts a row's value once for each element of the row, if there is any."""
        return self.div(total, self.maximum(self.size(x.extent.dims), self.constant(1)))

    def _sum_of_elements(self, x: Node) -> Node:
        if x.op == Op.MUL and x.operands[0] is x.operands[1]:  # squared in float64, where nothing overflows
            return self.node(Op.SUM_OF_SQUARES, x.operands[0], extent=Extent.TENSOR)
        return self.node(Op.SUM, self.as_float(x), extent=Extent.TENSOR)

    def _varying(self, x: Node, dims: Iterable[int]) -> list[int]:
        """Those along which it has more than one value."""
        return [dim for dim in dims if dim not in x.extent.dims and not self.form.is_pointwise]

    def sum(self, x: Node, dims: Iterable[int] | None = None) -> Node:
        if dims is not None:
            for dim in self._varying(x, dims):
                x = self.node(Op.AXIS_SUM, self.as_float(x), detail=dim, extent=Extent(x.extent | -dim))
        elif not x.is_scalar:
            total = self._sum_of_elements(x)
            x = total if x.is_elementwise else self._without_copies(total, x)
        return self.as_float(x)

    def mean(self, x: Node, dims: Iterable[int] | None = None) -> Node:
        if dims is None:
            return x if x.is_scalar else self.div(self._sum_of_elements(x), self.size())
        return self.div(self.sum(x, dims), self.size(dims)) if (dims := self._varying(x, dims)) else x

    def norm(self, x: Node, dims: Iterable[int] | None = None) -> Node:
        is_one_value = x.is_scalar if dims is None else not self._varying(x, dims)
        return self.abs(x) if is_one_value else self.sqrt(self.sum(self.square(x), dims))

    def total(self, x: Node) -> Node:
        self.totals.append(self.node(Op.TOTAL, self.as_float(x), detail=len(self.totals), extent=Extent.TENSOR))
        return self.totals[-1]


def in_order(results: Iterable[Node], enters: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """The results and all that they need, each after its operands. Of a node that it does not enter, only itself."""
    done: dict[Node, None] = {}
    waiting = list(results)[::-1]
    while waiting:
        node = waiting[-1]
        if missing := [operand for operand in node.operands if operand not in done and enters(node)]:
            waiting += missing[::-1]
        else:
            done[waiting.pop()] = None
    return list(done)
