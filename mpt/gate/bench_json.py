"""Reads the JSON of `mpt bench` and `mpt.benchmark`."""

from typing import Any

from mpt.gate.runs import Case, Run, Sample, check_types

_NAMES = dict.fromkeys(("optimizer", "workload", "dtype", "case", "recipe", "metric"), str)
_DEVICE = {"device": str, "name": str, "backend?": str}
_SCHEMA = {
    "results": [{**_NAMES, "samples": [float], "gated": bool}],
    "environment": {"device": _DEVICE, "cpu_threads": {"count": int}, "versions": dict},
}


def _name(row: dict[str, Any], case: str, recipe: str) -> str:
    metric = [] if row["metric"] == "seconds" else [row["metric"]]
    # AdamW's rows go without, as in the files from before there was a choice.
    optimizer = [] if row.get("optimizer", "adamw") == "adamw" else [row["optimizer"]]
    return " ".join([*optimizer, row["workload"], row["dtype"], case, recipe, *metric])


def _reference(row: dict[str, Any]) -> str | None:
    match row["reference"]:
        case None:
            return None
        case [str(case), str(recipe)]:
            return _name(row, case, recipe)
    raise ValueError(f"the reference {row['reference']!r:.60} is not a case and a recipe")


def parse(document: dict[str, Any]) -> Run:
    check_types(document, _SCHEMA)
    rows = {_name(row, row["case"], row["recipe"]): row for row in document["results"]}
    if len(rows) < len(document["results"]):
        raise ValueError("two results have the same name")
    cases = {}
    for name, row in rows.items():
        reference, is_time = _reference(row), row["metric"].endswith("seconds")
        cases[name] = Case(Sample.of(row["samples"]), row["gated"], reference if is_time else None, is_time)

    environment = document["environment"]
    device = {"the device": environment["device"]["name"], "the back end": environment["device"]["backend"]}
    if environment["device"]["device"] == "cpu":
        device["the number of threads"] = environment["cpu_threads"]["count"]
    versions = {package: version for package, version in environment["versions"].items() if package != "mpt"}
    return Run(cases, device, versions, in_rounds=True)
