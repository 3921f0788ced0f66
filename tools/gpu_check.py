"""Runs everything that needs a GPU, most valuable results first, in under ten minutes.

It installs nothing. Exit status: 0 fine, 1 a check failed or ran out of time, 2 it cannot run here.
"""

# Only the standard library is imported here: whatever touches the GPU may hang, so it runs in a child process.
import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FORMAT, VERSION = "mpt-gpu-check", 1
TARGETS = {"share_of_copy_bandwidth": 0.9, "speed_up": 1.7}
FILE = "{file}"  # in a stage's command: where it leaves its results

_MOST_WORKERS = 8  # they take turns on one GPU, so more would only help with compiling
_SAVE_SECONDS = 2.0
_KILL_SECONDS = 2.0
_KEPT_CHARACTERS = 20_000
# After a fault on the GPU every later test of that process fails too, so only the first failures say anything.
_DETAILED_FAILURES = 20
_DROPPED_VARIABLES = ("MPT_", "TRITON_INTERPRET", "PYTEST_")

_PROBE = """
import json, pathlib, sys, pytest, torch
from mpt.cli.info import describe
from mpt.reporting.environment import environment
pathlib.Path(sys.argv[1]).write_text(json.dumps(environment()))
print(describe(), flush=True)
if sys.argv[2] == "cuda" and not torch.cuda.is_available():
    sys.exit("torch sees no GPU; `make gpu-check REHEARSE=1` runs without one")
torch.ones(1, device=sys.argv[2]).item()
"""

Record = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float  # its share of the time, to which is added what earlier stages left
    arguments: Sequence[str]  # Python's
    read: Callable[[str], Record] = lambda _: {}  # turns its file into fields of its record
    variables: Mapping[str, str] = field(default_factory=dict)
    required: bool = False  # nothing else can run if it fails


# As a pytest plugin, this module writes a line for each test as it ends, so that a killed run loses nothing.


class _OutcomeLog:
    def __init__(self, path: str) -> None:
        self._path = path

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            with open(self._path, "a", encoding="utf-8") as log:
                print(json.dumps([report.nodeid, report.outcome, report.longreprtext[-4000:]]), file=log)

    pytest_collectreport = pytest_runtest_logreport


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--outcomes", metavar="FILE")


def pytest_configure(config: Any) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to the main process
        config.pluginmanager.register(_OutcomeLog(config.getoption("outcomes")))


def read_outcomes(text: str) -> Record:
    outcomes = [json.loads(line) for line in text.split("\n")[:-1]]  # the last may be half written
    failures = [(test, message) for test, outcome, message in outcomes if outcome == "failed"]
    return {
        "tests": dict(Counter(outcome for _, outcome, _ in outcomes)),
        "failures": [
            {"test": test, "message": message if index < _DETAILED_FAILURES else None}
            for index, (test, message) in enumerate(failures)
        ],
    }


def read_bench(text: str) -> Record:
    """The file of `mpt bench` for one model, and its verdicts. A figure that is missing meets no target."""
    document = json.loads(text)
    results = {(result["case"], result["recipe"]): result for result in document["results"]}
    ours, stock, copy = results["step", "mpt"], results["step", "stock"], results.get(("bandwidth", "copy"))
    figures = {
        "share_of_copy_bandwidth": _rate(ours) / _rate(copy) if copy else None,
        "speed_up": stock["median"] / ours["median"],
    }
    verdicts = {
        name: {"measured": figure, "at_least": TARGETS[name], "met": figure is not None and figure >= TARGETS[name]}
        for name, figure in figures.items()
    }
    return {"verdicts": verdicts, "bench": document}


def read_startup(text: str) -> Record:
    """The first step, with nothing compiled or tuned, against its budget of 10 s."""
    document = json.loads(text)
    results = {(result["case"], result["metric"]): result["median"] for result in document["results"]}
    left = 10 - results["startup-cold", "first_step_seconds"]
    return {"verdicts": {"seconds_left_of_10": {"measured": left, "at_least": 0, "met": left >= 0}}, "bench": document}


def read_timings(text: str) -> Record:
    """The file of `tools.time_modes`, and its medians. They have no targets."""
    document = json.loads(text)
    timings = [
        {
            "name": " ".join(result[key] for key in ("case", "dtype", "recipe")),
            "seconds": result["median"],
            "bytes_per_second": _rate(result) if result["bytes_moved"] else None,
        }
        for result in document["results"]
    ]
    return {"timings": timings, "bench": document}


