"""Records what a user's code asks of the GPU, and marks which tensors are on it and which have true values."""

import dataclasses
import math
import os
import sys
import threading
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
import triton
from torch.utils._pytree import tree_leaves

from mpt.audit import accesses
from mpt.audit.readings import Atomics, Event, Launches, Place, ScriptKernel, Work

SCRIPT = "script"  # the name of the work outside any test
# Marks on a tensor's storage, which its views share. Every tensor really lies in the host's memory.
ON_GPU = "_mpt_on_gpu"
UNCOMPUTED = "_mpt_uncomputed"  # a kernel may have written it, or it follows from a tensor that is uncomputed
LARGE = 2**20  # elements. Computing with more would take long, and the host does not branch on such a tensor.

_NOT_THE_USERS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, triton.__file__, __file__))


def tensors_in(*values: Any) -> list[torch.Tensor]:
    """Without repeats. Triton's descriptors and reinterpreted tensors keep theirs in `base`."""
    found = (each if isinstance(each, torch.Tensor) else getattr(each, "base", None) for each in tree_leaves(values))
    return list({id(each): each for each in found if isinstance(each, torch.Tensor)}.values())


def has(tensor: torch.Tensor, mark: str) -> bool:
    return torch._C._has_storage(tensor) and getattr(tensor.untyped_storage(), mark, False)


def set_mark(tensors: Iterable[torch.Tensor], mark: str, value: bool = True) -> None:
    for tensor in filter(torch._C._has_storage, tensors):
        setattr(tensor.untyped_storage(), mark, value)


def _bytes(tensor: torch.Tensor) -> int:
    """A broadcast dimension takes no memory."""
    if tensor.layout != torch.strided:
        return 0
    return tensor.itemsize * math.prod(
        n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step or not n
    )


def _first_users_frame(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, int]:
    for frame, line in frames:
        file = frame.f_code.co_filename
        if not file.startswith((*_NOT_THE_USERS, "<")) and not frame.f_locals.get("__tracebackhide__"):
            return file, line
    return "?", 0


def place_in(frames: Iterable[tuple[FrameType, int]]) -> Place:
    """The first of these that is the user's."""
    file, line = _first_users_frame(frames)
    return Place(os.path.basename(file), line, accesses.statement(file, line))


def _here() -> Place:
    return place_in(traceback.walk_stack(sys._getframe()))


def _is_explaining_a_failure() -> bool:
    """pytest reads and prints the tensors in an assertion that has failed."""
    return "_pytest" in Path(_first_users_frame(traceback.walk_stack(sys._getframe()))[0]).parts


class KernelLaunch(NamedTuple):
    kernel: ScriptKernel
    grid: tuple[int, ...]
    tensors: list[torch.Tensor]
    atomics: Atomics  # of all its programs


class _Account:
    """The work of one test. `operators` and `waits` are indexed by whether the tensors are on the GPU."""

    def __init__(self) -> None:
        self.kernels = defaultdict[str, Launches](Launches)
        self.operators = [defaultdict[str, Launches](Launches) for _ in range(2)]
        self.atomics = Counter[str]()
        self.waits = [Counter[tuple[str, Place]]() for _ in range(2)]
        self.blind_spots = Counter[tuple[str, Place]]()
        self.stop: Event | None = None

    def as_work(self, counts_the_cpu: bool) -> Work:
        operators, waits = defaultdict[str, Launches](Launches), Counter[tuple[str, Place]]()
        for side in (False, True) if counts_the_cpu else (True,):
            waits += self.waits[side]
            for name, launches in self.operators[side].items():
                operators[name].count += launches.count
                operators[name].bytes += launches.bytes
        events = ([Event(*key, count) for key, count in each.items()] for each in (waits, self.blind_spots))
        return Work(dict(self.kernels), dict(operators), Atomics(**self.atomics), *events, self.stop)  # type: ignore[call-arg, arg-type]


class Recorder:
    def __init__(self) -> None:
        self._accounts = defaultdict[str, _Account](_Account)
        self.test = SCRIPT
        self.is_paused = False
        self._launches_on_cpu_tensors = False  # If so, the CPU's operators count as work too.

    def kernel(self, launch: KernelLaunch) -> None:
        account = self._accounts[self.test]
        launches = account.kernels[launch.kernel.function]
        launches.count += 1
        launches.bytes += sum(map(_bytes, launch.tensors))
        if launch.grid not in launches.grids:
            launches.grids.append(launch.grid)
        account.atomics.update(dataclasses.asdict(launch.atomics))
        self._launches_on_cpu_tensors |= not any(has(each, ON_GPU) for each in launch.tensors) and bool(launch.tensors)
        if threading.current_thread() is not threading.main_thread():  # A dispatch mode holds for one thread.
            self.blind_spot("launches from a thread, whose torch operators are not counted")

    def operator(self, name: str, tensors: list[torch.Tensor], on_gpu: bool) -> None:
        if not self.is_paused and (size := sum(map(_bytes, tensors))):
            launches = self._accounts[self.test].operators[on_gpu][name]
            launches.count += 1
            launches.bytes += size

    def wait(self, what: str, on_gpu: bool = True, reads: Iterable[torch.Tensor] = ()) -> None:
        if self.is_paused or _is_explaining_a_failure():
            return
        place = _here()
        self._accounts[self.test].waits[on_gpu][what, place] += 1
        # An assertion chooses no branch: either it holds, or the stop is reported.
        if any(has(each, UNCOMPUTED) for each in reads) and not place.statement.startswith("assert "):
            self.blind_spot("reads a value that was not computed")

    def blind_spot(self, what: str) -> None:
        self._accounts[self.test].blind_spots[what, _here()] += 1

    def stop(self, what: str, place: Place) -> None:
        account = self._accounts[self.test]
        account.stop = account.stop or Event(what, place)

    def work(self) -> dict[str, Work]:
        found = {test: account.as_work(self._launches_on_cpu_tensors) for test, account in self._accounts.items()}
        return {test: each for test, each in found.items() if each != _Account().as_work(False)}
