"""The updating pass in Triton."""

import functools
from collections.abc import Mapping
from operator import attrgetter

import triton.language as tl

from mpt.kernels.gpu import tuning
from mpt.kernels.gpu.blocks import VECTOR, Access, any_in_vector, extent, load_tuple, misalignment
from mpt.kernels.gpu.broadcast import locate_factors
from mpt.kernels.gpu.jit import MOST_REGISTERS, Kernel, as_launch
from mpt.kernels.gpu.passes import Pass, Setting, Walk
from mpt.kernels.launches import Launch
from mpt.kernels.noise import chunk_keys
from mpt.kernels.primitives import PER_VARIANT, Const, Lanes, Several, as_bits
from mpt.kernels.slots import Extent
from mpt.kernels.specs import Dtype, UpdateSpec
from mpt.kernels.tables import CHUNK, Coef, Row, Span, Status, Tables
from mpt.kernels.tile import constants, scales_once, update_tile, with_one_scaling
from mpt.kernels.traits import Blocks, Limits, Traits

GRAD_DTYPE = WEIGHT_DTYPE = HAS_UNITS = FLAGS_NONFINITE = PER_VARIANT
MASTER_DTYPE = HAS_MASTER = STATE_DTYPES = STATE_STREAMS = WALKED = ROW_COLUMNS = COEF_COLUMNS = PER_VARIANT

REGISTERS = 80  # leaves room for 24 warps on a multiprocessor

# Eight elements for each thread take fewer instructions than four, and give AMD's wider warps 128-bit accesses.
CANDIDATES = (
    Setting(1024, 4, False),
    Setting(1024, 4, False, 6),
    Setting(1024, 4, True),
    Setting(1024, 4, True, 6),
    Setting(2048, 8, False),
    Setting(2048, 8, False, 3),
    Setting(2048, 8, True),
    Setting(2048, 8, True, 3),
)


def flag_nonfinite(status: Lanes, faulty: Lanes, lanes: Const, access: Const) -> None:
    # This store takes one element from each thread. Folding a thread's vector first saves a shuffle through
    # shared memory.
    if access != Access.RAGGED:
        faulty = any_in_vector(faulty, lanes)
    tl.store(status + Status.NONFINITE + tl.zeros(faulty.shape, tl.int32), 1, faulty)


def sweep(work: Several, done: Lanes, end: Lanes, lanes: Const, access: Const, grad_access: Const) -> Lanes:
    """Updates a chunk's elements from `done` up to `end`, and returns how far it came."""
    row, coefs, factors, keys, status, start = work
    if access != Access.RAGGED:
        coefs = with_one_scaling(coefs)
    while done < end:
        at, left = start + done, end - done
        written = update_tile(row, coefs, factors, keys, (at, left, lanes, access), (at, left, lanes, grad_access))
        if FLAGS_NONFINITE:
            flag_nonfinite(status, (written - written != 0.0) & (tl.arange(0, lanes) < left), lanes, access)
        done += lanes
    return done


def state_misalignment(row: Several) -> Lanes:
    """Zero if the master and the state all allow wide accesses. Users may supply any of them."""
    off = tl.zeros((), tl.int64)
    if HAS_MASTER:
        off |= misalignment(row[Row.MASTER], MASTER_DTYPE)
    for k in tl.static_range(STATE_STREAMS):
        if (WALKED >> k) & 1:
            off |= misalignment(row[Row.STATE + k], (STATE_DTYPES >> 8 * k) & 255)
    return off


