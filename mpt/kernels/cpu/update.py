"""The updating pass on the CPU."""

import functools
from collections.abc import Iterable

from mpt.kernels.cpu import threads, vectors
from mpt.kernels.cpu.jit import Pointer, claim, compile_kernel, extent, floats, int32s, int64s
from mpt.kernels.cpu.vectors import F32, I64, Tile, Vector
from mpt.kernels.layout import ACTIVE, COEFS, COLUMNS, NONFINITE, Span, Table, Variant
from mpt.kernels.primitives import PER_VARIANT
from mpt.kernels.tile import constants, update_tile

update_chunk = REPORTS = PER_VARIANT

_LANES = 32  # one cache line of each 16-bit stream
_AHEAD = 512  # elements; without software prefetch this pass takes 1.3 times as long on Zen 5


def _update_range(row_at: Vector, coefs_at: Vector, status: Vector, start: Vector, stop: Vector) -> None:
    row, coefs = vectors.read_tuple(row_at, I64, COLUMNS), vectors.read_tuple(coefs_at, F32, COEFS)
    for tile in vectors.tiles(start, stop, _LANES, _AHEAD):
        written = update_tile(row, coefs, tile, tile)
        if REPORTS:
            with vectors.only_if(written - written != 0.0):
                flag = Tile(vectors.constant(status, I64, NONFINITE), 1)
                vectors.write(status, flag, vectors.constant(status, I64, 1))


def _update(shared: Pointer) -> None:
    rows, owners, all_coefs, status = shared[3], int32s(shared[4]), shared[5], shared[6]
    first, end = claim(shared)
    while first < end:
        for chunk in range(first, end):
            row, coefs = rows + 8 * COLUMNS * owners[chunk], all_coefs + 4 * COEFS * owners[chunk]
            if floats(coefs)[ACTIVE] != 0:
                start, stop = extent(int64s(row), chunk)
                update_chunk((row, coefs, status, start, stop))
        first, end = claim(shared)


@functools.cache
def _kernel(variant: Variant) -> threads.Kernel:
    body = vectors.traced(_update_range, **constants(variant))
    return compile_kernel(_update, variant.name, update_chunk=body)


def warm_up(
    table: Table, measures: Iterable[tuple[int, Span]], updates: Iterable[tuple[Variant, Span]], capturing: bool
) -> None:
    for variant, _ in updates:
        _kernel(variant)


def update(table: Table, variant: Variant, span: Span) -> None:
    tensors = (table.rows, table.owners, table.coefs, table.status)
    threads.run(_kernel(variant), span, *(tensor.data_ptr() for tensor in tensors))
