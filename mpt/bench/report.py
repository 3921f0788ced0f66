"""Lays out one problem's results as tables for a terminal."""

import math
from collections.abc import Sequence
from typing import Any

from mpt.bench.cases import SWEEP, TIMED_CASES
from mpt.bench.phases import ALL_KERNELS
from mpt.bench.results import BANDWIDTH, CACHE_MULTIPLE, LeftOut, Result, against_mpt
from mpt.bench.toolkit import FUNCTIONS
from mpt.reporting.tables import aligned

_NOTHING = "-"
_SPEED_COLUMNS = ["median ms", "spread", "MB moved", "GB/s", "share"]
_COLUMNS = ["recipe", *_SPEED_COLUMNS, "launches", "peak MiB", "vs mpt"]
LEGEND = """\
spread    the interquartile range, as a share of the median
share     GB/s over that of the row "bandwidth", which a CPU measures only beside a large model
launches  on a GPU, kernels and copies; on a CPU, calls of mpt's kernels and of torch's operators
peak MiB  weights, gradients, state and the call's temporaries
vs mpt    this median, over mpt's in the same case
vs step   this median, over that of the same recipe's step alone"""


def heading(optimizer: str, environment: dict[str, Any]) -> str:
    device, versions = environment["device"], environment["versions"]
    return (
        f"{optimizer} with clipping on {hardware(environment)}, "
        f"mpt {versions['mpt']} on its {device['backend']} back end, torch {versions['torch']}"
    )


def hardware(environment: dict[str, Any]) -> str:
    device = environment["device"]
    threads = f", {environment['cpu_threads']['count']} threads" if device["device"] == "cpu" else ""
    return f"{device['device']} ({device['name']}{threads})"


def calls(results: Sequence[Result], floor: Result | None, reference: Result | None) -> str:
    """The table of `mpt.benchmark`."""
    rows = [["function", *_SPEED_COLUMNS, f"vs {reference.recipe}" if reference else ""]]
    for result in results:
        ratio = f"{result.median / reference.median:.2f}x" if reference and reference.median else ""
        rows.append([result.recipe, *_speed_columns(result, floor), ratio])
    if floor:
        rows.append([f"{BANDWIDTH} ({floor.recipe})", *_speed_columns(floor, floor), ""])
    return "\n\n".join([aligned(rows, left=(0,)), *_cache_note(results, "use larger tensors")])


def _cache_note(results: Sequence[Result], remedy: str) -> list[str]:
    cache = next((result.cache_bytes for result in results if result.may_stay_in_cache), 0)
    note = (
        f"cache: the data may stay in the {cache / 2**20:,.0f} MiB cache, so no share of the bandwidth is given.\n"
        f"For a share, {remedy}: a call must move {math.ceil(CACHE_MULTIPLE * cache / 1e6):,} MB or more."
    )
    return [note] if cache else []


def tables(results: Sequence[Result]) -> str:
    """A title and up to four tables, for results that share their workload and dtype."""
    first = results[0]
    title = f"{first.workload}, {first.dtype}: {first.parameters:,} parameters in {first.tensors:,} tensors"
    return "\n\n".join(filter(None, [title, _speed(results), _functions(results), _memory(results), _startup(results)]))


def sweep(results: Sequence[Result]) -> str:
    """A title and one table, for the sweep of one dtype."""
    rows = [[f"{r.parameters:,}", *_columns(r, results)] for r in results if r.case == SWEEP]
    title = f"sweep, {results[0].dtype}: the step on {results[0].tensors} tensors of equal size"
    return f"{title}\n\n{_table(['parameters', *_COLUMNS], rows)}"


