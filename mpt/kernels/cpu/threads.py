"""Runs a compiled kernel on `torch.get_num_threads()` threads.

Where it can, it borrows torch's own OpenMP team. Those threads keep spinning for some milliseconds after a
backward pass, so a second pool would have to share its cores with them.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

from mpt.kernels.forks import is_forked
from mpt.kernels.layout import Span

Kernel = Any  # a ctypes function of one pointer; ctypes releases the GIL while it runs

# Below this many elements for each thread, waking it costs more than it saves.
_ELEMENTS_PER_THREAD = 1 << 15
# Threads claim this many chunks at a time: long runs for the prefetchers, short enough to end together.
_MAX_CLAIM = 64


@functools.cache
def _openmp() -> Callable[..., None] | None:
    """The entry point that GNU's, LLVM's and Intel's runtimes share, from the one that torch is linked to."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def _team() -> Callable[..., None] | None:
    # In a forked child, OpenMP would wait for ever on threads that only the parent has.
    return None if is_forked() else _openmp()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "mpt")


def describe() -> str:
    source = "torch's OpenMP team" if _team() else "a pool of its own"
    return f"{torch.get_num_threads()} threads of {source}"


def run_alone(kernel: Kernel, *arguments: int) -> None:
    kernel((ctypes.c_int64 * len(arguments))(*arguments))


def run(kernel: Kernel, span: Span, *arguments: int) -> None:
    """Calls `kernel([next chunk, end, claim, *arguments])` on each thread; see `jit.claim`."""
    threads = max(1, min(torch.get_num_threads(), span.elements // _ELEMENTS_PER_THREAD))
    claim = max(1, min(_MAX_CLAIM, (span.end - span.first) // (8 * threads)))
    shared = (ctypes.c_int64 * (3 + len(arguments)))(span.first, span.end, claim, *arguments)
    if threads == 1:
        kernel(shared)
    elif team := _team():
        # Always the whole team: OpenMP ends the threads that a smaller region leaves out.
        team(kernel, shared, torch.get_num_threads(), 0)
    else:
        helpers = [_pool(os.getpid()).submit(kernel, shared) for _ in range(threads - 1)]
        try:
            kernel(shared)
        finally:
            wait(helpers)
