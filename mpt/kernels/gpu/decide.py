"""The decision between the two passes, in one Triton program."""

import functools
from collections.abc import Callable

import torch
import triton.language as tl

from mpt.kernels.decisions import clip_and_skip, gradient_coefs, has_finite_norm, is_at_fault, tally
from mpt.kernels.gpu.blocks import load_setting, load_settings, load_tuple
from mpt.kernels.gpu.jit import MOST_REGISTERS, BoundKernel, Kernel, as_launch
from mpt.kernels.launches import Launch
from mpt.kernels.primitives import INF, PER_VARIANT, Const, Lanes, Several, as_float64
from mpt.kernels.specs import Rule
from mpt.kernels.tables import ABSENT, Coef, GroupSetting, Partial, Row, Status, StepSetting, Tables, Verdict

prepare_rule = HYPERS = RULE_SUMS = COEFS = SCALAR_COLUMN = SCALARS = FACTS = SCALAR_SLOTS = PER_VARIANT

# Never tuned: together these fix the tree of `tl.sum`.
WARPS, SUMS = 8, 2048
ROWS = 32 * WARPS  # one row for each thread

# `_decide` waits for memory once for each SUMS chunks. With more chunks than this, a launch of `_fold` is quicker.
FOLD_ABOVE = 16 * SUMS
FOLD_LANES, FOLD_DEPTH = 64, 32  # threads of a program, and the loads that each has in flight


def _fold(values: Lanes, folded: Lanes, count: int) -> None:
    """Does the loop of `sum_totals` in many programs. Its running sums are independent, so no bit changes."""
    lanes = tl.program_id(0) * FOLD_LANES + tl.arange(0, FOLD_LANES)
    total = tl.zeros((FOLD_LANES,), tl.float64)
    done = 0
    while done < count:
        loaded: Several = ()
        for k in tl.static_range(FOLD_DEPTH):
            at = done + k * SUMS * Partial.COUNT + lanes
            loaded = loaded + (tl.load(values + at, at < count, other=0.0),)  # noqa: RUF005
        for k in tl.static_range(FOLD_DEPTH):
            total += loaded[k]
        done += FOLD_DEPTH * SUMS * Partial.COUNT
    tl.store(folded + lanes, total)


def sum_totals(totals: Lanes, count: Lanes) -> Several:
    raw, clipped = tl.zeros((SUMS,), tl.float64), tl.zeros((SUMS,), tl.float64)
    done = 0
    while done < count:
        at = done + tl.arange(0, SUMS)
        raw += tl.load(totals + at * Partial.COUNT + Partial.RAW, at < count, other=0.0)
        clipped += tl.load(totals + at * Partial.COUNT + Partial.CLIPPED, at < count, other=0.0)
        done += SUMS
    return tl.sum(raw), tl.sum(clipped)


def blame(tables: Several, chunks: Lanes, total: Lanes, unscale: Lanes, skips: Lanes) -> None:
    """Marks in the status the tensors that made the norm infinite or NaN."""
    rows, owners, partials, status = tables
    done = 0
    while done < chunks:
        at = done + tl.arange(0, ROWS)
        faulty = is_at_fault(
            tl.load(partials + at * Partial.COUNT + Partial.RAW, at < chunks, other=0.0), total, chunks, unscale
        )
        position = tl.load(rows + tl.load(owners + at, faulty, other=0) + Row.POSITION, faulty, other=0)
        tl.store(status + Status.BLAME + position, skips, faulty)
        done += ROWS


def scalar_at(row: Lanes, k: Const, active: Lanes) -> Lanes:
    return tl.load(row + SCALAR_COLUMN + k, active, other=0).to(tl.pointer_type(tl.float64))


def prepare_block(tables: Several, at: Lanes, sizes: Several, verdict: Several) -> None:
    rows, settings, all_coefs, all_sums, by_row = tables
    row_count, width, number, counts, by_row_count = sizes
    skip, unscale, factor = verdict
    row, coefs = rows + at * width, all_coefs + at * width
    ours = tl.load(row + Row.RULE, at < row_count, other=ABSENT) == number
    active = ours & (tl.where(skip, ABSENT, tl.load(row + Row.GRAD, at < row_count, other=ABSENT)) != ABSENT)
    position = tl.load(row + Row.POSITION, at < row_count, other=0)
    squares = tl.load(by_row + position * Partial.COUNT + Partial.RAW, position < by_row_count, other=0.0)
    active = active & has_finite_norm(squares)
    # Another rule's group may have fewer settings, so its lanes read from the table's start, and store nothing.
    group = settings + tl.where(ours, tl.load(row + Row.GROUP, at < row_count, other=0), 0)
    counter = tl.load(row + Row.STEP, active, other=0)
    step = tl.load(counter.to(tl.pointer_type(tl.float32)), counter != 0, other=0.0) + 1.0
    sign, limit = load_setting(group, GroupSetting.SIGN), load_setting(group, GroupSetting.CLIP_VALUE)
    hypers = load_settings(group, GroupSetting.HYPER, GroupSetting.HYPER + HYPERS)
    given: Several = ()
    for k in tl.static_range(SCALARS):
        given = given + (tl.load(scalar_at(row, k, active), active, other=1.0),)  # noqa: RUF005
    for k in tl.static_range(SCALARS, SCALARS + FACTS):
        given = given + (as_float64(tl.load(row + SCALAR_COLUMN + k, active, other=0)),)  # noqa: RUF005
    sums = load_tuple(all_sums + tl.where(ours, tl.load(row + Row.SUMS, at < row_count, other=0), 0), RULE_SUMS)
    prepared = gradient_coefs(unscale, factor, sign, limit) + prepare_rule(hypers, step.to(tl.int32), given, sums)

    tl.store(coefs + Coef.ACTIVE, tl.where(active, 1.0, 0.0), ours)
    tl.store(coefs + Coef.STEP, step, ours)
    for k in tl.static_range(COEFS):
        tl.store(coefs + Coef.UNSCALE + k, prepared[k].to(tl.float32), ours)
    tl.debug_barrier()  # the compiler may load a count or a scalar in more threads than the one that stores it
    for k in tl.static_range(len(prepared) - COEFS):
        writes = active & (tl.full(at.shape, 1 if k >= SCALAR_SLOTS else 0, tl.int32) + counts != 0)
        tl.store(scalar_at(row, k, active), prepared[COEFS + k], writes)
    tl.store(counter.to(tl.pointer_type(tl.float32)), step, tl.where(counts != 0, counter, 0) != 0)


