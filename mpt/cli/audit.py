"""The arguments of `mpt audit`, and the run that they describe."""

import argparse
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

import mpt
from mpt.audit import limits, report
from mpt.audit.readings import TargetReading
from mpt.audit.scenarios import SCENARIOS
from mpt.cli.outputs import check_writable, writing
from mpt.reporting.errors import CheckFailed, UsageError

# Repeats the keys of `standin.TARGETS`, which cannot be imported without Triton.
TARGETS = ("sm_80", "sm_90", "sm_100", "sm_120", "gfx942")
DEFAULT_TARGETS = ("sm_80", "sm_90", "sm_100", "gfx942")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Compiles Triton kernels and reads their machine code; no GPU is needed. Without a script it reads mpt's own, "
        f"and the exit status is 1 if one breaks a limit on {limits.TARGET}, or fuses a multiply and an add on any "
        "NVIDIA target."
    )
    parser.usage = "%(prog)s [options] [SCRIPT.py | -m MODULE] [-- ARGS ...]"
    parser.add_argument("script", nargs="?", metavar="SCRIPT.py", help="your code, as it is written for a GPU")
    parser.add_argument("-m", dest="module", metavar="MODULE", help="a module in its place, such as pytest")
    parser.add_argument(
        "--kernel",
        action="append",
        default=[],
        metavar="PATTERN",
        help="only the kernels of this name; * and ? are wildcards; may be repeated",
    )
    parser.add_argument(
        "--target",
        nargs="+",
        default=DEFAULT_TARGETS,
        metavar="NAME",
        help=f"{', '.join(TARGETS)} (default: all but sm_120)",
    )
    parser.add_argument(
        "--scenario",
        nargs="+",
        default=list(SCENARIOS),
        choices=list(SCENARIOS),
        metavar="NAME",
        help=f"{', '.join(SCENARIOS)} (default: all)",
    )
    parser.add_argument("--candidates", action="store_true", help="also the settings that the autotuner may choose")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the readings and compiler versions")


def _triton_version() -> str:
    if importlib.util.find_spec("triton") is None:
        raise UsageError("the audit compiles with Triton, which is not installed: pip install triton (Linux only)")
    import triton

    if triton.knobs.runtime.interpret:
        raise UsageError("Triton cannot compile while TRITON_INTERPRET is set; unset it")
    if triton.knobs.compilation.disable_line_info:
        raise UsageError("the audit reads the compiler's line table; unset TRITON_DISABLE_LINE_INFO")
    return triton.__version__


def run(arguments: argparse.Namespace) -> None:
    targets = list(arguments.target)
    if arguments.script is None and arguments.module is None:
        if len(targets) > 1 and targets[-1].endswith(".py"):  # --target takes every word after it
            arguments.script = targets.pop()
        elif arguments.after_dashes:
            arguments.script = arguments.after_dashes.pop(0)
    script = arguments.script or arguments.module
    if unknown := [target for target in targets if target not in TARGETS]:
        raise UsageError(f"--target {unknown[0]} is unknown; choose from {', '.join(TARGETS)}")
    if script:
        _check_script(arguments)
    if arguments.json:
        check_writable(arguments.json)
    versions = {"mpt": mpt.__version__, "triton": _triton_version()}
    print(f"mpt {versions['mpt']}, Triton {versions['triton']}", flush=True)

    targets = [target for target in TARGETS if target in targets]
    readings = _read_script(arguments, targets) if script else _read_builtin(arguments, targets)
    judged = {target: reading for target, reading in readings.items() if not script and limits.is_judged(target)}
    broken = list(limits.broken(judged))
    if arguments.json:
        with writing(arguments.json):
            arguments.json.write_text(report.to_json(versions, readings, broken), encoding="utf-8")
    if broken:
        raise CheckFailed("\n  ".join(["limits are broken:", *broken]))
    if limits.TARGET in judged:
        print(f"\nAll limits hold on {limits.TARGET}.")
    if judged:
        print(f"No multiply and add are fused on {', '.join(judged)}.")


def _check_script(arguments: argparse.Namespace) -> None:
    if arguments.scenario != list(SCENARIOS) or arguments.candidates:
        raise UsageError("--scenario and --candidates are for mpt's own kernels; leave them out with a script")
    if arguments.module and arguments.script:
        raise UsageError(f"the module's arguments go after --, as in: -m {arguments.module} -- {arguments.script}")
    if arguments.script and not (script := Path(arguments.script)).is_file():
        raise UsageError(f"{script} is not a file; name the Python script that launches your kernels")
    if arguments.script and arguments.json and arguments.json.resolve() == script.resolve():
        raise UsageError(f"--json {arguments.json} would overwrite the script; name another file")


def _read_script(arguments: argparse.Namespace, targets: Sequence[str]) -> Mapping[str, TargetReading]:
    """If the program fails, what was seen until then is still printed."""
    from mpt.audit import script, summary

    program = script.Program(arguments.script or arguments.module, bool(arguments.module), arguments.after_dashes)
    audits = {}
    for target in targets:
        audits[target] = script.audit(program, target, arguments.kernel)
        if failure := audits[target].failure:
            break
    if readings := {target: each.reading for target, each in audits.items() if each.reading.kernels}:
        print(f"\n{summary.summary(readings)}")
        for target, reading in readings.items():
            warnings = [f"Warning: {config} does not compile: {why}" for config, why in audits[target].refused.items()]
            print("", report.work(target, reading), "", report.script_kernels(target, reading), *warnings, sep="\n")
        compiled, count = sum(each.compiled for each in audits.values()), sum(len(r.kernels) for r in readings.values())
        print(f"\n{report.SCRIPT_LEGEND}\n\nCompiled {compiled} of {count} kernels; the rest were cached.", flush=True)
    if failure:
        raise UsageError(failure)
    return readings


def _read_builtin(arguments: argparse.Namespace, targets: Sequence[str]) -> Mapping[str, TargetReading]:
    from mpt.audit.survey import survey

    scenarios = {name: scenario for name, scenario in SCENARIOS.items() if name in arguments.scenario}
    readings = {}
    for target in targets:
        readings[target] = survey(target, scenarios, arguments.candidates, arguments.kernel)
        if not readings[target].kernels:
            raise UsageError("--kernel matches none of these scenarios' kernels; leave it out to see their names")
        print(f"\n{report.kernels(target, readings[target])}", flush=True)
    print(f"\n{report.launches(readings)}\n\n{report.LEGEND}")
    return readings
