"""Tells NVIDIA's assembler how many registers a kernel may use."""

from typing import Any

import triton

from mpt.kernels.gpu.jit import INTERPRETED, Kernel


def with_registers(kernel: Kernel, registers: int) -> Kernel:
    """Left to itself, ptxas saves registers by holding loads back until earlier ones have arrived and been used.

    Given a number, it spends them on issuing the loads first. Launches and the autotuner both compile through
    `run`; AMD's compiler refuses the option, and on sm_100 it makes Adam's update spill.
    """
    run = kernel.jit.run

    def run_with_registers(*arguments: Any, **options: Any) -> Any:
        target = triton.runtime.driver.active.get_current_target()
        if target.backend == "cuda" and target.arch < 100:
            options.setdefault("maxnreg", registers)
        return run(*arguments, **options)

    if not INTERPRETED:
        kernel.jit.run = run_with_registers
    return kernel
