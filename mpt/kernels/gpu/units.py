"""The measuring pass for unit-wise clipping, in Triton.

A tile has a row for each unit, and its shape follows the units' length, so that few lanes idle whether units have
one element or millions. Sums are in float64, where no square of an fp32 value overflows.
"""

from operator import attrgetter

import triton.language as tl

from mpt.kernels.decisions import judge_unit, pack_factor
from mpt.kernels.formats import widen
from mpt.kernels.gpu.blocks import (
    VECTOR,
    Access,
    add_up,
    extent,
    load_setting,
    load_tuple,
    misalignment,
    pairwise_sum,
    typed,
)
from mpt.kernels.gpu.jit import Kernel
from mpt.kernels.gpu.passes import READ_INSTRUCTIONS, Pass, Setting
from mpt.kernels.gpu.unmasked import load_rows_aligned, load_rows_anywhere
from mpt.kernels.primitives import PER_VARIANT, Const, Lanes, Several
from mpt.kernels.specs import Dtype, NormSpec
from mpt.kernels.tables import ABSENT, CHUNK, GroupSetting, Partial, Piece, Row, StepSetting
from mpt.kernels.traits import Blocks, Limits, Traits

DTYPE = CLAMPS = REFERENCE_DTYPE = PER_VARIANT

REGISTERS = 255  # Triton 3.6 spills with fewer
LANES = 1024  # of a tile. Not a choice: the shapes fix the order of the sums.
# With four warps, two programs fit on a multiprocessor; with sixteen the accesses would be narrow.
CANDIDATES = (Setting(LANES, 4, False), Setting(LANES, 4, False, 2), Setting(LANES, 8, False))


def load_rows(address: Lanes, dtype: Const, base: Lanes, at: Lanes, inside: Lanes, access: Const) -> Lanes:
    first = typed(address, dtype) + base
    if access == Access.WIDE:
        stored = load_rows_aligned(tl.multiple_of(first, VECTOR * (4 if dtype == Dtype.FP32 else 2)) + at, inside)
    elif access == Access.NARROW:
        stored = load_rows_anywhere(first + at, inside)
    else:
        stored = tl.load(first + at, inside, other=0)
    return stored


def load_tiles(place: Several, width: Const, depth: Const, access: Const, grad_access: Const) -> Several:
    """`depth` tiles of the gradient, each followed by the reference's, or by itself if there is none."""
    row, base, begins, ends = place
    if access == Access.WIDE:  # changes no value, but shows the compiler that each mask covers whole vectors
        begins, ends = begins // VECTOR * VECTOR, ends // VECTOR * VECTOR
    tiles: Several = ()
    for k in tl.static_range(depth):
        at = begins[:, None] + (k * width + tl.arange(0, width))[None, :]
        inside = at < ends[:, None]
        g = load_rows(row[Row.GRAD], DTYPE, base, at, inside, grad_access)
        w = g if REFERENCE_DTYPE == ABSENT else load_rows(row[Row.REFERENCE], REFERENCE_DTYPE, base, at, inside, access)
        tiles = tiles + (g, w)  # noqa: RUF005
    return tiles


def load_widest(place: Several, width: Const, depth: Const) -> Several:
    """Only the loads depend on alignment. A misaligned gradient does not narrow those of the reference."""
    row, _base, _begins, _ends = place
    off = row[Row.UNIT] & (VECTOR - 1)
    if REFERENCE_DTYPE != ABSENT:
        off |= misalignment(row[Row.REFERENCE], REFERENCE_DTYPE)
    if width == VECTOR:  # noqa: SIM114
        tiles = load_tiles(place, width, depth, Access.RAGGED, Access.RAGGED)
    elif off != 0:
        tiles = load_tiles(place, width, depth, Access.RAGGED, Access.RAGGED)
    elif misalignment(row[Row.GRAD], DTYPE) != 0:
        tiles = load_tiles(place, width, depth, Access.WIDE, Access.NARROW)
    else:
        tiles = load_tiles(place, width, depth, Access.WIDE, Access.WIDE)
    return tiles


def values_of(stored: Lanes, dtype: Const) -> Lanes:
    return widen(stored if dtype == Dtype.FP32 else stored.to(tl.int32), dtype)


def add_squares(sums: Lanes, values: Lanes) -> Lanes:
    wide = values.to(tl.float64)
    return tl.fma(wide, wide, sums)  # the square is exact, so fusing changes no bit