def _read_rehearsed_timings(text: str) -> Record:
    """Keeps only the names. The output may stay, because it holds no times."""
    return {"timings": [dict.fromkeys(timing) | {"name": timing["name"]} for timing in read_timings(text)["timings"]]}


def _rate(result: Record) -> float:
    return result["bytes_moved"] / result["median"]


def _read_rehearsed(read: Callable[[str], Record], text: str) -> Record:
    """Reads it as usual, and keeps no figure that could be taken for a GPU's."""
    verdicts = read(text)["verdicts"]
    blank = {name: verdict | {"measured": None, "met": None} for name, verdict in verdicts.items()}
    return {"verdicts": blank, "output": ""}


def arguments_for_pytest(*selection: str, parallel: bool = False) -> list[str]:
    arguments = ["-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors", "--durations=5"]
    arguments += ["-p", "no:cacheprovider", "-p", "tools.gpu_check", f"--outcomes={FILE}"]
    if find_spec("pytest_timeout"):
        arguments.append("--timeout=90")
    if parallel and find_spec("xdist"):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        arguments += ["-n", str(min(cores, _MOST_WORKERS))]
    return [*arguments, *selection]


def plan(rehearsal: bool, scratch: Path) -> list[Stage]:
    """A rehearsal has the same stages, each on as much as runs quickly without a GPU."""
    device = "cpu" if rehearsal else "cuda"
    suite = ["--backend=cuda", "--ignore=tests/gpu", "tests"]
    gpu_only = [f"--backend={device}", "tests/gpu"]
    huge = [f"--backend={device}", "-m", "slow", "tests/engine/test_layouts.py"]
    tune = ["-m", "mpt", "tune"]
    if rehearsal:
        suite = ["--backend=emulator", "tests/optim/test_skipping.py", "-k", "clipping_alone"]
        huge.append("--collect-only")
        tune.append("--help")

    def bench(model: str, cases: str = "step moving-grads", read: Callable[[str], Record] = read_bench) -> Stage:
        workload = ["--workload=2x64", "--repeats=1"] if rehearsal else [f"--workload={model}", "--repeats=21"]
        arguments = [
            "-m",
            "mpt",
            "bench",
            *cases.split(),
            *workload,
            "--recipe=stock",
            f"--device={device}",
            f"--json={FILE}",
        ]
        return Stage(f"bench {model}", 40, arguments, partial(_read_rehearsed, read) if rehearsal else read)

    def modes(name: str, seconds: float, *tables: str) -> Stage:
        workload = ["--workload=tiny", "--repeats=1"] if rehearsal else ["--workload=gpt2-small", "--repeats=11"]
        arguments = ["-m", "tools.time_modes", *workload, f"--device={device}", f"--json={FILE}", "--only", *tables]
        # Untuned, because a search may take 4 s for each of some twenty kernels.
        untuned = {"MPT_AUTOTUNE": "0"}
        return Stage(name, seconds, arguments, _read_rehearsed_timings if rehearsal else read_timings, untuned)

    # What is tuned while several processes share the GPU must not reach the user's cache.
    sharing = {"XDG_CACHE_HOME": str(scratch), "OMP_NUM_THREADS": "1"}
    return [
        Stage("machine", 30, ["-c", _PROBE, FILE, device], json.loads, required=True),
        Stage("behaviour suite", 150, arguments_for_pytest(*suite, parallel=True), read_outcomes, sharing),
        Stage("GPU-only tests", 80, arguments_for_pytest(*gpu_only), read_outcomes),
        Stage("2^31 elements", 25, arguments_for_pytest(*huge), read_outcomes),
        Stage("tune", 45, tune),
        bench("gpt2-small"),
        bench("gpt2-medium"),
        replace(bench("8x16777216", "startup", read_startup), name="first step"),
        modes("host and recipes", 40, "host", "in-backward", "accumulate", "muon", "tiny-layers"),
        modes("optimizers", 40, "adafactor", "schedule-free", "prodigy"),
        modes("formats", 55, "bf16", "fp16", "fp32"),
    ]


