"""Compiles a kernel with Triton, once for each variant, and launches it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from mpt.kernels import primitives
from mpt.kernels.gpu import blocks

Kernel = Any

INTERPRETED = triton.knobs.runtime.interpret

_NAMES = {
    **{name: getattr(blocks, name) for name in primitives.__annotations__ if hasattr(blocks, name)},
    "range": range if INTERPRETED else tl.static_range,
    "tl": tl,  # the interpreter wants it among every function's globals
    **dict.fromkeys(("Lanes", "Several", "Const"), tl.tensor),  # Triton looks up the names in annotations
}

# Contraction would change the bits; the overflow checks of TRITON_DEBUG would trip on bit tricks.
_OPTIONS = {"enable_fp_fusion": False, "sanitize_overflow": False}


def compile_kernel(function: Callable[..., None], name: str, **constants: Any) -> Kernel:
    """A kernel that profilers show as `mpt_<name>`. Its `int` arguments never cause another compilation."""
    # The interpreter runs helpers as plain Python, and would patch the whole language on each call of a jit one.
    helper = (lambda plain: plain) if INTERPRETED else triton.jit
    bound = primitives.Binder({**_NAMES, **constants}, helper, tl.constexpr)(function)
    changing = [argument for argument, kind in function.__annotations__.items() if kind is int]
    return triton.jit(bound, repr=lambda _: f"mpt_{name}", do_not_specialize=changing)


def launch(kernel: Kernel, programs: int, *arguments: Any, **options: Any) -> None:
    """Launches on the device of the first argument, in that device's current stream."""
    device = arguments[0].device
    # The interpreter computes with NumPy, which would warn of every overflow.
    with torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore"):
        kernel[(programs,)](*arguments, **options, **_OPTIONS)