def sum_rows(
    row: Several, base: Lanes, begins: Lanes, ends: Lanes, limit: Lanes, longest: Lanes, width: Const, depth: Const
) -> Several:
    """The three sums of `Tables.pieces`, for the elements from each of `begins` up to its end."""
    raw = tl.zeros((LANES // width, width), tl.float64)
    clamped, weights = raw, raw
    done = 0
    while done < longest:
        tiles = load_widest((row, base, begins + done, ends), width, depth)
        for k in tl.static_range(depth):
            g = values_of(tiles[2 * k], DTYPE)
            raw = add_squares(raw, g)
            if CLAMPS:  # a NaN stays one
                clamped = add_squares(clamped, tl.minimum(tl.abs(g), limit, propagate_nan=tl.PropagateNan.ALL))
            if REFERENCE_DTYPE != ABSENT:
                weights = add_squares(weights, values_of(tiles[2 * k + 1], REFERENCE_DTYPE))
        done += width * depth
    total = pairwise_sum(raw)
    if REFERENCE_DTYPE == ABSENT:
        return total, pairwise_sum(clamped) if CLAMPS else total, tl.zeros(total.shape, tl.float64)
    else:
        return total, pairwise_sum(clamped) if CLAMPS else total, pairwise_sum(weights)


def sweep_units(work: Several, width: Const, depth: Const) -> Several:
    """The chunk's row of `Tables.partials`. Tiles are `width` elements wide, and `depth` are loaded at once."""
    row, settings, pieces, factors, first_unit, base, count, head, length = work
    scale, clip_value, ratio, floor = settings
    rows = tl.arange(0, LANES // width)
    raw = tl.zeros((LANES // width,), tl.float64)
    clipped = raw
    # Counted from `base`, the first unit ends at `head` and each further one `length` later.
    done = 0
    while head + (done - 1) * length < count:
        unit = done + rows
        begins, ends = tl.maximum(head + (unit - 1) * length, 0), tl.minimum(head + unit * length, count)
        sums = sum_rows(
            row, base, begins, ends, (clip_value * scale).to(tl.float32), tl.minimum(length, count), width, depth
        )
        raw += sums[Piece.GRAD]
        if row[Row.FIRST_PIECE] == ABSENT:
            factor, left = judge_unit(sums[Piece.CLAMPED_GRAD], sums[Piece.REFERENCE], ratio, floor, scale)
            tl.store(factors + first_unit + unit, pack_factor(factor).to(tl.float32), begins < ends)
            clipped += left
        else:
            for k in tl.static_range(Piece.COUNT):
                tl.store(pieces + (first_unit + unit) * Piece.COUNT + k, sums[k], begins < ends)
        done += LANES // width
    return add_up(raw), add_up(clipped)


def measure_chunk(
    row: Several, start: Lanes, count: Lanes, settings: Several, pieces: Lanes, factors: Lanes
) -> Several:
    unit_length = row[Row.UNIT]
    first_unit = start // unit_length
    head = (first_unit + 1) * unit_length - start
    # A unit longer than a chunk ends at most once in it, so its length can be capped to fit in int32.
    length = tl.minimum(unit_length, 2 * CHUNK).to(tl.int32)
    if row[Row.FIRST_PIECE] == ABSENT:  # take the units that begin in this chunk, to their ends
        skipped = tl.where(head < unit_length, head, 0).to(tl.int32)
        first_unit += tl.where(skipped > 0, 1, 0)
        start += skipped
        count = (tl.maximum(count - skipped, 0) + length - 1) // length * length
        head = unit_length
    work = (row, settings, pieces, factors, first_unit, start, count, tl.minimum(head, length).to(tl.int32), length)

    if length <= 16:
        raw, clipped = sweep_units(work, VECTOR, 1)
    elif length <= 256:
        raw, clipped = sweep_units(work, 32, 2)
    elif length <= 2048:
        raw, clipped = sweep_units(work, 128, 4)
    else:
        raw, clipped = sweep_units(work, LANES, 4)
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
        row_at = rows + tl.load(owners + chunk)
        row = load_tuple(row_at, Row.STATE)
        start, count = extent(row_at, chunk)
        raw, clipped = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
        if row[Row.GRAD] != ABSENT:
            group = settings + row[Row.GROUP]
            clip = (
                load_setting(settings, StepSetting.SCALE),
                load_setting(group, GroupSetting.CLIP_VALUE),
                load_setting(group, GroupSetting.RATIO),
                load_setting(group, GroupSetting.FLOOR),
            )
            pieces = all_pieces + (row[Row.FIRST_PIECE] + chunk - row[Row.FIRST_CHUNK]) * Piece.COUNT
            raw, clipped = measure_chunk(row, start, count, clip, pieces, all_factors + row[Row.FIRST_UNIT])
        tl.store(partials + chunk * Partial.COUNT + Partial.RAW, raw)
        tl.store(partials + chunk * Partial.COUNT + Partial.CLIPPED, clipped)
        chunk += programs


def units_pass(spec: NormSpec) -> Pass:
    constants = {"DTYPE": spec.grad, "CLAMPS": spec.clamps, "REFERENCE_DTYPE": spec.reference}
    kernel = Kernel(_measure_units, f"measure_{spec.name}", REGISTERS, **constants)
    tensors = attrgetter("rows", "owners", "settings", "partials", "pieces", "factors")
    traits = Traits(Limits(instructions_per_element=READ_INSTRUCTIONS * len(spec.streams)), Blocks.ALTERNATIVE)
    return Pass(kernel, tensors, CANDIDATES, tuple(spec.streams.items()), spec.bytes_moved, Row.STATE, traits)
