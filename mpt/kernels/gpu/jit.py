"""Compiles a kernel with Triton, once for each variant, and binds it to its arguments."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from mpt.kernels import primitives
from mpt.kernels.gpu import blocks, broadcast, contraction
from mpt.kernels.launches import Launch

INTERPRETED = triton.knobs.runtime.interpret
MOST_REGISTERS = 255  # the hardware's limit for one thread

_NAMES = {
    **{name: getattr(blocks, name) for name in primitives.__annotations__ if hasattr(blocks, name)},
    "load_along": broadcast.load_along,
    "load_factors": broadcast.load_factors,
    "range": range if INTERPRETED else tl.static_range,
    "tl": tl,  # the interpreter wants it among every function's globals
    **dict.fromkeys(("Lanes", "Several", "Const"), tl.tensor),  # Triton looks up the names in annotations
}

# Contraction would change the bits; the overflow checks of TRITON_DEBUG would trip on bit tricks.
_OPTIONS = {"enable_fp_fusion": False, "sanitize_overflow": False}


class _NamedConstants(tl.constexpr):
    """A named tuple of constants. Triton 3.6 looks its fields up on the wrapper when it hashes a kernel."""

    def __init__(self, fields: Any) -> None:
        super().__init__(fields._make(map(tl.constexpr, fields)))
        self.__dict__.update(self.value._asdict())


def _constant(value: Any) -> Any:
    return _NamedConstants(value) if isinstance(value, tuple) else tl.constexpr(value)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, in its current stream, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def launch_context(device: torch.device) -> object:
    """The current stream. For CPU tensors, the driver that stands in for a GPU's."""
    if INTERPRETED:
        return None
    driver = triton.runtime.driver.active
    return driver.get_current_stream(device.index) if device.type == "cuda" else driver


class BoundKernel(NamedTuple):
    """A compiled kernel with its grid and arguments."""

    name: str
    binary: Any  # Triton's CompiledKernel; None in the interpreter
    run: Callable[[], object]
    walk: Any = None  # its `passes.Walk`, if the kernel is a pass over memory


def as_launch(stage: str, *kernels: BoundKernel) -> Launch:
    """One launch that runs the kernels in order. Observers find them in `Launch.kernel`."""
    return Launch(stage, tuple(kernel.run for kernel in kernels), kernel=kernels)


def _run_on_gpu(index: int, run: Callable[[], object]) -> None:
    with torch.cuda.device(index):
        run()


def _interpret(run: Callable[[], object]) -> None:
    with np.errstate(all="ignore"):  # the interpreter computes with NumPy, which would warn of every overflow
        run()


class Kernel:
    """A Triton kernel, `mpt_<name>` in profilers. It takes tensors, then int32s, then compile-time constants."""

    def __init__(
        self, function: Callable[..., None], name: str, registers: int | None = None, **constants: Any
    ) -> None:
        # The interpreter runs helpers as plain Python, and would patch the whole language on each call of a jit one.
        wrappers = () if INTERPRETED else (triton.jit, _constant)
        bound = primitives.Specializer({**_NAMES, **constants}, *wrappers)(function)
        kinds = {argument: kind for argument, kind in function.__annotations__.items() if argument != "return"}
        # Nothing is specialised on a value or an address, so one compilation serves every call.
        changing = [argument for argument, kind in kinds.items() if kind is not tl.constexpr]
        self.name, self._registers, self._first_constant = name, registers, len(changing)
        self.jit = triton.jit(bound, repr=lambda _: f"mpt_{name}", do_not_specialize=changing)
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def options(self) -> dict[str, Any]:
        """The compiler options for the current device.

        Left to itself, ptxas saves registers by holding loads back until earlier ones have been used. Given a
        number, it spends them on issuing the loads first. AMD's compiler refuses the option, and before sm_75
        it makes Adam's update spill. From sm_100 on, a limit below 128 does.
        """
        target = triton.runtime.driver.active.get_current_target()
        limited = self._registers and target.backend == "cuda" and target.arch >= 75
        limited = limited and (target.arch < 100 or self._registers == 128)
        return {**_OPTIONS, "maxnreg": self._registers} if limited else _OPTIONS

    def compiled(self, arguments: tuple[Any, ...], warps: int) -> Any:
        """The binary for the current device. Calling it directly saves most of the host time of a launch."""
        key = (triton.runtime.driver.active.get_current_device(), warps, *arguments[self._first_constant :])
        if key not in self._compiled:
            options = {"grid": (1,), "num_warps": warps, "num_stages": 1, **self.options()}
            binary = self.jit.warmup(*arguments, **options)
            if ptx_file := contraction.unpaired_ptx_file(binary):
                binary = self.jit.warmup(*arguments, **options, ir_override=ptx_file)
            self._compiled[key] = binary
        return self._compiled[key]

    def bind(self, programs: int, *arguments: Any, warps: int) -> BoundKernel:
        """The result runs on the device of the first argument, in the stream that is current there when it runs."""
        device = arguments[0].device
        if INTERPRETED:
            run = functools.partial(self.jit[(programs,)], *arguments, **_OPTIONS)
            return BoundKernel(self.name, None, functools.partial(_interpret, run))
        with on_device(device):
            binary = self.compiled(arguments, warps)
            run = functools.partial(binary[programs, 1, 1], *arguments)  # indexing loads it onto the device
        if device.type == "cuda":
            run = functools.partial(_run_on_gpu, device.index, run)
        return BoundKernel(self.name, binary, run)
