"""The updating pass on the CPU."""

import functools
from collections.abc import Iterable

from mpt.kernels.cpu import threads, vectors
from mpt.kernels.cpu.jit import Pointer, claim, compile_kernel, extent, floats, int32s, int64s
from mpt.kernels.cpu.vectors import F32, I32, I64, Tile, Vector
from mpt.kernels.layout import (
    ACTIVE,
    CHUNK,
    COEFS,
    COLUMNS,
    COUNT,
    GRAD,
    NOISE,
    NONFINITE,
    WEIGHT,
    Gauge,
    Span,
    Table,
    Variant,
)
from mpt.kernels.noise import chunk_keys
from mpt.kernels.primitives import PER_VARIANT, as_bits, where
from mpt.kernels.tile import constants, update_tile

update_chunk = REPORTS = READS = BYPASSES = MOMENTS = PER_VARIANT

_LANES = 32  # one cache line of each 16-bit stream
_AHEAD = 512  # elements; without software prefetch this pass takes 1.3 times as long on Zen 5
_BEYOND_CACHE = 32 << 20  # bytes


def update_range(at: Vector, coefs_at: Vector, factors: Vector, status: Vector, start: Vector, stop: Vector) -> None:
    row, coefs = vectors.read_tuple(at, I64, COLUMNS), vectors.read_tuple(coefs_at, F32, COEFS)
    chunk = start >> (CHUNK.bit_length() - 1)
    keys = chunk_keys(row[NOISE].cast("trunc", I32), as_bits(coefs[COUNT]), chunk.cast("trunc", I32))
    ahead = _AHEAD if MOMENTS else 4 * _AHEAD  # few streams must each look further, to have as much in flight

    def sweep(start: Vector, stop: Vector, bypasses: bool) -> None:
        # A prefetch is never dropped as a load is, so only what is really read gets one.
        for tile in vectors.tiles(start, stop, _LANES, ahead if WEIGHT in READS else 0, bypasses):
            grad_tile = tile._replace(ahead=ahead if GRAD in READS and tile.lanes > 1 else 0)
            written = update_tile(row, coefs, factors, keys, tile, grad_tile)
            if REPORTS:
                with vectors.only_if(written - written != 0.0):
                    flag = Tile(vectors.constant(status, I64, NONFINITE), 1)
                    vectors.write(status, flag, vectors.constant(status, I64, 1))

    if BYPASSES:
        # Such stores need a fence before another thread reads them: the atomic add in `claim` is one.
        middle = where((row[WEIGHT] & 63) == 0, stop, start)
        sweep(start, middle, bypasses=True)
        start = middle
    sweep(start, stop, bypasses=False)


def _update(shared: Pointer) -> None:
    rows, owners, all_coefs, status = shared[3], int32s(shared[4]), shared[5], shared[6]
    first, end = claim(shared)
    while first < end:
        for chunk in range(first, end):
            row, coefs = rows + 8 * COLUMNS * owners[chunk], all_coefs + 4 * COEFS * owners[chunk]
            if floats(coefs)[ACTIVE] != 0:
                start, stop = extent(int64s(row), chunk)
                update_chunk((row, coefs, shared[7], status, start, stop))
        first, end = claim(shared)


@functools.cache
def _kernel(variant: Variant, bypasses: bool) -> threads.Kernel:
    body = vectors.traced(update_range, **constants(variant), READS=variant.rule.reads, BYPASSES=bypasses)
    return compile_kernel(_update, variant.name + "_bypassing" * bypasses, update_chunk=body)


def _kernel_for(variant: Variant, span: Span) -> threads.Kernel:
    """A normal store first reads the line that it overwrites. That is wasted on a target that nothing has read."""
    return _kernel(variant, variant.rule.blind and span.elements * variant.bytes_moved > _BEYOND_CACHE)


def warm_up(
    table: Table, measures: Iterable[tuple[Gauge, Span]], updates: Iterable[tuple[Variant, Span]], capturing: bool
) -> None:
    for variant, span in updates:
        _kernel_for(variant, span)


def update(table: Table, variant: Variant, span: Span) -> None:
    tensors = (table.rows, table.owners, table.coefs, table.status, table.factors)
    threads.run(_kernel_for(variant, span), span, *(tensor.data_ptr() for tensor in tensors))
