"""The decision between the two passes, on the CPU."""

import functools
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numba import types

from mpt.kernels.cpu import threads, vectors
from mpt.kernels.cpu.jit import Pointer, compile_kernel, doubles, floats, group_settings, int32s, int64s, setting
from mpt.kernels.cpu.lanes import traced
from mpt.kernels.cpu.threads import Arg
from mpt.kernels.cpu.vectors import F32, F64, I64, Vector
from mpt.kernels.decisions import clip_and_skip, gradient_coefs, has_finite_norm, is_at_fault, tally
from mpt.kernels.launches import Launch
from mpt.kernels.primitives import INF, PER_VARIANT, where
from mpt.kernels.specs import Rule
from mpt.kernels.tables import (
    ABSENT,
    SETTING_SIZE,
    Coef,
    GroupSetting,
    Partial,
    Row,
    Status,
    StepSetting,
    Tables,
    Verdict,
)

prepare_rule = read_step_settings = read_hypers = read_given = COEF_COLUMNS = SHARES_COEFS = PER_VARIANT
FIRST = COUNT = SCALAR_COLUMN = SCALARS = FACTS = SCALAR_SLOTS = PER_VARIANT


class DecideArg(IntEnum):
    """The further arguments of `decide`, which follow those of `Arg`."""

    RULE = Arg.COUNT
    ROW_COUNT = Arg.COUNT + 1
    CHUNK_COUNT = Arg.COUNT + 2
    COUNTS = Arg.COUNT + 3
    TOTALS = Arg.COUNT + 4
    TOTAL_COUNT = Arg.COUNT + 5  # ABSENT if the verdict is already there
    BY_ROW = Arg.COUNT + 6
    BY_ROW_COUNT = Arg.COUNT + 7


def _read_settings(settings: Vector) -> tuple[Vector, ...]:
    """`jit.setting` for COUNT settings from FIRST on, as the tuple that shared code takes."""
    values = []
    for which in range(FIRST, FIRST + COUNT):
        at = settings + 8 * SETTING_SIZE * which
        (value,), (_, address) = vectors.read_tuple(at, F64, 1), vectors.read_tuple(at, I64, SETTING_SIZE)
        (live,) = vectors.read_tuple(where(address == 0, at, address), F32, 1)
        values.append(where(address == 0, value, live.cast("fpext", F64)))
    return tuple(values)


def _read_given(row: Vector) -> tuple[Vector, ...]:
    """A rule's scalars and facts."""
    addresses = vectors.read_tuple(row + 8 * SCALAR_COLUMN, I64, SCALARS)
    facts = vectors.read_tuple(row + 8 * (SCALAR_COLUMN + SCALARS), F64, FACTS)
    return (*(vectors.read_tuple(address, F64, 1)[0] for address in addresses), *facts)


def _reach_verdict(arguments: Pointer) -> None:
    totals, total_count = doubles(arguments[DecideArg.TOTALS]), arguments[DecideArg.TOTAL_COUNT]
    total = clipped = 0.0
    for k in range(total_count):
        total += totals[Partial.COUNT * k + Partial.RAW]
        clipped += totals[Partial.COUNT * k + Partial.CLIPPED]
    norm, skip, overflow, unscale, factor = clip_and_skip(
        total, clipped, read_step_settings((arguments[Arg.SETTINGS],))
    )

    verdict, status = doubles(arguments[Arg.VERDICT]), int64s(arguments[Arg.STATUS])
    verdict[Verdict.SKIP], verdict[Verdict.UNSCALE], verdict[Verdict.FACTOR] = 1.0 if skip else 0.0, unscale, factor
    floats(arguments[Arg.NORM])[0] = norm
    for k, value in enumerate(tally(skip, overflow, status)):
        status[k] = value
    if skip and total_count > 0 and not norm < INF:
        rows, owners = int64s(arguments[Arg.ROWS]), int32s(arguments[Arg.OWNERS])
        partials, chunks = doubles(arguments[Arg.PARTIALS]), arguments[DecideArg.CHUNK_COUNT]
        for chunk in range(chunks):
            if is_at_fault(partials[Partial.COUNT * chunk + Partial.RAW], total, chunks, unscale):
                status[Status.BLAME + rows[owners[chunk] + Row.POSITION]] = status[Status.SKIPS]


