"""Finds the full-block paths in a pass's machine code, and measures them.

The compiler's line table says which accesses come from the unmasked loads and stores in `whole`, however wide
they turned out. Those that always run together are one block.
"""

from collections.abc import Sequence
from pathlib import PurePath

from mpt.audit.flow import Flow
from mpt.audit.machine import Instruction, Listing
from mpt.audit.readings import BlockPath
from mpt.kernels.gpu import whole
from mpt.kernels.gpu.passes import Pass
from mpt.kernels.layout import GRAD, SIZES


def _is_whole(each: Instruction) -> bool:
    return bool(each.load_bits or each.store_bits) and each.file == PurePath(whole.__file__).name


def _is_misaligned(each: Instruction) -> bool:
    return whole.load_anywhere.__code__.co_firstlineno <= each.line < whole.load_aligned.__code__.co_firstlineno


def read(code: Listing, job: Pass) -> dict[str, BlockPath]:
    """The "aligned" and the "misaligned" path. Of the copies that unrolling leaves, the longest is the main one."""
    flow = Flow(code)
    found: list[list[int]] = []
    for at, each in enumerate(code.instructions):
        if _is_whole(each):
            if not found or not flow.together(found[-1][-1], at):
                found.append([])
            found[-1].append(at)
    paths = {}
    for stops in sorted(found, key=len):
        misaligned = any(_is_misaligned(code.instructions[at]) for at in stops)
        trip = [code.instructions[at] for at in flow.round_trip(stops)]
        paths["misaligned" if misaligned else "aligned"] = _measure([code.instructions[at] for at in stops], trip, job)
    return dict(sorted(paths.items()))


def _measure(accesses: Sequence[Instruction], trip: Sequence[Instruction], job: Pass) -> BlockPath:
    loose = [each.load_bits for each in accesses if _is_misaligned(each)]
    loads = [each.load_bits for each in accesses if each.load_bits and not _is_misaligned(each)]
    stores = [each.store_bits for each in accesses if each.store_bits]
    every = [8 * SIZES[dtype] for _, dtype in job.reads]
    state = [8 * SIZES[dtype] for column, dtype in job.reads if column != GRAD]
    # Stores count the elements where there are any, since the compiler drops a load that a rule does not use.
    elements = sum(stores) // sum(state) if stores else sum(loads + loose) // sum(every)
    fp32_loads, half_loads = _by_type(loads, elements * (state if loose else every).count(32))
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
