"""`primitives.each_block` as a loop over the blocks of a long tile.

A tile of many blocks does not fit in the registers. So each stage of its update is a short loop, and hands its results
to the next through the stack, which is in the L1 cache.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from mpt.kernels.cpu import lanes
from mpt.kernels.cpu.vectors import I64, Vector, VectorTile
from mpt.kernels.tables import BLOCK


class _OnStack(Vector):
    """A whole tile's values. The compiler drops this load of them all unless something uses it."""

    def __init__(self, builder: Any, slot: Any) -> None:
        super().__init__(builder, builder.load(slot, align=64))
        self.slot = slot


def _new_slot(builder: Any, element: Any, count: int) -> Any:
    with builder.goto_entry_block():
        slot = builder.alloca(ir.VectorType(element, count))
    slot.align = 64
    return slot


def _put_on_stack(x: Any) -> Any:
    if type(x) is not Vector or x.lanes == 1:
        return x
    x.builder.store(x.value, slot := _new_slot(x.builder, x.element, x.lanes), align=64)
    return _OnStack(x.builder, slot)


def _mapped(function: Callable[[Any], Any], values: Any) -> Any:
    """Through nested tuples."""

    def walk(x: Any) -> Any:
        return tuple(map(walk, x)) if type(x) is tuple else function(x)

    return walk(values)


def _fold_blocks(x: Vector, combine: Callable[[Vector, Vector], Vector]) -> Vector:
    """From shorts to one int32 for each block. Each round halves a block's lanes, and two vectors then share one."""
    vectors, half = [x.pick(range(first, first + BLOCK)) for first in range(0, x.lanes, BLOCK)], BLOCK
    while half := half // 2:
        firsts = [lane - half + BLOCK if lane & half else lane for lane in range(BLOCK)]
        pairs = zip(vectors[: (len(vectors) + 1) // 2], vectors[len(vectors) // 2 :], strict=True)
        vectors = [combine(a.pick(firsts, b), a.pick([lane + half for lane in firsts], b)) for a, b in pairs]
    return lanes.lengthened(vectors[0].pick(range(0, BLOCK, BLOCK * BLOCK // x.lanes)))


def each_block(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    tile = next(each for each in arguments if isinstance(each, VectorTile))
    builder, count = tile.at.builder, tile.lanes // BLOCK
    if count == 1:
        return function(*arguments)

    def share(slot: Any) -> Any:
        """A pointer to the current block's part."""
        whole = slot.allocated_type
        return builder.gep(builder.bitcast(slot, ir.VectorType(whole.element, whole.count // count).as_pointer()), [k])

    def of_block(x: Any) -> Any:
        if isinstance(x, VectorTile):
            return x._replace(at=x.at + Vector(builder, k) * BLOCK, lanes=BLOCK)
        return Vector(builder, builder.load(share(x.slot), align=1)) if isinstance(x, _OnStack) else x

    def kept(result: Vector) -> Any:
        slot = _new_slot(builder, result.element, result.lanes * count)
        builder.store(result.value, share(slot), align=1)
        return slot

    arguments = _mapped(_put_on_stack, arguments)
    with cgutils.for_range(builder, I64(count)) as loop:
        k = loop.index
        slots = _mapped(kept, function(*_mapped(of_block, arguments)))
    return _mapped(lambda slot: _OnStack(builder, slot), slots)


PRIMITIVES = {
    "each_block": each_block,
    "block_max": lambda x: _fold_blocks(x, lanes.larger),
    "block_min": lambda x: _fold_blocks(x, lambda a, b: a.call("umin", b)) & 0x7FFF0000,
}
