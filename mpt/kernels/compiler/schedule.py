"""Puts a traced rule's passes in order, and chooses the values that are kept in scratch between them.

A pass walks one **domain**: a tensor's elements, its rows or its columns. It computes anew whatever it needs of that
extent, and loads the rest: slots, the results of earlier passes, and coefficients.
"""

from collections.abc import Iterable
from typing import NamedTuple

from mpt.kernels.compiler.graph import PASSES, REDUCTIONS, Node, Op, in_order
from mpt.kernels.compiler.tracing import Trace
from mpt.kernels.slots import Extent

IN_MEMORY = (Op.SLOT, Op.AXIS_SUM, Op.MATRIX)


class Step(NamedTuple):
    """A pass, by the nodes that it gives a value."""

    nodes: list[Node]
    domain: Extent = Extent.ELEMENT
    stores: bool = False  # it works out those very nodes. Any other pass works out their operands, and reduces them.

    @property
    def values(self) -> list[Node]:
        return self.nodes if self.stores else [node.operands[0] for node in self.nodes]


def is_computed_in(domain: Extent, node: Node) -> bool:
    """A value for each matrix has no domain of its own. Those of rows and columns compute it."""
    return node.op not in IN_MEMORY and node.extent in (domain, domain and Extent.MATRIX)


def inputs_of(domain: Extent, values: Iterable[Node]) -> list[Node]:
    nodes = in_order(values, lambda node: is_computed_in(domain, node))
    return [node for node in nodes if not is_computed_in(domain, node) or not node.operands]


class Schedule:
    def __init__(self, traced: Trace, applied: list[Node]) -> None:
        """`applied` is what the update computes."""
        self.steps: list[Step] = []
        self.stored: dict[Node, Extent] = {}  # values that a domain of rows or columns leaves for that of elements
        needs: dict[Node, frozenset[Node]] = {}  # the passes that must have been made before each value is known
        self._levels: dict[Node, int] = {}  # how many totals come before it, one after another
        for node in in_order(traced.results):
            needs[node] = frozenset().union(*({x} if x.op in PASSES else needs[x] for x in node.operands))
            self._levels[node] = max((self._levels[x] + (x.op == Op.TOTAL) for x in node.operands), default=0)
        pending = [node for node in needs if node.op in PASSES]
        while pending:
            step = self._next([node for node in pending if needs[node].isdisjoint(pending)], pending)
            if step.nodes[0].op != Op.TOTAL and step.domain == Extent.ELEMENT:
                self._store_inputs(step.values)
            self.steps.append(step)
            pending = [node for node in pending if node not in step.nodes]
        self._store_inputs(applied)

    def _next(self, ready: list[Node], pending: list[Node]) -> Step:
        """Sums over a dimension go first, so that as many whole sums as possible share a pass."""
        if sums := [node for node in ready if node.op == Op.AXIS_SUM]:
            domain = min(node.operands[0].extent for node in sums)
            return Step([node for node in sums if node.operands[0].extent == domain], domain)
        if sums := [node for node in ready if node.op in REDUCTIONS]:
            return Step(sums)
        # Totals are grouped by level alone, which a rule's variants can then agree on.
        level = min((self._levels[node] for node in pending if node.op == Op.TOTAL), default=None)
        totals = [node for node in pending if node.op == Op.TOTAL and self._levels[node] == level]
        if totals and all(node in ready for node in totals):
            return Step(sorted(totals, key=lambda node: node.detail))
        return Step([next(node for node in ready if node.op == Op.MATRIX)])

    def _store_inputs(self, values: list[Node]) -> None:
        small = [x for x in inputs_of(Extent.ELEMENT, values) if not x.is_scalar and not x.is_elementwise]
        missing = [x for x in small if x not in self.stored and (x.op not in IN_MEMORY or x.extent == Extent.MATRIX)]
        self.stored |= {x: Extent.ROW if x.extent == Extent.MATRIX else x.extent for x in missing}
        for domain in (Extent.ROW, Extent.COLUMN):
            if nodes := [x for x in missing if self.stored[x] == domain]:
                self.steps.append(Step(nodes, domain, stores=True))
