"""Sums over a dimension, in Triton; see `tables.Band`. A program is one warp, so it adds up a line by shuffles."""

# Triton cannot unpack a tuple into another.
# ruff: noqa: RUF005

import functools
from operator import attrgetter

import torch
import triton.language as tl

from mpt.kernels.gpu.blocks import VECTOR, Access, add_up, load_tuple, misalignment, typed
from mpt.kernels.gpu.broadcast import load_factors_anywhere
from mpt.kernels.gpu.jit import MOST_REGISTERS, Kernel, as_launch
from mpt.kernels.gpu.passes import Pass, Setting, Walk
from mpt.kernels.gpu.update import state_misalignment, vector_for
from mpt.kernels.launches import Launch
from mpt.kernels.primitives import PER_VARIANT, Const, Lanes, Several
from mpt.kernels.specs import AxisSpec, Dtype
from mpt.kernels.tables import PARTS_WIDTH, Band, Coef, Parts, Row, Span, Tables
from mpt.kernels.tile import axis_constants, reduce_tile
from mpt.kernels.traits import Blocks, Limits, Traits

GRAD_DTYPE = WEIGHT_DTYPE = ROW_COLUMNS = COEF_COLUMNS = EMITS = TARGETS = DOWN = ACROSS = GATHERS = PER_VARIANT

# Never tuned: they fix the order of the additions.
LINES, WIDTH = BAND_SHAPE = (128, 256)
DEPTH = 4  # full lines whose loads are in flight together
PARTS_DEPTH = 8


def target(row: Several, k: Const, offset: Lanes) -> Lanes:
    return typed(row[(TARGETS >> 8 * k) & 255], Dtype.FP32) + offset


def add_line(work: Several, totals: Several, values: Several, line: Lanes, access: Const) -> Several:
    row, band = work[0], work[3]
    added: Several = ()
    for k in tl.static_range(EMITS):
        added = added + (totals[k] + values[k] if (DOWN >> k) & 1 else totals[k],)
        if (ACROSS >> k) & 1:
            value = values[k]
            if access == Access.RAGGED:
                value = tl.where(tl.arange(0, WIDTH) < band[Band.WIDTH], value, 0.0)
            tl.store(target(row, k, band[Band.ACROSS] + line), add_up(value))
    return added


def sweep(work: Several, first: Lanes, depth: Const, access: Const, grad_access: Const) -> None:
    """Sums a whole band. `first` is its first line's `Tile.START`."""
    row, coefs, factors, band = work
    left = band[Band.WIDTH].to(tl.int32)
    totals: Several = ()
    for _ in tl.static_range(EMITS):
        totals = totals + (tl.zeros((WIDTH,), tl.float32),)
    line = tl.zeros((), tl.int64)
    while line < band[Band.LINES]:
        values: Several = ()
        for k in tl.static_range(depth):
            at = first + (line + k) * band[Band.PITCH]
            values = values + (
                reduce_tile(row, coefs, factors, (at, left, WIDTH, access), (at, left, WIDTH, grad_access)),
            )
        for k in tl.static_range(depth):
            totals = add_line(work, totals, values[k], line + k, access)
        line += depth
    for k in tl.static_range(EMITS):
        if (DOWN >> k) & 1:
            tl.store(target(row, k, band[Band.DOWN]) + tl.arange(0, WIDTH), totals[k], tl.arange(0, WIDTH) < left)


def _sum_bands(rows: Lanes, all_coefs: Lanes, factors: Lanes, bands: Lanes) -> None:
    band = load_tuple(bands + tl.program_id(0).to(tl.int64) * Band.COUNT, Band.COUNT)
    row, coefs = (
        load_tuple(rows + band[Band.OWNER], ROW_COLUMNS),
        load_tuple(all_coefs + band[Band.OWNER], COEF_COLUMNS),
    )
    work, start = (row, coefs, factors, band), band[Band.START]
    if coefs[Coef.ACTIVE] != 0.0:
        if GATHERS:
            lanes = tl.minimum(tl.arange(0, WIDTH), band[Band.WIDTH] - 1)  # those past the end repeat the last
            gaps = (band[Band.PHASE] + lanes) // band[Band.PITCH]
            sweep(work, start + lanes + gaps * band[Band.GAP], 1, Access.GATHERED, Access.GATHERED)
        else:
            off = state_misalignment(row) | misalignment(row[Row.WEIGHT], WEIGHT_DTYPE)
            off |= ((start | band[Band.PITCH]) & (VECTOR - 1)) | (band[Band.LINES] & (DEPTH - 1))
            if (off | (band[Band.WIDTH] ^ WIDTH)) != 0:
                sweep(work, start, 1, Access.RAGGED, Access.RAGGED)
            elif misalignment(row[Row.GRAD], GRAD_DTYPE) == 0:
                sweep(work, start, DEPTH, Access.WIDE, Access.WIDE)
            else:
                sweep(work, start, DEPTH, Access.WIDE, Access.NARROW)


@functools.cache
def _pass(spec: AxisSpec) -> Pass:
    accesses = {"VECTOR": vector_for(spec.streams), "load_factors": load_factors_anywhere}
    name = f"sum_{spec.variant}_{spec.update.name}"
    kernel = Kernel(_sum_bands, name, MOST_REGISTERS, **accesses, **axis_constants(spec))
    tensors, streams = attrgetter("rows", "coefs", "factors"), tuple(spec.streams.items())
    traits = Traits(Limits(), Blocks.UNROLLED)
    return Pass(kernel, tensors, (Setting(WIDTH, 1, False),), streams, spec.bytes_moved, spec.update.width, traits)


def sum_bands(tables: Tables, spec: AxisSpec, bands: torch.Tensor, elements: int) -> Launch:
    job = _pass(spec)
    kernel = job.kernel.bind(len(bands), *job.tensors(tables), bands, warps=1)
    walk = None if spec.across is None else Walk(job, tables, Span(0, len(bands), elements))  # for the audit
    return as_launch("reduce", kernel._replace(walk=walk))


def _add_parts(scratch: Lanes, table: Lanes) -> None:
    run = load_tuple(table + tl.program_id(0).to(tl.int64) * Parts.COUNT, Parts.COUNT)
    lanes = tl.arange(0, PARTS_WIDTH)
    at, total = scratch + run[Parts.START] + lanes, tl.zeros((PARTS_WIDTH,), tl.float32)
    done = tl.zeros((), tl.int64)
    while done < run[Parts.PARTS]:
        loaded: Several = ()
        for k in tl.static_range(PARTS_DEPTH):
            exists = lanes < tl.where(done + k < run[Parts.PARTS], run[Parts.WIDTH], 0)
            loaded = loaded + (tl.load(at + (done + k) * run[Parts.PITCH], exists, other=0.0),)
        for k in tl.static_range(PARTS_DEPTH):
            total += loaded[k]
        done += PARTS_DEPTH
    tl.store(at, total, lanes < run[Parts.WIDTH])


@functools.cache
def _adding_kernel() -> Kernel:
    return Kernel(_add_parts, "add_parts", MOST_REGISTERS)


def add_parts(scratch: torch.Tensor, parts: torch.Tensor) -> Launch:
    return as_launch("add_parts", _adding_kernel().bind(len(parts), scratch, parts, warps=8))
