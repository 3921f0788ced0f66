"""Reads the JSON of `mpt audit`."""

from dataclasses import dataclass, field
from typing import Any

from mpt.gate.runs import number

WIDTHS = ("fp32_bits", "half_bits", "misaligned_bits")
_SCRIPT_QUANTITIES = ("shared_bytes", "occupancy", "instructions")


@dataclass(frozen=True)
class AccessGroup:
    """The accesses of one kind that one statement of a script's kernel makes."""

    place: str  # file and line, which are shown and never compared
    kind: str
    statement: str
    widths: list[float]  # in bits


@dataclass(frozen=True)
class KernelRecord:
    """One kernel of a user's script, as the file records it."""

    function: str  # with the target
    variant: dict[str, str]
    accesses: list[AccessGroup]
    tuned: list[str]  # the facts in `variant` that an autotuner varies
    launches: dict[str, float]  # by test


@dataclass(frozen=True)
class WorkRecord:
    """What a script, or one test, asks of the GPU."""

    parts: dict[str, dict[str, float]]  # the launches and bytes of each kernel and operator, and the waits by statement
    atomics: dict[str, float]
    stop: str  # the statement and the type of error at which it ended early, or ""
    message: str  # that error's, which may hold values and addresses, and so is never compared
    has_blind_spots: bool


@dataclass(frozen=True)
class Audit:
    # By kernel, path or scenario, then by quantity. A width is left out where there is no such access.
    readings: dict[str, dict[str, float]]
    compilers: dict[str, object]
    script_kernels: dict[str, KernelRecord] = field(default_factory=dict)  # by the names in `readings`
    work: dict[str, WorkRecord] | None = None  # by target and test; only in a script's audit, since 0.3.0


def parse(document: dict[str, Any]) -> Audit:
    readings, script_kernels, work = {}, {}, dict[str, WorkRecord]()
    compilers = {package: version for package, version in document["versions"].items() if package != "mpt"}
    for target, reading in document["targets"].items():
        compilers[f"the assembler for {target}"] = reading["assembler"]
        for name, kernel in reading["kernels"].items():
            readings[f"{target} {name}"] = {key: number(kernel[key]) for key in ("registers", "spill_bytes")}
            if "variant" in kernel:
                readings[f"{target} {name}"] |= {key: number(kernel[key]) for key in _SCRIPT_QUANTITIES}
                script_kernels[f"{target} {name}"] = _script_kernel(target, kernel)
            for kind, path in (kernel["paths"] or {}).items():
                keys = [*(key for key in WIDTHS if path[key] is not None), "instructions_per_element", "late_loads"]
                readings[f"{target} {name}, {kind} path"] = {key: number(path[key]) for key in keys}
        for scenario, launches in reading["launches"].items():
            readings[f"{target} {scenario}"] = {"launches": len(launches)}
        work |= {f"{target} {test}": _work(each) for test, each in reading.get("work", {}).items()}
    return Audit(readings, compilers, script_kernels, work or None)


def _work(work: dict[str, Any]) -> WorkRecord:
    launched = work["kernels"] | {f"torch.{name}": each for name, each in work["operators"].items()}
    parts = {
        "launches": {name: number(each["count"]) for name, each in launched.items()},
        "bytes": {name: number(each["bytes"]) for name, each in launched.items()},
        "waits": {},
    }
    for wait in work["waits"]:
        statement = str(wait["place"]["statement"])
        parts["waits"][statement] = parts["waits"].get(statement, 0) + number(wait["count"])
    atomics = {key: number(work["atomics"][key]) for key in ("calls", "elements", "in_loops")}
    error, colon, message = work["stop"]["what"].partition(":") if work["stop"] else ("", "", "")
    stop = error and f"{work['stop']['place']['statement']}, {error}".removeprefix(", ")
    return WorkRecord(parts, atomics, stop, colon + message, bool(work["blind_spots"]))


def _script_kernel(target: str, kernel: dict[str, Any]) -> KernelRecord:
    accesses: dict[tuple[str, str, str], list[float]] = {}
    for each in kernel["accesses"]:
        key = f"{each['file']}:{each['line']}", str(each["kind"]), str(each["statement"])
        accesses.setdefault(key, []).extend([] if each["bits"] is None else [number(each["bits"])])
    variant = {fact: str(value) for fact, value in kernel["variant"].items()}
    found = [AccessGroup(*key, widths) for key, widths in accesses.items() if widths]
    tuned = list(map(str, kernel.get("tuned", ())))
    launches = {test: number(count) for test, count in kernel.get("launches", {}).items()}
    return KernelRecord(f"{target} {kernel['function']}", variant, found, tuned, launches)
