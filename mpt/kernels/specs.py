"""What a kernel is specialised for. Equal specs share one compilation."""

import functools
from collections.abc import Callable, Collection, Hashable
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, cast

import torch

from mpt.kernels.slots import Coding, Slot
from mpt.kernels.tables import ABSENT, Coef, Row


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


class ReducePass(NamedTuple):
    """Takes sums over each parameter, and leaves them for the rule's `prepare`."""

    operands: Callable[..., Any]  # (w, g, state, coefs) to one value for each sum
    reads: tuple[int, ...]  # the address columns that they depend on
    first: int  # the first one's column in `Tables.reduced`
    squared: tuple[bool, ...]  # for each sum, whether it is of the squares


class MatrixPass(NamedTuple):
    """Writes a value to bf16 scratch, where torch applies a function to it. Later passes read the result there."""

    operands: Callable[..., Any]  # as above, to that one value
    reads: tuple[int, ...]
    function: MatrixFunction
    scratch: int  # its address column


class Rule(NamedTuple):
    """An update rule as shared code; see `compiler`."""

    name: str  # for profilers and reports
    digest: str  # of what it computes, for caches
    apply: Callable[..., Any]  # (w, g, state, coefs) to (w, *state), in fp32
    prepare: Callable[..., Any]  # (hypers, step, facts, sums) to coefs, in float64
    hypers: int
    coefs: int
    slots: tuple[Slot, ...]
    passes: tuple[ReducePass | MatrixPass, ...]  # before the update; each may depend on those before it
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
    def sums(self) -> int:
        return sum(len(each.squared) for each in self.passes if isinstance(each, ReducePass))

    def codings(self, state_dtype: torch.dtype) -> list[int]:
        return [slot.coding(state_dtype) for slot in self.slots]

    def header_column(self, slot: int) -> int:
        return Row.STATE + len(self.slots) + len(self.matrix_passes) + slot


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
    emits: int = ABSENT  # if it is not the update but a matrix pass: which of the rule's passes

    def for_pass(self, index: int) -> "ReduceSpec | UpdateSpec":
        if isinstance(found := self.rule.passes[index], ReducePass):
            return ReduceSpec(self, index)
        spec = self._replace(emits=index)
        # One that leaves the weight alone serves all of its formats.
        return spec if Row.WEIGHT in found.reads else spec._replace(weight=self.grad, master=Master.PLAIN)

    @property
    def emitted(self) -> MatrixPass | None:
        return None if self.emits == ABSENT else cast(MatrixPass, self.rule.passes[self.emits])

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
        """What the rule's functions get as `state`: its slots, then the scratch of its matrix passes."""
        slots = dict(enumerate(map(stored_as, self.codings), Row.STATE))
        return slots | {each.scratch: Dtype.BF16 for each in self.rule.matrix_passes}

    def streams_of(self, columns: Collection[int] | None = None) -> dict[int, Dtype]:
        """The element type behind these address columns, or all, and behind those that it takes to decode them."""
        streams: dict[int, Dtype] = {Row.GRAD: self.grad, Row.WEIGHT: self.weight}
        if self.master not in (Master.PLAIN, Master.NONE):
            streams[Row.MASTER] = Dtype.INT16 if self.master == Master.SPLIT else Dtype.FP32
        streams |= self.state_streams
        wanted = set(streams if columns is None else columns)
        wanted |= {
            Row.STATE + c for column, c in enumerate(self.codings, Row.STATE) if column in wanted and c < Coding.FP32
        }
        return {column: dtype for column, dtype in streams.items() if column in wanted}

    @property
    def streams(self) -> dict[int, Dtype]:
        """Those that the kernel walks."""
        return self.streams_of(self.emitted and (Row.GRAD, *self.emitted.reads, self.emitted.scratch))

    @property
    def written(self) -> tuple[int, ...]:
        """Those of the `streams` that it stores to, as a rule."""
        if self.emitted:
            return (self.emitted.scratch,)
        weights = () if self.rule.keeps_weight else (Row.WEIGHT, Row.MASTER)
        slots = range(Row.STATE, Row.STATE + len(self.rule.slots))
        return tuple(column for column in self.streams if column in weights or column in slots)

    @property
    def read(self) -> tuple[int, ...]:
        """And those that it loads from."""
        unread = {Row.GRAD, Row.WEIGHT} - set(self.rule.reads) | set(
            self.written if self.emitted or self.rule.keeps_weight else ()
        )
        if self.master == Master.OWNED or (self.rule.keeps_weight and self.master == Master.PLAIN):
            unread.add(Row.WEIGHT)
        return tuple(column for column in self.streams if column not in unread)

    @property
    def headers(self) -> tuple[int, ...]:
        """The address columns of the 8-bit slots' headers, which are int16."""
        return tuple(self.rule.header_column(k) for k, c in enumerate(self.codings) if stored_as(c) == Dtype.INT8)

    @property
    def row_columns(self) -> int:
        return max(self.headers, default=self.rule.header_column(0) - 1) + 1

    @property
    def width(self) -> int:
        """The columns that it needs in `Tables.rows` and `Tables.coefs`."""
        return max(self.row_columns, Coef.RULE + self.rule.coefs)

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
