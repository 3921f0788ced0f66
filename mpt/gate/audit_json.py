"""Reads the JSON of `mpt audit`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mpt.gate.runs import number

WIDTHS = ("fp32_bits", "half_bits", "misaligned_bits")


@dataclass(frozen=True)
class Audit:
    # By kernel, path or scenario, then by quantity. A width is left out where there is no such access.
    readings: dict[str, dict[str, float]]
    compilers: dict[str, object]


def parse(document: dict[str, Any]) -> Audit:
    readings = {}
    compilers = {package: version for package, version in document["versions"].items() if package != "mpt"}
    for target, reading in document["targets"].items():
        compilers[f"the assembler for {target}"] = reading["assembler"]
        for name, kernel in reading["kernels"].items():
            readings[f"{target} {name}"] = {key: number(kernel[key]) for key in ("registers", "spill_bytes")}
            for kind, path in (kernel["paths"] or {}).items():
                keys = [*(key for key in WIDTHS if path[key] is not None), "instructions_per_element", "late_loads"]
                readings[f"{target} {name}, {kind} path"] = {key: number(path[key]) for key in keys}
        for scenario, launches in reading["launches"].items():
            readings[f"{target} {scenario}"] = {"launches": len(launches)}
    return Audit(readings, compilers)
