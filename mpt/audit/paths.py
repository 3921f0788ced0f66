"""Finds the full-block paths in a pass's machine code, and measures them.

The compiler's line table says which accesses come from the functions in `FULL_ACCESSES`, however wide they turned
out. Those that always run together are one block.
"""

import functools
import inspect
import os
from collections.abc import Sequence

from mpt.audit.flow import Flow
from mpt.audit.machine import Instruction, Listing
from mpt.audit.readings import BlockPath
from mpt.kernels.gpu.passes import Pass
from mpt.kernels.gpu.unmasked import FULL_ACCESSES
from mpt.kernels.specs import TORCH_DTYPES
from mpt.kernels.tables import Row
from mpt.kernels.traits import Blocks, FullAccess


@functools.cache
def _declared_lines() -> dict[tuple[str, int], FullAccess]:
    """The accesses by file and line. The folder is left out, since a cached binary may come from another checkout."""
    lines: dict[tuple[str, int], FullAccess] = {}
    for function, access in FULL_ACCESSES.items():
        source, first = inspect.getsourcelines(function)
        file, last = os.path.basename(inspect.getfile(function)), first + len(source) - 1
        lines[file, last] = access
    return lines


def _declared(each: Instruction) -> FullAccess | None:
    return _declared_lines().get((os.path.basename(each.file), each.line))


def _is_full(each: Instruction) -> bool:
    return bool(each.load_bits or each.store_bits) and _declared(each) is not None


def _is_misaligned(each: Instruction) -> bool:
    return (access := _declared(each)) is not None and access.misaligned


def _unmasked(each: Instruction) -> Instruction:
    """ptxas may apply a load's mask by jumping over the load. In a full block that jump is not taken."""
    access = _declared(each)
    return each._replace(jump=None) if access is not None and access.masked and each.falls_through else each


def read(code: Listing, job: Pass) -> dict[str, BlockPath]:
    """The "aligned" and the "misaligned" path."""
    flow = Flow(code._replace(instructions=[_unmasked(each) for each in code.instructions]))
    found: list[list[int]] = []
    for at, each in enumerate(code.instructions):
        if _is_full(each):
            if not found or not flow.together(found[-1][-1], at):
                found.append([])
            found[-1].append(at)
    blocks: dict[str, list[BlockPath]] = {}
    for stops in sorted(found, key=len):
        accesses = [code.instructions[at] for at in stops]
        trip = [code.instructions[at] for at in flow.round_trip(stops + _first_product(code, stops, job))]
        kind = "misaligned" if any(map(_is_misaligned, accesses)) else "aligned"
        blocks.setdefault(kind, []).append(_measure(accesses, trip, job))
    loads = any(code.instructions[at].load_bits for stops in found for at in stops)
    if found and not (loads and Row.GRAD in dict(job.streams)):
        blocks["misaligned"] = blocks["aligned"]  # it reads no gradient, so that one's address does not matter
    return {kind: _join(blocks[kind], job.traits.blocks) for kind in sorted(blocks)}


def _first_product(code: Listing, stops: Sequence[int], job: Pass) -> list[int]:
    """The first multiply after the loads. A route must visit it, or it would skip the guarded arithmetic."""
    if not job.traits.guarded_arithmetic:
        return []
    return [at for at in range(stops[-1], len(code.instructions)) if code.instructions[at].multiplies][:1]


def _join(blocks: Sequence[BlockPath], relation: Blocks) -> BlockPath:
    """One reading from those of the blocks, which are sorted by their number of accesses."""
    if relation == Blocks.UNROLLED:
        return blocks[-1]
    instructions = [block.instructions_per_element for block in blocks]
    return BlockPath(
        fp32_bits=min((block.fp32_bits for block in blocks if block.fp32_bits), default=None),
        half_bits=min((block.half_bits for block in blocks if block.half_bits), default=None),
        misaligned_bits=min((block.misaligned_bits for block in blocks if block.misaligned_bits), default=None),
        instructions_per_element=max(instructions) if relation == Blocks.ALTERNATIVE else round(sum(instructions), 2),
        late_loads=max(block.late_loads for block in blocks),
        byte_bits=min((block.byte_bits for block in blocks if block.byte_bits), default=None),
    )


def _measure(accesses: Sequence[Instruction], trip: Sequence[Instruction], job: Pass) -> BlockPath:
    loose = [each.load_bits for each in accesses if _is_misaligned(each)]
    loads = [each.load_bits for each in accesses if each.load_bits and not _is_misaligned(each)]
    stores = [each.store_bits for each in accesses if each.store_bits]
    bits = {column: 8 * TORCH_DTYPES[dtype].itemsize for column, dtype in job.streams}
    stored = [bits[column] for column in job.written]
    read = {column: bits[column] for column in (job.read if job.written else bits)}
    # Stores count the elements where there are any, since the compiler drops a load that a rule does not use.
    elements = sum(stores) // sum(stored) if stores else sum(loads + loose) // sum(read.values())
    left_out = {Row.GRAD} if loose else set()
    if sum(loads + loose) < elements * sum(read.values()):
        left_out.add(Row.WEIGHT)
    loaded = [size for column, size in read.items() if column not in left_out]
    fp32_loads, half_loads, byte_loads = _by_type(loads, elements, loaded)
    fp32_stores, half_stores, byte_stores = _by_type(stores, elements, stored)
    return BlockPath(
        fp32_bits=min(fp32_loads + fp32_stores, default=None),
        half_bits=min(half_loads + half_stores, default=None),
        misaligned_bits=min(loose, default=None),
        instructions_per_element=round(len(trip) / elements, 2),
        late_loads=_late_loads(trip),
        byte_bits=min(byte_loads + byte_stores, default=None),
    )


def _by_type(widths: Sequence[int], elements: int, streams: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Splits accesses into fp32, 16-bit and 8-bit ones, given the bits in an element of each stream.

    Machine code has no types, so the widest are taken for fp32 and the narrowest for 8-bit.
    """
    fp32: list[int] = []
    byte: list[int] = []
    rest = sorted(widths)
    while rest and sum(fp32) < 32 * elements * streams.count(32):
        fp32.append(rest.pop())
    while rest and sum(byte) < 8 * elements * streams.count(8):
        byte.append(rest.pop(0))
    return fp32, rest, byte


def _late_loads(trip: Sequence[Instruction]) -> int:
    """A thread stalls at its first use of a loaded value, so the loads behind that use wait a second time."""
    pending: set[int] = set()
    stalled, late = False, 0
    for each in trip:
        if not _is_full(each):
            stalled = stalled or bool(each.registers & pending)
        elif each.load_bits:
            pending |= each.loaded
            late += stalled
        else:  # a store ends the block; in an unrolled loop, another follows
            pending, stalled = set(), False
    return late
