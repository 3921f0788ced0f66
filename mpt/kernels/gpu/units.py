"""The measuring pass for unit-wise clipping, in Triton.

A tile has a row for each unit, and its shape follows the units' length, so that few lanes idle whether units have
one element or millions. Sums are in float64, which needs no second look after an overflow.
"""

from operator import attrgetter

import triton.language as tl

from mpt.kernels.decisions import judge_unit, pack_factor
from mpt.kernels.formats import widen
from mpt.kernels.gpu.blocks import (
    NARROW,
    RAGGED,
    VECTOR,
    WIDE,
    add_up,
    extent,
    load_settings,
    load_tuple,
    misalignment,
    pairwise_sum,
    typed,
)
from mpt.kernels.gpu.jit import Kernel
from mpt.kernels.gpu.passes import Pass, Setting
from mpt.kernels.gpu.whole import load_rows_aligned, load_rows_anywhere
from mpt.kernels.layout import (
    ABSENT,
    CHUNK,
    CLIP_VALUE,
    CLIPPED,
    COLUMNS,
    FIRST_CHUNK,
    FIRST_PIECE,
    FIRST_UNIT,
    FP32,
    GRAD,
    GROUP,
    HYPER,
    PARTIALS,
    PIECES,
    RAW,
    REFERENCE,
    SCALE,
    SETTINGS,
    UNIT,
    Gauge,
)
from mpt.kernels.primitives import PER_VARIANT, Const, Lanes, Several

DTYPE = CLAMPS = REFERENCE_DTYPE = PER_VARIANT

REGISTERS = 255  # Triton 3.6 spills with fewer
LANES = 1024  # of a tile. Not a choice: the shapes fix the order of the sums.
# With four warps, two programs fit on a multiprocessor; with sixteen the accesses would be narrow.
CANDIDATES = (Setting(LANES, 4, False), Setting(LANES, 4, False, 2), Setting(LANES, 8, False))


def load_rows(address: Lanes, dtype: Const, base: Lanes, at: Lanes, inside: Lanes, access: Const) -> Lanes:
    first = typed(address, dtype) + base
    if access == WIDE:
        stored = load_rows_aligned(tl.multiple_of(first, VECTOR * (4 if dtype == FP32 else 2)) + at, inside)
    elif access == NARROW:
        stored = load_rows_anywhere(first + at, inside)
    else:
        stored = tl.load(first + at, inside, other=0)
    return stored


def load_tiles(place: Several, width: Const, depth: Const, access: Const, grad_access: Const) -> Several:
    """`depth` tiles of the gradient, each followed by the reference's, or by itself if there is none."""
    row, base, begins, ends = place
    if access == WIDE:  # says in arithmetic what the caller has checked, so that masks are known to cover vectors
        begins, ends = begins // VECTOR * VECTOR, ends // VECTOR * VECTOR
    tiles: Several = ()
    for k in tl.static_range(depth):
        at = begins[:, None] + (k * width + tl.arange(0, width))[None, :]
        inside = at < ends[:, None]
        g = load_rows(row[GRAD], DTYPE, base, at, inside, grad_access)
        w = g if REFERENCE_DTYPE == ABSENT else load_rows(row[REFERENCE], REFERENCE_DTYPE, base, at, inside, access)
        tiles = tiles + (g, w)  # noqa: RUF005
    return tiles


def load_widest(place: Several, width: Const, depth: Const) -> Several:
    """Only the loads depend on alignment. A misaligned gradient does not narrow those of the reference."""
    row = place[0]
    off = row[UNIT] & (VECTOR - 1)
    if REFERENCE_DTYPE != ABSENT:
        off |= misalignment(row[REFERENCE], REFERENCE_DTYPE)
    if width == VECTOR:  # noqa: SIM114
        tiles = load_tiles(place, width, depth, RAGGED, RAGGED)
    elif off != 0:
        tiles = load_tiles(place, width, depth, RAGGED, RAGGED)
    elif misalignment(row[GRAD], DTYPE) != 0:
        tiles = load_tiles(place, width, depth, WIDE, NARROW)
    else:
        tiles = load_tiles(place, width, depth, WIDE, WIDE)
    return tiles


def values_of(stored: Lanes, dtype: Const) -> Lanes:
    return widen(stored if dtype == FP32 else stored.to(tl.int32), dtype)


def add_squares(sums: Lanes, values: Lanes) -> Lanes:
    wide = values.to(tl.float64)
    return tl.fma(wide, wide, sums)  # the square is exact, so fusing changes no bit


