"""Lays out one problem's results as tables for a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mpt.bench.cases import TIMED_CASES
from mpt.bench.results import Result
from mpt.bench.speed import BANDWIDTH
from mpt.bench.toolkit import FUNCTIONS

_NOTHING = "-"
LEGEND = """\
spread    the interquartile range, as a share of the median
speed-up  the stock recipe's median in the same case, over this one
vs mpt    this median, over mpt's for the same function
vs step   this median, over that of the same recipe in the case "step"
vs floor  this median, over the time that its bytes take at the bandwidth of the multiply (on a GPU, the copy)"""


def heading(environment: dict[str, Any]) -> str:
    device, versions = environment["device"], environment["versions"]
    threads = f", {environment['cpu_threads']['count']} threads" if device["device"] == "cpu" else ""
    return (
        f"AdamW with clipping on {device['device']} ({device['name']}{threads}), "
        f"mpt {versions['mpt']} on its {device['backend']} back end, torch {versions['torch']}"
    )


def tables(results: Sequence[Result]) -> str:
    """A title and up to four tables, for results that share their workload and dtype."""
    first = results[0]
    title = f"{first.workload}, {first.dtype}: {first.parameters:,} parameters in {first.tensors:,} tensors"
    return "\n\n".join(filter(None, [title, _speed(results), _functions(results), _memory(results), _startup(results)]))


def _speed(results: Sequence[Result]) -> str:
    timed = {(r.case, r.recipe): r for r in results if r.case in TIMED_CASES}
    multiply = next((r for r in results if r.case == BANDWIDTH), None)
    rows = []
    for (case, recipe), result in timed.items():
        rows.append(
            [
                *_time_columns(result),
                f"{result.median / result.tensors * 1e6:,.2f}",
                f"{timed[case, 'stock'].median / result.median:.2f}x",
                f"{result.median / timed['step', recipe].median:.2f}x",
                f"{_rate(multiply) / _rate(result):.2f}x" if multiply else _NOTHING,
            ]
        )
    if multiply and rows:
        rows.append([*_time_columns(multiply), *[_NOTHING] * 4])
    header = ["case", "recipe", "median ms", "spread", "GB/s", "us/tensor", "speed-up", "vs step", "vs floor"]
    return _table(header, rows)


def _functions(results: Sequence[Result]) -> str:
    timed = {(r.case, r.recipe): r for r in results if r.case in FUNCTIONS}
    multiply = next((r for r in reversed(results) if r.case == BANDWIDTH), None)
    rows = [
        [
            *_time_columns(result),
            f"{result.median / timed[case, 'mpt'].median:.2f}x",
            f"{_rate(multiply) / _rate(result):.2f}x" if multiply and result.bytes_moved else _NOTHING,
        ]
        for (case, _), result in timed.items()
    ]
    if multiply and rows:
        rows.append([*_time_columns(multiply), *[_NOTHING] * 2])
    return _table(["function", "recipe", "median ms", "spread", "GB/s", "vs mpt", "vs floor"], rows)


def _time_columns(result: Result) -> list[str]:
    spread = _NOTHING if result.spread is None else f"{result.spread:.1%}"
    rate = f"{_rate(result) / 1e9:.1f}" if result.bytes_moved else _NOTHING
    return [result.case, result.recipe, f"{result.median * 1e3:.3f}", spread, rate]


def _rate(result: Result) -> float:
    return (result.bytes_moved or 0) / result.median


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
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i]) for i, cell in enumerate(row))
        for row in [header, *rows]
    )
