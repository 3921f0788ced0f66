"""What an audit finds. The field names are those of the JSON file."""

from collections.abc import Mapping
from dataclasses import dataclass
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


@dataclass(frozen=True, kw_only=True)
class ScriptKernel(KernelReading):
    """One compilation of a kernel that a user's script launches."""

    function: str
    variant: dict[str, str]  # what it was compiled for: the arguments' types and values, and the launch options
    occupancy: float  # the share of a multiprocessor's warps that can be resident; 0 if the kernel does not fit
    limited_by: str
    instructions: int
    accesses: list[AccessReading]


KernelT = TypeVar("KernelT", bound=KernelReading, covariant=True)


@dataclass(frozen=True)
class TargetReading(Generic[KernelT]):
    assembler: str
    kernels: Mapping[str, KernelT]
    launches: dict[str, list[str]]  # each scenario's kernels, in order; a script has no scenarios
