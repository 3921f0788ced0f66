"""The loss scaler's update on the CPU."""

import functools

import numpy as np
import torch

from mpt.kernels.cpu import threads
from mpt.kernels.cpu.jit import Pointer, bools, compile_kernel, doubles, floats, int64s
from mpt.kernels.decisions import next_scale


def _update_scale(arguments: Pointer) -> None:
    scale, overflow, counters = floats(arguments[0]), bools(arguments[1])[0] != 0, int64s(arguments[2])
    scale[0], counted = next_scale(np.float64(scale[0]), overflow, counters, doubles(arguments[3]))
    for k, value in enumerate(counted):
        counters[k] = value


@functools.cache
def _kernel() -> threads.Kernel:
    return compile_kernel(_update_scale, "update_scale")


def update_scale(scale: torch.Tensor, overflow: torch.Tensor, counters: torch.Tensor, settings: torch.Tensor) -> None:
    threads.run_alone(_kernel(), *(tensor.data_ptr() for tensor in (scale, overflow, counters, settings)))
