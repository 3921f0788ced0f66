"""What the kernels must keep to on an H100. Other targets are reported and not judged."""

from collections.abc import Iterator

from mpt.audit.readings import BlockPath, KernelReading, TargetReading

TARGET = "sm_90"
FP32_BITS, HALF_BITS = 128, 64
UPDATE_REGISTERS = 80  # leaves room for 24 warps on a multiprocessor
MEASURE_INSTRUCTIONS = 20  # what an H100 can issue in the time that it takes to read a 16-bit element
POWERS_INSTRUCTIONS = 75  # a norm of general order takes a logarithm and a power of each element, in fp32


def broken(reading: TargetReading) -> list[str]:
    return [f"{name}: {fault}" for name, kernel in reading.kernels.items() for fault in kernel_faults(name, kernel)]


def kernel_faults(name: str, kernel: KernelReading) -> Iterator[str]:
    if kernel.spill_bytes:
        yield f"spills {kernel.spill_bytes} bytes"
    if kernel.paths is None:
        return
    if name.startswith("update") and kernel.shared_bytes:
        yield f"uses {kernel.shared_bytes} bytes of shared memory"
    if name.startswith("update") and kernel.registers > UPDATE_REGISTERS:
        yield f"uses {kernel.registers} registers, more than {UPDATE_REGISTERS}"
    for kind in ("aligned", "misaligned"):
        if kind in kernel.paths:
            yield from (f"the {kind} path {fault}" for fault in _path_faults(name, kernel.paths[kind], kernel.streams))
        else:
            yield f"has no {kind} path for full blocks"


def _path_faults(name: str, path: BlockPath, streams: int) -> Iterator[str]:
    for kind, bits, least in (("fp32", path.fp32_bits, FP32_BITS), ("16-bit", path.half_bits, HALF_BITS)):
        if bits is not None and bits < least:
            yield f"moves {kind} values {bits} bits at a time, fewer than {least}"
    most = POWERS_INSTRUCTIONS if name.startswith("measure_powers") else MEASURE_INSTRUCTIONS * streams
    if name.startswith("measure") and path.instructions_per_element > most:
        yield f"takes {path.instructions_per_element} instructions an element, more than {most}"
    if path.late_loads:
        yield f"issues {path.late_loads} of its loads after its arithmetic has begun"
