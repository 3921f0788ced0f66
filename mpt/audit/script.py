"""Runs a user's script for one target, and reads every kernel that it launches."""

import multiprocessing
import os
import re
import runpy
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

from triton.errors import TritonError

from mpt.audit import accesses, binaries, capture, variants
from mpt.audit.occupancy import occupancy
from mpt.audit.readings import ScriptKernel, TargetReading
from mpt.reporting.errors import UsageError

_WANTS_GPU = re.compile(r"cuda|nvidia driver|torch\.accelerator", re.IGNORECASE)


class ScriptAudit(NamedTuple):
    reading: TargetReading[ScriptKernel]
    refused: dict[str, str]  # why a configuration of an autotuner does not compile


def audit(script: Path, target: str) -> ScriptAudit:
    """Runs the script in a new process, since a module may choose its kernels for the target when it is imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with tempfile.TemporaryDirectory(prefix="mpt-audit-") as cache, ProcessPoolExecutor(1, context) as pool:
        # A cached binary names the file that it was first compiled from, which may have changed or gone since.
        # Any GPU is hidden, so that the script takes the same branches on every machine.
        environment = {**os.environ, "TRITON_CACHE_DIR": cache, "CUDA_VISIBLE_DEVICES": ""}
        try:
            return pool.submit(_audit, script, target, environment).result()
        except BrokenProcessPool:
            raise UsageError(f"{script} crashed or called os._exit on {target}; see the output above") from None


def _audit(script: Path, target: str, environment: dict[str, str]) -> ScriptAudit:
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(2, 1)  # what the script prints stays out of the report
    sys.argv, sys.path[0:0] = [str(script)], [str(script.resolve().parent)]
    path = str(script.absolute())
    with capture.compiling(target) as captured:
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise UsageError(
                    f"{script} called sys.exit({stop.code!r}) on {target}; it must end with status 0"
                ) from None
        except Exception as error:
            cause, remedy = _traceback(error, path), _remedy(error, bool(captured.launched))
            raise UsageError(f"{script} failed on {target}:\n{cause}{remedy}".rstrip()) from None
    if not (launched := list(captured.launched.values())):
        raise UsageError(
            f"{script} launched no Triton kernel on {target}. It must call each kernel on CPU tensors: "
            "look for a branch on torch.cuda.is_available() or is_cuda, which are false here, or for TRITON_INTERPRET"
        )
    kernels = variants.named([_read(binary, target) for binary in launched])
    return ScriptAudit(TargetReading(binaries.assembler(launched[0]), kernels, {}), captured.refused)


def _read(binary: Any, target: str) -> ScriptKernel:
    reading, code = binaries.read(binary), binaries.listing(binary)
    share, limited_by = occupancy(target, reading, getattr(binary.metadata, "tmem_size", 0))
    return ScriptKernel(
        **vars(reading),
        function=binary.name,
        variant=variants.variant(binary),
        occupancy=share,
        limited_by=limited_by,
        instructions=len(code.instructions),
        accesses=accesses.read(code),
    )


def _traceback(error: Exception, script: str) -> str:
    """The traceback, from the script's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


def _remedy(error: Exception, has_launched: bool) -> str:
    if isinstance(error, TritonError):
        return "A kernel does not compile. If it is not meant for this target, choose others with --target."
    last = traceback.extract_tb(error.__traceback__)[-1]
    if "/torch/cuda/" in last.filename or _WANTS_GPU.search(f"{last.line} {error}"):
        return (
            "The script asks for CUDA tensors or a GPU, and the audit uses none. Create the tensors on the CPU, and "
            "launch the kernel directly if its wrapper insists on CUDA."
        )
    return "Kernels are not executed in an audit, so do not check or use what they write." if has_launched else ""
