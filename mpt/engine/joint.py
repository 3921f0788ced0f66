"""What a rule shares among all parameters: its totals, and the globals that follow from them."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch

from mpt.engine import transfer
from mpt.engine.admission import admit
from mpt.engine.distributed import ranks
from mpt.engine.entries import Entry
from mpt.kernels.backends import backend_for
from mpt.kernels.launches import HOST, Launch
from mpt.kernels.specs import Rule, Scalar
from mpt.kernels.tables import Coef, Row, Tables, Verdict


def _shared_scalars(rule: Rule) -> list[Scalar]:
    """Its totals, in the order of their passes, and the values of its globals."""
    totals = [Scalar("total", number) for each in rule.total_passes for number in each.totals]
    return [*totals, *(each for each in (rule.of_globals or rule).scalars if each.kind in ("old", "new"))]


class Joint:
    """Each device has a copy of the shared scalars, and a table in which its parameters leave their operands."""

    def __init__(
        self,
        rules: Sequence[tuple[int, Rule]],
        entries: Sequence[Entry],
        devices: list[torch.device],
        shard_group: object,
    ) -> None:
        """`rules` have totals or globals, and each comes with its group. The first group's works out the globals."""
        self._group, self._rule = min(rules, key=lambda pair: (pair[1].of_globals is None, pair[0]))
        self._scalars, self._shard_group = _shared_scalars(self._rule), shard_group
        for group, rule in rules:
            if not self._agrees(rule, group):
                raise TypeError(
                    f"the rule {rule.name} does not take the same totals, or keep the same globals, for all groups and "
                    "shapes; call mpt.total() and assign globals outside its `if`s"
                )
        self.phases = len(self._rule.total_passes) + 1
        self._count = count = sum(len(each.totals) for each in self._rule.total_passes)
        self._values = {each: transfer.to_device(np.zeros(len(self._scalars)), each) for each in devices}
        # A replica leaves its operands in a last row, which is not added.
        self._operands = {each: transfer.to_device(np.zeros((len(entries) + 1, count)), each) for each in devices}
        self._places = {
            entry.position: k if ranks.reports(entry.replication, shard_group) else len(entries)
            for k, entry in enumerate(entries)
        }
        names = [each.key for each in getattr(self._rule.of_globals, "scalars", ()) if each.kind == "slot"]
        self.globals = {str(name): transfer.to_device(np.zeros(()), devices[0]) for name in names}
        self._tables: list[Tables] = []
        self._views: list[torch.Tensor] = []  # every address in a table is that of a live tensor

    def _agrees(self, rule: Rule, group: int) -> bool:
        """Whether that rule would find in the shared scalars what it expects there, at the time it reads them."""
        first = self._rule
        if rule.total_passes != first.total_passes or not set(_shared_scalars(rule)) <= set(self._scalars):
            return False
        if group == self._group and rule.of_globals and first.of_globals:
            ours, theirs = first.of_globals, rule.of_globals
            return (ours.digest, ours.scalars) == (theirs.digest, theirs.scalars)
        needed = dict(first.needed_totals)
        return all(needed.get(name, frozenset()) <= totals for name, totals in rule.needed_totals)

    def address(self, scalar: Scalar, device: torch.device, position: int | None = None) -> int:
        if scalar.kind == "operand":
            tensor = self._operands[device][self._places[position], self._scalars.index(scalar._replace(kind="total"))]  # type: ignore[index]
        elif scalar.kind == "slot":
            tensor = self.globals[str(scalar.key)]
        else:
            tensor = self._values[device][self._scalars.index(scalar)]
        self._views.append(tensor)
        return admit(tensor, "a rule's scalar", [torch.float64])

    def attach(self, tables: Tables, offsets: list[int]) -> None:
        """Makes the one row by which `decide` works out the globals, beside the first device's tables."""
        if rule := self._rule.of_globals:
            row = np.zeros((1, max(rule.columns, Coef.RULE)), np.int64)
            row[0, Row.GROUP], device = offsets[self._group], tables.rows.device
            row[0, rule.scalar_column : rule.fact_column] = [self.address(each, device) for each in rule.scalars]
            coefs = transfer.to_device(np.zeros(row.shape, np.float32), device)
            final = dataclasses.replace(tables, rows=transfer.to_device(row, device), coefs=coefs)
            # Only the last launch, which writes the globals themselves, needs the step's verdict.
            self._tables = [
                dataclasses.replace(final, verdict=transfer.to_device(np.zeros(Verdict.COUNT), device)),
                final,
            ]

    def begin(self) -> Iterator[Launch]:
        """A parameter without a gradient leaves no operand."""
        if self._count:
            yield Launch(HOST, tuple(each.zero_ for each in self._operands.values()), native=True)
        yield from self._spread()

    def add_up(self) -> Iterator[Launch]:
        yield Launch(HOST, (self._add_up,))
        yield from self._spread()

    def end(self) -> Iterator[Launch]:
        yield from self._work_out_globals(counts=True)

    def _add_up(self) -> None:
        totals, (first, *others) = next(iter(self._values.values()))[: self._count], self._operands.values()
        torch.sum(first[:-1], 0, out=totals)
        for operands in others:
            totals += operands[:-1].sum(0).to(totals.device)
        if self._shard_group is not None:
            ranks.all_reduce_(totals, self._shard_group)

    def _spread(self) -> Iterator[Launch]:
        yield from self._work_out_globals(counts=False)
        first, *others = self._values.values()
        if others:
            yield Launch(HOST, tuple(partial(each.copy_, first) for each in others), native=True)

    def _work_out_globals(self, counts: bool) -> Iterator[Launch]:
        if rule := self._rule.of_globals:
            tables = self._tables[counts]
            yield backend_for(tables.rows.device).decide(tables, rule, 0, None, counts, tables.partials[:0])
