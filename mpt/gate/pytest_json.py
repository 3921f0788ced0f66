"""Reads the JSON of pytest-benchmark, from `--benchmark-json` or `--benchmark-save`."""

from __future__ import annotations

from typing import Any

from mpt.gate.runs import Case, Run, Sample, number


def _sample(stats: dict[str, Any]) -> Sample:
    if stats.get("data"):
        return Sample.of(stats["data"])
    rounds, low, median, high = (number(stats[key]) for key in ("rounds", "q1", "median", "q3"))
    return Sample(int(rounds), low, median, high)


def _extra(row: dict[str, Any]) -> dict[str, Any]:
    return row.get("extra_info") or {}


def _reference(row: dict[str, Any], rows: dict[str, Any]) -> str | None:
    """`extra_info["reference"]` is a test's full id, or its name. A name is first looked for beside the test."""
    wanted = _extra(row).get("reference")
    if not isinstance(wanted, str):
        return None
    for candidate in (wanted, row["fullname"].removesuffix(row["name"]) + wanted):
        if candidate in rows:
            return None if candidate == row["fullname"] else candidate
    matches = [name for name, other in rows.items() if other["name"] == wanted]
    return matches[0] if len(matches) == 1 else wanted


def parse(document: dict[str, Any]) -> Run:
    rows = {row["fullname"]: row for row in document["benchmarks"]}
    if len(rows) < len(document["benchmarks"]):
        raise ValueError("two benchmarks have the same name")
    references = {name: _reference(row, rows) for name, row in rows.items()}
    yardsticks = set(references.values())
    cases = {
        name: Case(_sample(row["stats"]), bool(_extra(row).get("gated", name not in yardsticks)), references[name])
        for name, row in rows.items()
    }
    machine = document["machine_info"]
    cpu = machine.get("cpu") or {}
    devices = {str(_extra(row)["device"]) for row in rows.values() if "device" in _extra(row)}
    device = {
        "the processor": cpu.get("brand_raw") or cpu.get("brand") or machine.get("machine"),
        "the number of cores": cpu.get("count"),
        "the device": ", ".join(sorted(devices)),
    }
    software = {key: machine.get(key) for key in ("python_implementation", "python_version", "python_compiler")}
    return Run(cases, device, software, in_rounds=False)
