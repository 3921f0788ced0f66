"""What a kernel is specialised for. Equal specs share one compilation."""

import functools
import math
from collections.abc import Callable, Collection, Hashable
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, cast

import torch

from mpt.kernels.slots import Coding, Extent, Slot
from mpt.kernels.tables import ABSENT, Axis, Coef, Row


class Dtype(IntEnum):
    """Element types. Kernels hold 16-bit and 8-bit values as sign-extended integers; `formats` gives them meaning."""

    FP32 = 0
    BF16 = 1
    FP16 = 2
    INT16 = 3
    INT8 = 4  # see `quantization`


DTYPES = {torch.float32: Dtype.FP32, torch.bfloat16: Dtype.BF16, torch.float16: Dtype.FP16}
STATE_DTYPES = {torch.float32: Dtype.FP32, torch.bfloat16: Dtype.BF16, torch.int8: Dtype.INT8}
TORCH_DTYPES = {code: dtype for dtype, code in (DTYPES | STATE_DTYPES).items()} | {Dtype.INT16: torch.int16}


class Master(IntEnum):
    """Where a weight's fp32 value lives."""

    PLAIN = 0  # in the weight alone, which is rounded to nearest
    SPLIT = 1  # in the weight and a remainder
    FULL = 2  # in a full copy, which yields to the weight
    OWNED = 3  # in a full copy, which is the truth
    NONE = 4  # in the weight alone, which is rounded stochastically


class Norm(IntEnum):
    """What a measuring kernel finds."""

    SQUARES = 0
    UNITS = 1  # the sum of squares of each unit
    PEAK = 2  # the norm of order inf
    MAGNITUDES = 3  # of order 1
    POWERS = 4  # of any other order


class MatrixFunction(Hashable, Protocol):
    """Of whole matrices, so torch runs it and no kernel. `engine.newton_schulz` is one."""

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """On one plain tensor."""

    def matrix_shape(self, shape: torch.Size, name: str = ...) -> tuple[int, int]:
        """Of the matrices that a parameter holds. Raises `ValueError` if it holds none."""

    def matrix_dims(self, shape: torch.Size) -> int:
        """How many of a parameter's last dimensions make one matrix."""

    def gain(self, shape: torch.Size) -> float:
        """What the result is multiplied by."""

    def workspace(self, elements: int, device: torch.device) -> Any:
        """All the memory that `apply_` needs for matrices of so many elements together."""

    def apply_(self, matrices: torch.Tensor, shape: tuple[int, int], workspace: Any) -> None:
        """In place, on a bf16 tensor whose last dimensions are matrices of this shape."""


class Size(NamedTuple):
    """A fact about a parameter's shape: the product of these sizes, or of all."""

    dims: tuple[int, ...] | None = None

    def __call__(self, shape: torch.Size) -> float:
        return shape.numel() if self.dims is None else math.prod(shape[dim] for dim in self.dims)


class Gain(NamedTuple):
    """Another."""

    function: MatrixFunction

    def __call__(self, shape: torch.Size) -> float:
        return self.function.gain(shape)


class ReducePass(NamedTuple):
    """Takes sums over each parameter, and leaves them for the rule's `prepare`."""

    operands: Callable[..., Any]  # (w, g, state, coefs) to one value for each sum
    reads: tuple[int, ...]  # the address columns that they depend on
    first: int  # the first one's column in `Tables.reduced`
    squared: tuple[bool, ...]  # for each sum, whether it is of the squares


class AxisPass(NamedTuple):
    """Takes sums over the last dimension or the one before it, and leaves them in fp32 scratch."""

    operands: Callable[..., Any]
    reads: tuple[int, ...]
    writes: tuple[int, ...]  # an address column for each operand
    domain: Extent  # that of the operands, which the pass walks
    dims: tuple[int, ...]  # for each operand, -1 or -2


class StorePass(NamedTuple):
    """Works out values for each row or each column, and writes them in fp32."""

    operands: Callable[..., Any]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    domain: Extent


class MatrixPass(NamedTuple):
    """Writes a value to bf16 scratch, where torch applies a function to it. Later passes read the result there."""

    operands: Callable[..., Any]
    reads: tuple[int, ...]
    writes: tuple[int]
    function: MatrixFunction
    domain: Extent = Extent.ELEMENT


