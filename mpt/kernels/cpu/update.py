"""The updating pass on the CPU."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

from mpt.kernels.cpu import blocks, pairs, threads, vectors
from mpt.kernels.cpu.jit import Pointer, claim, compile_kernel, extent, floats, int32s, int64s
from mpt.kernels.cpu.lanes import traced
from mpt.kernels.cpu.threads import Arg
from mpt.kernels.cpu.vectors import F32, I32, I64, Vector, VectorTile
from mpt.kernels.launches import Launch
from mpt.kernels.noise import chunk_keys
from mpt.kernels.primitives import PER_VARIANT, as_bits, where
from mpt.kernels.specs import Dtype, PassSpec, UpdateSpec
from mpt.kernels.tables import BLOCK, CHUNK, Coef, Row, Span, Status, Tables
from mpt.kernels.tile import constants, scales_once, update_tile, with_one_scaling

update_chunk = FLAGS_NONFINITE = READS = BYPASSES = SLOTS = ROW_COLUMNS = COEF_COLUMNS = PER_VARIANT
IN_BLOCKS = LANES = WRITTEN = PER_VARIANT

CACHE_LINE = 32  # in elements of a 16-bit stream
_BLOCKS = 16  # of 8-bit moments in a tile: their headers fill one vector, and are worked out together
_AHEAD = 512  # elements; without software prefetch this pass takes 1.3 times as long on Zen 5
_BEYOND_CACHE = 32 << 20  # bytes


def update_range(at: Vector, coefs_at: Vector, factors: Vector, status: Vector, start: Vector, stop: Vector) -> None:
    row, coefs = vectors.read_tuple(at, I64, ROW_COLUMNS), vectors.read_tuple(coefs_at, F32, COEF_COLUMNS)
    chunk = start >> (CHUNK.bit_length() - 1)
    keys = chunk_keys(row[Row.NOISE].cast("trunc", I32), as_bits(coefs[Coef.STEP]), chunk.cast("trunc", I32))
    ahead = _AHEAD if SLOTS else 4 * _AHEAD  # with fewer streams, each must prefetch further ahead

    def update(tile: VectorTile, grad_tile: VectorTile, coefs: tuple[Vector, ...]) -> None:
        written = update_tile(row, coefs, factors, keys, tile, grad_tile)
        if FLAGS_NONFINITE:
            with vectors.only_if(written - written != 0.0):
                flag = VectorTile(vectors.constant(status, I64, Status.NONFINITE), 1)
                vectors.write(status, flag, vectors.constant(status, I64, 1))

    def sweep(start: Vector, stop: Vector, bypasses: bool) -> None:
        # The second loop takes the ragged end, or everything in a step whose gradients need several scalings.
        middle = where(scales_once(coefs), stop - ((stop - start) & (LANES - 1)), start)
        # The compiler drops an unused load but not its prefetch, so prefetch only what the rule reads.
        for tile in vectors.whole_tiles(start, middle, LANES, ahead if Row.WEIGHT in READS else 0, bypasses):
            update(tile, tile._replace(ahead=ahead if Row.GRAD in READS else 0), with_one_scaling(coefs))
        for tile in vectors.ragged_blocks(middle, stop) if IN_BLOCKS else vectors.whole_tiles(middle, stop, 1):
            update(tile, tile, coefs)

    if BYPASSES:
        # Such stores need a fence before another thread reads them: the atomic add in `claim` is one.
        addresses = functools.reduce(operator.or_, (row[column] for column in (Row.MASTER, *WRITTEN)))
        middle = where((addresses & 63) == 0, stop, start)
        sweep(start, middle, bypasses=True)
        start = middle
    sweep(start, stop, bypasses=False)


def _update(shared: Pointer) -> None:
    rows, owners, all_coefs = shared[Arg.ROWS], int32s(shared[Arg.OWNERS]), shared[Arg.COEFS]
    factors, status = shared[Arg.FACTORS], shared[Arg.STATUS]
    first, end = claim(shared)
    while first < end:
        for chunk in range(first, end):
            row, coefs = rows + 8 * owners[chunk], all_coefs + 4 * owners[chunk]
            if floats(coefs)[Coef.ACTIVE] != 0:
                start, stop = extent(int64s(row), chunk)
                update_chunk((row, coefs, factors, status, start, stop))
        first, end = claim(shared)


def _tiling(spec: UpdateSpec, bypasses: bool) -> dict[str, Any]:
    """A tile's length, and the primitives that suit the widths of its streams."""
    if spec.headers:
        return {"LANES": _BLOCKS * BLOCK, **pairs.PRIMITIVES, **blocks.PRIMITIVES}
    is_narrow = set(spec.streams.values()) <= {Dtype.BF16, Dtype.INT16} and spec.rule.reads == (Row.GRAD, Row.WEIGHT)
    if is_narrow and not (spec.units or spec.rule.has_axes or bypasses or spec.rule.skip_unchanged):
        return {"LANES": 2 * CACHE_LINE, **pairs.PRIMITIVES}  # longer tiles hide the divisions
    return {"LANES": CACHE_LINE}


@functools.cache
def _kernel(spec: UpdateSpec, bypasses: bool) -> threads.Kernel:
    names = {"READS": spec.rule.reads, "BYPASSES": bypasses, "WRITTEN": spec.written, **_tiling(spec, bypasses)}
    body = traced(update_range, **constants(spec), **names)
    return compile_kernel(_update, f"{spec.key}_bypassing" if bypasses else spec.key, update_chunk=body)


def tune(tables: Tables, passes: Iterable[tuple[PassSpec, Span]], capturing: bool) -> None:
    """The CPU's kernels have no launch settings to choose."""


def update(tables: Tables, spec: UpdateSpec, span: Span) -> Launch:
    # A normal store first reads the line that it overwrites. That is wasted on a target that nothing has read.
    bypasses = spec.rule.write_only and span.elements * spec.bytes_moved > _BEYOND_CACHE
    return threads.parallel("update", _kernel(spec, bypasses), tables, span)
