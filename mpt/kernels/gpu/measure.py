"""The measuring pass in Triton."""

import functools
from operator import attrgetter

import triton.language as tl

from mpt.kernels.formats import widen
from mpt.kernels.gpu import tuning
from mpt.kernels.gpu.blocks import (
    NARROW,
    RAGGED,
    STREAMED,
    WIDE,
    add_up,
    extent,
    load,
    load_settings,
    misalignment,
)
from mpt.kernels.gpu.jit import Kernel
from mpt.kernels.gpu.passes import Pass, Setting
from mpt.kernels.gpu.units import units_pass
from mpt.kernels.layout import (
    ABSENT,
    CHUNK,
    CLIP_VALUE,
    CLIPPED,
    COLUMNS,
    GRAD,
    GROUP,
    MAGNITUDES,
    MAX_NORM,
    ORDER,
    PARTIALS,
    PEAK,
    POWERS,
    RAW,
    SCALE,
    SETTINGS,
    SMALLEST_SUM,
    SQUARES,
    UNITS,
    Gauge,
    Span,
    Table,
)
from mpt.kernels.powers import log2_parts, relative_power
from mpt.kernels.primitives import INF, PER_VARIANT, Const, Lanes, Several, as_bits, as_float

DTYPE = KIND = CLAMPS = PER_VARIANT

# The reduction tree: element i of a chunk joins sum i % SUMS, and the sums are then added in pairs.
SUMS = 1024

# Squares are taken in fp32, since float64 is slow on most GPUs. If a chunk's sum overflows, or is so small
# that underflow could show, it is taken again with every element scaled by a power of two.
SCALE_UP, SCALE_DOWN = 2.0**100, 2.0**-80

REGISTERS = 128  # with 80, 25 of the 64 loads of a misaligned chunk are late

# The block is not a choice here: it is part of the tree. A whole chunk waits in registers, so four programs
# fill a multiprocessor; with two warps, a thread would need too many.
CANDIDATES = (
    Setting(SUMS, 4, False),
    Setting(SUMS, 4, False, 4),
    Setting(SUMS, 4, True),
    Setting(SUMS, 4, True, 4),
    Setting(SUMS, 8, False),
    Setting(SUMS, 8, False, 2),
)


def add_tile(carried: Several, stored: Lanes, kind: Const, operands: Several) -> Several:
    """Adds to the sums, the peaks and the clamped sums."""
    sums, peaks, clamped = carried
    value = widen(stored, DTYPE)
    size = tl.abs(value)
    if kind == PEAK:  # as integers, magnitudes keep their order and a NaN beats them all
        peaks = tl.maximum(peaks, as_bits(size))
    elif kind == MAGNITUDES:
        sums += size
    elif kind == POWERS:
        sums += relative_power(size, operands[1:], operands[0])
    else:
        sums, peaks = sums + value * value, tl.maximum(peaks, size)
        if len(operands) > 0:  # a limit and a factor
            size = tl.minimum(size, operands[0], propagate_nan=tl.PropagateNan.ALL) * operands[1]
            clamped += size * size
    return sums, peaks, clamped