def notes(results: Sequence[Result], left_out: Sequence[LeftOut]) -> str:
    """Who does less work, who was timed apart, who is missing and why, and whose data may stay in cache."""
    lines = [f"* {r.recipe} does less work in {r.dtype}: {r.less_work}." for r in results if r.less_work]
    lines += [
        f"{r.recipe} was timed on {r.workload} in further rounds beside mpt, for want of memory."
        for r in results
        if r.beside_mpt
    ]
    ran = {result.recipe for result in results}
    for entry in left_out:
        where = f" of {entry.workload} in {entry.dtype}" if entry.recipe in ran else ""
        lines.append(f"{entry.recipe} was left out{where}: {entry.reason.rstrip('.')}.")
    return "\n".join([*dict.fromkeys(lines), *_cache_note(results, "choose a larger --workload")])


def _speed(results: Sequence[Result]) -> str:
    timed = [r for case in (*TIMED_CASES, *ALL_KERNELS) for r in results if r.case == case]
    steps = {r.recipe: r.median for r in timed if r.case == "step"}
    rows = [
        [r.case, *_columns(r, results), f"{r.median / steps[r.recipe]:.2f}x", f"{r.median / r.tensors * 1e6:,.2f}"]
        for r in timed
    ]
    if rows:
        rows += [[r.case, *_columns(r, results), _NOTHING, _NOTHING] for r in results if r.case == BANDWIDTH]
    return _table(["case", *_COLUMNS, "vs step", "us/tensor"], rows)


def _functions(results: Sequence[Result]) -> str:
    timed = [r for r in results if r.case in FUNCTIONS]
    if timed:
        timed += [r for r in results if r.case == BANDWIDTH]
    return _table(["function", *_COLUMNS], [[r.case, *_columns(r, results)] for r in timed])


def _columns(result: Result, results: Sequence[Result]) -> list[str]:
    floor = next((r for r in results if r.case == BANDWIDTH and r.workload == result.workload), None)
    return [
        result.label,
        *_speed_columns(result, floor),
        _NOTHING if result.launches is None else f"{result.launches:,}",
        _NOTHING if result.peak_bytes is None else f"{result.peak_bytes / 2**20:,.1f}",
        _NOTHING if result is floor else f"{against_mpt(result, results):.2f}x",
    ]


def _speed_columns(result: Result, floor: Result | None) -> list[str]:
    share = f"{result.rate / floor.rate:.0%}" if floor and result.bytes_moved else _NOTHING
    return [
        f"{result.median * 1e3:.3f}",
        _NOTHING if result.spread is None else f"{result.spread:.1%}",
        f"{result.bytes_moved / 1e6:,.1f}" if result.bytes_moved else _NOTHING,
        f"{result.rate / 1e9:.1f}" if result.bytes_moved else _NOTHING,
        "cache" if result.may_stay_in_cache else share,
    ]


def _memory(results: Sequence[Result]) -> str:
    rows = [
        [
            resident.case,
            resident.recipe,
            f"{resident.median / 2**20:,.1f}",
            f"{resident.median / resident.parameters:.2f}",
            f"{temporary.median / 2**10:,.1f}",
        ]
        for resident, temporary in _pairs(results, "resident_bytes", "temporary_bytes")
    ]
    return _table(["case", "recipe", "resident MiB", "bytes/parameter", "peak temporary KiB"], rows)


def _startup(results: Sequence[Result]) -> str:
    rows = [
        [step.case, step.recipe, f"{construct.median:.2f}", f"{step.median:.2f}"]
        for construct, step in _pairs(results, "construct_seconds", "first_step_seconds")
    ]
    return _table(["case", "recipe", "construct s", "first step s"], rows)


def _pairs(results: Sequence[Result], left: str, right: str) -> list[tuple[Result, Result]]:
    partners = {(r.case, r.recipe): r for r in results if r.metric == right}
    return [(r, partners[r.case, r.recipe]) for r in results if r.metric == left]


def _table(header: list[str], rows: list[list[str]]) -> str:
    """Two columns of names, then numbers. Empty if there are no rows."""
    return aligned([header, *rows], left=(0, 1)) if rows else ""
