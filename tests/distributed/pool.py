"""Ranks that outlive a test: real processes, joined by gloo on loopback."""

import datetime
import gc
import importlib
import os
import sys
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from tests.processes import fork_server

TIMEOUT = 120  # seconds for one test, which may have to compile kernels on a busy machine


def _serve(rank, size, rendezvous, pipe):
    gc.freeze()  # or each full collection would walk, and so copy, all that the server has imported
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=size, timeout=timeout)
    while True:
        module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name)(**arguments)
        except BaseException:  # pytest's failures are not Exceptions
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


class Pool:
    """Starts its ranks when they are first needed, and anew after a failure, which may leave some in a collective."""

    def __init__(self, size, new_directory):
        self._size, self._new_directory = size, new_directory
        self._processes, self._pipes = [], []

    def _start(self):
        context = fork_server()
        rendezvous = (self._new_directory() / "rendezvous").as_uri()
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self._size, rendezvous, theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def run(self, function, timeout=TIMEOUT, /, **arguments):
        """Calls a module-level function on every rank. Raises if any rank fails, dies or is late."""
        try:
            if not self._processes:
                self._start()
            for pipe in self._pipes:
                pipe.send((function.__module__, function.__name__, arguments))
            self._collect(time.monotonic() + timeout)
        except BaseException:
            self.close()
            raise

    def _collect(self, deadline):
        pending = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        while pending:
            if not (ready := wait(pending, max(0, deadline - time.monotonic()))):
                raise TimeoutError(f"ranks {list(pending.values())} hang")
            for pipe in ready:
                rank = pending.pop(pipe)
                try:
                    failure = pipe.recv()
                except (EOFError, ConnectionError):
                    failure = "the process died"
                if failure:
                    raise AssertionError(f"rank {rank} of {self._size}: {failure}")

    def close(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []
