"""Writes a traced rule as shared code (see `primitives`), and puts its passes in order.

What is the same for all of a parameter's elements is a coefficient, which `prepare` works out in float64. `apply`
does the rest in fp32. A reduction or a matrix function needs all of its operand first, so it gets a pass of its own,
which changes no state. `apply` computes those operands again.
"""

import ctypes
import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from mpt.kernels import elementary, primitives
from mpt.kernels.compiler import codings
from mpt.kernels.compiler.graph import REDUCTIONS, Node, Op, in_order
from mpt.kernels.compiler.tracing import Trace
from mpt.kernels.specs import MatrixPass, ReducePass, Rule
from mpt.kernels.tables import Row

_WIDE = {Op.EXP: "exp64({})", Op.LOG: "log64({})", Op.POW: "raised64({}, {})"}


def compile_rule(name: str, traced: Trace) -> Rule:
    """State that the rule leaves alone is left out."""
    writer = _Writer(traced)
    slots = codings.narrowest([s for s in traced.declared if s.name in traced.state], traced.state, traced.weight)
    source, kinds = writer.source(), [[node.op.name for node in nodes] for nodes in writer.passes]
    described = f"{source}{[int(slot.narrowest) for slot in slots]}{traced.hypers}{kinds}"
    digest = hashlib.sha256(described.encode()).hexdigest()[:12]
    module = _module(source, digest)
    passes = tuple(writer.describe(nodes, getattr(module, f"pass_{k}")) for k, nodes in enumerate(writer.passes))
    return Rule(name, digest, module.apply, module.prepare, traced.hypers, len(writer.coefs), slots, passes)


class _SourceLoader(importlib.abc.InspectLoader):
    """Triton reads a function's text through `inspect`, which asks the loader of the function's module for it."""

    def __init__(self, source: str) -> None:
        self._source = source

    def get_source(self, fullname: str) -> str:
        return self._source


def _module(source: str, digest: str) -> ModuleType:
    """One for each digest, so that rules which compute the same share all that is compiled, whoever wrote them."""
    name = f"{__name__}.rule_{digest}"
    if name not in sys.modules:
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, _SourceLoader(source)))
        shared = vars(primitives) | vars(elementary)
        vars(module).update({key: value for key, value in shared.items() if not key.startswith("__")})
        exec(compile(source, f"mpt-rule-{digest}", "exec"), vars(module))
        sys.modules.setdefault(name, module)
    return sys.modules[name]


def _literal(value: float) -> str:
    return "INF - INF" if math.isnan(value) else repr(value).replace("inf", "INF")


def _is_in_kernel(node: Node) -> bool:
    """Whether a pass over the elements computes it, and does not just read it."""
    return node.is_elementwise and node.op != Op.MATRIX


class _Writer:
    def __init__(self, traced: Trace) -> None:
        self._results = [traced.weight, *traced.state.values()]
        nodes = sorted(in_order(self._results), key=lambda node: node.depth)
        self._reductions = [node for node in nodes if node.op in REDUCTIONS]
        matrices = [node for node in nodes if node.op == Op.MATRIX]
        # Kernels find the results of matrix functions behind the slots.
        self._streams: list[str | Node] = [*traced.state, *matrices]
        # Reductions of one depth share a pass.
        self.passes: list[list[Node]] = []
        for depth in range(1, nodes[-1].depth + 1):
            sums = [node for node in self._reductions if node.depth == depth]
            self.passes += filter(None, (sums, *([node] for node in matrices if node.depth == depth)))
        used = [x for node in in_order(self._results) if node.is_elementwise for x in node.operands] + self._results
        self.coefs = [node for node in dict.fromkeys(used) if not node.is_elementwise and node.op != Op.CONSTANT]

    def _stream(self, node: Node) -> int:
        return self._streams.index(node.detail if node.op == Op.SLOT else node)

    def describe(self, nodes: list[Node], operands: Callable[..., Any]) -> ReducePass | MatrixPass:
        reads: list[int] = []
        for node in in_order([each.operands[0] for each in nodes], _is_in_kernel):
            if node.op in (Op.SLOT, Op.MATRIX):
                reads.append(Row.STATE + self._stream(node))
            reads += {Op.GRAD: [Row.GRAD], Op.WEIGHT: [Row.WEIGHT, Row.MASTER]}.get(node.op, [])
        if (first := nodes[0]).op == Op.MATRIX:
            return MatrixPass(operands, tuple(sorted(reads)), first.detail, Row.STATE + self._stream(first))
        squared = tuple(node.op == Op.SUM_OF_SQUARES for node in nodes)
        return ReducePass(operands, tuple(sorted(reads)), self._reductions.index(first), squared)

    def source(self) -> str:
        elements = "w, g, state, c"
        functions = [self._function("prepare", "h, step, facts, sums", self.coefs, elementwise=False)]
        functions.append(self._function("apply", elements, self._results, elementwise=True))
        for k, nodes in enumerate(self.passes):
            functions.append(self._function(f"pass_{k}", elements, [n.operands[0] for n in nodes], elementwise=True))
        return "\n\n".join(functions)

    def _function(self, name: str, arguments: str, results: list[Node], elementwise: bool) -> str:
        def is_computed_here(node: Node) -> bool:
            return _is_in_kernel(node) if elementwise else node.op not in REDUCTIONS

        names: dict[Node, str] = {}
        lines = [f"def {name}({arguments}):"]
        for node in in_order(results, is_computed_here):
            text = (
                self._expression(node, names, elementwise) if is_computed_here(node) else self._input(node, elementwise)
            )
            names[node] = f"x{len(names)}"
            lines.append(f"{names[node]} = {text}")
        lines.append(f"return {_tuple(self._result(node, names[node], elementwise) for node in results)}")
        return "\n    ".join(lines) + "\n"

    def _expression(self, node: Node, names: Mapping[Node, str], elementwise: bool) -> str:
        if node.op == Op.CONSTANT:
            return f"like(double(step), {_literal(node.detail)})"
        form = node.op.value if elementwise else _WIDE.get(node.op, node.op.value)
        detail = self._stream(node) if node.op == Op.SLOT else node.detail
        return form.format(*(names[operand] for operand in node.operands), detail)

    def _input(self, node: Node, elementwise: bool) -> str:
        """A value that another stage has computed."""
        if not elementwise:
            return f"sums[{self._reductions.index(node)}]"
        if node.op == Op.MATRIX:
            return f"state[{self._stream(node)}]"
        if node.op == Op.CONSTANT:
            return f"like(g, {_literal(ctypes.c_float(node.detail).value)})"
        return f"c[{self.coefs.index(node)}]{' != 0.0' * node.is_bool}"

    @staticmethod
    def _result(node: Node, name: str, elementwise: bool) -> str:
        if elementwise:
            return name if node.is_elementwise else f"like(g, 1.0) * {name}"
        return f"where({name}, like(double(step), 1.0), like(double(step), 0.0))" if node.is_bool else name


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
