"""Runs a user's script or test suite for one target, and reads every kernel that it launches."""

import multiprocessing
import os
import random
import runpy
import sys
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm
from triton.errors import TritonError

from mpt.audit import capture, cuda, variants, work
from mpt.audit.readings import Place, ScriptReading
from mpt.reporting.errors import UsageError

_TESTS_FAILED = 1  # pytest's exit status


class Program(NamedTuple):
    name: str  # a script's path, or a module
    is_module: bool
    arguments: Sequence[str]


class ScriptAudit(NamedTuple):
    reading: ScriptReading
    refused: dict[str, str]  # why a configuration of an autotuner does not compile
    compiled: int  # how many kernels were not in the cache
    failure: str  # why the audit is of no use to a gate, if it is not


def audit(program: Program, target: str, patterns: Sequence[str]) -> ScriptAudit:
    """Runs the program in a new process, since a module may choose its kernels for the target when it is imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as pool:
        # Any GPU is hidden, so that the program takes the same branches on every machine. No plot opens a window.
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "MPLBACKEND": "agg"}
        try:
            return pool.submit(_audit, program, target, patterns, environment).result()
        except BrokenProcessPool:
            raise UsageError(f"{program.name} crashed or called os._exit on {target}; see the output above") from None


def _audit(program: Program, target: str, patterns: Sequence[str], environment: dict[str, str]) -> ScriptAudit:
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(2, 1)  # what the program prints stays out of the report
    terminal = os.fdopen(os.dup(2), "w")  # which pytest does not capture
    interval = 0.1 if terminal.isatty() else 15
    recorder = work.Recorder()
    with tqdm(desc=target, unit=" kernels", file=terminal, mininterval=interval, miniters=1, delay=3) as progress:
        captured = capture.Capture(target, patterns, recorder, progress)
        with capture.compiling(target, captured), cuda.stand_in(target, recorder):
            failure = _run(program, recorder, captured)
    if not failure and captured.left_out and not captured.kernels:
        failure = f"launched no kernel that --kernel matches. It launched {', '.join(sorted(captured.left_out))}"
    elif not failure and not captured.kernels:
        failure = "launched no Triton kernel. Look for a skip or a failure above, or for TRITON_INTERPRET"
    reading = ScriptReading(captured.assembler, variants.named(captured.kernels), {}, recorder.work())
    return ScriptAudit(
        reading, captured.refused, captured.compiled, failure and f"on {target}, {program.name} {failure}"
    )


def _seed() -> None:
    """The work may depend on random inputs, and must be the same in two audits."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)


def _run(program: Program, recorder: work.Recorder, captured: capture.Capture) -> str:
    """Returns how the program failed, or "" if it did not."""
    path = Path(program.name).absolute()
    sys.argv = [program.name, *program.arguments]
    sys.path.insert(0, os.getcwd() if program.is_module else str(path.resolve().parent))
    _seed()
    try:
        if not program.is_module:
            runpy.run_path(str(path), run_name="__main__")
        elif program.name != "pytest":
            runpy.run_module(program.name, run_name="__main__", alter_sys=True)
        elif (status := __import__("pytest").main(sys.argv[1:], [_PytestPlugin(recorder)])) > _TESTS_FAILED:
            return f"ended with status {int(status)}; see its output above"
    except SystemExit as stop:
        return f"called sys.exit({stop.code!r}); it must end with status 0" if stop.code else ""
    except Exception as error:
        _note_stop(recorder, error)
        has_launched = bool(captured.kernels or captured.left_out)
        if not (isinstance(error, AssertionError) and has_launched) or isinstance(error, TritonError):
            return f"failed:\n{_traceback(error)}{_remedy(error, has_launched)}".rstrip()
    return ""


def _note_stop(recorder: work.Recorder, error: BaseException) -> None:
    message = capture.reason(error) if isinstance(error, TritonError) else str(error).strip().partition("\n")[0]
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    recorder.stop(f"{type(error).__name__}: {message}".rstrip(": "), work.place_in(frames))


class _PytestPlugin:
    """Gives each test an account of its own, so that a new test is no growth in the work."""

    def __init__(self, recorder: work.Recorder) -> None:
        self._recorder = recorder

    def pytest_configure(self, config: Any) -> None:
        """Goes on after a failure, and turns off pytest-xdist, whose workers would not be audited."""
        vars(config.option).update(maxfail=0, continue_on_collection_errors=True, dist="no", tx=[])

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._recorder.test = report.nodeid
            why = report.longrepr[2] if report.skipped else report.longreprtext.splitlines()[-1].lstrip("E ")
            self._recorder.stop(why, Place(os.path.basename(report.fspath), 1, ""))
            self._recorder.test = work.SCRIPT

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._recorder.test = nodeid
        _seed()

    def pytest_runtest_makereport(self, item: Any, call: Any) -> None:
        if call.excinfo and call.when == "setup" and call.excinfo.typename == "Skipped":
            file, line, _ = item.location
            self._recorder.stop(f"Skipped: {call.excinfo.value}", Place(os.path.basename(file), line + 1, ""))
        elif call.excinfo:
            _note_stop(self._recorder, call.excinfo.value)


def _traceback(error: Exception) -> str:
    """From the program's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _remedy(error: Exception, has_launched: bool) -> str:
    if isinstance(error, TritonError):
        return "A kernel does not compile. If it is not meant for this target, choose others with --target."
    if "/torch/cuda/" in traceback.extract_tb(error.__traceback__)[-1].filename or "CUDA" in str(error):
        return "The audit has no stand-in for this use of the GPU. Leave it out of the code that you audit."
    return "Kernels are not executed in an audit, so what they write is zeros." if has_launched else ""
