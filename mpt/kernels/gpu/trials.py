"""Times a pass's candidate settings on scratch buffers and never on a user's tensors."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton

from mpt.kernels import clock
from mpt.kernels.gpu.jit import BoundKernel
from mpt.kernels.gpu.passes import Hardware, Pass, Setting, Walk
from mpt.kernels.specs import TORCH_DTYPES
from mpt.kernels.tables import (
    ABSENT,
    BLOCK,
    CHUNK,
    SETTING_SIZE,
    Coef,
    Partial,
    Piece,
    Row,
    Span,
    Status,
    StepSetting,
    Tables,
    Verdict,
    axis_columns,
)

_MOST_SCRATCH = 1 << 30
_UNIT = 1024  # a typical row of a weight matrix
_HEADER = 0x3F80  # with it, every 8-bit code stands for a normal number
_HEAD_START_CYCLES = 2**20  # about 0.5 ms, since the host has only one launch to queue
ROUNDS = 16


class Failure(NamedTuple):
    reason: str
    lasting: bool  # the GPU is too small for the setting. Any other fault, such as a killed compiler, may not recur.


class Timings(NamedTuple):
    speeds: dict[Setting, list[float]]  # GB/s in each round, in the order in which the settings were given
    dropped: dict[Setting, Failure]  # those that did not compile or run


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return triton.runtime.driver.active.free_bytes
    return torch.cuda.mem_get_info(device)[0] - clock.eviction_bytes(device)


def _scratch(job: Pass, chunks: int, device: torch.device) -> tuple[Tables, list[torch.Tensor]]:
    """Tables of one tensor, and the buffers they point at. Zeros would send divisions down their slow path."""
    streams = [torch.ones(chunks * CHUNK, dtype=TORCH_DTYPES[dtype], device=device) for _, dtype in job.streams]
    row = [0] * job.width
    row[Row.NUMEL], row[Row.UNIT], row[Row.FIRST_PIECE] = chunks * CHUNK, _UNIT, ABSENT
    # Every setting is 0.5 and has no address, so the group's can lie on top of the step's.
    settings = torch.zeros(StepSetting.COUNT * SETTING_SIZE, dtype=torch.float64, device=device)
    settings[::SETTING_SIZE] = 0.5
    if job.rule and job.rule.has_axes:  # a matrix with rows of _UNIT, all of whose smaller values share one buffer
        small = torch.ones(max(chunks * CHUNK // _UNIT, _UNIT), dtype=torch.float32, device=device)
        row[Row.STATE : job.rule.header_column(0)] = [small.data_ptr()] * len(job.rule.streams)
        axes = [*axis_columns(_UNIT, 1), *axis_columns(chunks * CHUNK // _UNIT, _UNIT)]
        row[job.rule.axis_column : job.rule.columns] = axes
        streams.append(small)
    for (column, _), stream in zip(job.streams, streams, strict=False):
        row[column] = stream.data_ptr()
    for column in job.headers:
        streams.append(torch.full((chunks * CHUNK // BLOCK,), _HEADER, dtype=torch.int16, device=device))
        row[column] = streams[-1].data_ptr()
    tables = Tables(
        rows=torch.tensor([row], dtype=torch.int64, device=device),
        owners=torch.zeros(chunks, dtype=torch.int32, device=device),
        settings=settings.view(torch.int64),
        partials=torch.zeros((chunks, Partial.COUNT), dtype=torch.float64, device=device),
        pieces=torch.zeros((0, Piece.COUNT), dtype=torch.float64, device=device),
        factors=torch.full((chunks * CHUNK // _UNIT + 1,), 0.5, dtype=torch.float32, device=device),
        coefs=torch.full((1, job.width), 0.5, dtype=torch.float32, device=device),
        reduced=torch.zeros((chunks, job.sums), dtype=torch.float64, device=device),
        sums=torch.zeros((1, job.sums), dtype=torch.float64, device=device),
        verdict=torch.zeros(Verdict.COUNT, dtype=torch.float64, device=device),
        status=torch.zeros(Status.BLAME, dtype=torch.int64, device=device),
        norm=torch.zeros((), dtype=torch.float32, device=device),
    )
    tables.coefs[0, Coef.UNSCALE] = tables.coefs[0, Coef.COARSE] = 1  # as in most steps, which skip those products
    return tables, streams


def _time(job: Pass, settings: Sequence[Setting], chunks: int, device: torch.device, deadline: float) -> Timings:
    tables, _streams = _scratch(job, chunks, device)
    walk, evict = Walk(job, tables, Span(0, chunks, chunks * CHUNK)), clock.evictor(device)
    ready: dict[Setting, BoundKernel] = {}
    dropped: dict[Setting, Failure] = {}
    for setting in settings:
        if len(ready) >= 2 and time.monotonic() > deadline:  # one comparison at least, however slow the host
            break
        try:
            kernel = walk.bind(setting)  # compiles it, which is most of a search's cost
            kernel.run()
        except (triton.TritonError, RuntimeError) as error:  # LLVM's and the driver's refusals come as the latter
            dropped[setting] = Failure(f"{type(error).__name__}: {error}", isinstance(error, triton.OutOfResources))
        else:
            ready[setting] = kernel

    def speed(setting: Setting) -> float:
        evict()
        elapsed = clock.seconds(ready[setting].run, device, ahead=True, cycles=_HEAD_START_CYCLES)
        return walk.bytes_moved / elapsed / 1e9

    return Timings(clock.in_turn(list(ready), speed, clock.rounds(ROUNDS)), dropped)


def run(
    job: Pass, settings: Sequence[Setting], gpu: Hardware, wanted_bytes: int, device: torch.device, deadline: float
) -> Timings:
    """Times the settings that are reached before the deadline; none if memory is too short."""
    scratch_bytes = min(wanted_bytes, _MOST_SCRATCH, _free_bytes(device) // 4)
    if scratch_bytes < 2 * gpu.cache_bytes or time.monotonic() > deadline:
        return Timings({}, {})
    chunk_bytes = CHUNK * sum(TORCH_DTYPES[dtype].itemsize for _, dtype in job.streams)
    try:
        return _time(job, settings, max(1, scratch_bytes // chunk_bytes), device, deadline)
    except torch.OutOfMemoryError:  # another process was quicker, or this one has a memory limit
        return Timings({}, {})
    finally:
        if device.type == "cuda":
            torch.cuda.empty_cache()  # or the model's tensors would come to fragment the scratch blocks