def _update(
    rows: Lanes,
    owners: Lanes,
    all_coefs: Lanes,
    status: Lanes,
    factors: Lanes,
    first: int,
    end: int,
    programs: int,
    BLOCK: tl.constexpr,
    STREAMS: tl.constexpr,
) -> None:
    aligned: tl.constexpr = Access.STREAMED if STREAMS else Access.WIDE
    chunk = first + tl.program_id(0)
    while chunk < end:
        offset = tl.load(owners + chunk)
        row, coefs = load_tuple(rows + offset, ROW_COLUMNS), load_tuple(all_coefs + offset, COEF_COLUMNS)
        start, count = extent(rows + offset, chunk)
        if coefs[Coef.ACTIVE] != 0.0:
            keys = chunk_keys(row[Row.NOISE].to(tl.int32), as_bits(coefs[Coef.STEP]), (start // CHUNK).to(tl.int32))
            work = (row, coefs, locate_factors(factors, row, start) if HAS_UNITS else factors, keys, status, start)
            done = tl.zeros((), tl.int32)
            # The masked loop at the end takes the whole chunk if the gradients need several scalings, or if a tensor
            # that is written is misaligned. Gradients often are, under DDP and FSDP2, and that must not narrow the
            # other streams.
            wide = tl.where((state_misalignment(row) == 0) & scales_once(coefs), count, 0)
            if misalignment(row[Row.WEIGHT], WEIGHT_DTYPE) == 0:
                if misalignment(row[Row.GRAD], GRAD_DTYPE) == 0:
                    done = sweep(work, done, wide & -BLOCK, BLOCK, aligned, aligned)
                else:
                    done = sweep(work, done, wide & -BLOCK, BLOCK, aligned, Access.NARROW)
            sweep(work, done, count, BLOCK // 2, Access.RAGGED, Access.RAGGED)
        chunk += programs


def vector_for(streams: Mapping[int, Dtype]) -> int:
    """The elements in a 128-bit access to the widest of them."""
    return VECTOR if Dtype.FP32 in streams.values() else 2 * VECTOR


def _registers(spec: UpdateSpec) -> int:
    """The register limit. It is higher for 16- or 8-bit state and large rules: fewer warps fit, but none spills."""
    slots, coefs = sum(slot.extent < Extent.TENSOR for slot in spec.rule.slots), spec.rule.coefs
    if spec.rule.has_axes:
        return MOST_REGISTERS
    if spec.headers:
        return 128 if slots <= 2 and coefs <= 11 else MOST_REGISTERS
    keeps_old_weight = any(slot.starts_from_weight for slot in spec.rule.slots)
    is_crowded = spec.state != Dtype.FP32 or (spec.units and keeps_old_weight)  # by the noise, or by the factors
    if slots <= (2 if is_crowded else 3) and coefs <= 11:
        return REGISTERS
    return 128 if slots + keeps_old_weight <= 4 and coefs <= 24 else MOST_REGISTERS


@functools.cache
def update_pass(spec: UpdateSpec) -> Pass:
    registers = _registers(spec)
    # Each thread works out the header of every block that it has a part of, so longer vectors save instructions.
    # The same goes for finding its row and its column.
    is_long = (spec.headers or spec.rule.has_axes) and not spec.units
    accesses = {
        "VECTOR": vector_for(spec.streams) if is_long else VECTOR,
        "IN_PAIRS": not spec.units and not spec.rule.has_axes,
    }
    kernel = Kernel(_update, f"update_{spec.name}", registers, **accesses, **constants(spec))
    tensors = attrgetter("rows", "owners", "coefs", "status", "factors")
    candidates: tuple[Setting, ...] = CANDIDATES
    if spec.units and spec.rule.slots:  # the factors and their addresses leave no room for eight elements
        candidates = tuple(setting._replace(block=setting.block // 2) for setting in CANDIDATES)
    traits = Traits(Limits(registers=registers, shared_bytes=0), Blocks.UNROLLED)
    streams = tuple(spec.streams.items())
    job = Pass(kernel, tensors, candidates, streams, spec.bytes_moved, spec.width, traits)
    # It seldom stores some slots, or the master of a weight that it keeps. But its code has those stores.
    seldom = [
        Row.STATE + k for k in range(spec.rule.updated) if not spec.rule.slots[k].changes_often and not spec.emitted
    ]
    written = (*spec.written, *seldom, *[Row.MASTER] * (spec.rule.keeps_weight and Row.MASTER in spec.streams))
    return job._replace(headers=spec.headers, rule=spec.rule, read=spec.read, written=written)


def update(tables: Tables, spec: UpdateSpec, span: Span) -> Launch:
    return as_launch("update", tuning.bind(Walk(update_pass(spec), tables, span)))
