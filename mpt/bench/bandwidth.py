"""The operation that measures the memory's bandwidth, in the same rounds as the steps."""

import torch

from mpt.bench.results import BANDWIDTH
from mpt.bench.timing import Trial
from mpt.bench.workloads import Problem
from mpt.engine import buffers

# Many times the last-level cache of a CPU, or the L2 of a GPU.
BUFFER_BYTES = 2**30
# On a CPU a smaller model may stay in cache, where the memory's bandwidth is no floor for it.
MIN_PARAMETERS = 2**24


def applies(problem: Problem) -> bool:
    return problem.device.type == "cuda" or problem.workload.parameters >= MIN_PARAMETERS


def bytes_held(problem: Problem) -> int:
    buffers_held = 2 if problem.device.type == "cuda" else 1
    return buffers_held * BUFFER_BYTES if applies(problem) else 0


def row(device: torch.device) -> dict[tuple[str, str], Trial]:
    """An operation that reads and writes one buffer's worth, by its case and its name."""
    # Allocated as mpt's own state is, on huge pages if possible, or the bandwidth would read too low.
    buffer, _ = buffers.allocate([(torch.Size([BUFFER_BYTES // 4]), (1,))], torch.float32, device)
    buffer.fill_(1.0)
    if device.type == "cuda":
        target = torch.empty_like(buffer)
        return {(BANDWIDTH, "copy"): Trial(lambda: None, lambda: target.copy_(buffer), 2 * BUFFER_BYTES)}
    # A CPU may read the lines that a copy overwrites, which would move bytes that are not counted.
    return {(BANDWIDTH, "multiply"): Trial(lambda: None, lambda: buffer.mul_(-1.0), 2 * BUFFER_BYTES)}
