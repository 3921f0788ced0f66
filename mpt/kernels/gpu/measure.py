"""The measuring pass in Triton."""

import functools
from operator import attrgetter

import triton.language as tl

from mpt.kernels.formats import widen
from mpt.kernels.gpu import tuning
from mpt.kernels.gpu.blocks import NARROW, RAGGED, STREAMED, WIDE, extent, load, misalignment
from mpt.kernels.gpu.jit import Kernel
from mpt.kernels.gpu.passes import Pass, Setting
from mpt.kernels.gpu.registers import with_registers
from mpt.kernels.layout import ABSENT, CHUNK, COLUMNS, DTYPE_NAMES, GRAD, SIZES, Span, Table
from mpt.kernels.primitives import INF, PER_VARIANT, Const, Lanes, Several

DTYPE = PER_VARIANT

# The reduction tree: element i of a chunk joins sum i % SUMS, and the sums are then added in pairs.
LEVELS = 10
SUMS = 1 << LEVELS

# Squares are taken in fp32, since float64 is slow on most GPUs. If a chunk's sum overflows, or is so small
# that underflow could show, it is taken again with every element scaled by a power of two.
SMALLEST_SUM, SCALE_UP, SCALE_DOWN = 2.0**-100, 2.0**100, 2.0**-80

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


def pairwise_sum(sums: Lanes) -> Lanes:
    # One `tl.sum` over all would choose its tree by warp count and alignment.
    for level in tl.static_range(1, LEVELS):
        sums = tl.sum(tl.reshape(sums, (SUMS >> level, 2)), 1)
    return tl.sum(sums)


def add_tile(carried: Several, stored: Lanes, factor: Lanes) -> Several:
    g = widen(stored, DTYPE) * factor
    return carried[0] + g * g, tl.maximum(carried[1], tl.abs(g))


def sum_of_squares(address: Lanes, start: Lanes, count: Lanes, factor: Lanes, access: Const) -> Several:
    """The sum, and whether underflow or overflow may have spoilt it."""
    sums, peaks = tl.zeros((SUMS,), tl.float32), tl.zeros((SUMS,), tl.float32)
    if access == RAGGED:
        done = 0
        while done < count:
            stored = load(address, DTYPE, (start + done, count - done, SUMS, access))
            sums, peaks = add_tile((sums, peaks), stored, factor)
            done += SUMS
    else:
        tiles: Several = ()
        for at in tl.static_range(0, CHUNK, SUMS):
            tiles = tiles + (load(address, DTYPE, (start + at, SUMS, SUMS, access)),)  # noqa: RUF005
        for k in tl.static_range(CHUNK // SUMS):
            sums, peaks = add_tile((sums, peaks), tiles[k], factor)
    total = pairwise_sum(sums)
    spoilt = total == INF
    if total < SMALLEST_SUM:
        spoilt = tl.max(peaks) > 0.0  # all-zero chunks are common in embeddings, and need no second look
    return total, spoilt


def sum_chunk(address: Lanes, start: Lanes, count: Lanes, aligned: Const) -> Lanes:
    if count < CHUNK:
        total, spoilt = sum_of_squares(address, start, count, 1.0, RAGGED)
    elif misalignment(address, DTYPE) != 0:
        total, spoilt = sum_of_squares(address, start, count, 1.0, NARROW)
    else:
        total, spoilt = sum_of_squares(address, start, count, 1.0, aligned)
    exact = total.to(tl.float64)
    if spoilt:
        factor = tl.where(total == INF, SCALE_DOWN, SCALE_UP)
        exact = sum_of_squares(address, start, count, factor, RAGGED)[0].to(tl.float64)
        exact = exact / (factor.to(tl.float64) * factor.to(tl.float64))
    return exact


def _measure(
    rows: Lanes,
    owners: Lanes,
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
        address = tl.load(row + GRAD)
        start, count = extent(row, chunk)
        total = tl.zeros((), tl.float64)
        if address != ABSENT:
            total = sum_chunk(address, start, count, STREAMED if STREAMS else WIDE)
        tl.store(partials + chunk, total)
        chunk += programs


@functools.cache
def measure_pass(dtype: int) -> Pass:
    kernel = with_registers(Kernel(_measure, f"measure_{DTYPE_NAMES[dtype]}", DTYPE=dtype), REGISTERS)
    return Pass(kernel, attrgetter("rows", "owners", "partials"), CANDIDATES, ((GRAD, dtype),), SIZES[dtype])


def measure(table: Table, dtype: int, span: Span) -> None:
    tuning.launch(measure_pass(dtype), table, span)