def sweep(chunk: Several, kind: Const, operands: Several, access: Const) -> Several:
    """The chunk's sum; its peak magnitude, for PEAK and where a sum of squares is tiny; and its clamped sum."""
    address, start, count = chunk
    zeros = tl.zeros((SUMS,), tl.float32)
    carried = (zeros, as_bits(zeros) if kind == PEAK else zeros, zeros)
    if access == RAGGED or kind == POWERS:  # unrolled, the powers would be thousands of instructions
        done = 0
        while done < count:
            stored = load(address, DTYPE, (start + done, count - done, SUMS, access))
            carried = add_tile(carried, stored, kind, operands)
            done += SUMS
    else:
        tiles: Several = ()
        for at in tl.static_range(0, CHUNK, SUMS):
            tiles = tiles + (load(address, DTYPE, (start + at, SUMS, SUMS, access)),)  # noqa: RUF005
        # A limit is never negative. But ptxas does not mix the two sides of a branch, so no load waits.
        if operands[0] != -1.0 if CLAMPS else True:
            for k in tl.static_range(CHUNK // SUMS):
                carried = add_tile(carried, tiles[k], kind, operands)
    total, peak, clamped = tl.zeros((), tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    if kind == PEAK:
        peak = as_float(tl.max(carried[1]))
    else:
        total = add_up(carried[0])
    if kind == SQUARES:
        if len(operands) > 0:
            clamped = add_up(carried[2])
        if total < SMALLEST_SUM:
            peak = tl.max(carried[1])
    return total, peak, clamped


def look(chunk: Several, kind: Const, operands: Several, aligned: Const) -> Several:
    if chunk[2] < CHUNK:
        found = sweep(chunk, kind, operands, RAGGED)
    elif misalignment(chunk[0], DTYPE) != 0:
        found = sweep(chunk, kind, operands, NARROW)
    else:
        found = sweep(chunk, kind, operands, aligned)
    return found


def mended(chunk: Several, total: Lanes, peak: Lanes, limit: Lanes) -> Lanes:
    """A sum of squares in float64, taken again if need be. All-zero chunks, common in embeddings, need not."""
    exact = total.to(tl.float64)
    if (total == INF) | (peak > 0.0):
        factor = tl.where(total == INF, SCALE_DOWN, SCALE_UP)
        exact = sweep(chunk, SQUARES, (limit, factor), RAGGED)[2].to(tl.float64)
        exact = exact / (factor.to(tl.float64) * factor.to(tl.float64))
    return exact


def setting(settings: Lanes, which: Const) -> Lanes:
    return load_settings(settings, which, which + 1)[0]


def measure_chunk(chunk: Several, settings: Lanes, group: Lanes, aligned: Const) -> Several:
    """RAW and CLIPPED. The second look of POWERS finds the chunk in the cache."""
    second = tl.full((), 1.0, tl.float64)
    if KIND == SQUARES:
        if CLAMPS:
            limit = (setting(group, CLIP_VALUE) * setting(settings, SCALE)).to(tl.float32)
        total, peak, clamped = look(chunk, SQUARES, (limit, 1.0) if CLAMPS else (), aligned)
        first = mended(chunk, total, peak, tl.full((), INF, tl.float32))
        second = first
        if CLAMPS:  # noqa: SIM102
            if (setting(settings, MAX_NORM) < INF) & (first > limit.to(tl.float64) * limit.to(tl.float64)):
                second = mended(chunk, clamped, tl.where(clamped < SMALLEST_SUM, limit, 0.0), limit)
    elif KIND == MAGNITUDES:
        first = look(chunk, MAGNITUDES, (), aligned)[0].to(tl.float64)
    else:
        peak = look(chunk, PEAK, (), aligned)[1]
        first = peak.to(tl.float64)
        if KIND == POWERS:
            whole, rest = log2_parts(peak)
            second = look(chunk, POWERS, (setting(settings, ORDER).to(tl.float32), whole, rest), aligned)[0]
            second = second.to(tl.float64)
    return first, second


def _measure(
    rows: Lanes,
    owners: Lanes,
    settings: Lanes,
    partials: Lanes,
    first: int,
    end: int,
    programs: int,
    BLOCK: tl.constexpr,
    STREAMS: tl.constexpr,
) -> None:
    chunk = first + tl.program_id(0)
    while chunk < end:
        row = rows + tl.load(owners + chunk) * COLUMNS
        address, group = tl.load(row + GRAD), settings + tl.load(row + GROUP) * (2 * SETTINGS)
        start, count = extent(row, chunk)
        raw, clipped = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
        if address != ABSENT:
            raw, clipped = measure_chunk((address, start, count), settings, group, STREAMED if STREAMS else WIDE)
        tl.store(partials + chunk * PARTIALS + RAW, raw)
        tl.store(partials + chunk * PARTIALS + CLIPPED, clipped)
        chunk += programs


@functools.cache
def measure_pass(gauge: Gauge) -> Pass:
    if gauge.kind == UNITS:
        return units_pass(gauge)
    kernel = Kernel(_measure, f"measure_{gauge.name}", REGISTERS, **gauge.constants)
    tensors = attrgetter("rows", "owners", "settings", "partials")
    return Pass(kernel, tensors, CANDIDATES, tuple(gauge.streams.items()), gauge.bytes_moved)


def measure(table: Table, gauge: Gauge, span: Span) -> None:
    tuning.launch(measure_pass(gauge), table, span)
