"""Checks the kernels' resource limits on an H100, and that no NVIDIA target fuses a multiply and an add."""

from collections.abc import Iterator, Mapping

from mpt.audit.readings import BlockPath, KernelReading, TargetReading
from mpt.kernels.traits import Limits

TARGET = "sm_90"
FP32_BITS, HALF_BITS, BYTE_BITS = 128, 64, 32


def is_judged(target: str) -> bool:
    return target.startswith("sm_")


def broken(readings: Mapping[str, TargetReading]) -> Iterator[str]:
    for target, reading in readings.items():
        for name, kernel in reading.kernels.items():
            if kernel.contractions:
                yield f"{name}: has {kernel.contractions} fused multiply-adds on {target}, which change its bits"
            if target == TARGET:
                yield from (f"{name}: {fault}" for fault in kernel_faults(kernel))


def _exceeds(value: float, limit: float | None) -> bool:
    return limit is not None and value > limit


def kernel_faults(kernel: KernelReading) -> Iterator[str]:
    if kernel.spill_bytes:
        yield f"spills {kernel.spill_bytes} bytes"
    if kernel.paths is None:
        return
    if _exceeds(kernel.shared_bytes, kernel.limits.shared_bytes):
        yield f"uses {kernel.shared_bytes} bytes of shared memory"
    if _exceeds(kernel.registers, kernel.limits.registers):
        yield f"uses {kernel.registers} registers, more than {kernel.limits.registers}"
    for kind in ("aligned", "misaligned"):
        if kind in kernel.paths:
            yield from (f"the {kind} path {fault}" for fault in _path_faults(kernel.paths[kind], kernel.limits))
        else:
            yield f"has no {kind} path for full blocks"


def _path_faults(path: BlockPath, limits: Limits) -> Iterator[str]:
    for kind, bits, least in (
        ("fp32", path.fp32_bits, FP32_BITS),
        ("16-bit", path.half_bits, HALF_BITS),
        ("8-bit", path.byte_bits, BYTE_BITS),
    ):
        if bits is not None and bits < least:
            yield f"moves {kind} values {bits} bits at a time, fewer than {least}"
    most = limits.instructions_per_element
    if _exceeds(path.instructions_per_element, most):
        yield f"takes {path.instructions_per_element} instructions an element, more than {most}"
    if path.late_loads and path.byte_bits is None:  # with 8-bit moments, arithmetic takes longer than the loads
        yield f"issues {path.late_loads} of its loads after its arithmetic has begun"
