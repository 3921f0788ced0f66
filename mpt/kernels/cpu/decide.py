"""The decision between the two passes, on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mpt.kernels.cpu import threads
from mpt.kernels.cpu.jit import Pointer, compile_kernel, doubles, floats, int32s, int64s, setting
from mpt.kernels.decisions import gradient_coefs, is_at_fault, judge, tally
from mpt.kernels.layout import (
    ABSENT,
    ACTIVE,
    BLAME,
    CLIP_VALUE,
    CLIPPED,
    COEFS,
    COLUMNS,
    COUNT,
    GRAD,
    GROUP,
    HYPER,
    INDEX,
    PARTIALS,
    RAW,
    SETTINGS,
    SIGN,
    SKIPS,
    STEP,
    UNSCALE,
    Table,
)
from mpt.kernels.primitives import INF, PER_VARIANT

prepare_rule = PER_VARIANT


def resolve_settings(settings: int, groups: int) -> None:
    """Overwrites the value of each setting that has an address with what stands there now."""
    for group in range(groups):
        for k in range(SETTINGS):
            doubles(settings + 16 * SETTINGS * group)[k] = setting(settings, group, k)


def _decide(arguments: Pointer) -> None:
    rows, owners, settings, partials = arguments[0], int32s(arguments[1]), arguments[2], doubles(arguments[3])
    all_coefs, status, totals = arguments[4], int64s(arguments[5]), doubles(arguments[7])
    row_count, chunks, total_count = arguments[8], arguments[9], arguments[10]
    resolve_settings(settings, arguments[11])

    total = clipped = 0.0
    for k in range(total_count):
        total += totals[PARTIALS * k + RAW]
        clipped += totals[PARTIALS * k + CLIPPED]
    norm, skip, unscale, factor = judge(total, clipped, doubles(settings))
    floats(arguments[6])[0] = norm
    for k, value in enumerate(tally(skip, status)):
        status[k] = value
    if skip and total_count > 0 and not norm < INF:
        for chunk in range(chunks):
            if is_at_fault(partials[PARTIALS * chunk + RAW], total, chunks, unscale):
                status[BLAME + int64s(rows)[COLUMNS * owners[chunk] + INDEX]] = status[SKIPS]

    for index in range(row_count):
        row, coefs = int64s(rows + 8 * COLUMNS * index), floats(all_coefs + 4 * COEFS * index)
        active = not skip and row[GRAD] != ABSENT
        coefs[ACTIVE] = 1.0 if active else 0.0
        if active:
            step = 0
            if row[STEP] != 0:
                floats(row[STEP])[0] += np.float32(1)
                step = int(floats(row[STEP])[0])
            coefs[COUNT] = step
            group = settings + 16 * SETTINGS * row[GROUP]
            common = gradient_coefs(unscale, factor, doubles(group)[SIGN], doubles(group)[CLIP_VALUE])
            for k, value in enumerate(common + prepare_rule(doubles(group + 8 * HYPER), step)):
                coefs[UNSCALE + k] = value


@functools.cache
def _kernel(prepare: Callable[..., Any]) -> threads.Kernel:
    return compile_kernel(_decide, prepare.__name__, prepare_rule=prepare)


def decide(table: Table, prepare: Callable[..., Any], totals: torch.Tensor) -> None:
    t = table
    tensors = (t.rows, t.owners, t.settings, t.partials, t.coefs, t.status, t.norm, totals)
    counts = (tensor.shape[0] for tensor in (t.rows, t.owners, totals, t.settings))
    threads.run_alone(_kernel(prepare), *(tensor.data_ptr() for tensor in tensors), *counts)
