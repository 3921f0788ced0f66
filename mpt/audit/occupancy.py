"""How many of a kernel's warps a multiprocessor (on AMD, a compute unit) can hold at once."""

from typing import NamedTuple

from mpt.audit.readings import KernelReading


class Multiprocessor(NamedTuple):
    warps: int
    programs: int
    warps_in_program: int
    shared_bytes: int
    shared_unit: int  # shared memory is handed out in multiples of this
    shared_reserved: int  # the driver adds this to each program's


MULTIPROCESSORS = {
    "sm_80": Multiprocessor(64, 32, 32, 164 * 1024, 128, 1024),
    "sm_90": Multiprocessor(64, 32, 32, 228 * 1024, 128, 1024),
    "sm_100": Multiprocessor(64, 32, 32, 228 * 1024, 128, 1024),
    "sm_120": Multiprocessor(48, 24, 32, 100 * 1024, 128, 1024),
    "gfx942": Multiprocessor(32, 32, 16, 64 * 1024, 512, 0),
}
# On all of these, each of four schedulers has 512 registers for each lane, and hands them to its warps in eights.
_SCHEDULERS, _REGISTERS, _REGISTER_UNIT = 4, 512, 8
_TENSOR_MEMORY_COLUMNS = 512  # sm_100 only


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def occupancy(target: str, kernel: KernelReading, tensor_memory_columns: int = 0) -> tuple[float, str]:
    """The resident share of the most warps, and the resource that allows no more."""
    unit = MULTIPROCESSORS[target]
    warps_by_registers = _SCHEDULERS * (_REGISTERS // _round_up(max(kernel.registers, 1), _REGISTER_UNIT))
    programs = {
        "warps": unit.warps // kernel.warps if kernel.warps <= unit.warps_in_program else 0,
        "programs": unit.programs,
        "registers": warps_by_registers // kernel.warps,
    }
    if shared := _round_up(kernel.shared_bytes + unit.shared_reserved, unit.shared_unit):
        programs["shared memory"] = unit.shared_bytes // shared
    if tensor_memory_columns:
        programs["tensor memory"] = _TENSOR_MEMORY_COLUMNS // tensor_memory_columns
    scarcest = min(programs, key=programs.__getitem__)
    return programs[scarcest] * kernel.warps / unit.warps, scarcest
