"""Keeps ptxas from fusing a multiply and an add, which would change the last bits of a result.

For Blackwell, LLVM joins two fp32 operations into one `f32x2` instruction. Before version 13.1, ptxas fuses such
paired multiplies and adds even under `--fmad=false`, and which ones it fuses depends on the launch setting. It leaves
single multiplies alone, so there a kernel is assembled again, from PTX in which no multiply is paired.
"""

import hashlib
import re
import warnings
from typing import Any

import triton
from triton.runtime.cache import get_cache_manager

_FIRST_SOUND_PTXAS = (13, 1)

_PAIRED_MULTIPLY = re.compile(r"mul\.rn\.f32x2\s+([^,]+),\s*([^,]+),\s*([^;]+);")
_TWO_MULTIPLIES = (
    r"{ .reg .b32 %a<2>, %b<2>; mov.b64 {%a0, %a1}, \2; mov.b64 {%b0, %b1}, \3; "
    r"mul.rn.f32 %a0, %a0, %b0; mul.rn.f32 %a1, %a1, %b1; mov.b64 \1, {%a0, %a1}; }"
)


def unpaired_ptx_file(binary: Any) -> str | None:
    """A file in Triton's cache to pass as `ir_override`, or None if this compiled kernel is sound as it is."""
    target = binary.metadata.target
    if target.backend != "cuda" or target.arch < 100:
        return None
    version = triton.backends.nvidia.compiler.get_ptxas(target.arch).version
    if tuple(map(int, version.split("."))) >= _FIRST_SOUND_PTXAS:
        return None
    if triton.knobs.compilation.override or triton.knobs.compilation.store_binary_only:
        warnings.warn(
            f"ptxas {version} fuses multiplies and adds, so replicas may drift apart, and mpt cannot prevent that "
            "under TRITON_KERNEL_OVERRIDE or TRITON_STORE_BINARY_ONLY; unset them, or upgrade to Triton 3.7",
            stacklevel=1,
        )
        return None
    ptx, count = _PAIRED_MULTIPLY.subn(_TWO_MULTIPLIES, binary.asm["ptx"])
    # Triton keys its cache by this file's path and not by its content, so the path is a hash of the content.
    return get_cache_manager(hashlib.sha256(ptx.encode()).hexdigest()).put(ptx, "unpaired.ptx") if count else None
