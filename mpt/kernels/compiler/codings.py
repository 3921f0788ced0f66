"""Finds the narrowest coding that is sound for each slot, from what the rule does with it.

Rounding is harmless where an error of a percent in a slot is an error of a percent in the step. These are not:

- A copy of the weight. The step is a small difference of such values, so it stays in fp32.
- What goes into a matrix function. Newton-Schulz blows up small singular values, and the rounding noise with them.
- A running maximum of another slot, as in AMSGrad, and that slot. The maximum would keep the peaks of the noise.

What goes into a sum over a dimension also has 16 bits at least, since that pass does not walk whole 8-bit blocks.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

from mpt.kernels.compiler.graph import Node, Op, in_order
from mpt.kernels.compiler.tracing import Trace
from mpt.kernels.slots import Coding, Slot

Fact = TypeVar("Fact")
Degree = float | None  # the power of an element's gradient as which a value grows; None if it does not hold that


def _of_state(state: Mapping[str, Node], start: Fact, derive: Callable[[Node, list[Fact]], Fact]) -> Mapping[str, Fact]:
    """A fact about each slot's new value. An old value has the last step's, so this follows as many steps as it
    takes for one slot to reach all others."""
    found = dict.fromkeys(state, start)
    for _ in state:
        facts: dict[Node, Fact] = {}
        for node in in_order(state.values()):
            is_slot = node.op == Op.SLOT and node.detail in found
            facts[node] = found[node.detail] if is_slot else derive(node, [facts[x] for x in node.operands])
        found = {name: facts[node] for name, node in state.items()}
    return found


def _degree(node: Node, degrees: list[Degree]) -> Degree:
    if node.op in (Op.GRAD, Op.WEIGHT):
        return 1.0 if node.op == Op.GRAD else None
    if not node.is_elementwise or node.is_bool:
        return 0.0
    if node.op in (Op.ADD, Op.SUB, Op.WHERE, Op.ABS):  # a number among the terms is an epsilon or a limit
        terms = [d for x, d in zip(node.operands, degrees, strict=True) if x.is_elementwise and not x.is_bool]
        return max((degree for degree in terms if degree is not None), default=None if terms else 0.0)
    known = [degree for degree in degrees if degree is not None]
    if len(known) < len(degrees):
        return None
    if node.op in (Op.MUL, Op.DIV):
        return known[0] + known[1] * (1 if node.op == Op.MUL else -1)
    return known[0] / 2 if node.op == Op.SQRT else 0.0


def _holds_gradient(node: Node) -> bool:
    return any(each.op == Op.GRAD for each in in_order([node]))


def _is_decay(node: Node) -> bool:
    """Whether it is a small multiple of the weight, as `weight_decay * w` is and `(1 - lr) * w` is not."""
    if node.op != Op.MUL or Op.WEIGHT not in (operand.op for operand in node.operands):
        return False
    factor = in_order(operand for operand in node.operands if operand.op != Op.WEIGHT)
    return all(
        abs(each.detail) < 0.5 if each.op == Op.CONSTANT else each.op in (Op.HYPER, Op.ADD, Op.SUB, Op.MUL)
        for each in factor
    )


def _is_weight(node: Node, operands: list[bool]) -> bool:
    """Whether it may be as large as the weight: it is made of that, and not in a way that is known to leave little."""
    if not node.is_elementwise or node.is_bool:
        return False
    if node.op == Op.SUB and all(operands) and Op.MUL not in (operand.op for operand in node.operands):
        return False  # a distance
    if node.op == Op.ADD and not all(operands):
        term, other = node.operands if operands[0] else node.operands[::-1]
        return any(operands) and not (_is_decay(term) and _holds_gradient(other))
    return node.op == Op.WEIGHT or any(operands)


def _made_of(node: Node, state: Mapping[str, Node]) -> set[str]:
    """The slots whose old or new elements go into a value."""
    nodes = in_order([node], lambda each: each.is_elementwise)
    return {name for name, new in state.items() if new in nodes} | {x.detail for x in nodes if x.op == Op.SLOT}


def _in_running_extremes(state: Mapping[str, Node]) -> set[str]:
    found: set[str] = set()
    for name, new in state.items():
        for choice in (node for node in in_order([new], lambda each: each.op != Op.SLOT) if node.op == Op.WHERE):
            condition, *options = choice.operands
            sources = sorted((_made_of(option, state) - {name} for option in options), key=len)
            keeps_old = any(x.op == Op.SLOT and x.detail == name for x in options)
            if keeps_old and sources[-1] and name in _made_of(condition, state):
                found |= {name, *sources[-1]}
    return found


def narrowest(traced: Trace, state: Mapping[str, Node]) -> tuple[Slot, ...]:
    """The rule's slots, each with its sound coding. `state` has the update's results, whose slots come first."""
    slots = sorted(traced.slots, key=lambda slot: slot.name not in state)
    degrees, is_weight = _of_state(state, None, _degree), _of_state(state, False, _is_weight)
    operands = [node.operands[0] for node in in_order(traced.results) if node.op in (Op.MATRIX, Op.AXIS_SUM)]
    need_16_bits = _in_running_extremes(state).union(*(_made_of(operand, state) for operand in operands))

    def widened(slot: Slot) -> int:
        if slot.narrowest == Coding.FP32 or slot.name not in state or is_weight[slot.name]:
            return Coding.FP32
        return Coding.BF16 if slot.name in need_16_bits else slot.narrowest

    codings = list(map(widened, slots))
    # A moment that grows as the gradient is stored relative to the root of one that grows as its square.
    squares = [k for k, slot in enumerate(slots) if codings[k] == Coding.SQUARE and degrees[slot.name] == 2]
    return tuple(
        slot._replace(
            narrowest=squares[0] if squares and coding == Coding.SIGNED and degrees[slot.name] == 1 else coding
        )
        for slot, coding in zip(slots, codings, strict=True)
    )
