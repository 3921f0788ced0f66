"""The measuring pass in Triton."""

import functools
from operator import attrgetter

import triton.language as tl

from mpt.kernels.decisions import SMALLEST_SUM
from mpt.kernels.elementary import log2_parts, relative_power
from mpt.kernels.formats import widen
from mpt.kernels.gpu import tuning
from mpt.kernels.gpu.blocks import Access, add_up, extent, load, load_setting, misalignment
from mpt.kernels.gpu.jit import Kernel, as_launch
from mpt.kernels.gpu.passes import READ_INSTRUCTIONS, Pass, Setting, Walk
from mpt.kernels.gpu.units import units_pass
from mpt.kernels.launches import Launch
from mpt.kernels.primitives import INF, PER_VARIANT, Const, Lanes, Several, as_bits, as_float
from mpt.kernels.specs import Norm, NormSpec
from mpt.kernels.tables import ABSENT, CHUNK, GroupSetting, Partial, Row, Span, StepSetting, Tables
from mpt.kernels.traits import Blocks, Limits, Traits

DTYPE = KIND = CLAMPS = PER_VARIANT

# The reduction tree: element i of a chunk joins sum i % SUMS, and the sums are then added in pairs.
SUMS = 1024

# Squares are taken in fp32, since float64 is slow on most GPUs. If a chunk's sum overflows, or is so small
# that underflow could show, it is taken again with every element scaled by a power of two.
SCALE_UP, SCALE_DOWN = 2.0**100, 2.0**-80

REGISTERS = 128  # with 80, 25 of the 64 loads of a misaligned chunk are late
POWERS_INSTRUCTIONS = 75  # a norm of general order takes a logarithm and a power of each element, in fp32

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
    """Adds to the sums, the peaks and the clamped sums. `operands` are what this kind of norm unpacks below."""
    sums, peaks, clamped = carried
    value = widen(stored, DTYPE)
    size = tl.abs(value)
    if kind == Norm.PEAK:  # as integers, magnitudes keep their order and a NaN is the largest
        peaks = tl.maximum(peaks, as_bits(size))
    elif kind == Norm.MAGNITUDES:
        sums += size
    elif kind == Norm.POWERS:
        order, peak_log = operands
        sums += relative_power(size, peak_log, order)
    else:
        sums, peaks = sums + value * value, tl.maximum(peaks, size)
        if len(operands) > 0:
            limit, factor = operands
            size = tl.minimum(size, limit, propagate_nan=tl.PropagateNan.ALL) * factor
            clamped += size * size
    return sums, peaks, clamped