class TotalPass(NamedTuple):
    """Adds up numbers that `prepare` has left for each parameter, and then works out the globals anew."""

    totals: tuple[int, ...]  # counted in the order in which the rule asks for them


Pass = ReducePass | AxisPass | StorePass | MatrixPass | TotalPass


class Scalar(NamedTuple):
    """A float64 in memory that `prepare` reads or writes."""

    kind: str  # "slot", a total's "operand", the "total", or the "old" or the "new" value of a global
    key: str | int


class Rule(NamedTuple):
    """An update rule as shared code; see `compiler`.

    Its columns in `Tables.rows` are, from `Row.STATE` on: the addresses of its streams, of its 8-bit slots' headers
    and of its scalars; its facts, as the bits of float64s; and the two `Axis`, if it has rows or columns.
    """

    name: str  # for profilers and reports
    digest: str  # of what it computes, for caches
    prepare: Callable[..., Any]  # (hypers, step, scalars and facts, sums) to (*coefs, *written scalars), in float64
    hypers: int
    coefs: int
    facts: tuple[Size | Gain, ...]
    scalars: tuple[Scalar, ...]  # slots first, which only a decide that counts the step writes
    written_scalars: int  # the first so many
    apply: Callable[..., Any] | None = None  # (w, g, state, coefs) to (w, *updated slots), in fp32
    slots: tuple[Slot, ...] = ()  # those that `apply` gives, and then the others by their extent
    updated: int = 0  # how many it gives
    streams: tuple[Extent, ...] = ()  # what its functions get as `state`: the slots that are no scalars, then scratch
    state_reads: tuple[int, ...] = ()  # the address columns of those that `apply` needs
    passes: tuple[Pass, ...] = ()  # before the update; each may depend on those before it
    commits: tuple[StorePass, ...] = ()  # after it, for the slots of rows and columns
    needed_totals: tuple[tuple[str, frozenset[int]], ...] = ()  # for the new value of each global that it assigns
    of_globals: "Rule | None" = None  # one whose `prepare` works those out, if it has any
    reads: tuple[int, ...] = (Row.GRAD, Row.WEIGHT)  # which of the two its result depends on
    scales: bool = True  # whether the gradient is unscaled and globally clipped first
    write_only: bool = False  # its target is other memory than its source, and nothing has just read it
    flags_nonfinite: bool = False  # sets `Status.NONFINITE` if a result is not finite
    skip_unchanged: bool = False  # works in place, only shrinks, and writes nothing where it changes nothing
    keeps_weight: bool = False  # only writes its slots, and a full master that no longer matches its weight

    @property
    def matrix_passes(self) -> list[MatrixPass]:
        return [each for each in self.passes if isinstance(each, MatrixPass)]

    @property
    def first_matrix_pass(self) -> int:
        """Its index, or the number of passes if there is none. Those before it can cover all parameters at once."""
        return next((k for k, each in enumerate(self.passes) if isinstance(each, MatrixPass)), len(self.passes))

    @property
    def total_passes(self) -> list[TotalPass]:
        return [each for each in self.passes if isinstance(each, TotalPass)]

    @property
    def sums(self) -> int:
        return sum(len(each.squared) for each in self.passes if isinstance(each, ReducePass))

    @property
    def scalar_slots(self) -> int:
        return sum(each.kind == "slot" for each in self.scalars)

    def codings(self, state_dtype: torch.dtype) -> list[int]:
        return [slot.coding(state_dtype) for slot in self.slots]

    def header_column(self, slot: int) -> int:
        return Row.STATE + len(self.streams) + slot

    def slot_column(self, slot: int) -> int:
        if self.slots[slot].extent < Extent.TENSOR:
            return Row.STATE + slot
        return self.scalar_column + self.scalars.index(Scalar("slot", self.slots[slot].name))

    @property
    def scalar_column(self) -> int:
        return self.header_column(self.updated)

    @property
    def fact_column(self) -> int:
        return self.scalar_column + len(self.scalars)

    @property
    def axis_column(self) -> int:
        return self.fact_column + len(self.facts)

    @property
    def has_axes(self) -> bool:
        return any(self.streams)

    @property
    def columns(self) -> int:
        return self.axis_column + 2 * Axis.COUNT * self.has_axes