def _start(stage: Stage, results: Path, output: Path) -> "subprocess.Popen[bytes]":
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED_VARIABLES)}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), variables.get("PYTHONPATH")]))
    command = [sys.executable, "-u", *(argument.replace(FILE, str(results)) for argument in stage.arguments)]
    # A file and not a pipe, which a stray grandchild could hold open.
    with output.open("wb") as sink:
        return subprocess.Popen(
            command,
            cwd=ROOT,
            env={**variables, **stage.variables},
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver may never end
        process.wait(_KILL_SECONDS)


def _run_stage(stage: Stage, record: Record, deadline: float, folder: Path, save: Callable[[], None]) -> None:
    results, output, began = folder / "results", folder / "output", time.monotonic()

    def look() -> bool:
        """Brings the record up to date. Returns whether the results could be read."""
        record["seconds"] = round(time.monotonic() - began, 1)
        record["output"] = output.read_text(errors="replace")[-_KEPT_CHARACTERS:]
        try:
            record.update(stage.read(results.read_text(encoding="utf-8") if results.exists() else ""))
        except (ValueError, LookupError, ArithmeticError):
            return False
        return True

    record["status"] = "running"
    process = _start(stage, results, output)
    try:
        while process.poll() is None and (left := deadline - time.monotonic()) > 0:
            look()
            save()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(min(left, _SAVE_SECONDS))
        record["exit_status"] = process.returncode
    finally:
        _kill(process)
        readable = look()
    missed = any(verdict["met"] is False for verdict in record.get("verdicts", {}).values())
    if record["exit_status"] is None:
        record["status"] = "timed out"
    else:
        record["status"] = "passed" if record["exit_status"] == 0 and readable and not missed else "failed"


def _summary(record: Record) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in record.get("tests", {}).items())
    lines = [f"{record['name']:<18} {record['status']:<11} {record['seconds']:>4.0f} s  {counts}".rstrip()]
    lines += [device["name"] for device in record.get("devices", ()) if device["device"] != "cpu"]
    lines += [failure["test"] for failure in record.get("failures", ())[:5]]
    for name, verdict in record.get("verdicts", {}).items():
        figure = "not measured" if verdict["measured"] is None else f"{verdict['measured']:.3f}"
        word = {True: ", met", False: ", MISSED", None: ""}[verdict["met"]]
        lines.append(f"{name.replace('_', ' ')}: {figure} (at least {verdict['at_least']}{word})")
    for timing in record.get("timings", ()):
        figure = "not measured" if timing["seconds"] is None else f"{timing['seconds'] * 1e3:.3f} ms"
        rate = f", {timing['bytes_per_second'] / 1e9:.0f} GB/s" if timing["bytes_per_second"] else ""
        lines.append(f"{timing['name']}: {figure}{rate}")
    if record["status"] != "passed" and not record.get("failures") and not record.get("verdicts"):
        lines += record["output"].strip().splitlines()[-3:]
    return "\n    ".join(lines)


def run(stages: Sequence[Stage], path: Path, scratch: Path, rehearsal: bool = False) -> int:
    """Runs the stages in turn, keeps the report at `path` up to date, and returns the exit status."""
    records: list[Record] = [{"name": stage.name, "status": "not run"} for stage in stages]
    report = {"format": FORMAT, "version": VERSION, "rehearsal": rehearsal, "status": "running", "stages": records}

    def save() -> None:
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    path.parent.mkdir(parents=True, exist_ok=True)
    save()
    deadline = time.monotonic()
    try:
        for stage, record in zip(stages, records, strict=True):
            deadline += stage.seconds
            _run_stage(stage, record, deadline, Path(tempfile.mkdtemp(dir=scratch)), save)
            save()
            print(_summary(record), flush=True)
            if stage.required and record["status"] != "passed":
                report["status"] = "cannot run"
                break
        else:
            report["status"] = "passed" if all(record["status"] == "passed" for record in records) else "failed"
    except KeyboardInterrupt:
        for unfinished in (report, *records):
            if unfinished["status"] == "running":
                unfinished["status"] = "interrupted"
    save()
    print(f"{'Rehearsal, with no GPU figures' if rehearsal else 'GPU check'}: {report['status']}. Details: {path}")
    return {"passed": 0, "cannot run": 2}.get(str(report["status"]), 1)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the whole flow on tiny selections, with no GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="default: gpu-check.json under $OUT, else build/")
    arguments = parser.parse_args(argv)
    name = "gpu-check-rehearsal.json" if arguments.rehearse else "gpu-check.json"
    path = arguments.json or Path(os.environ.get("OUT") or ROOT / "build", name)
    try:
        with tempfile.TemporaryDirectory(prefix="mpt-gpu-check-", ignore_cleanup_errors=True) as scratch:
            return run(plan(arguments.rehearse, Path(scratch)), path, Path(scratch), arguments.rehearse)
    except OSError as error:
        print(f"gpu-check: error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    # The stages are in sessions of their own, so a signal for this process would otherwise leave one running.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    sys.exit(main())
