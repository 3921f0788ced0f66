"""Runs commands so that only one works at a time, and their benchmarks take turns.

A shared machine changes its pace within seconds, and not alike for all code, so whole runs in turn are too coarse.
A benchmark writes its name to the pipe `waiting` and reads a byte from the pipe `go` (`hooks/mpt_gate_turns.py`).
"""

import os
import select
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from mpt.reporting.errors import UsageError

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 3
_LOG_LINES = 30


@dataclass(frozen=True)
class Command:
    title: str  # "in the working tree"
    words: Sequence[str]
    directory: Path
    environment: Mapping[str, str]
    scratch: Path  # for its pipes and its log


class _Process:
    """A running command. Closing `stack` ends it, and all that it has started."""

    def __init__(self, command: Command, stack: ExitStack) -> None:
        self.command = command
        self.benchmark: bytes | None = None  # the benchmark in which it is waiting; None once it has ended
        self.finished: set[bytes | None] = set()
        self._waiting, self._go = (self._pipe(command.scratch / name, stack) for name in ("waiting", "go"))
        with (command.scratch / "log").open("wb") as log:
            try:
                self._child = subprocess.Popen(
                    command.words,
                    cwd=command.directory,
                    env=command.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise UsageError(f"cannot run {command.words[0]} {command.title}: {error.strerror}") from error
        stack.callback(self._kill)
        self._wait()

    @staticmethod
    def _pipe(path: Path, stack: ExitStack) -> BinaryIO:
        os.mkfifo(path)
        stack.callback(path.unlink)
        return stack.enter_context(path.open("r+b", buffering=0))

    def _kill(self) -> None:
        """Sends SIGINT before SIGKILL, so that the command can remove its own temporary files."""
        try:
            self._signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(_GRACE_SECONDS)
        finally:
            self._signal(signal.SIGKILL)
            self._child.wait()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a group that has ended
            os.killpg(self._child.pid, number)

    def take_turn(self) -> None:
        self._go.write(b".")
        before = self.benchmark
        self._wait()
        if self.benchmark != before:
            self.finished.add(before)

    def _wait(self) -> None:
        """Waits until the command gives up its turn or ends."""
        while self._child.poll() is None:
            if select.select([self._waiting], [], [], _POLL_SECONDS)[0]:
                self.benchmark = self._waiting.readline()
                return
        self.benchmark = None
        if status := self._child.returncode:
            lines = (self.command.scratch / "log").read_text(errors="replace").strip().splitlines()
            heading = f"the command ended with status {status} {self.command.title}:"
            raise UsageError("\n  ".join([heading, *lines[-_LOG_LINES:]]))


def run(commands: Sequence[Command]) -> None:
    """Returns once all have ended well. A command that never gives way runs to its end before the next starts.

    The order is fixed: a process with two turns in a row would find its caches warm, and look 3% faster.
    """
    with ExitStack() as stack:
        processes = [_Process(command, stack) for command in commands]
        while running := [each for each in processes if each.benchmark]:
            # One that is still in a benchmark which another has finished catches up, so that the next begins together.
            behind = [each for each in running if any(each.benchmark in other.finished for other in running)]
            for each in behind or running:
                each.take_turn()
