"""Reads the JSON of `mpt bench`."""

from typing import Any

from mpt.gate.runs import Case, Run, Sample

# What mpt's rows are read against in a file that was written before rows named their reference.
_FIRST_PEERS = ("stock", "torch", "timm")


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
    rows = {_name(row, row["case"], row["recipe"]): row for row in document["results"]}
    if len(rows) < len(document["results"]):
        raise ValueError("two results have the same name")
    cases = {}
    for name, row in rows.items():
        if "reference" in row:
            reference = _reference(row)
        else:
            peers = (_name(row, row["case"], peer) for peer in _FIRST_PEERS)
            reference = next((peer for peer in peers if peer in rows and peer != name), None)
        is_time = row["metric"].endswith("seconds")
        gated = row["recipe"] == "mpt" if row.get("gated") is None else row["gated"]
        cases[name] = Case(Sample.of(row["samples"]), gated, reference if is_time else None, is_time)

    environment = document["environment"]
    device = {"the device": environment["device"]["name"], "the back end": environment["device"]["backend"]}
    if environment["device"]["device"] == "cpu":
        device["the number of threads"] = environment["cpu_threads"]["count"]
    versions = {package: version for package, version in environment["versions"].items() if package != "mpt"}
    return Run(cases, device, versions, in_rounds=True)
