"""Prepares launches of compiled kernels, on one thread or on `torch.get_num_threads()` threads.

Where it can, it borrows torch's own OpenMP team. Those threads keep spinning for some milliseconds after a
backward pass, so a second pool would have to share its cores with them.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from enum import IntEnum
from functools import cache, partial
from typing import Any

import torch

from mpt.kernels.forks import is_forked
from mpt.kernels.launches import Launch
from mpt.kernels.tables import CHUNK, Span, Tables

Kernel = Any  # a ctypes function of one pointer; ctypes releases the GIL while it runs

# Below this many elements for each thread, waking it costs more than it saves.
_ELEMENTS_PER_THREAD = 1 << 15
# Threads claim this many chunks at a time: long runs for the prefetchers, short enough to end together.
_MAX_CLAIM = 64


class Arg(IntEnum):
    """The int64 array that a kernel of the `Tables` is called with, which all its threads share."""

    NEXT = 0  # the first chunk that no thread has claimed; see `jit.claim`
    END = 1
    CLAIM = 2  # how many chunks a thread takes at a time
    WIDTH = 3  # of ROWS and COEFS
    REDUCTIONS = 4  # the width of REDUCED
    # The rest are the tables' addresses.
    ROWS = 5
    COEFS = 6
    OWNERS = 7
    SETTINGS = 8
    PARTIALS = 9
    PIECES = 10
    FACTORS = 11
    REDUCED = 12
    SUMS = 13
    VERDICT = 14
    STATUS = 15
    NORM = 16
    COUNT = 17


@cache
def _openmp() -> Callable[..., None] | None:
    """The entry point that GNU's, LLVM's and Intel's runtimes share, from the one that torch is linked to."""
    try:
        entry = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    entry.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    entry.restype = None
    return entry


def _team() -> Callable[..., None] | None:
    # In a forked child, OpenMP would wait for ever on threads that only the parent has.
    return None if is_forked() else _openmp()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "mpt")


def describe() -> str:
    source = "torch's OpenMP team" if _team() else "a pool of its own"
    return f"{torch.get_num_threads()} threads of {source}"


def launch_context(device: torch.device) -> object:
    return torch.get_num_threads(), is_forked()


def table_arguments(tables: Tables, first: int = 0, end: int = 0, claim: int = 0) -> list[torch.Tensor | int]:
    """The arguments that every table kernel takes, in the order of `Arg`."""
    tensors = (getattr(tables, Arg(slot).name.lower()) for slot in range(Arg.ROWS, Arg.COUNT))
    return [first, end, claim, tables.rows.shape[1], tables.reduced.shape[1], *tensors]


def _pack(arguments: Sequence[torch.Tensor | int]) -> Any:
    """An int64 array in which each tensor stands as its address."""
    values = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]
    array: Any = (ctypes.c_int64 * len(values))(*values)
    array.owners = arguments  # keeps the tensors alive
    return array


def serial(stage: str, kernel: Kernel, *arguments: torch.Tensor | int) -> Launch:
    """A launch on the calling thread."""
    return Launch(stage, (partial(kernel, _pack(arguments)),), native=True)


def parallel(stage: str, kernel: Kernel, tables: Tables, span: Span, *more: torch.Tensor) -> Launch:
    """A launch whose threads claim the span's chunks, or its bands, until none is left."""
    threads = max(1, min(torch.get_num_threads(), span.elements // _ELEMENTS_PER_THREAD))
    count = span.end - span.first
    claim = max(1, min(_MAX_CLAIM, _MAX_CLAIM * CHUNK * count // span.elements, count // (8 * threads)))
    shared = _pack([*table_arguments(tables, span.first, span.end, claim), *more])
    rewind = partial(shared.__setitem__, int(Arg.NEXT), span.first)
    if threads == 1:
        return Launch(stage, (rewind, partial(kernel, shared)), native=True)
    if team := _team():
        # Always the whole team: OpenMP ends the threads that a smaller region leaves out.
        return Launch(stage, (rewind, partial(team, kernel, shared, torch.get_num_threads(), 0)), native=True)
    return Launch(stage, (rewind, partial(_run_in_pool, kernel, shared, threads)))


def _run_in_pool(kernel: Kernel, shared: Any, threads: int) -> None:
    helpers = [_pool(os.getpid()).submit(kernel, shared) for _ in range(threads - 1)]
    try:
        kernel(shared)
    finally:
        wait(helpers)
