"""Draws a run: time against size, and bars against the peers."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpt.bench.cases import SWEEP
from mpt.bench.results import Result, against_mpt
from mpt.reporting.errors import UsageError

SUFFIXES = (".png", ".svg", ".pdf")
# Blues for mpt's configurations; for the peers, hues that also differ to colour-blind eyes, and a marker each.
_OURS = ("#0b5cad", "#56b4e9", "#08306b", "#7f9fd0", "#1b8a9e", "#a6cee3")
_THEIRS = ("#d55e00", "#777777", "#009e73", "#cc79a7", "#e69f00", "#8c564b", "#6a3d9a", "#222222", "#999933", "#882255")
_MARKERS = "osD^vPX<>p*hdH8."


def check(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(f"--plot {path}: the name must end in {', '.join(SUFFIXES)}")
    if not importlib.util.find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install matplotlib")


def write(path: Path, title: str, results: Sequence[Result]) -> None:
    """One row of panels for each dtype. Without a sweep the sizes are the workloads', and the reverse."""
    dtypes = list(dict.fromkeys(result.dtype for result in results))
    names = list(dict.fromkeys(result.recipe for result in results if result.case in ("step", SWEEP)))
    ours = [name for name in names if name.startswith("mpt")]
    colours = {name: _OURS[i % len(_OURS)] for i, name in enumerate(ours)}
    colours |= dict(zip([name for name in names if name not in ours], _THEIRS, strict=False))
    models = len({result.workload for result in results if result.case == "step"})
    figure = _figure(title, 11, 2, [max(4.2, 1.2 + 0.26 * models * (len(names) + 1))] * len(dtypes))
    for dtype, left, right in zip(dtypes, figure.axes[::2], figure.axes[1::2], strict=True):
        of_dtype = [result for result in results if result.dtype == dtype]
        steps, sweep = ([result for result in of_dtype if result.case == case] for case in ("step", SWEEP))
        _curves(left, sweep or steps, colours)
        _bars(right, steps or [result for result in sweep if result.workload == sweep[-1].workload], of_dtype, colours)
    figure.savefig(path)


def write_calls(path: Path, title: str, groups: Sequence[tuple[Sequence[Result], Result | None]]) -> None:
    """One panel of bars for each group of functions, with the bandwidth that was measured beside them."""
    figure = _figure(title, 8, 1, [1.1 + 0.35 * len(rows) for rows, _ in groups])
    for axes, (rows, floor) in zip(figure.axes, groups, strict=True):
        for place, row in enumerate(rows):
            rate = f"   {row.rate / 1e9:,.1f} GB/s" if row.bytes_moved else ""
            label = f"{row.median * 1e3:,.4g} ms{rate}{' (cache)' if row.may_stay_in_cache else ''}"
            axes.bar_label(axes.barh(place, row.median * 1e3, 0.72, color=_OURS[0]), [label], padding=4, fontsize=8.5)
        axes.set_yticks(range(len(rows)), [row.recipe for row in rows], parse_math=False)
        memory = f"   (memory: {floor.rate / 1e9:,.0f} GB/s)" if floor else ""
        axes.set(xlabel=f"median ms, lower is better{memory}", xlim=(0, axes.get_xlim()[1] * 1.45))
        axes.set_title(rows[0].workload, loc="left", fontsize=11, parse_math=False)
        axes.invert_yaxis()
        axes.tick_params(axis="y", length=0)
    figure.savefig(path)


def _figure(title: str, width: float, columns: int, heights: list[float]) -> Any:
    """A row of panels for each height. Sizes are in inches."""
    from matplotlib.figure import Figure

    figure = Figure((width, 0.3 + sum(heights)), dpi=150, layout="constrained")
    figure.suptitle(title, fontsize=10, color="#444444")
    for axes in figure.subplots(len(heights), columns, squeeze=False, height_ratios=heights).flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _curves(axes: Any, rows: list[Result], colours: dict[str, str]) -> None:
    """Plain time, which needs no count of bytes and stays true where a small model fits in cache."""
    for index, (name, colour) in enumerate(colours.items()):
        points = sorted((row for row in rows if row.recipe == name), key=lambda row: row.parameters)
        if points:
            times = [row.median / row.parameters * 1e9 for row in points]
            style = {"marker": _MARKERS[index % len(_MARKERS)], "markersize": 4, "linewidth": 2.2 if not index else 1.3}
            axes.plot([row.parameters for row in points], times, color=colour, label=name, **style)
    axes.set(xscale="log", yscale="log", xlabel="parameters", ylabel="ns a parameter")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(lambda value, _: f"{value:g}" if f"{value:e}"[0] in "25" else "")
    axes.set_title(f"Time for each parameter, {rows[0].dtype} (lower is better)", loc="left", fontsize=11)
    axes.legend(loc="best", ncols=2, fontsize=8.5, edgecolor="none")
    axes.grid(alpha=0.25)


def _bars(axes: Any, rows: list[Result], results: list[Result], colours: dict[str, str]) -> None:
    places, labels, place = [], [], 0.0
    for workload in dict.fromkeys(row.workload for row in rows):
        ranked = sorted((row for row in rows if row.workload == workload), key=lambda row: against_mpt(row, results))
        heading = f"{Path(workload).name}: {ranked[0].parameters:,} parameters"
        axes.annotate(heading, (0, place), (4, 0), textcoords="offset points", va="center", fontsize=9, weight="bold")
        for row in ranked:
            place += 1
            ratio = against_mpt(row, results)
            bar = axes.barh(place, ratio, 0.72, color=colours[row.recipe])
            axes.bar_label(bar, [f"{ratio:.2f}x   {row.median * 1e3:,.4g} ms"], padding=4, fontsize=8.5)
            places.append(place)
            labels.append(row.label)
        place += 1.2
    note = "   (* does less work)" if any(row.less_work for row in rows) else ""
    axes.set_yticks(places, labels)
    axes.set(xlabel=f"time over mpt's{note}", ylim=(place - 0.5, -0.6), xlim=(0, axes.get_xlim()[1] * 1.3))
    axes.set_title(f"Time of a step, {rows[0].dtype} (lower is better)", loc="left", fontsize=11)
    axes.tick_params(axis="y", length=0)