def sweep(chunk: Several, kind: Const, operands: Several, access: Const) -> Several:
    """The chunk's sum; its peak magnitude, for Norm.PEAK and where a sum of squares is tiny; and its clamped sum."""
    address, start, count = chunk
    zeros = tl.zeros((SUMS,), tl.float32)
    carried = (zeros, as_bits(zeros) if kind == Norm.PEAK else zeros, zeros)
    if access == Access.RAGGED or kind == Norm.POWERS:  # unrolled, the powers would be thousands of instructions
        done = 0
        while done < count:
            stored = load(address, DTYPE, (start + done, count - done, SUMS, access))
            carried = add_tile(carried, stored, kind, operands)
            done += SUMS
    else:
        tiles: Several = ()
        for at in tl.static_range(0, CHUNK, SUMS):
            tiles = tiles + (load(address, DTYPE, (start + at, SUMS, SUMS, access)),)  # noqa: RUF005
        if CLAMPS:
            limit, _factor = operands
        # Always true, as a limit is never negative. The branch keeps ptxas from moving arithmetic between the loads.
        if limit != -1.0 if CLAMPS else True:
            for k in tl.static_range(CHUNK // SUMS):
                carried = add_tile(carried, tiles[k], kind, operands)
    sums, peaks, clamped_sums = carried
    total, peak, clamped = tl.zeros((), tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    if kind == Norm.PEAK:
        peak = as_float(tl.max(peaks))
    else:
        total = add_up(sums)
    if kind == Norm.SQUARES:
        if len(operands) > 0:
            clamped = add_up(clamped_sums)
        if total < SMALLEST_SUM:
            peak = tl.max(peaks)
    return total, peak, clamped


def reduce_chunk(chunk: Several, kind: Const, operands: Several, aligned: Const) -> Several:
    """`sweep`, with the widest access that the chunk's length and address allow."""
    address, _start, count = chunk
    if count < CHUNK:
        found = sweep(chunk, kind, operands, Access.RAGGED)
    elif misalignment(address, DTYPE) != 0:
        found = sweep(chunk, kind, operands, Access.NARROW)
    else:
        found = sweep(chunk, kind, operands, aligned)
    return found


def rescaled_sum(chunk: Several, total: Lanes, peak: Lanes, limit: Lanes) -> Lanes:
    """A sum of squares in float64, taken again with scaled elements if it overflowed or may have underflowed.

    `peak` is zero unless the sum is tiny. So all-zero chunks, common in embeddings, are not read again.
    """
    exact = total.to(tl.float64)
    if (total == INF) | (peak > 0.0):
        factor = tl.where(total == INF, SCALE_DOWN, SCALE_UP)
        _total, _peak, scaled = sweep(chunk, Norm.SQUARES, (limit, factor), Access.RAGGED)
        exact = scaled.to(tl.float64) / (factor.to(tl.float64) * factor.to(tl.float64))
    return exact


def measure_chunk(chunk: Several, settings: Lanes, group: Lanes, aligned: Const) -> Several:
    """The chunk's row of `Tables.partials`. POWERS reads the chunk twice, the second time from the cache."""
    second = tl.full((), 1.0, tl.float64)
    if KIND == Norm.SQUARES:
        if CLAMPS:
            limit = (load_setting(group, GroupSetting.CLIP_VALUE) * load_setting(settings, StepSetting.SCALE)).to(
                tl.float32
            )
        total, peak, clamped = reduce_chunk(chunk, Norm.SQUARES, (limit, 1.0) if CLAMPS else (), aligned)
        first = rescaled_sum(chunk, total, peak, tl.full((), INF, tl.float32))
        second = first
        if CLAMPS:  # noqa: SIM102
            if (load_setting(settings, StepSetting.MAX_NORM) < INF) & (
                first > limit.to(tl.float64) * limit.to(tl.float64)
            ):
                second = rescaled_sum(chunk, clamped, tl.where(clamped < SMALLEST_SUM, limit, 0.0), limit)
    elif KIND == Norm.MAGNITUDES:
        total, _peak, _clamped = reduce_chunk(chunk, Norm.MAGNITUDES, (), aligned)
        first = total.to(tl.float64)
    else:
        _total, peak, _clamped = reduce_chunk(chunk, Norm.PEAK, (), aligned)
        first = peak.to(tl.float64)
        if KIND == Norm.POWERS:
            peak_log = log2_parts(peak)
            order = load_setting(settings, StepSetting.ORDER).to(tl.float32)
            total, _peak, _clamped = reduce_chunk(chunk, Norm.POWERS, (order, peak_log), aligned)
            second = total.to(tl.float64)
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
        row = rows + tl.load(owners + chunk)
        address, group = tl.load(row + Row.GRAD), settings + tl.load(row + Row.GROUP)
        start, count = extent(row, chunk)
        raw, clipped = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
        if address != ABSENT:
            raw, clipped = measure_chunk(
                (address, start, count), settings, group, Access.STREAMED if STREAMS else Access.WIDE
            )
        tl.store(partials + chunk * Partial.COUNT + Partial.RAW, raw)
        tl.store(partials + chunk * Partial.COUNT + Partial.CLIPPED, clipped)
        chunk += programs


@functools.cache
def measure_pass(spec: NormSpec) -> Pass:
    if spec.kind == Norm.UNITS:
        return units_pass(spec)
    kernel = Kernel(_measure, f"measure_{spec.name}", REGISTERS, DTYPE=spec.grad, KIND=spec.kind, CLAMPS=spec.clamps)
    tensors = attrgetter("rows", "owners", "settings", "partials")
    limits = Limits(instructions_per_element=POWERS_INSTRUCTIONS if spec.kind == Norm.POWERS else READ_INSTRUCTIONS)
    traits = Traits(limits, Blocks.CONSECUTIVE, guarded_arithmetic=spec.clamps)
    return Pass(kernel, tensors, CANDIDATES, tuple(spec.streams.items()), spec.bytes_moved, Row.STATE, traits)


def measure(tables: Tables, spec: NormSpec, span: Span) -> Launch:
    return as_launch("measure", tuning.bind(Walk(measure_pass(spec), tables, span)))
