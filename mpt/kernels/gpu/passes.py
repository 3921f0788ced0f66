"""A pass over memory: a kernel whose programs walk a span of chunks, and the settings it may be launched with."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton

from mpt.kernels import clock
from mpt.kernels.gpu.jit import INTERPRETED, BoundKernel, Kernel
from mpt.kernels.specs import Dtype, Rule
from mpt.kernels.tables import Span, Tables
from mpt.kernels.traits import Traits

READ_INSTRUCTIONS = 20  # what an H100 can issue in the time that it takes to read a 16-bit element


class Setting(NamedTuple):
    """How a pass is launched. No setting changes a bit of any result."""

    block: int  # elements that a program handles at a time
    warps: int
    streams: bool  # whether aligned accesses ask the cache to evict them first
    per_multiprocessor: int = 0  # programs, each looping over chunks; 0 is one program for each chunk


class Hardware(NamedTuple):
    name: str
    multiprocessors: int
    cache_bytes: int  # of the last level


@functools.cache
def _gpu(device: torch.device) -> Hardware:
    properties = torch.cuda.get_device_properties(device)
    return Hardware(properties.name, properties.multi_processor_count, clock.cache_bytes(device))


def hardware(device: torch.device) -> Hardware | None:
    """The GPU to tune for, or None where nothing can be timed. A stand-in driver may describe one."""
    if INTERPRETED:
        return None
    return _gpu(device) if device.type == "cuda" else getattr(triton.runtime.driver.active, "hardware", None)


class Pass(NamedTuple):
    """A kernel that streams over memory. It takes `*tensors(tables), first, end, programs, BLOCK, STREAMS`."""

    kernel: Kernel
    tensors: Callable[[Tables], tuple[torch.Tensor | int, ...]]
    candidates: tuple[Setting, ...]  # the default first, then in the order in which they are worth trying
    streams: tuple[tuple[int, Dtype], ...]  # the address column and element type of each tensor that it walks
    bytes_moved: int  # for each element
    width: int  # the columns that it needs in `Tables.rows` and `Tables.coefs`
    traits: Traits
    sums: int = 0  # the columns that it needs in `Tables.reduced`
    headers: tuple[int, ...] = ()  # the address columns of its 8-bit moments' headers
    read: tuple[int, ...] = ()  # of an update, the columns of the streams that it loads
    written: tuple[int, ...] = ()  # of an update, the columns of the streams that it stores
    rule: Rule | None = None


class Walk(NamedTuple):
    """A pass over one span of a device's tables."""

    job: Pass
    tables: Tables
    span: Span

    @property
    def device(self) -> torch.device:
        return self.tables.rows.device

    @property
    def bytes_moved(self) -> int:
        return self.job.bytes_moved * self.span.elements

    def bind(self, setting: Setting) -> BoundKernel:
        job, tables, span = self
        programs = span.end - span.first
        if setting.per_multiprocessor and (gpu := hardware(self.device)):
            programs = min(programs, setting.per_multiprocessor * gpu.multiprocessors)
        arguments = (*job.tensors(tables), span.first, span.end, programs, setting.block, setting.streams)
        return job.kernel.bind(programs, *arguments, warps=setting.warps)._replace(walk=self)
