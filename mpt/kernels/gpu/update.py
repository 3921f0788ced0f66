"""The updating pass in Triton."""

import functools
from operator import attrgetter

import triton.language as tl

from mpt.kernels.gpu import tuning
from mpt.kernels.gpu.blocks import (
    NARROW,
    RAGGED,
    STREAMED,
    WIDE,
    any_in_vector,
    extent,
    load_tuple,
    locate_factors,
    misalignment,
)
from mpt.kernels.gpu.jit import Kernel
from mpt.kernels.gpu.passes import Pass, Setting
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
    Span,
    Table,
    Variant,
)
from mpt.kernels.noise import chunk_keys
from mpt.kernels.primitives import PER_VARIANT, Const, Lanes, Several, as_bits
from mpt.kernels.tile import constants, update_tile

GRAD_DTYPE = WEIGHT_DTYPE = HAS_UNITS = REPORTS = PER_VARIANT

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


def report(status: Lanes, faulty: Lanes, lanes: Const, access: Const) -> None:
    # This store takes one element from each thread. Folding a thread's vector first saves a shuffle through
    # shared memory.
    if access != RAGGED:
        faulty = any_in_vector(faulty, lanes)
    tl.store(status + NONFINITE + tl.zeros(faulty.shape, tl.int32), 1, faulty)


def sweep(work: Several, done: Lanes, end: Lanes, lanes: Const, access: Const, grad_access: Const) -> Lanes:
    """Updates a chunk's elements from `done` up to `end`, and returns how far it came."""
    row, coefs, factors, keys, status, start = work
    while done < end:
        at, left = start + done, end - done
        written = update_tile(row, coefs, factors, keys, (at, left, lanes, access), (at, left, lanes, grad_access))
        if REPORTS:
            report(status, (written - written != 0.0) & (tl.arange(0, lanes) < left), lanes, access)
        done += lanes
    return done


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
    aligned: tl.constexpr = STREAMED if STREAMS else WIDE
    chunk = first + tl.program_id(0)
    while chunk < end:
        index = tl.load(owners + chunk)
        row, coefs = load_tuple(rows + index * COLUMNS, COLUMNS), load_tuple(all_coefs + index * COEFS, COEFS)
        start, count = extent(rows + index * COLUMNS, chunk)
        if coefs[ACTIVE] != 0.0:
            keys = chunk_keys(row[NOISE].to(tl.int32), as_bits(coefs[COUNT]), (start // CHUNK).to(tl.int32))
            work = (row, coefs, locate_factors(factors, row, start) if HAS_UNITS else factors, keys, status, start)
            done = tl.zeros((), tl.int32)
            # Masters and moments are aligned by whoever allocates them. Gradients often are not, under DDP
            # and FSDP2, and that must not narrow the other streams.
            if misalignment(row[WEIGHT], WEIGHT_DTYPE) == 0:
                if misalignment(row[GRAD], GRAD_DTYPE) == 0:
                    done = sweep(work, done, count & -BLOCK, BLOCK, aligned, aligned)
                else:
                    done = sweep(work, done, count & -BLOCK, BLOCK, aligned, NARROW)
            sweep(work, done, count, BLOCK // 2, RAGGED, RAGGED)
        chunk += programs


@functools.cache
def update_pass(variant: Variant) -> Pass:
    kernel = Kernel(_update, f"update_{variant.name}", REGISTERS, **constants(variant))
    tensors = attrgetter("rows", "owners", "coefs", "status", "factors")
    candidates: tuple[Setting, ...] = CANDIDATES
    if variant.units and variant.rule.moments:  # the factors and their addresses leave no room for eight elements
        candidates = tuple(setting._replace(block=setting.block // 2) for setting in CANDIDATES)
    return Pass(kernel, tensors, candidates, tuple(variant.streams.items()), variant.bytes_moved)


def update(table: Table, variant: Variant, span: Span) -> None:
    tuning.launch(update_pass(variant), table, span)
