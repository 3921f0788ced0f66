"""Runs Python in a process of its own."""

import contextlib
import io
import multiprocessing
import os
import subprocess
import sys
import traceback
from multiprocessing import forkserver
from pathlib import Path

ROOT = Path(__file__).parent.parent
_TIMEOUT = 240

# What takes seconds to import. Numba is not among them, because it reads its settings as it is imported.
_PRELOADED = [
    "pytest",
    "torch._dynamo",  # which any optimizer's constructor imports
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.tensor.parallel",
    "mpt",
    "mpt.audit.script",
]


def fork_server():
    """A multiprocessing context whose processes start with torch imported.

    A process has one such server, which `mpt audit` uses too. Whoever starts it decides what it imports.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    forkserver.ensure_running()
    return context


def _variables(changes):
    return {name: str(value) for name, value in {**os.environ, **changes}.items() if value is not None}


def python(code, cwd=ROOT, **environment):
    """The standard output of `code` in a new interpreter. A variable that is given as None is unset."""
    command, env = [sys.executable, "-c", code], _variables(environment)
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=_TIMEOUT)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def _execute(code, variables, pipe):
    os.environ.clear()
    os.environ.update(variables)
    try:
        assert "numba" not in sys.modules, "the fork server has imported Numba, which would ignore the variables"
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(code, {"__name__": "__main__"})
    except Exception:
        pipe.send((None, traceback.format_exc()))
    else:
        pipe.send((output.getvalue().strip(), None))


def forked_python(code, **environment):
    """As `python`, and seconds faster: torch and mpt are imported, but no kernel is compiled or loaded.

    It does not suit a test of imports, forks or OpenMP's threads.
    """
    context = fork_server()
    ours, theirs = context.Pipe()
    process = context.Process(target=_execute, args=(code, _variables(environment), theirs))
    process.start()
    theirs.close()
    try:
        assert ours.poll(_TIMEOUT), "the process hangs"
        output, failure = ours.recv()
    finally:
        ours.close()
        process.kill()
        process.join()
    assert failure is None, failure
    return output
