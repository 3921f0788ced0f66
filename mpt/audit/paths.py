"""Finds the full-block paths in a pass's machine code, and measures them.

The compiler's line table says which accesses come from the loads and stores in `whole`, however wide
they turned out. Those that always run together are one block.
"""

from collections.abc import Sequence
from pathlib import PurePath

from mpt.audit.flow import Flow
from mpt.audit.machine import Instruction, Listing
from mpt.audit.readings import BlockPath
from mpt.kernels.gpu import whole
from mpt.kernels.gpu.passes import Pass
from mpt.kernels.layout import GRAD, SIZES, WEIGHT

_WHOLE = PurePath(whole.__file__).name


def _is_whole(each: Instruction) -> bool:
    return bool(each.load_bits or each.store_bits) and each.file == _WHOLE


def _is_misaligned(each: Instruction) -> bool:
    return whole.load_anywhere.__code__.co_firstlineno <= each.line < whole.load_rows_aligned.__code__.co_firstlineno


def _unmasked(each: Instruction) -> Instruction:
    """ptxas may apply a load's mask by jumping over the load. In a full block that jump is not taken."""
    masks = each.file == _WHOLE and each.line < whole.load_aligned.__code__.co_firstlineno
    return each._replace(jump=None) if masks and each.falls_through else each


def read(code: Listing, job: Pass) -> dict[str, BlockPath]:
    """The "aligned" and the "misaligned" path."""
    flow = Flow(code._replace(instructions=[_unmasked(each) for each in code.instructions]))
    found: list[list[int]] = []
    for at, each in enumerate(code.instructions):
        if _is_whole(each):
            if not found or not flow.together(found[-1][-1], at):
                found.append([])
            found[-1].append(at)
    blocks: dict[str, list[BlockPath]] = {}
    for stops in sorted(found, key=len):
        accesses = [code.instructions[at] for at in stops]
        trip = [code.instructions[at] for at in flow.round_trip(stops + _first_square(code, stops, job))]
        kind = "misaligned" if any(map(_is_misaligned, accesses)) else "aligned"
        blocks.setdefault(kind, []).append(_measure(accesses, trip, job))
    if found and not any(code.instructions[at].load_bits for stops in found for at in stops):
        blocks["misaligned"] = blocks["aligned"]  # it only writes, so the gradient's address does not matter
    return {kind: _join(blocks[kind], job.kernel.name) for kind in sorted(blocks)}


def _first_square(code: Listing, stops: Sequence[int], job: Pass) -> list[int]:
    """Clamped squares are behind a branch that is never skipped. One of them keeps the route from skipping it."""
    name = job.kernel.name
    if not name.endswith("clamped") or name.startswith(("measure_units", "update")):
        return []
    return [at for at in range(stops[-1], len(code.instructions)) if code.instructions[at].multiplies][:1]


def _join(blocks: Sequence[BlockPath], name: str) -> BlockPath:
    """An update's blocks are copies left by unrolling, and the longest is the main one.

    The unit kernel's are tile shapes, of which a chunk takes one. Any other's are looks, and a chunk may take all.
    """
    if name.startswith("update"):
        return blocks[-1]
    instructions = [block.instructions_per_element for block in blocks]
    return BlockPath(
        fp32_bits=min((block.fp32_bits for block in blocks if block.fp32_bits), default=None),
        half_bits=min((block.half_bits for block in blocks if block.half_bits), default=None),
        misaligned_bits=min((block.misaligned_bits for block in blocks if block.misaligned_bits), default=None),
        instructions_per_element=max(instructions) if name.startswith("measure_units") else round(sum(instructions), 2),
        late_loads=max(block.late_loads for block in blocks),
    )


def _measure(accesses: Sequence[Instruction], trip: Sequence[Instruction], job: Pass) -> BlockPath:
    loose = [each.load_bits for each in accesses if _is_misaligned(each)]
    loads = [each.load_bits for each in accesses if each.load_bits and not _is_misaligned(each)]
    stores = [each.store_bits for each in accesses if each.store_bits]
    every = [8 * SIZES[dtype] for _, dtype in job.reads]
    state = [8 * SIZES[dtype] for column, dtype in job.reads if column != GRAD]
    # Stores count the elements where there are any, since the compiler drops a load that a rule does not use.
    elements = sum(stores) // sum(state) if stores else sum(loads + loose) // sum(every)
    left_out = {GRAD} if loose else set()
    if sum(loads + loose) < elements * sum(every):
        left_out.add(WEIGHT)
    loaded = [8 * SIZES[dtype] for column, dtype in job.reads if column not in left_out]
    fp32_loads, half_loads = _by_type(loads, elements * loaded.count(32))
    fp32_stores, half_stores = _by_type(stores, elements * state.count(32))
    return BlockPath(
        fp32_bits=min(fp32_loads + fp32_stores, default=None),
        half_bits=min(half_loads + half_stores, default=None),
        misaligned_bits=min(loose, default=None),
        instructions_per_element=round(len(trip) / elements, 2),
        late_loads=_late_loads(trip),
    )


def _by_type(widths: Sequence[int], fp32_elements: int) -> tuple[list[int], list[int]]:
    """Splits accesses into fp32 and 16-bit ones. Machine code has no types, so the widest are taken for fp32."""
    fp32: list[int] = []
    rest = sorted(widths)
    while rest and sum(fp32) < 32 * fp32_elements:
        fp32.append(rest.pop())
    return fp32, rest


def _late_loads(trip: Sequence[Instruction]) -> int:
    """A thread stalls at its first use of a loaded value, so the loads behind that use wait a second time."""
    pending: set[int] = set()
    stalled, late = False, 0
    for each in trip:
        if not _is_whole(each):
            stalled = stalled or bool(each.registers & pending)
        elif each.load_bits:
            pending |= each.loaded
            late += stalled
        else:  # a store ends the block; in an unrolled loop, another follows
            pending, stalled = set(), False
    return late
