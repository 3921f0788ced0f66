"""An audit as tables, and as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from mpt.audit.readings import AccessReading, BlockPath, ScriptKernel, TargetReading
from mpt.reporting.tables import aligned

FORMAT = "mpt-audit"
# Goes up when a field is removed or changes its meaning. Readers ignore fields that they do not know.
VERSION = 1

LEGEND = """\
spill, shared: bytes. Then two paths through a full block: all aligned, and with a misaligned gradient.
fp32, 16-bit, grad: bits in the narrowest access. instr: instructions an element.
late: loads issued after the block's arithmetic has begun."""

SCRIPT_LEGEND = """\
regs, spill: registers and spilled bytes for each thread. shared: bytes for each program. instr: instructions.
Under a kernel, its accesses to global memory: instructions x bits for each thread. 128 bits is fully vectorised."""


def _table(rows: Sequence[Sequence[object]]) -> str:
    """A column of names, then numbers."""
    return aligned([["-" if cell is None else str(cell) for cell in row] for row in rows], left=(0,))


def _cells(path: BlockPath | None) -> list[object]:
    if path is None:
        return [None] * 5
    instructions = f"{path.instructions_per_element:.1f}"
    return [path.misaligned_bits, path.fp32_bits, path.half_bits, instructions, path.late_loads]


def kernels(target: str, reading: TargetReading) -> str:
    path = ["fp32", "16-bit", "instr", "late"]
    rows: list[Sequence[object]] = [[target, "warps", "regs", "spill", "shared", "|", *path, "|", "grad", *path]]
    for name, kernel in reading.kernels.items():
        aligned, misaligned = (_cells((kernel.paths or {}).get(kind)) for kind in ("aligned", "misaligned"))
        resources = [kernel.warps, kernel.registers, kernel.spill_bytes, kernel.shared_bytes]
        rows.append([name, *resources, "|", *aligned[1:], "|", *misaligned])
    return _table(rows)


def script_kernels(target: str, reading: TargetReading[ScriptKernel]) -> str:
    """A row for each kernel, with its accesses under it."""
    rows = [[target, "warps", "regs", "spill", "shared", "instr", "occupancy", "limited by"]]
    for name, kernel in reading.kernels.items():
        numbers = (kernel.warps, kernel.registers, kernel.spill_bytes, kernel.shared_bytes, kernel.instructions)
        occupancy = f"{kernel.occupancy:.0%}" if kernel.occupancy else "cannot run"
        rows.append([name, *map(str, numbers), occupancy, kernel.limited_by])
    header, *lines = aligned(rows, left=(0, 7)).splitlines()
    blocks = (
        f"{line}\n{_accesses(kernel)}".rstrip() for line, kernel in zip(lines, reading.kernels.values(), strict=True)
    )
    return "\n".join([header, *blocks])


def _accesses(kernel: ScriptKernel) -> str:
    rows = [
        ["  ", f"{each.file}:{each.line}", each.kind, _width(each), _cut(each.statement)] for each in kernel.accesses
    ]
    return aligned(rows, left=(1, 2, 4))


def _width(access: AccessReading) -> str:
    return f"{access.count} x {access.bits or 'tile':>3}"


def _cut(statement: str, width: int = 80) -> str:
    return statement if len(statement) <= width else f"{statement[: width - 3]}..."


def launches(readings: Mapping[str, TargetReading]) -> str:
    scenarios = next(iter(readings.values())).launches
    rows = [[name, *(len(reading.launches[name]) for reading in readings.values())] for name in scenarios]
    return _table([["launches a step", *readings], *rows])


def to_json(versions: Mapping[str, str], readings: Mapping[str, TargetReading], broken: Sequence[str]) -> str:
    """The JSON has no time, path or host name: the same source and compilers give the same bytes."""
    targets = {target: asdict(reading) for target, reading in readings.items()}
    for target in targets.values():
        for kernel in target["kernels"].values():
            del kernel["limits"], kernel["contractions"]
    document = {"format": FORMAT, "version": VERSION, "versions": versions, "targets": targets, "broken": broken}
    return json.dumps(document, indent=1) + "\n"
