"""Sums over a dimension, on the CPU; see `tables.Band`."""

import functools
import operator

import torch

from mpt.kernels.cpu import threads, vectors
from mpt.kernels.cpu.broadcast import quotient
from mpt.kernels.cpu.jit import Pointer, claim, compile_kernel, floats, int64s, take
from mpt.kernels.cpu.lanes import traced
from mpt.kernels.cpu.threads import Arg
from mpt.kernels.cpu.vectors import F32, I64, Variable, Vector, VectorTile, constant, where
from mpt.kernels.launches import Launch
from mpt.kernels.primitives import PER_VARIANT
from mpt.kernels.specs import AxisSpec
from mpt.kernels.tables import Band, Coef, Parts, Span, Tables
from mpt.kernels.tile import axis_constants, reduce_tile

sum_band = ROW_COLUMNS = COEF_COLUMNS = EMITS = TARGETS = DOWN = ACROSS = PER_VARIANT

BAND_SHAPE = (256, 4096)  # the running sums of one line stay in the L1 cache
_LANES, _GATHERED = 32, 8  # elements at a time
_AHEAD = 1024


def _targets(row: tuple[Vector, ...], which: int, offset: Vector) -> dict[int, Vector]:
    return {k: row[TARGETS >> 8 * k & 255] + 4 * offset for k in range(EMITS) if which >> k & 1}


def _sum_lines(at: Vector, coefs_at: Vector, factors: Vector, band_at: Vector) -> None:
    row, coefs = vectors.read_tuple(at, I64, ROW_COLUMNS), vectors.read_tuple(coefs_at, F32, COEF_COLUMNS)
    band, zero = vectors.read_tuple(band_at, I64, Band.COUNT), constant(at, I64, 0)
    down, across = _targets(row, DOWN, band[Band.DOWN]), _targets(row, ACROSS, band[Band.ACROSS])
    for place in vectors.tiles(zero, band[Band.WIDTH], _LANES, 0):
        for address in down.values():
            vectors.write(address, place, constant(at, F32, 0.0))
    for line in vectors.whole_tiles(zero, band[Band.LINES], 1):
        totals = {k: {n: Variable(constant(at, F32, 0.0, n)) for n in (_LANES, 1)} for k in across}
        for place in vectors.tiles(zero, band[Band.WIDTH], _LANES, 0):
            tile = VectorTile(band[Band.START] + line.at * band[Band.PITCH] + place.at, place.lanes, _AHEAD)
            values = reduce_tile(row, coefs, factors, tile, tile)
            for k, address in down.items():
                vectors.write(address, place, vectors.read(address, F32, place) + values[k])
            for k in across:
                totals[k][tile.lanes].set(totals[k][tile.lanes].get() + values[k])
        for k, address in across.items():
            vectors.write(address, line, totals[k][_LANES].get().fold(operator.add) + totals[k][1].get())


def _sum_gathered(at: Vector, coefs_at: Vector, factors: Vector, band_at: Vector) -> None:
    row, coefs = vectors.read_tuple(at, I64, ROW_COLUMNS), vectors.read_tuple(coefs_at, F32, COEF_COLUMNS)
    band, zero = vectors.read_tuple(band_at, I64, Band.COUNT), constant(at, I64, 0)
    down, width = _targets(row, DOWN, band[Band.DOWN]), band[Band.WIDTH]
    for place in vectors.whole_tiles(zero, width, _GATHERED):
        lanes = place.at + vectors.lane_numbers(at, I64, _GATHERED)
        lanes = where(lanes < width, lanes, width - 1)  # those past the end take the last sum again
        first = band[Band.START] + lanes + quotient(band[Band.PHASE] + lanes, band[Band.PITCH]) * band[Band.GAP]
        totals = {k: Variable(constant(at, F32, 0.0, _GATHERED)) for k in down}
        for line in vectors.whole_tiles(zero, band[Band.LINES], 1):
            tile = VectorTile(first + line.at * band[Band.PITCH], _GATHERED)
            values = reduce_tile(row, coefs, factors, tile, tile)
            for k, total in totals.items():
                total.set(total.get() + values[k])
        for k, address in down.items():
            for lane in range(_GATHERED):
                vectors.write(address, VectorTile(lanes.pick([lane]), 1), totals[k].get().pick([lane]))


def _sum_bands(shared: Pointer) -> None:
    first, end = claim(shared)
    while first < end:
        for index in range(first, end):
            band = shared[Arg.COUNT] + 8 * Band.COUNT * index
            owner = int64s(band)[Band.OWNER]
            row, coefs = shared[Arg.ROWS] + 8 * owner, shared[Arg.COEFS] + 4 * owner
            if floats(coefs)[Coef.ACTIVE] != 0:
                sum_band((row, coefs, shared[Arg.FACTORS], band))
        first, end = claim(shared)


@functools.cache
def _kernel(spec: AxisSpec) -> threads.Kernel:
    body = traced(_sum_gathered if spec.across is None else _sum_lines, **axis_constants(spec))
    return compile_kernel(_sum_bands, f"{spec.variant}_{spec.update.key}", sum_band=body)


def sum_bands(tables: Tables, spec: AxisSpec, bands: torch.Tensor, elements: int) -> Launch:
    return threads.parallel("reduce", _kernel(spec), tables, Span(0, len(bands), elements), bands)


def _add_parts(arguments: Pointer) -> None:
    scratch, table, count = take(arguments, 3)
    for index in range(count):
        run = int64s(table + 8 * Parts.COUNT * index)
        sums = floats(scratch + 4 * run[Parts.START])
        for k in range(run[Parts.WIDTH] if run[Parts.PARTS] == 0 else 0):
            sums[k] = 0.0
        for part in range(1, run[Parts.PARTS]):
            more = floats(scratch + 4 * (run[Parts.START] + part * run[Parts.PITCH]))
            for k in range(run[Parts.WIDTH]):
                sums[k] += more[k]


@functools.cache
def _adding_kernel() -> threads.Kernel:
    return compile_kernel(_add_parts, "add_parts")


def add_parts(scratch: torch.Tensor, parts: torch.Tensor) -> Launch:
    return threads.serial("add_parts", _adding_kernel(), scratch, parts, len(parts))
