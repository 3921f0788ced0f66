"""The binder: ties named operands to a plan, and notices when they change.

What it knows of the operands is one immutable `BoundAddresses`. A new one is built aside and put in place by one
assignment, so an error or an interrupt leaves the old one or the new one. A call on unchanged operands takes a few C
loops; Python looks at tensors one by one only after one of those has failed.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import compress, starmap
from typing import Any, NamedTuple

import numpy as np
import torch

from mpt.engine import admission, buffers, layouts, overlap
from mpt.engine.admission import Operand, admit
from mpt.engine.guard import Guard
from mpt.engine.plan import Plan, Rows, Stages
from mpt.engine.settings import Settings
from mpt.kernels.launches import HOST, Launch, Queue
from mpt.kernels.tables import ABSENT, Row

Operands = Mapping[int, Operand]  # by address column

_address = torch.Tensor.data_ptr


class Roles(NamedTuple):
    """What kernels do with the address columns."""

    written: Collection[int] = ()  # the operands that kernels write
    aliases: Mapping[int, int] = {}  # columns that repeat another's addresses
    output: int | None = None  # the column for which each call allocates new result tensors


class Column(NamedTuple):
    """The checked state of one operand. The fields from `guard` on leave out the tensors that are None."""

    present: list[bool] | None  # None if all are
    reach: np.ndarray  # bytes from each tensor's first element to the end of its last; 0 without memory
    guard: Guard
    rows: np.ndarray
    itemsizes: np.ndarray
    staged: list[int]  # the tensors whose layout does not fit the plan, so that kernels work on a copy
    addresses: list[int]


class BoundAddresses(NamedTuple):
    columns: Mapping[int, Column]
    addresses: Mapping[int, np.ndarray]  # whole columns
    rows: Rows
    needs_copies: bool


class PreparedCall(NamedTuple):
    """A call whose operands are checked and whose launches are ready. Nothing has been written yet."""

    plan: Plan
    queue: Queue
    outputs: list[torch.Tensor]
    copies: Sequence[torch.Tensor] = ()  # kept alive for the queue's kernels
    operands: Operands | None = None  # kept alive, since some may be temporaries too

    def run(self, *then: Launch) -> "PreparedCall":
        """Runs the launches and `then` as one queue, so that an interrupt cannot separate them."""
        (Queue([*self.queue.launches, *then]) if then else self.queue).run()
        return self


class Binding:
    """Keeps no operand alive. Call `try_bind`, and if that succeeds, `prepare` with the same operands."""

    def __init__(self, plan: Plan, roles: Roles) -> None:
        self.plan, self._roles = plan, roles
        self._bound = BoundAddresses({}, {}, (), False)
        self._outputs: Guard | None = None  # matches the result tensors that were last checked
        if roles.output is not None:
            self._output_specs = [(entry.layout, entry.dtype(roles.output), entry.device) for entry in plan.entries]

    def try_bind(self, operands: Operands) -> bool:
        """False if the plan was made for other dtypes, shapes or devices. Raises if no plan could take them."""
        old = self._bound
        changed = {}
        for key, operand in operands.items():
            tensors, column = operand.tensors, old.columns.get(key)
            if column and column.present:
                same = column.present == [tensor is not None for tensor in tensors]
                tensors, column = list(compress(tensors, column.present)), column if same else None
            if not column or not column.guard.holds(tensors):
                if not (column := self._admit_column(key, operand)):
                    return False
                changed[key] = column
            elif (addresses := list(map(_address, tensors))) != column.addresses:
                admission.readmit(_present(operand, column), column.reach[column.rows], column.itemsizes)
                changed[key] = column._replace(addresses=addresses)
        if changed:
            columns = {**old.columns, **changed}
            whole = {**old.addresses, **{key: self._whole(key, column) for key, column in changed.items()}}
            self._check_apart(operands, columns, whole)
            needs_copies = self._roles.output is not None or any(column.staged for column in columns.values())
            self._bound = BoundAddresses(columns, whole, self._rows(whole), needs_copies)
        return True

    def _admit_column(self, key: int, operand: Operand) -> Column | None:
        entries = self.plan.entries
        if len(operand.tensors) != len(entries):
            return None
        written = key in self._roles.written
        # The plan's entries took their layouts from the written operand, or else from the gradient.
        sets_layout = written or (key == Row.GRAD and not self._roles.written)
        tensors: list[torch.Tensor] = []
        rows, staged, addresses = [], [], []
        for row, (entry, tensor) in enumerate(zip(entries, operand.tensors, strict=True)):
            if tensor is None:
                continue
            name = operand.name(row)
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
                admission.check(tensor, name)
            if (tensor.dtype, tensor.shape, tensor.device) != (entry.dtype(key), entry.layout[0], entry.device):
                return None
            by_units = entry.update.units and entry.units.number > 1
            if layouts.has_layout(tensor, entry.layout):
                addresses.append(admit(tensor, name))
            elif sets_layout and layouts.layout_of(tensor, by_units) != entry.layout:
                return None  # a plan in its new layout needs no copy
            else:
                admission.check(tensor, name)
                if written:
                    _check_writable(tensor, name, key)
                staged.append(len(tensors))
                addresses.append(tensor.data_ptr())
            tensors.append(tensor)
            rows.append(row)
        present = None if len(rows) == len(entries) else [tensor is not None for tensor in operand.tensors]
        reach = np.zeros(len(entries), np.int64)
        reach[rows] = [layouts.reach(tensor) if at else 0 for tensor, at in zip(tensors, addresses, strict=True)]
        itemsizes = np.array([tensor.itemsize for tensor in tensors], np.int64)
        return Column(present, reach, Guard(tensors), np.array(rows, np.int64), itemsizes, staged, addresses)

    def _whole(self, key: int, column: Column) -> np.ndarray:
        whole = np.empty(len(self.plan.entries), np.int64)  # `np.full` takes twice as long
        whole.fill(ABSENT if key == Row.GRAD else 0)
        whole[column.rows] = column.addresses
        return whole

    def _rows(self, addresses: Mapping[int, np.ndarray]) -> Rows:
        return self.plan.rows({**addresses, **{key: addresses[source] for key, source in self._roles.aliases.items()}})

    def _check_apart(self, operands: Operands, columns: Mapping[int, Column], whole: Mapping[int, np.ndarray]) -> None:
        """Raises if a written tensor overlaps another operand. In one row, the two may be exactly the same memory."""
        if not self._roles.written:
            return
        keys = [*self._roles.written, *(key for key in columns if key not in self._roles.written)]
        starts = np.array([whole[key] for key in keys])
        ends = starts + [columns[key].reach for key in keys]
        checked, writers = ends > starts, len(self._roles.written)
        checked[writers:] &= (starts[writers:] != starts[0]) | (ends[writers:] != ends[0])
        written = int(np.count_nonzero(checked[:writers]))
        if overlap.ranges_meet(starts[checked], ends[checked], written):
            places = [(operands[keys[k]], row) for k, row in np.argwhere(checked).tolist()]
            for pair in overlap.pairs([operand.tensors[row] for operand, row in places], written):
                first, second = (places[index][0].name(places[index][1]) for index in pair)
                raise ValueError(
                    f"{first} and {second} overlap in memory; "
                    "to tie them, use the same tensor object for both, and otherwise clone one"
                )

    def prepare(self, operands: Operands, settings: Settings, stages: Stages) -> PreparedCall:
        bound = self._bound
        if bound.needs_copies:
            call = self._prepare_through_copies(operands, settings, stages)
        else:
            call = PreparedCall(self.plan, self.plan.prepare(bound.rows, settings, stages), [], (), operands)
        active = bound.columns[Row.GRAD].present
        for key in self._roles.written:
            tensors = operands[key].tensors
            torch.autograd.graph.increment_version(list(compress(tensors, active)) if active else tensors)
        return call

    def _prepare_through_copies(self, operands: Operands, settings: Settings, stages: Stages) -> PreparedCall:
        bound, entries = self._bound, self.plan.entries
        addresses, active = dict(bound.addresses), bound.columns[Row.GRAD].present
        copies: list[torch.Tensor] = []
        copy_back: list[Any] = []
        for key, column in bound.columns.items():
            if not column.staged:
                continue
            addresses[key] = addresses[key].copy()
            for row in column.rows[column.staged].tolist():
                if active is None or active[row]:
                    tensor, name = operands[key].tensors[row], operands[key].name(row)
                    admission.check_plain(tensor, name)
                    copies.append(layouts.copy_as(tensor, entries[row].layout))
                    addresses[key][row] = admit(copies[-1], name)
                    if key in self._roles.written and not tensor._is_zerotensor():
                        copy_back.append(partial(tensor.detach().copy_, copies[-1]))
        outputs = []
        if (output := self._roles.output) is not None:
            outputs = list(starmap(buffers.empty, self._output_specs))
            if not self._outputs or not self._outputs.holds(outputs):
                for tensor in outputs:
                    admit(tensor, "a result")
                self._outputs = Guard(outputs)
            addresses[output] = np.fromiter(map(_address, outputs), np.int64, len(outputs))
        queue = self.plan.prepare(self._rows(addresses), settings, stages)
        if copy_back:
            queue = Queue([*queue.launches, Launch(HOST, tuple(copy_back), native=True)])
        return PreparedCall(self.plan, queue, outputs, copies, operands)


def _present(operand: Operand, column: Column) -> Operand:
    if not column.present:
        return operand
    return Operand(list(compress(operand.tensors, column.present)), lambda k: operand.name(int(column.rows[k])))


def _check_writable(tensor: torch.Tensor, name: str, key: int) -> None:
    if overlap.repeats_elements(tensor):
        raise ValueError(f"{name} has elements that share memory (it is expanded); clone it")
    if tensor._is_zerotensor() and key != Row.GRAD:  # whatever changes a gradient in place leaves zeros as they are
        raise ValueError(f"{name} is one of autograd's zero tensors, which cannot be written; clone it")
