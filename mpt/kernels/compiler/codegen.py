"""Writes a traced rule as shared code; see `primitives`.

What is the same for all of a parameter's elements is a coefficient, which `prepare` works out in float64. `apply`
does the rest in fp32. A reduction's operand is computed in a pass that only reads, and again in `apply`, so
nothing is stored in between.
"""

import ctypes
import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from mpt.kernels import elementary, primitives
from mpt.kernels.compiler import degrees
from mpt.kernels.compiler.graph import REDUCTIONS, Node, Op, in_order
from mpt.kernels.compiler.tracing import Trace, trace
from mpt.kernels.specs import Reduction, Rule
from mpt.kernels.tables import Row

_WIDE = {Op.EXP: "exp64({})", Op.LOG: "log64({})", Op.POW: "raised64({}, {})"}


def compile_rule(
    name: str,
    rule: Callable[..., Any],
    moments: Sequence[str] = (),
    squares: Sequence[str] = (),
    hypers: Mapping[str, Any] = {},
    exact_division: bool = False,
) -> Rule:
    """See `tracing.trace`. State that the rule leaves alone is left out."""
    traced = trace(rule, (*moments, *squares), hypers, exact_division)
    writer = _Writer(traced)
    source = writer.source()
    codings = degrees.codings(traced.state, squares)
    digest = hashlib.sha256(
        f"{source}{[*map(int, codings)]}{traced.hypers}{writer.passes_squared}".encode()
    ).hexdigest()[:12]
    module = vars(_module(source, digest))
    reductions = tuple(
        Reduction(module[f"reduce_{k}"], writer.reductions.index(own[0]), squared, writer.reads(own))
        for k, (own, squared) in enumerate(zip(writer.passes, writer.passes_squared, strict=True))
    )
    functions = module["apply"], module["prepare"]
    return Rule(
        name,
        digest,
        *functions,
        traced.hypers,
        len(writer.coefs),
        tuple(traced.state),
        codings,
        reductions,
        module.get("emit"),
    )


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


class _Writer:
    def __init__(self, traced: Trace) -> None:
        self._traced, self._results = traced, [traced.weight, *traced.state.values()]
        nodes = in_order(self._results)
        self.reductions = sorted((node for node in nodes if node.op in REDUCTIONS), key=lambda node: node.depth)
        self._emitted = [node.operands[0] for node in nodes if node.op == Op.ON_HOST]
        depths = sorted({node.depth for node in self.reductions})
        self.passes = [[node for node in self.reductions if node.depth == depth] for depth in depths]
        self.passes_squared = [tuple(node.op == Op.SUM_OF_SQUARES for node in own) for own in self.passes]
        used = [operand for node in nodes if node.is_elementwise for operand in node.operands] + self._results
        self.coefs = [node for node in dict.fromkeys(used) if not node.is_elementwise and node.op != Op.CONSTANT]

    def reads(self, reductions: list[Node]) -> tuple[int, ...]:
        """The address columns that their operands depend on."""
        columns = {Op.GRAD: [Row.GRAD], Op.WEIGHT: [Row.WEIGHT, Row.MASTER]}
        found: list[int] = []
        for node in in_order([each.operands[0] for each in reductions], lambda node: node.is_elementwise):
            found += [Row.MOMENT + self._moment(node)] if node.op == Op.MOMENT else columns.get(node.op, [])
        return tuple(sorted(found))

    def _moment(self, node: Node) -> int:
        return list(self._traced.state).index(node.detail)

    def source(self) -> str:
        elements = "w, g, moments, c"
        functions = [self._function("prepare", "h, step, numel, sums", self.coefs, elementwise=False)]
        functions.append(self._function("apply", elements, self._results, elementwise=True))
        if self._emitted:
            functions.append(self._function("emit", elements, self._emitted, elementwise=True))
        for k, own in enumerate(self.passes):
            functions.append(self._function(f"reduce_{k}", elements, [n.operands[0] for n in own], elementwise=True))
        return "\n\n".join(functions)

    def _function(self, name: str, arguments: str, results: list[Node], elementwise: bool) -> str:
        def is_computed_here(node: Node) -> bool:
            return node.is_elementwise and node.op != Op.ON_HOST if elementwise else node.op not in REDUCTIONS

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
        detail = self._moment(node) if node.op == Op.MOMENT else node.detail
        return form.format(*(names[operand] for operand in node.operands), detail)

    def _input(self, node: Node, elementwise: bool) -> str:
        """A value that another stage has computed."""
        if not elementwise:
            return f"sums[{self.reductions.index(node)}]"
        if node.op == Op.ON_HOST:
            return f"moments[{len(self._traced.state)}]"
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