def stored_as(coding: int) -> Dtype:
    return {Coding.FP32: Dtype.FP32, Coding.BF16: Dtype.BF16}.get(coding, Dtype.INT8)  # type: ignore[call-overload]


class UpdateSpec(NamedTuple):
    rule: Rule
    grad: Dtype
    weight: Dtype
    master: Master = Master.PLAIN
    units: bool = False  # whether each unit has a factor of its own
    clamps: bool = False  # whether `Coef.LIMIT` counts
    state: Dtype = Dtype.FP32  # the narrowest type of its slots
    emits: int = ABSENT  # if it is not the update but stores values: which of the rule's passes and commits

    def for_pass(self, index: int) -> "ReduceSpec | UpdateSpec":
        found: Any = (*self.rule.passes, *self.rule.commits)[index]
        if isinstance(found, ReducePass):
            return ReduceSpec(self, index)
        if found.domain != Extent.ELEMENT:
            return UpdateSpec(self.rule, Dtype.FP32, Dtype.FP32, emits=index)
        spec = self._replace(emits=index)
        # One that leaves the weight alone serves all of its formats.
        return spec if Row.WEIGHT in found.reads else spec._replace(weight=self.grad, master=Master.PLAIN)

    @property
    def emitted(self) -> MatrixPass | StorePass | AxisPass | None:
        return None if self.emits == ABSENT else cast(Any, (*self.rule.passes, *self.rule.commits)[self.emits])

    @property
    def domain(self) -> Extent:
        """What its kernel walks: a tensor's elements, rows or columns."""
        return self.emitted.domain if self.emitted else Extent.ELEMENT

    @property
    def name(self) -> str:
        formats = (self.grad.name, self.weight.name, self.master.name)
        options = {f"{self.state.name}state": self.state != Dtype.FP32, "units": self.units, "clamped": self.clamps}
        options[f"emitting{self.emits or ''}"] = self.emits != ABSENT
        return "_".join((self.rule.name, *formats, *(word for word, applies in options.items() if applies))).lower()

    @property
    def key(self) -> str:
        """Like `name`, but it says what the kernel computes, whatever the rule is called."""
        rule = self.rule
        flags = (
            *rule.reads,
            rule.scales,
            rule.write_only,
            rule.flags_nonfinite,
            rule.skip_unchanged,
            rule.keeps_weight,
        )
        return f"{rule.digest}_{''.join(str(int(flag)) for flag in flags)}{self.name[len(rule.name) :]}"

    @property
    def codings(self) -> list[int]:
        return self.rule.codings(TORCH_DTYPES[self.state])

    @property
    def state_streams(self) -> dict[int, Dtype]:
        """The element types of `Rule.streams`, by their address columns."""
        streams = dict.fromkeys(range(Row.STATE, Row.STATE + len(self.rule.streams)), Dtype.FP32)
        streams |= enumerate(map(stored_as, self.codings[: self.rule.updated]), Row.STATE)
        return streams | {each.writes[0]: Dtype.BF16 for each in self.rule.matrix_passes}

    def needed_for(self, columns: Collection[int]) -> set[int]:
        """These address columns, and those that it takes to decode them."""
        squares = (c for column, c in enumerate(self.codings, Row.STATE) if column in columns and c < Coding.FP32)
        return {*columns, *(Row.STATE + square for square in squares)}

    def streams_of(self, columns: Collection[int]) -> dict[int, Dtype]:
        """The element type behind each that is `needed_for` these and has a value for each place of the domain."""
        streams: dict[int, Dtype] = {}
        if self.domain == Extent.ELEMENT:
            streams = {Row.GRAD: self.grad, Row.WEIGHT: self.weight}
        if self.master not in (Master.PLAIN, Master.NONE):
            streams[Row.MASTER] = Dtype.INT16 if self.master == Master.SPLIT else Dtype.FP32
        state = zip(self.state_streams.items(), self.rule.streams, strict=True)
        streams |= (stream for stream, extent in state if extent == self.domain)
        wanted = self.needed_for(columns)
        return {column: dtype for column, dtype in streams.items() if column in wanted}

    @property
    def state_reads(self) -> set[int]:
        """The address columns of the rule's streams that it loads from, broadcast or not."""
        return self.needed_for(self.emitted.reads if self.emitted else self.rule.state_reads) - set(range(Row.STATE))

    @property
    def streams(self) -> dict[int, Dtype]:
        """Those that the kernel walks."""
        if self.emitted:
            return self.streams_of((Row.GRAD, *self.emitted.reads, *self.emitted.writes))
        return self.streams_of((*range(Row.STATE + self.rule.updated), *self.rule.state_reads))

    @property
    def written(self) -> tuple[int, ...]:
        """Those of the `streams` that it stores to, as a rule."""
        if self.emitted:
            return self.emitted.writes
        weights = () if self.rule.keeps_weight else (Row.WEIGHT, Row.MASTER)
        slots = [Row.STATE + k for k in range(self.rule.updated) if self.rule.slots[k].changes_often]
        return tuple(column for column in self.streams if column in weights or column in slots)

    @property
    def read(self) -> tuple[int, ...]:
        """And those that it loads from."""
        unread = {Row.GRAD, Row.WEIGHT} - set(self.rule.reads) | self.state_streams.keys() - self.state_reads
        if self.master == Master.OWNED or (self.rule.keeps_weight and self.master == Master.PLAIN):
            unread.add(Row.WEIGHT)
        return tuple(column for column in self.streams if column not in unread)

    @property
    def headers(self) -> tuple[int, ...]:
        """The address columns of the 8-bit slots' headers, which are int16."""
        return tuple(self.rule.header_column(k) for k, c in enumerate(self.codings) if stored_as(c) == Dtype.INT8)

    @property
    def width(self) -> int:
        """The columns that it needs in `Tables.rows` and `Tables.coefs`."""
        return max(self.rule.columns, Coef.RULE + self.rule.coefs)

    @property
    @functools.cache  # noqa: B019  (specs are few, and live for good)
    def bytes_moved(self) -> int:
        """For each element, without headers."""
        return sum(TORCH_DTYPES[self.streams[column]].itemsize for column in (*self.read, *self.written))


