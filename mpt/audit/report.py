"""An audit as tables, and as JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from mpt.audit.readings import AccessReading, BlockPath, ScriptReading, TargetReading
from mpt.reporting.tables import aligned

FORMAT = "mpt-audit"
# Goes up when a field is removed or changes its meaning. Readers ignore fields that they do not know.
VERSION = 1

LEGEND = """\
spill, shared: bytes. Then two paths through a full block: all aligned, and with a misaligned gradient.
fp32, 16-bit, grad: bits in the narrowest access. instr: instructions an element.
late: loads issued after the block's arithmetic has begun."""

SCRIPT_LEGEND = """\
bytes: of the tensors that kernels and operators are given. atomics: statements x programs. waits: of the host.
regs, spill: registers and spilled bytes for each thread. shared: bytes for each program. instr: instructions.
Under a kernel, its accesses to global memory: instructions x bits for each thread. 128 bits is fully vectorised.
An access is not listed again under a later variant that has it at the same width.
No kernel was executed, so a comparison that has passed proves nothing."""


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


def script_kernels(target: str, reading: ScriptReading) -> str:
    """A row for each kernel. Under it are its accesses, except those that its function has shown at that width."""
    rows = [[target, "warps", "regs", "spill", "shared", "instr", "occupancy", "limited by"]]
    for name, kernel in reading.kernels.items():
        numbers = (kernel.warps, kernel.registers, kernel.spill_bytes, kernel.shared_bytes, kernel.instructions)
        occupancy = f"{kernel.occupancy:.0%}" if kernel.occupancy else "cannot run"
        rows.append([name, *map(str, numbers), occupancy, kernel.limited_by])
    header, *lines = aligned(rows, left=(0, 7)).splitlines()
    blocks, shown = [header], set[tuple[str, AccessReading]]()
    for line, kernel in zip(lines, reading.kernels.values(), strict=True):
        accesses = {(kernel.function, replace(each, count=0)): each for each in kernel.accesses}
        blocks.append(f"{line}\n{_accesses([each for key, each in accesses.items() if key not in shown])}".rstrip())
        shown.update(accesses)
    return "\n".join(blocks)


def _accesses(accesses: Sequence[AccessReading]) -> str:
    rows = [["  ", f"{each.file}:{each.line}", each.kind, _width(each), cut(each.statement)] for each in accesses]
    return aligned(rows, left=(1, 2, 4))


def work(target: str, reading: ScriptReading) -> str:
    """A row for the script, or for each test. If there is only one, its kernels and operators are under it."""
    rows = [[target, "launches", "bytes", "atomics", "waits", "grid"]]
    for test, each in reading.work.items():
        parts = each.kernels | {f"torch.{name}": launches for name, launches in each.operators.items()}
        count, size = sum(part.count for part in parts.values()), sum(part.bytes for part in parts.values())
        waits = sum(wait.count for wait in each.waits)
        rows.append([test, *(f"{number:,}" for number in (count, size, each.atomics.calls, waits)), ""])
        for name, part in parts.items() if len(reading.work) == 1 else ():
            grids = ", ".join(
                " x ".join(map(str, grid)).removesuffix(" x 1").removesuffix(" x 1") for grid in part.grids
            )
            rows.append([f"  {name}", f"{part.count:,}", f"{part.bytes:,}", "", "", cut(grids, 40)])
    return aligned(rows, left=(0, 5))


def _width(access: AccessReading) -> str:
    return f"{access.count} x {access.bits or 'tile':>3}"


def cut(statement: str, width: int = 80) -> str:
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
