"""What mpt runs on here, for `mpt info`, bug reports and benchmark files."""

import contextlib
import functools
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import mpt
from mpt.kernels import backends, clock

_PACKAGES = ("triton", "numba", "llvmlite", "numpy")
_VARIABLE_PREFIXES = ("MPT_", "TRITON_INTERPRET", "NUMBA_", "OMP_", "GOMP_", "CUDA_VISIBLE_DEVICES")
_CPUS = Path("/sys/devices/system/cpu")
_USUAL_CPU_CACHE = 32 << 20  # where the system does not tell


def environment(device: torch.device | None = None) -> dict[str, Any]:
    """Versions, devices and settings, as plain values that JSON can hold. `device` is the one that was measured."""
    from mpt.kernels.cpu import threads  # Late, because the CPU back end loads its compiler.

    versions = {"mpt": mpt.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return {
        "versions": versions | {package: _installed_version(package) for package in _PACKAGES},
        "platform": platform.platform(),
        "devices": [_describe(each) for each in _devices()],
        "cpu_threads": {"count": torch.get_num_threads(), "how": threads.describe()},
        "variables": {k: v for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLE_PREFIXES)},
        **({"device": _describe(device)} if device else {}),
    }


def _describe(device: torch.device) -> dict[str, Any]:
    """A device's name, and the back end that its tensors take (`None` if there is none) with the reason."""
    backend: str | None
    try:
        backend, reason = backends.choose(device)
    except (ValueError, ImportError) as error:
        backend, reason = None, str(error)
    return {"device": str(device), "name": _device_name(device), "backend": backend, "reason": reason}


def cache_bytes(device: torch.device) -> int:
    """The last cache level. A CPU may have several such caches, and each of torch's threads can fill one."""
    if device.type == "cuda":
        return clock.cache_bytes(device)
    return sum(_last_level_caches(_CPUS)[: torch.get_num_threads()]) or _USUAL_CPU_CACHE


@functools.cache
def _last_level_caches(cpus: Path) -> list[int]:
    """Their bytes, the largest first. Linux lists a cache under each core that shares it."""
    sizes = {}
    for cache in cpus.glob("cpu*/cache/index*"):
        with contextlib.suppress(OSError, ValueError):
            level, cores, size = ((cache / name).read_text() for name in ("level", "shared_cpu_list", "size"))
            sizes[int(level), cores] = int(size.strip().removesuffix("K")) << 10
    last = max((level for level, _ in sizes), default=0)
    return sorted((size for (level, _), size in sizes.items() if level == last), reverse=True)


def _installed_version(package: str) -> str | None:
    # Triton is distributed under several names (triton, triton-rocm, pytorch-triton, triton-windows).
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        providers = metadata.packages_distributions().get(package)
        return metadata.version(providers[0]) if providers else None


def _devices() -> list[torch.device]:
    devices = [torch.device("cpu")]
    devices += [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    devices += [torch.device("xpu", index) for index in range(torch.xpu.device_count())]
    if torch.backends.mps.is_available():
        devices.append(torch.device("mps"))
    return devices


def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{_processor_name()}, {torch.backends.cpu.get_cpu_capability()}"
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        architecture = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
        return f"{gpu.name}, {architecture}, {gpu.total_memory / 2**30:.0f} GiB"
    return torch.xpu.get_device_name(device) if device.type == "xpu" else device.type


def _processor_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
