"""Launches that are prepared once and run many times, the one place that runs them, and a way to watch it."""

import _signal  # type: ignore[import-not-found]
import collections
import contextlib
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple


class Launch(NamedTuple):
    """A kernel with its arguments, or a step of the host between two kernels."""

    stage: str  # the back end's function that made it, such as "measure"; or HOST or ASSIGNMENT
    calls: tuple[Callable[[], object], ...]
    native: bool = False  # whether the calls run no Python code, so that no signal handler can come between them
    kernel: Any = None  # what its back end tells the audit

    def run(self) -> None:
        for call in self.calls:
            call()


HOST = "host"  # torch operations between kernels
ASSIGNMENT = "assignment"  # to Python objects, which must change together with the memory; observers see none

_observers: list[Callable[[Launch], None]] = []
_invoke = operator.methodcaller("__call__")
_exhaust = collections.deque[object](maxlen=0).extend


@contextlib.contextmanager
def observed(observer: Callable[[Launch], None]) -> Iterator[None]:
    """Within this block each launch goes to `observer`, which may run it, keep it for later or drop it."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.pop()


def run_atomically(calls: Iterable[Callable[[], object]]) -> None:
    """Python handles a signal only between two of its own instructions. So Ctrl-C cannot part calls of C functions
    that a C loop makes."""
    _exhaust(map(_invoke, calls))


def run_uninterrupted(*calls: Callable[[], object]) -> None:
    """The same for calls of Python code: Ctrl-C takes effect once they have ended."""
    # Not through `signal`, whose conversions to enums take longer than a launch.
    handler = _signal.getsignal(_signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return run_atomically(calls)
    arrived: dict[int, Any] = {}
    try:
        _signal.signal(_signal.SIGINT, arrived.setdefault)
        run_atomically(calls)
    finally:
        _signal.signal(_signal.SIGINT, handler)
        for number, frame in arrived.items():
            handler(number, frame)


@contextlib.contextmanager
def always_undone(do: Callable[[], object], undo: Callable[[], object]) -> Iterator[None]:
    """Around a block, wherever Ctrl-C comes. `undo` must do nothing if there is nothing to undo."""
    try:
        try:
            run_uninterrupted(do)
            yield
        finally:
            run_uninterrupted(undo)
    finally:
        undo()  # in case Ctrl-C came just before that


class Queue:
    """Launches that belong together: an interrupt lets all of them run, or none."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches = launches
        self._calls = [call for launch in launches for call in launch.calls]
        self._native = len(self._calls) == 1 or all(launch.native for launch in launches)

    def run(self) -> None:
        if _observers:
            for launch in self.launches:
                (Launch.run if launch.stage == ASSIGNMENT else _observers[-1])(launch)
        elif self._native:
            run_atomically(self._calls)
        else:
            run_uninterrupted(*self._calls)
