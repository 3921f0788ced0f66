"""The measuring pass for unit-wise clipping, in Triton.

A tile has a row for each unit, and its shape follows the units' length, so that few lanes idle whether units have
one element or millions. Sums are in float64, which needs no second look after an overflow.
"""

from operator import attrgetter

import triton.language as tl

from mpt.kernels.decisions import judge_unit
from mpt.kernels.formats import widen
from mpt.kernels.gpu.blocks import VECTOR, extent, load_settings, load_tuple, misalignment, pairwise_sum, typed
from mpt.kernels.gpu.jit import Kernel
from mpt.kernels.gpu.passes import Pass, Setting
from mpt.kernels.gpu.whole import load_rows_aligned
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
from mpt.kernels.tile import clamp

DTYPE = CLAMPS = REFERENCE_DTYPE = PER_VARIANT

REGISTERS = 128
LANES = 1024  # of a tile. Not a choice: the shapes fix the order of the sums.
CANDIDATES = (
    Setting(LANES, 8, False),
    Setting(LANES, 8, False, 4),
    Setting(LANES, 4, False),
    Setting(LANES, 4, False, 6),
)


def load_rows(address: Lanes, dtype: Const, base: Lanes, at: Lanes, inside: Lanes, aligned: Const) -> Lanes:
    first = typed(address, dtype) + base
    if aligned:
        stored = load_rows_aligned(tl.multiple_of(first, VECTOR * (4 if dtype == FP32 else 2)) + at, inside)
    else:
        stored = tl.load(first + at, inside, other=0)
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
    if shape[1]:  # says in arithmetic what the caller has checked, so that masks are known to cover whole vectors
        begins, ends = begins // VECTOR * VECTOR, ends // VECTOR * VECTOR
    done = 0
    while done * shape[0] < longest:
        at = begins[:, None] + (done * shape[0] + tl.arange(0, shape[0]))[None, :]
        g = load_rows(row[GRAD], DTYPE, base, at, at < ends[:, None], shape[1])
        if REFERENCE_DTYPE != ABSENT:
            w = load_rows(row[REFERENCE], REFERENCE_DTYPE, base, at, at < ends[:, None], shape[1])
            weights = add_squares(weights, w)
        raw = add_squares(raw, g)
        if CLAMPS:
            clamped = add_squares(clamped, clamp(g, limit))
        done += 1
    total = pairwise_sum(raw)
    if REFERENCE_DTYPE == ABSENT:
        return total, pairwise_sum(clamped) if CLAMPS else total, tl.zeros(total.shape, tl.float64)
    else:
        return total, pairwise_sum(clamped) if CLAMPS else total, pairwise_sum(weights)


def sweep_units(work: Several, shape: Several) -> Several:
    """RAW and CLIPPED of one chunk. `shape` is the tile's width and whether its accesses are aligned."""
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
            tl.store(factors + first_unit + unit, factor.to(tl.float32), begins < ends)
            clipped += left
        else:
            for k in tl.static_range(PIECES):
                tl.store(pieces + (first_unit + unit) * PIECES + k, sums[k], begins < ends)
        done += LANES // shape[0]
    return tl.sum(pairwise_sum(raw[None, :])), tl.sum(pairwise_sum(clipped[None, :]))


def sweep_shaped(work: Several, width: Const, aligned: Lanes) -> Several:
    if aligned:
        raw, clipped = sweep_units(work, (width, True))
    else:
        raw, clipped = sweep_units(work, (width, False))
    return raw, clipped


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

    off = (unit_length & (VECTOR - 1)) | misalignment(row[GRAD], DTYPE)
    if REFERENCE_DTYPE != ABSENT:
        off |= misalignment(row[REFERENCE], REFERENCE_DTYPE)
    if length <= 16:
        raw, clipped = sweep_units(work, (4, False))
    elif length <= 128:
        raw, clipped = sweep_shaped(work, 32, off == 0)
    elif length <= 2048:
        raw, clipped = sweep_shaped(work, 128, off == 0)
    else:
        raw, clipped = sweep_shaped(work, LANES, off == 0)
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
