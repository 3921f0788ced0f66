"""What an audit finds. The field names are those of the JSON file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from mpt.kernels.traits import Limits

NO_LIMITS = Limits()


@dataclass(frozen=True)
class BlockPath:
    """One thread's way through a full block. A width is that of the narrowest access; `None` if there is none."""

    fp32_bits: int | None
    half_bits: int | None
    misaligned_bits: int | None  # the loads of a misaligned gradient, which the two above leave out
    instructions_per_element: float
    late_loads: int  # issued after the first use of a loaded value
    byte_bits: int | None = None  # of 8-bit moments, without their headers


@dataclass(frozen=True)
class KernelReading:
    warps: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    paths: dict[str, BlockPath] | None  # `None` for a kernel that is no pass over memory
    streams: int = 1  # the tensors that a pass walks side by side
    limits: Limits = NO_LIMITS  # what the kernel declares; no reading, so not in the file
    contractions: int = 0  # fused multiply-adds outside division and square root; in the file only as a broken limit


@dataclass(frozen=True)
class AccessReading:
    """The instructions of one kind and width with which one line of source reaches global memory."""

    file: str  # without the folder
    line: int
    kind: str  # as in `Instruction.access`
    bits: int | None  # for each thread; `None` for a bulk copy
    count: int
    statement: str  # without comments and layout; the gate knows the access by it, wherever the line moves


@dataclass(frozen=True)
class Atomics:
    """A statement counts once for each program, even in a loop, since trip counts are not known."""

    calls: int = 0
    elements: int = 0
    in_loops: int = 0  # those of the calls that stand in a loop


@dataclass(frozen=True, kw_only=True)
class ScriptKernel(KernelReading):
    """One compilation of a kernel that a user's script launches."""

    function: str
    variant: dict[str, str]  # what it was compiled for: the arguments' types and values, and the launch options
    occupancy: float  # the share of a multiprocessor's warps that can be resident; 0 if the kernel does not fit
    limited_by: str
    instructions: int
    accesses: list[AccessReading]
    atomics: Atomics  # of one program
    # These two say how it was used, and are filled in as the script runs.
    tuned: list[str] = field(default_factory=list, compare=False)  # the facts in `variant` that an autotuner varies
    launches: dict[str, int] = field(default_factory=dict, compare=False)  # by test; each configuration counts


@dataclass(frozen=True)
class Place:
    """A line of the audited code."""

    file: str  # without the folder
    line: int
    statement: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Event:
    """Something that has happened at a place, `count` times."""

    what: str
    place: Place
    count: int = 1


@dataclass
class Launches:
    """The launches of one kernel, or of one of torch's operators."""

    count: int = 0
    bytes: int = 0  # of the tensors that they were given, or made
    grids: list[tuple[int, ...]] = field(default_factory=list)  # distinct; an autotuner gives its first configuration's


@dataclass(frozen=True)
class Work:
    """What a script, or one test, asks of the GPU."""

    kernels: dict[str, Launches]  # by function
    operators: dict[str, Launches]
    atomics: Atomics
    waits: list[Event]
    blind_spots: list[Event]  # where the audit may have missed work, or taken another branch than a GPU
    stop: Event | None  # why it did not run to its end


KernelT = TypeVar("KernelT", bound=KernelReading, covariant=True)


@dataclass(frozen=True)
class TargetReading(Generic[KernelT]):
    assembler: str
    kernels: Mapping[str, KernelT]
    launches: dict[str, list[str]]  # each scenario's kernels, in order; a script has no scenarios


@dataclass(frozen=True)
class ScriptReading(TargetReading[ScriptKernel]):
    work: dict[str, Work]  # by test; all else is under "script"