class ReduceSpec(NamedTuple):
    update: UpdateSpec
    level: int  # which of the rule's passes

    @property
    def reduction(self) -> ReducePass:
        return cast(ReducePass, self.update.rule.passes[self.level])

    @property
    def name(self) -> str:
        return f"{self.level}_{self.update.name}"

    @property
    def streams(self) -> dict[int, Dtype]:
        return self.update.streams_of(self.reduction.reads)

    @property
    def bytes_moved(self) -> int:
        return sum(TORCH_DTYPES[dtype].itemsize for dtype in self.streams.values())


class AxisSpec(NamedTuple):
    """One launch of an `AxisPass`; see `tables.Band`. Without a dimension to sum across, it gathers its lines."""

    update: UpdateSpec  # whose `emitted` is that pass
    down: int  # the dimension that it sums down
    across: int | None

    @property
    def sums(self) -> AxisPass:
        return cast(AxisPass, self.update.emitted)

    @property
    def variant(self) -> str:
        return f"down{-self.down}" + ("" if self.across is None else "_across")

    @property
    def streams(self) -> dict[int, Dtype]:
        return self.update.streams_of(self.sums.reads)

    @property
    def bytes_moved(self) -> int:
        return sum(TORCH_DTYPES[dtype].itemsize for dtype in self.streams.values())


class NormSpec(NamedTuple):
    grad: Dtype
    kind: Norm = Norm.SQUARES
    clamps: bool = False  # whether `GroupSetting.CLIP_VALUE` counts
    reference: int = ABSENT  # its `Dtype`, if units are measured against one

    @property
    def name(self) -> str:
        words = (self.kind.name * (self.kind != Norm.SQUARES), *(dtype.name for dtype in self.streams.values()))
        return "_".join(filter(None, (*words, "clamped" * self.clamps))).lower()

    @property
    def streams(self) -> dict[int, Dtype]:
        return {Row.GRAD: self.grad} | ({} if self.reference == ABSENT else {Row.REFERENCE: Dtype(self.reference)})

    @property
    def bytes_moved(self) -> int:
        return sum(TORCH_DTYPES[dtype].itemsize for dtype in self.streams.values())


PassSpec = NormSpec | ReduceSpec | UpdateSpec