def sum_rows(
    row: Several, base: Lanes, begins: Lanes, ends: Lanes, limit: Lanes, longest: Lanes, shape: Several
) -> Several:
    """The three sums of `Table.pieces`, for the elements from each of `begins` up to its end."""
    raw = tl.zeros((LANES // shape[0], shape[0]), tl.float64)
    clamped, weights = raw, raw
    done = 0
    while done < longest:
        tiles = load_widest((row, base, begins + done, ends), shape[0], shape[1])
        for k in tl.static_range(shape[1]):
            g = values_of(tiles[2 * k], DTYPE)
            raw = add_squares(raw, g)
            if CLAMPS:  # a NaN stays one
                clamped = add_squares(clamped, tl.minimum(tl.abs(g), limit, propagate_nan=tl.PropagateNan.ALL))
            if REFERENCE_DTYPE != ABSENT:
                weights = add_squares(weights, values_of(tiles[2 * k + 1], REFERENCE_DTYPE))
        done += shape[0] * shape[1]
    total = pairwise_sum(raw)
    if REFERENCE_DTYPE == ABSENT:
        return total, pairwise_sum(clamped) if CLAMPS else total, tl.zeros(total.shape, tl.float64)
    else:
        return total, pairwise_sum(clamped) if CLAMPS else total, pairwise_sum(weights)


def sweep_units(work: Several, shape: Several) -> Several:
    """RAW and CLIPPED of one chunk. `shape` is the tile's width and how many tiles are loaded at once."""
    row, s, pieces, factors, first_unit, base, count, head, length = work
    rows = tl.arange(0, LANES // shape[0])
    raw = tl.zeros((LANES // shape[0],), tl.float64)
    clipped = raw
    # Counted from `base`, the first unit ends at `head` and each further one `length` later.
    done = 0
    while head + (done - 1) * length < count:
        unit = done + rows
        begins, ends = tl.maximum(head + (unit - 1) * length, 0), tl.minimum(head + unit * length, count)
        sums = sum_rows(row, base, begins, ends, (s[1] * s[0]).to(tl.float32), tl.minimum(length, count), shape)
        raw += sums[0]
        if row[FIRST_PIECE] == ABSENT:
            factor, left = judge_unit(sums[1], sums[2], s[2], s[3], s[0])
            tl.store(factors + first_unit + unit, pack_factor(factor).to(tl.float32), begins < ends)
            clipped += left
        else:
            for k in tl.static_range(PIECES):
                tl.store(pieces + (first_unit + unit) * PIECES + k, sums[k], begins < ends)
        done += LANES // shape[0]
    return add_up(raw), add_up(clipped)


def measure_chunk(row: Several, start: Lanes, count: Lanes, s: Several, pieces: Lanes, factors: Lanes) -> Several:
    unit_length = row[UNIT]
    first_unit = start // unit_length
    head = (first_unit + 1) * unit_length - start
    # A unit longer than a chunk meets it at most once, so all such lengths are alike, and fit in int32.
    length = tl.minimum(unit_length, 2 * CHUNK).to(tl.int32)
    if row[FIRST_PIECE] == ABSENT:  # take the units that begin in this chunk, to their ends
        skipped = tl.where(head < unit_length, head, 0).to(tl.int32)
        first_unit += tl.where(skipped > 0, 1, 0)
        start += skipped
        count = (tl.maximum(count - skipped, 0) + length - 1) // length * length
        head = unit_length
    work = (row, s, pieces, factors, first_unit, start, count, tl.minimum(head, length).to(tl.int32), length)

    if length <= 16:
        raw, clipped = sweep_units(work, (VECTOR, 1))
    elif length <= 256:
        raw, clipped = sweep_units(work, (32, 2))
    elif length <= 2048:
        raw, clipped = sweep_units(work, (128, 4))
    else:
        raw, clipped = sweep_units(work, (LANES, 4))
    return raw, clipped


def _measure_units(
    rows: Lanes,
    owners: Lanes,
    settings: Lanes,
    partials: Lanes,
    all_pieces: Lanes,
    all_factors: Lanes,
    first: int,
    end: int,
    programs: int,
    BLOCK: tl.constexpr,
    STREAMS: tl.constexpr,
) -> None:
    chunk = first + tl.program_id(0)
    while chunk < end:
        row_at = rows + tl.load(owners + chunk) * COLUMNS
        row = load_tuple(row_at, COLUMNS)
        start, count = extent(row_at, chunk)
        raw, clipped = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
        if row[GRAD] != ABSENT:
            group = settings + row[GROUP] * (2 * SETTINGS)
            s = load_settings(settings, SCALE, SCALE + 1) + load_settings(group, CLIP_VALUE, HYPER)
            pieces = all_pieces + (row[FIRST_PIECE] + chunk - row[FIRST_CHUNK]) * PIECES
            raw, clipped = measure_chunk(row, start, count, s, pieces, all_factors + row[FIRST_UNIT])
        tl.store(partials + chunk * PARTIALS + RAW, raw)
        tl.store(partials + chunk * PARTIALS + CLIPPED, clipped)
        chunk += programs


def units_pass(gauge: Gauge) -> Pass:
    kernel = Kernel(_measure_units, f"measure_{gauge.name}", REGISTERS, **gauge.constants)
    tensors = attrgetter("rows", "owners", "settings", "partials", "pieces", "factors")
    return Pass(kernel, tensors, CANDIDATES, tuple(gauge.streams.items()), gauge.bytes_moved)
