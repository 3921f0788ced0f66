"""Times a pass's candidate settings with Triton's autotuner, on scratch buffers and never on a user's tensors."""

import math
import time
from typing import Any

import torch
import triton

from mpt.kernels.gpu.passes import Hardware, Pass, Setting
from mpt.kernels.layout import (
    ABSENT,
    BF16,
    CHUNK,
    COEFS,
    COLUMNS,
    FIRST_PIECE,
    FP16,
    FP32,
    INT16,
    NUMEL,
    PARTIALS,
    PIECES,
    SETTINGS,
    UNIT,
    Span,
    Table,
)
from mpt.kernels.layout import BLAME as STATUS_SIZE

_TORCH_DTYPES = {FP32: torch.float32, BF16: torch.bfloat16, FP16: torch.float16, INT16: torch.int16}
_MOST_SCRATCH = 1 << 30
_FLUSH_BUFFER = 256 << 20  # what Triton's benchmarker allocates to empty the L2 between runs
_UNIT = 1024  # a typical row of a weight matrix
_WARM_UP_MS, _TIMING_MS = 5, 25


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return triton.runtime.driver.active.free_bytes
    return torch.cuda.mem_get_info(device)[0] - _FLUSH_BUFFER


def _scratch(job: Pass, chunks: int, device: torch.device) -> tuple[Table, list[torch.Tensor]]:
    """A table of one tensor, and the buffers it points at. Zeros would send divisions down their slow path."""
    streams = [torch.ones(chunks * CHUNK, dtype=_TORCH_DTYPES[dtype], device=device) for _, dtype in job.reads]
    row = [0] * COLUMNS
    row[NUMEL], row[UNIT], row[FIRST_PIECE] = chunks * CHUNK, _UNIT, ABSENT
    settings = torch.zeros((1, 2 * SETTINGS), dtype=torch.float64, device=device)
    settings[:, :SETTINGS] = 0.5
    for (column, _), stream in zip(job.reads, streams, strict=True):
        row[column] = stream.data_ptr()
    table = Table(
        rows=torch.tensor([row], dtype=torch.int64, device=device),
        owners=torch.zeros(chunks, dtype=torch.int32, device=device),
        settings=settings.view(torch.int64),
        partials=torch.zeros((chunks, PARTIALS), dtype=torch.float64, device=device),
        pieces=torch.zeros((0, PIECES), dtype=torch.float64, device=device),
        factors=torch.full((chunks * CHUNK // _UNIT + 1,), 0.5, dtype=torch.float32, device=device),
        coefs=torch.full((1, COEFS), 0.5, dtype=torch.float32, device=device),
        status=torch.zeros(STATUS_SIZE, dtype=torch.int64, device=device),
        norm=torch.zeros((), dtype=torch.float32, device=device),
    )
    return table, streams


def _time(job: Pass, chunks: int, device: torch.device, deadline: float) -> dict[Setting, float]:
    table, _streams = _scratch(job, chunks, device)
    span = Span(0, chunks, chunks * CHUNK)
    configs = {}
    for setting in job.candidates:
        tuned = {"programs": job.arguments(table, span, setting)[0], "BLOCK": setting.block, "STREAMS": setting.streams}
        configs[setting] = triton.Config(tuned, num_warps=setting.warps, num_stages=1)
    milliseconds = []  # in the order of the candidates; the tuner's own record merges those that coincide

    def bench(call: Any, quantiles: Any) -> Any:
        if time.monotonic() > deadline:  # compiling is most of the cost, and happens inside `call`
            return [math.inf] * len(quantiles)
        benchmarker = triton.runtime.driver.active.get_benchmarker()
        milliseconds.append(math.inf)  # stays so if the candidate cannot run on this GPU
        times = benchmarker(call, warmup=_WARM_UP_MS, rep=_TIMING_MS, quantiles=quantiles)
        milliseconds[-1] = times[0]  # the median
        return times

    tuner = triton.autotune(list(configs.values()), key=[], do_bench=bench)(job.kernel.jit)
    tuner[lambda arguments: (arguments["programs"],)](*job.tensors(table), 0, chunks, **job.kernel.options())
    return {s: job.bytes_moved * span.elements / (ms * 1e6) for s, ms in zip(configs, milliseconds, strict=False)}


def run(job: Pass, gpu: Hardware, wanted_bytes: int, device: torch.device, deadline: float) -> dict[Setting, float]:
    """GB/s for each candidate that was reached before the deadline; nothing if memory is too short."""
    scratch_bytes = min(wanted_bytes, _MOST_SCRATCH, _free_bytes(device) // 4)
    if scratch_bytes < 2 * gpu.l2_bytes or time.monotonic() > deadline:
        return {}
    chunk_bytes = CHUNK * sum(_TORCH_DTYPES[dtype].itemsize for _, dtype in job.reads)
    try:
        return _time(job, max(1, scratch_bytes // chunk_bytes), device, deadline)
    except torch.OutOfMemoryError:  # another process was quicker, or this one has a memory limit
        return {}
    finally:
        if device.type == "cuda":
            torch.cuda.empty_cache()  # or the model's tensors would come to fragment the scratch blocks
