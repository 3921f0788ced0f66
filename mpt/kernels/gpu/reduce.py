"""The pass that takes a rule's reductions, in Triton. It only reads.

Sums are in float64, where no fp32 value's square overflows or underflows.
"""

import functools

import triton.language as tl

from mpt.kernels.gpu import tuning
from mpt.kernels.gpu.blocks import VECTOR, Access, add_up, extent, load_tuple, misalignment
from mpt.kernels.gpu.broadcast import locate_factors
from mpt.kernels.gpu.jit import MOST_REGISTERS, Kernel, as_launch
from mpt.kernels.gpu.passes import Pass, Setting, Walk
from mpt.kernels.gpu.update import state_misalignment, vector_for
from mpt.kernels.launches import Launch
from mpt.kernels.primitives import PER_VARIANT, Const, Lanes, Several
from mpt.kernels.specs import ReduceSpec
from mpt.kernels.tables import Coef, Row, Span, Tables
from mpt.kernels.tile import reduce_tile, reduction_constants
from mpt.kernels.traits import Blocks, Limits, Traits

GRAD_DTYPE = WEIGHT_DTYPE = HAS_UNITS = ROW_COLUMNS = COEF_COLUMNS = FIRST = COUNT = SQUARED = PER_VARIANT

REGISTERS = 128
# The block is not a choice here: element i of a chunk joins sum i % SUMS, and the sums are then added in pairs.
SUMS = 1024
CANDIDATES = (
    Setting(SUMS, 4, False),
    Setting(SUMS, 4, False, 4),
    Setting(SUMS, 8, False),
    Setting(SUMS, 8, False, 2),
    Setting(SUMS, 4, True),
    Setting(SUMS, 8, True),
)


def sweep(work: Several, totals: Several, done: Lanes, end: Lanes, access: Const, grad_access: Const) -> Several:
    """Adds a chunk's elements from `done` up to `end` to the running sums."""
    row, coefs, factors, start = work
    while done < end:
        at, left = start + done, end - done
        operands = reduce_tile(row, coefs, factors, (at, left, SUMS, access), (at, left, SUMS, grad_access))
        added: Several = ()
        for k in tl.static_range(COUNT):
            value = operands[k]
            if access == Access.RAGGED:
                value = tl.where(tl.arange(0, SUMS) < left, value, 0.0)
            wide = value.to(tl.float64)
            # The square is exact, so fusing changes no bit.
            added = added + (tl.fma(wide, wide, totals[k]) if (SQUARED >> k) & 1 else totals[k] + wide,)  # noqa: RUF005
        totals = added
        done += SUMS
    return totals


def _reduce(
    rows: Lanes,
    owners: Lanes,
    all_coefs: Lanes,
    factors: Lanes,
    reduced: Lanes,
    reductions: int,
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
        count = tl.where(coefs[Coef.ACTIVE] != 0.0, count, 0)
        work = (row, coefs, locate_factors(factors, row, start) if HAS_UNITS else factors, start)
        totals: Several = ()
        for _ in tl.static_range(COUNT):
            totals = totals + (tl.zeros((SUMS,), tl.float64),)  # noqa: RUF005
        wide = tl.where((state_misalignment(row) | misalignment(row[Row.WEIGHT], WEIGHT_DTYPE)) == 0, count & -SUMS, 0)
        if misalignment(row[Row.GRAD], GRAD_DTYPE) == 0:
            totals = sweep(work, totals, tl.zeros((), tl.int32), wide, aligned, aligned)
        else:
            totals = sweep(work, totals, tl.zeros((), tl.int32), wide, aligned, Access.NARROW)
        totals = sweep(work, totals, wide, count, Access.RAGGED, Access.RAGGED)
        for k in tl.static_range(COUNT):
            tl.store(reduced + chunk * reductions + FIRST + k, add_up(totals[k]))
        chunk += programs


def _arguments(tables: Tables) -> Several:
    return tables.rows, tables.owners, tables.coefs, tables.factors, tables.reduced, tables.reduced.shape[1]


@functools.cache
def reduce_pass(spec: ReduceSpec) -> Pass:
    # Each sum takes 16 registers of a thread, and each stream or the units' factors up to 10.
    is_small = len(spec.reduction.squared) <= 2 and len(spec.streams) <= 5 and not spec.update.units
    is_small = is_small and not spec.update.rule.facts  # such rules have means, and mostly rows or columns
    registers = REGISTERS if is_small else MOST_REGISTERS
    vector = vector_for(spec.streams) if spec.update.rule.has_axes else VECTOR
    kernel = Kernel(_reduce, f"reduce_{spec.name}", registers, VECTOR=vector, **reduction_constants(spec))
    traits = Traits(Limits(registers=registers), Blocks.UNROLLED)
    streams, sums, headers = tuple(spec.streams.items()), spec.update.rule.sums, spec.update.headers
    job = Pass(kernel, _arguments, CANDIDATES, streams, spec.bytes_moved, spec.update.width, traits, sums, headers)
    return job._replace(rule=spec.update.rule)


def reduce(tables: Tables, spec: ReduceSpec, span: Span) -> Launch:
    return as_launch("reduce", tuning.bind(Walk(reduce_pass(spec), tables, span)))