def prepare_rows(tables: Several, sizes: Several, verdict: Several) -> None:
    """Writes the coefficients of each row whose rule has the given number, and perhaps counts the step."""
    done = 0
    while done < sizes[0]:
        prepare_block(tables, done + tl.arange(0, ROWS), sizes, verdict)
        done += ROWS


def _decide(
    rows: Lanes,
    settings: Lanes,
    coefs: Lanes,
    sums: Lanes,
    verdict: Lanes,
    by_row: Lanes,
    owners: Lanes,
    partials: Lanes,
    status: Lanes,
    norm_out: Lanes,
    totals: Lanes,
    row_count: int,
    width: int,
    number: int,
    counts_step: int,
    by_row_count: int,
    chunks: int,
    total_count: int,
) -> None:
    """Reaches the step's verdict, and prepares one rule's rows."""
    total, clipped = sum_totals(totals, total_count)
    norm, skip, overflow, unscale, factor = clip_and_skip(total, clipped, load_settings(settings, 0, StepSetting.COUNT))
    counts = tally(skip, overflow, load_tuple(status, Status.BLAME))
    tl.debug_barrier()  # every warp has read the status before one of them overwrites it
    tl.store(norm_out, norm.to(tl.float32))
    tl.store(verdict + Verdict.SKIP, skip.to(tl.float64))
    tl.store(verdict + Verdict.UNSCALE, unscale)
    tl.store(verdict + Verdict.FACTOR, factor)
    for k in tl.static_range(Status.BLAME):
        tl.store(status + k, counts[k])
    if skip & (total_count > 0) & ((norm < INF) == 0):
        blame((rows, owners, partials, status), chunks, total, unscale, counts[Status.SKIPS])
    sizes = (row_count, width, number, counts_step, by_row_count)
    prepare_rows((rows, settings, coefs, sums, by_row), sizes, (skip, unscale, factor))


def _prepare(
    rows: Lanes,
    settings: Lanes,
    coefs: Lanes,
    sums: Lanes,
    verdict: Lanes,
    by_row: Lanes,
    row_count: int,
    width: int,
    number: int,
    counts_step: int,
    by_row_count: int,
) -> None:
    """Prepares a further rule's rows, or the same again after reductions, by the verdict that `_decide` has left."""
    skip = tl.load(verdict + Verdict.SKIP) != 0.0
    unscale, factor = tl.load(verdict + Verdict.UNSCALE), tl.load(verdict + Verdict.FACTOR)
    sizes = (row_count, width, number, counts_step, by_row_count)
    prepare_rows((rows, settings, coefs, sums, by_row), sizes, (skip, unscale, factor))


@functools.cache
def _kernel(function: Callable[..., None], rule: Rule) -> Kernel:
    """Named as in `decide_adam` and `prepare_adam`."""
    name = f"{function.__name__.lstrip('_')}_{rule.name}"
    inputs = {"HYPERS": rule.hypers, "RULE_SUMS": rule.sums, "SCALARS": len(rule.scalars), "FACTS": len(rule.facts)}
    outputs = {"COEFS": Coef.RULE - Coef.UNSCALE + rule.coefs, "SCALAR_SLOTS": rule.scalar_slots}
    constants = {"prepare_rule": rule.prepare, "SCALAR_COLUMN": rule.scalar_column, **inputs, **outputs}
    return Kernel(function, name, MOST_REGISTERS, **constants)


@functools.cache
def _fold_kernel() -> Kernel:
    return Kernel(_fold, "fold_partials", registers=128)


def fold(totals: torch.Tensor) -> tuple[BoundKernel, torch.Tensor]:
    """The kernel that folds `totals`, and the SUMS rows that it writes."""
    folded = totals.new_empty((SUMS, Partial.COUNT))
    programs = folded.numel() // FOLD_LANES
    return _fold_kernel().bind(programs, totals, folded, totals.numel(), warps=FOLD_LANES // 32), folded


def decide(
    tables: Tables, rule: Rule, number: int, totals: torch.Tensor | None, counts: bool, by_row: torch.Tensor
) -> Launch:
    tensors = (tables.rows, tables.settings, tables.coefs, tables.sums, tables.verdict, by_row)
    sizes = (*tables.rows.shape, number, int(counts), len(by_row))
    if totals is None:
        return as_launch("decide", _kernel(_prepare, rule).bind(1, *tensors, *sizes, warps=WARPS))
    folds = []
    if len(totals) > FOLD_ABOVE:
        kernel, totals = fold(totals)
        folds.append(kernel)
    for_verdict = (tables.owners, tables.partials, tables.status, tables.norm, totals)
    arguments = (*tensors, *for_verdict, *sizes, len(tables.owners), len(totals))
    return as_launch("decide", *folds, _kernel(_decide, rule).bind(1, *arguments, warps=WARPS))
