"""A Triton driver with no GPU behind it: the real JIT specialises and compiles, and launches are recorded."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from mpt.kernels.gpu.passes import Hardware

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class RecordedLaunch(NamedTuple):
    kernel: Any  # Triton's CompiledKernel
    programs: int
    arguments: tuple[Any, ...]  # in the order of the kernel's signature, compile-time ones included


class StandInDriver:
    """Claims to be an H100's driver in all but the target. A subclass may override `run` to execute launches."""

    hardware: Hardware | None = None  # with this and `free_bytes`, the kernels are tuned for the driver
    free_bytes = 0

    def __init__(self, target: str = "sm_90") -> None:
        self.target, self.utils = target, self
        self.launches: list[RecordedLaunch] = []
        self.loaded: list[Any] = []

    def run(self, launch: RecordedLaunch) -> None:
        self.launches.append(launch)

    def get_current_target(self) -> Any:
        return TARGETS[self.target]

    def get_current_device(self) -> int:
        # The JIT keeps compiled kernels by device. Negative, so that they never meet a real GPU's.
        return -1 - list(TARGETS).index(self.target)

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": 232448, "multiprocessor_count": 132}

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[Any, ...]:
        return object(), binary, 0, 0, 1024  # module, function, registers, spills, most threads

    def unload_module(self, module: Any) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        compiled = source.fn.device_caches[self.get_current_device()][0].values()
        kernel = next(kernel for kernel in compiled if kernel.metadata is metadata)
        self.loaded.append(kernel)

        def launcher(programs: int, *rest: Any) -> None:
            # The launcher outlives this driver in the JIT's cache, so it asks which one is active.
            triton.runtime.driver.active.run(RecordedLaunch(kernel, programs, rest[8:]))

        return launcher


@contextlib.contextmanager
def standing_in(driver: StandInDriver) -> Iterator[None]:
    """Within this block, CPU tensors go through the Triton kernels to `driver`."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("Triton cannot compile while TRITON_INTERPRET is set; unset it")
    previous, backend = triton.runtime.driver._active, os.environ.get("MPT_BACKEND")
    triton.runtime.driver.set_active(driver)
    os.environ["MPT_BACKEND"] = "triton"
    try:
        yield
    finally:
        while driver.loaded:  # or Triton would later ask another driver to unload them
            driver.loaded.pop().module = None
        triton.runtime.driver.set_active(previous)
        os.environ.update(MPT_BACKEND=backend or "")
