"""Lets benchmarks in separate processes take turns, one round each, so that all meet the same machine.

A shared machine changes its pace within seconds, and not alike for all code. Whole runs in turn are too coarse.
As a script: `turns.py DESCRIPTOR TREE ARGUMENTS` runs the `mpt` command of that tree as one of the players.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any


def conduct(players: Sequence[Connection]) -> None:
    """Lets one process run at a time until all have ended. Always in one order: a process that had two turns in a
    row would find its caches warm, and look 3% faster than one that had not."""
    playing = list(players)
    while playing:
        for player in playing.copy():
            try:
                player.send(None)
                player.recv()
            except (EOFError, ConnectionError):
                playing.remove(player)
                player.close()


def join(conductor: Connection) -> None:
    """Waits for this process's first turn. From then on it gives way before each timed round."""
    conductor.recv()
    from mpt.bench import timing

    interleave = timing.interleave

    def in_turn(trials: dict[Any, Any], *arguments: Any, **options: Any) -> Any:
        calls = itertools.count()

        def prepare(own: Callable[[], object]) -> None:
            if next(calls) % len(trials) == 0:
                conductor.send(None)
                conductor.recv()
            own()

        waiting = {
            key: dataclasses.replace(trial, prepare=functools.partial(prepare, trial.prepare))
            for key, trial in trials.items()
        }
        return interleave(waiting, *arguments, **options)

    timing.interleave = in_turn  # type: ignore[assignment]


if __name__ == "__main__":
    descriptor, sys.path[0], *words = sys.argv[1:]
    join(Connection(int(descriptor)))
    from mpt.cli import main

    sys.exit(main(words))
