"""A rule as a graph of a few operations. What torch has beyond those is spelt out in them here."""

import math
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any


class Op(Enum):
    """The value of each is how `codegen` writes it. Operands come first, then a node's `detail`."""

    # Inputs
    WEIGHT = "w"
    GRAD = "g"
    SLOT = "state[{}]"
    HYPER = "h[{}]"
    STEP = "double(step)"
    NUMEL = "double(facts[0])"  # this and the next are the `Fact`s about a parameter
    GAIN = "as_float64(facts[1])"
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
    # Reductions, which accumulate in float64
    SUM = "sum"
    SUM_OF_SQUARES = "sum of squares"


_BOOLS = {Op.LT, Op.LE, Op.EQ, Op.NE, Op.AND, Op.OR, Op.NOT}
REDUCTIONS = {Op.SUM, Op.SUM_OF_SQUARES}
PASSES = {*REDUCTIONS, Op.MATRIX}  # these need all of their operand's elements before they give a result
_LONGEST_PRODUCT = 16  # whole powers up to this are multiplied out


class Node:
    def __init__(self, op: Op, operands: tuple["Node", ...], detail: Any) -> None:
        self.op, self.operands, self.detail = op, operands, detail
        self.is_bool = op in _BOOLS
        # One fp32 value for each element; otherwise one float64 value for the parameter.
        self.is_elementwise: bool = op in (Op.WEIGHT, Op.GRAD, Op.SLOT) or (
            op not in REDUCTIONS and any(operand.is_elementwise for operand in operands)
        )
        # How many passes over the parameter must have been made before it is known.
        self.depth: int = max((operand.depth for operand in operands), default=0) + (op in PASSES)
        # On plain tensors, it would be a Python number.
        self.is_number = not self.is_elementwise and not self.depth


class Graph:
    """Equal expressions are one node, so nothing is computed twice."""

    def __init__(self, exact_division: bool = False) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._exact_division = exact_division

    def node(self, op: Op, *operands: Node, detail: Any = None) -> Node:
        return self._nodes.setdefault((op, operands, repr(detail)), Node(op, operands, detail))

    def details(self, op: Op) -> set[Any]:
        return {node.detail for node in self._nodes.values() if node.op == op}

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
        if a.is_elementwise and b.is_number and not self._exact_division:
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

    def pow(self, base: Node, exponent: Node) -> Node:
        if exponent.op == Op.STEP and not base.is_elementwise:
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

    def sum(self, x: Node) -> Node:
        if not x.is_elementwise:
            return self.as_float(x)
        if x.op == Op.MUL and x.operands[0] is x.operands[1]:  # squared in float64, where nothing overflows
            return self.node(Op.SUM_OF_SQUARES, x.operands[0])
        return self.on_floats(Op.SUM, x)

    def mean(self, x: Node) -> Node:
        return self.div(self.sum(x), self.node(Op.NUMEL)) if x.is_elementwise else x

    def norm(self, x: Node) -> Node:
        return self.sqrt(self.sum(self.square(x))) if x.is_elementwise else self.abs(x)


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
