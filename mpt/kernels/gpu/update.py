"""The updating pass in Triton."""

import functools
from collections.abc import Iterable

import triton.language as tl

from mpt.kernels.gpu.blocks import NARROW, RAGGED, WIDE, extent, load_tuple, misalignment
from mpt.kernels.gpu.jit import Kernel, compile_kernel, launch
from mpt.kernels.layout import ACTIVE, COEFS, COLUMNS, GRAD, NONFINITE, WEIGHT, Span, Table, Variant
from mpt.kernels.primitives import PER_VARIANT, Const, Lanes, Several
from mpt.kernels.tile import constants, update_tile

GRAD_DTYPE = WEIGHT_DTYPE = REPORTS = PER_VARIANT


def sweep(work: Several, done: Lanes, end: Lanes, lanes: Const, access: Const, grad_access: Const) -> Lanes:
    """Updates a chunk's elements from `done` up to `end`, and returns how far it came."""
    row, coefs, status, start = work[0], work[1], work[2], work[3]
    while done < end:
        at, left = start + done, end - done
        written = update_tile(row, coefs, (at, left, lanes, access), (at, left, lanes, grad_access))
        if REPORTS:
            faulty = (written - written != 0.0) & (tl.arange(0, lanes) < left)
            tl.store(status + NONFINITE + tl.zeros((lanes,), tl.int32), 1, faulty)
        done += lanes
    return done


def _update(
    rows: Lanes, owners: Lanes, all_coefs: Lanes, status: Lanes, first: int, end: int, BLOCK: tl.constexpr
) -> None:
    chunk = first + tl.program_id(0)
    while chunk < end:
        index = tl.load(owners + chunk)
        row, coefs = load_tuple(rows + index * COLUMNS, COLUMNS), load_tuple(all_coefs + index * COEFS, COEFS)
        start, count = extent(rows + index * COLUMNS, chunk)
        if coefs[ACTIVE] != 0.0:
            work = (row, coefs, status, start)
            done = tl.zeros((), tl.int32)
            # Masters and moments are aligned by whoever allocates them. Gradients often are not, under DDP
            # and FSDP2, and that must not narrow the other streams.
            if misalignment(row[WEIGHT], WEIGHT_DTYPE) == 0:
                if misalignment(row[GRAD], GRAD_DTYPE) == 0:
                    done = sweep(work, done, count & -BLOCK, BLOCK, WIDE, WIDE)
                else:
                    done = sweep(work, done, count & -BLOCK, BLOCK, WIDE, NARROW)
            sweep(work, done, count, BLOCK // 2, RAGGED, RAGGED)
        chunk += tl.num_programs(0)


@functools.cache
def _kernel(variant: Variant) -> Kernel:
    return compile_kernel(_update, f"update_{variant.name}", **constants(variant))


def warm_up(table: Table, spans: Iterable[tuple[Variant, Span]]) -> None:
    for variant, _ in spans:
        _kernel(variant)


def update(table: Table, variant: Variant, span: Span) -> None:
    tensors = (table.rows, table.owners, table.coefs, table.status)
    launch(_kernel(variant), span.end - span.first, *tensors, span.first, span.end, BLOCK=1024)
