"""Writes a traced rule as shared code (see `primitives`).

What is the same for all of a parameter's elements is a coefficient, which `prepare` works out in float64. `apply`
does the rest in fp32. Each pass of the `schedule` gets a function too, which gives its operands.
"""

import ctypes
import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import itertools
import math
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from mpt.kernels import elementary, primitives
from mpt.kernels.compiler import codings
from mpt.kernels.compiler.graph import REDUCTIONS, Node, Op, in_order
from mpt.kernels.compiler.schedule import Schedule, Step, inputs_of, is_computed_in
from mpt.kernels.compiler.tracing import Trace
from mpt.kernels.slots import Extent, Slot
from mpt.kernels.specs import AxisPass, MatrixPass, Pass, ReducePass, Rule, Scalar, StorePass, TotalPass
from mpt.kernels.tables import Row

_WIDE = {op: op.value.replace("(", "64(") for op in (Op.EXP, Op.LOG, Op.POW, Op.TANH, Op.SIGMOID, Op.ATAN2)}


def compile_rule(name: str, traced: Trace) -> Rule:
    """State that the rule leaves alone is left out."""
    updated = {s.name: traced.state[s.name] for s in traced.slots if not s.extent and s.name in traced.state}
    slots = sorted(codings.narrowest(traced, updated), key=lambda slot: (slot.name not in updated, slot.extent))
    applied = [traced.weight, *updated.values()]
    schedule = Schedule(traced, applied)
    streams = _Streams(slots, schedule)
    commits = {
        domain: [slot.name for slot in slots if slot.extent == domain and slot.name in traced.state]
        for domain in (Extent.ROW, Extent.COLUMN)
    }
    commits = {domain: names for domain, names in commits.items() if names}
    steps = [*schedule.steps, *(Step([traced.state[n] for n in names], d, True) for d, names in commits.items())]
    walks = {"apply": (Extent.ELEMENT, applied)}
    walks |= {f"pass_{k}": (step.domain, step.values) for k, step in enumerate(steps) if not _is_total(step)}

    inputs = (node for walk in walks.values() for node in inputs_of(*walk))
    coefs = list(dict.fromkeys(node for node in inputs if node.is_scalar and node.op != Op.CONSTANT))
    written = {Scalar("slot", s.name): _final(traced, s) for s in slots if s.extent == Extent.TENSOR}
    written |= {Scalar("operand", total.detail): total.operands[0] for total in traced.totals}
    reductions = [node for step in steps if not step.stores for node in step.nodes if node.op in REDUCTIONS]
    prepare = _Prepare(coefs, written, reductions)

    source = "\n\n".join([prepare.source, *(_walk(key, *walk, streams, coefs) for key, walk in walks.items())])
    kinds = [[(node.op.name, node.op == Op.AXIS_SUM and node.detail) for node in step.nodes] for step in steps]
    layout = (
        [(int(slot.narrowest), slot.changes_often) for slot in slots],
        list(map(int, streams.extents.values())),
        prepare.layout,
    )
    module = _module(
        source,
        digest := _digest(
            source,
            layout,
            traced.hypers,
            kinds,
            [streams.column((n, "stored")) for names in commits.values() for n in names],
        ),
    )

    def describe(index: int, step: Step) -> Pass:
        if _is_total(step):
            return TotalPass(tuple(node.detail for node in step.nodes))
        operands, reads = getattr(module, f"pass_{index}"), streams.reads(step.domain, step.values)
        if step.stores:
            keys = step.nodes if index < len(schedule.steps) else commits[step.domain]
            return StorePass(operands, reads, tuple(streams.column((key, "stored")) for key in keys), step.domain)
        if (first := step.nodes[0]).op in REDUCTIONS:
            squared = tuple(node.op == Op.SUM_OF_SQUARES for node in step.nodes)
            return ReducePass(operands, reads, reductions.index(first), squared)
        if first.op == Op.MATRIX:
            return MatrixPass(operands, reads, (streams.column(first),), first.detail)
        dims = tuple(node.detail for node in step.nodes)
        return AxisPass(operands, reads, tuple(map(streams.column, step.nodes)), step.domain, dims)

    passes: Any = tuple(itertools.starmap(describe, enumerate(steps)))
    return prepare.as_rule(name, module, digest, traced.hypers)._replace(
        apply=module.apply,
        slots=tuple(slots),
        updated=len(updated),
        streams=tuple(streams.extents.values()),
        state_reads=tuple(column for column in streams.reads(Extent.ELEMENT, applied) if column >= Row.STATE),
        passes=passes[: len(schedule.steps)],
        commits=passes[len(schedule.steps) :],
        needed_totals=tuple(
            (key, frozenset(each.detail for each in in_order([node]) if each.op == Op.TOTAL))
            for key, node in traced.state.items()
            if node.op == Op.GLOBAL
        ),
        of_globals=_compile_globals(f"{name}_globals", traced),
    )


def _compile_globals(name: str, traced: Trace) -> Rule | None:
    """It runs once for the optimizer, and leaves copies of the old and the new values for the parameters' rules."""
    if not (slots := [slot for slot in traced.slots if slot.extent == Extent.GLOBAL]):
        return None
    written = {Scalar("slot", slot.name): _final(traced, slot) for slot in slots}
    written |= {Scalar("old", slot.name): _stored(slot) for slot in slots}
    written |= {Scalar("new", slot.name): _final(traced, slot) for slot in slots}
    prepare = _Prepare([], written, [], of_globals=True)
    digest = _digest(prepare.source, prepare.layout, traced.hypers)
    return prepare.as_rule(name, _module(prepare.source, digest), digest, traced.hypers)


def _is_total(step: Step) -> bool:
    return not step.stores and step.nodes[0].op == Op.TOTAL