def _write_coefs(arguments: Pointer, row_at: int, coefs: Pointer, step: int) -> None:
    row, verdict = int64s(row_at), doubles(arguments[Arg.VERDICT])
    group, sums = group_settings(arguments[Arg.SETTINGS], row), doubles(arguments[Arg.SUMS] + 8 * row[Row.SUMS])
    sign, limit = setting(group, GroupSetting.SIGN), setting(group, GroupSetting.CLIP_VALUE)
    common = gradient_coefs(verdict[Verdict.UNSCALE], verdict[Verdict.FACTOR], sign, limit)
    coefs[Coef.ACTIVE], coefs[Coef.STEP] = 1.0, step
    for k, value in enumerate(common + prepare_rule(read_hypers((group,)), step, read_given((row_at,)), sums)):
        scalar = Coef.UNSCALE + k - COEF_COLUMNS
        if scalar < 0:
            coefs[Coef.UNSCALE + k] = value
        elif scalar >= SCALAR_SLOTS or arguments[DecideArg.COUNTS] != 0:
            doubles(row[SCALAR_COLUMN + scalar])[0] = value


def _skips_by_itself(arguments: Pointer, position: int) -> bool:
    if position >= arguments[DecideArg.BY_ROW_COUNT]:
        return False
    return not has_finite_norm(doubles(arguments[DecideArg.BY_ROW])[Partial.COUNT * position + Partial.RAW])


def _decide(arguments: Pointer) -> None:
    if arguments[DecideArg.TOTAL_COUNT] != ABSENT:
        _reach_verdict(arguments)
    rows, all_coefs, width = arguments[Arg.ROWS], arguments[Arg.COEFS], arguments[Arg.WIDTH]
    verdict, rule = doubles(arguments[Arg.VERDICT]), arguments[DecideArg.RULE]
    # Consecutive rows mostly have the same group and step, and so the same coefficients.
    last_group, last_step, last_coefs = ABSENT, 0, floats(all_coefs)
    for index in range(arguments[DecideArg.ROW_COUNT]):
        row, coefs = int64s(rows + 8 * width * index), floats(all_coefs + 4 * width * index)
        if row[Row.RULE] != rule:
            continue
        if verdict[Verdict.SKIP] != 0 or row[Row.GRAD] == ABSENT or _skips_by_itself(arguments, row[Row.POSITION]):
            coefs[Coef.ACTIVE] = 0.0
            continue
        step = 0
        if row[Row.STEP] != 0:
            step = int(floats(row[Row.STEP])[0] + np.float32(1))
            if arguments[DecideArg.COUNTS] != 0:
                floats(row[Row.STEP])[0] = step
        if SHARES_COEFS and row[Row.GROUP] == last_group and step == last_step:
            for k in range(COEF_COLUMNS):
                coefs[k] = last_coefs[k]
        else:
            _write_coefs(arguments, rows + 8 * width * index, coefs, step)
            last_group, last_step, last_coefs = row[Row.GROUP], step, coefs


@functools.cache
def _reader(first: int, count: int) -> Any:
    return traced(_read_settings, types.Tuple([types.float64] * count), FIRST=first, COUNT=count)


@functools.cache
def _kernel(rule: Rule) -> threads.Kernel:
    given = {"SCALAR_COLUMN": rule.scalar_column, "SCALARS": len(rule.scalars), "FACTS": len(rule.facts)}
    return compile_kernel(
        _decide,
        f"decide_{rule.digest}",
        prepare_rule=rule.prepare,
        read_step_settings=_reader(0, StepSetting.COUNT),
        read_hypers=_reader(GroupSetting.HYPER, rule.hypers),
        read_given=traced(_read_given, types.Tuple([types.float64] * (len(rule.scalars) + len(rule.facts))), **given),
        SCALAR_COLUMN=rule.scalar_column,
        SCALAR_SLOTS=rule.scalar_slots,
        COEF_COLUMNS=Coef.RULE + rule.coefs,
        SHARES_COEFS=not (rule.passes or rule.scalars or rule.facts),
    )


def decide(
    tables: Tables, rule: Rule, number: int, totals: torch.Tensor | None, counts: bool, by_row: torch.Tensor
) -> Launch:
    totals_and_count = (0, ABSENT) if totals is None else (totals, len(totals))
    decide_args = (number, len(tables.rows), len(tables.owners), counts, *totals_and_count, by_row, len(by_row))
    return threads.serial("decide", _kernel(rule), *threads.table_arguments(tables), *decide_args)
