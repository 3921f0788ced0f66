"""Runs scenarios on the stand-in driver, and reads every kernel that they launch."""

import os
from collections.abc import Mapping
from typing import Any
from unittest import mock

from mpt.audit import amdgcn, paths, sass
from mpt.audit.readings import KernelReading, TargetReading
from mpt.audit.scenarios import Scenario
from mpt.bench import standin
from mpt.kernels.gpu.passes import Pass, Setting
from mpt.kernels.layout import Span, Table


def _vendor(kernel: Any) -> Any:
    return sass if "cubin" in kernel.asm else amdgcn


def read_kernel(kernel: Any, job: Pass | None) -> KernelReading:
    vendor = _vendor(kernel)
    found = paths.read(vendor.listing(kernel), job) if job else None
    registers, spill_bytes = vendor.resources(kernel)
    streams = len(job.reads) if job else 0
    return KernelReading(kernel.metadata.num_warps, registers, spill_bytes, kernel.metadata.shared, found, streams)


def survey(target: str, scenarios: Mapping[str, Scenario], candidates: bool = False) -> TargetReading:
    """With `candidates`, also every other compilation that the autotuner may choose."""
    driver = standin.StandInDriver(target)
    compiled: dict[str, tuple[Any, Pass | None]] = {}
    launches = {}
    launch = Pass.launch

    def launch_and_note(job: Pass, table: Table, span: Span, default: Setting) -> None:
        launch(job, table, span, default)
        for setting in job.candidates if candidates else (default,):
            kernel = job.kernel.compiled(job.arguments(table, span, setting)[1], setting.warps)
            suffix = f"[{setting.block}x{setting.warps}{',evict' * setting.streams}]"
            compiled[job.kernel.name + suffix * (kernel is not driver.launches[-1].kernel)] = kernel, job

    with (
        mock.patch.dict(os.environ, MPT_AUTOTUNE="0"),
        mock.patch.object(Pass, "launch", launch_and_note),
        standin.standing_in(driver),
    ):
        for name, scenario in scenarios.items():
            driver.launches.clear()
            scenario()
            launches[name] = [each.kernel.name.removeprefix("mpt_") for each in driver.launches]
            for kernel_name, each in zip(launches[name], driver.launches, strict=True):
                compiled.setdefault(kernel_name, (each.kernel, None))
    kernels = {name: read_kernel(*compiled[name]) for name in sorted(compiled)}
    some_kernel, _ = next(iter(compiled.values()))
    return TargetReading(_vendor(some_kernel).assembler(some_kernel), kernels, launches)
