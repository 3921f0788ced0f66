"""Reads the JSON of pytest-benchmark, from `--benchmark-json` or `--benchmark-save`."""

import json
from collections import defaultdict
from typing import Any

from mpt.gate.runs import Case, Run, Sample, check_types, number

_STATS = {"data?": [float], "rounds": float, "q1": float, "median": float, "q3": float}
_SCHEMA = {
    "benchmarks": [{"name": str, "fullname": str, "params?": dict, "stats": _STATS, "extra_info?": {"gated?": bool}}],
    "machine_info": {"cpu?": {"brand_raw?": str, "brand?": str, "count?": int}, "machine?": str},
}


def _sample(stats: dict[str, Any]) -> Sample:
    if stats.get("data"):
        return Sample.of(stats["data"])
    rounds, low, median, high = (number(stats[key]) for key in ("rounds", "q1", "median", "q3"))
    return Sample(int(rounds), low, median, high)


def _extra(row: dict[str, Any]) -> dict[str, Any]:
    return row.get("extra_info") or {}


def _function(name: str) -> str:
    """A test's name or id without its parameters."""
    return name.partition("[")[0]


def _parameters(row: dict[str, Any]) -> str:
    """The same for equal parameters, in whichever order the decorators stand."""
    return json.dumps(row.get("params"), sort_keys=True)


def _references(rows: dict[str, Any]) -> dict[str, str | None]:
    """`extra_info["reference"]` is a test's full id, or its name. A name is first looked for beside the test.

    Where it names a parametrized test, it means the case with the same parameters.
    """
    index: defaultdict[str | tuple[str, str], set[str]] = defaultdict(set)
    for fullname, row in rows.items():
        for name in (fullname, row["name"]):
            index[name].add(fullname)
            if row.get("params"):
                index[_function(name), _parameters(row)].add(fullname)

    def reference(fullname: str, row: dict[str, Any]) -> str | None:
        wanted = _extra(row).get("reference")
        if wanted is None:
            return None
        if not isinstance(wanted, str):
            raise ValueError(f"the reference of {fullname} is {wanted!r:.60}; it must be the name of one test")
        suffix = row["name"].removeprefix(_function(row["name"]))
        for name in (fullname.removesuffix(row["name"]) + wanted, wanted):
            for key in (name, name + suffix, (name, _parameters(row))):
                if len(index[key]) == 1:
                    (match,) = index[key]
                    return None if match == fullname else match
        return wanted

    return {fullname: reference(fullname, row) for fullname, row in rows.items()}


def parse(document: dict[str, Any]) -> Run:
    check_types(document, _SCHEMA)
    rows = {row["fullname"]: row for row in document["benchmarks"]}
    if len(rows) < len(document["benchmarks"]):
        raise ValueError("two benchmarks have the same name")
    references = _references(rows)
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