def _stored(slot: Slot) -> Node:
    return Node(Op.SLOT, (), slot.name, slot.extent)


def _final(traced: Trace, slot: Slot) -> Node:
    return traced.state.get(slot.name) or _stored(slot)


def _digest(*described: Any) -> str:
    return hashlib.sha256(repr(described).encode()).hexdigest()[:12]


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


class _Streams:
    """Where a rule's values lie in memory; see `Rule.streams`."""

    def __init__(self, slots: list[Slot], schedule: Schedule) -> None:
        self._stored = schedule.stored
        # A slot is known by its name. A value that is stored for the elements may be a sum, and in memory twice.
        self.extents: dict[Any, Extent] = {(s.name, "stored"): s.extent for s in slots if s.extent < Extent.TENSOR}
        for step in schedule.steps:
            if step.stores:
                self.extents |= {(node, "stored"): step.domain for node in step.nodes}
            else:
                self.extents |= {node: node.extent for node in step.nodes if not node.is_scalar}

    def column(self, key: Any) -> int:
        return Row.STATE + list(self.extents).index(key)

    def column_of(self, domain: Extent, node: Node) -> int:
        """From which that domain loads it."""
        if node.op == Op.SLOT:
            return self.column((node.detail, "stored"))
        return self.column((node, "stored") if domain == Extent.ELEMENT and node in self._stored else node)

    def reads(self, domain: Extent, values: list[Node]) -> tuple[int, ...]:
        given: dict[Op, list[int]] = {Op.GRAD: [Row.GRAD], Op.WEIGHT: [Row.WEIGHT, Row.MASTER]}
        inputs = (node for node in inputs_of(domain, values) if not node.is_scalar)
        return tuple(sorted(c for node in inputs for c in given.get(node.op) or [self.column_of(domain, node)]))


def _function(
    header: str, results: list[Node], input_text: Callable[[Node], str | None], result_text: Callable[[Node, str], str]
) -> str:
    """`input_text` reads a value that another stage has computed, and is None for those that this one computes."""
    names: dict[Node, str] = {}
    lines = [f"def {header}:"]
    for node in in_order(results, lambda node: input_text(node) is None):
        if (text := input_text(node)) is None:
            form = _WIDE[node.op] if node.is_scalar and node.op in _WIDE else node.op.value
            text = form.format(*(names[operand] for operand in node.operands), node.detail)
        names[node] = f"x{len(names)}"
        lines.append(f"{names[node]} = {text}")
    lines.append(f"return ({''.join(f'{result_text(node, names[node])}, ' for node in results)})")
    return "\n    ".join(lines) + "\n"


def _walk(name: str, domain: Extent, results: list[Node], streams: _Streams, coefs: list[Node]) -> str:
    """A function of one tile, in fp32."""

    def input_text(node: Node) -> str | None:
        if node.op == Op.CONSTANT:
            return f"like(g, {_literal(ctypes.c_float(node.detail).value)})"
        if is_computed_in(domain, node):
            return None
        text = f"c[{coefs.index(node)}]" if node.is_scalar else f"state[{streams.column_of(domain, node) - Row.STATE}]"
        return text + " != 0.0" * node.is_bool

    def result_text(node: Node, name: str) -> str:
        if node.is_bool:
            return f"where({name}, like(g, 1.0), like(g, 0.0))"
        return f"like(g, 1.0) * {name}" if node.is_scalar else name

    return _function(f"{name}(w, g, state, c)", results, input_text, result_text)


class _Prepare:
    """The function of one parameter's scalars, in float64. It gives the `coefs`, and then those that are `written`."""

    def __init__(
        self, coefs: list[Node], written: Mapping[Scalar, Node], reductions: list[Node], of_globals: bool = False
    ) -> None:
        self._reductions, self._of_globals = reductions, of_globals
        results = [*coefs, *written.values()]
        nodes = in_order(results, lambda node: node.op not in REDUCTIONS and not self._scalar(node))
        self._scalars = list(dict.fromkeys([*written, *filter(None, map(self._scalar, nodes))]))
        self._facts = [node for node in nodes if node.op == Op.FACT]
        self._coefs, self._written = len(coefs), len(written)
        self.layout = [scalar.kind for scalar in self._scalars], len(self._facts), self._coefs, self._written
        self.source = _function("prepare(h, step, given, sums)", results, self._input_text, self._result_text)

    def _scalar(self, node: Node) -> Scalar | None:
        if node.op == Op.SLOT:
            return Scalar("old" if node.extent == Extent.GLOBAL and not self._of_globals else "slot", node.detail)
        if node.op == Op.GLOBAL and not self._of_globals:
            return Scalar("new", node.detail)
        return Scalar("total", node.detail) if node.op == Op.TOTAL else None

    def _input_text(self, node: Node) -> str | None:
        if node.op == Op.CONSTANT:
            return f"like(double(step), {_literal(node.detail)})"
        if node.op in REDUCTIONS:
            return f"sums[{self._reductions.index(node)}]"
        if node.op == Op.FACT:
            return f"given[{len(self._scalars) + self._facts.index(node)}]"
        return f"given[{self._scalars.index(scalar)}]" if (scalar := self._scalar(node)) else None

    @staticmethod
    def _result_text(node: Node, name: str) -> str:
        return f"where({name}, like(double(step), 1.0), like(double(step), 0.0))" if node.is_bool else name

    def as_rule(self, name: str, module: ModuleType, digest: str, hypers: int) -> Rule:
        """One that has no elements."""
        scalars = {"scalars": tuple(self._scalars), "written_scalars": self._written}
        facts = tuple(node.detail for node in self._facts)
        return Rule(name, digest, module.prepare, hypers, self._coefs, facts=facts, **scalars)  # type: ignore[arg-type]
