"""Runs scenarios on the stand-in driver, and reads every kernel that they launch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mpt.audit import binaries, paths, variants
from mpt.audit.readings import KernelReading, TargetReading
from mpt.audit.scenarios import Scenario
from mpt.kernels.gpu import standin
from mpt.kernels.gpu.jit import BoundKernel
from mpt.kernels.launches import Launch, observed


def read_kernel(kernel: BoundKernel) -> KernelReading:
    listing = binaries.listing(kernel.binary)
    contractions = sum(each.is_contracted for each in listing.instructions)
    reading = replace(binaries.read(kernel.binary), contractions=contractions)
    if kernel.walk is None:
        return reading
    job = kernel.walk.job
    return replace(reading, paths=paths.read(listing, job), streams=len(job.streams), limits=job.traits.limits)


def kernels_of(scenario: Scenario) -> list[BoundKernel]:
    """Runs the scenario, and returns the kernels that it launches, in order."""
    launched: list[BoundKernel] = []

    def note(launch: Launch) -> None:
        launched.extend(launch.kernel or ())
        launch.run()

    with observed(note):
        scenario()
    return launched


def _other_candidates(kernel: BoundKernel) -> dict[str, BoundKernel]:
    if (walk := kernel.walk) is None:
        return {}
    others = {
        f"{kernel.name}[{setting.block}x{setting.warps}{',evict' if setting.streams else ''}]": walk.bind(setting)
        for setting in walk.job.candidates
    }
    return {name: other for name, other in others.items() if other.binary is not kernel.binary}


def survey(
    target: str, scenarios: Mapping[str, Scenario], candidates: bool = False, patterns: Sequence[str] = ()
) -> TargetReading:
    """With `candidates`, also every other compilation that the autotuner may choose."""
    # This driver describes no hardware, so nothing is tuned and every pass has its default setting.
    with standin.standing_in(standin.StandInDriver(target)):
        made = {name: kernels_of(scenario) for name, scenario in scenarios.items()}
        compiled = {kernel.name: kernel for launched in made.values() for kernel in launched}
        if candidates:
            for kernel in list(compiled.values()):
                compiled |= _other_candidates(kernel)
    kernels = {name: read_kernel(compiled[name]) for name in sorted(compiled) if variants.is_chosen(name, patterns)}
    launches = {name: [kernel.name for kernel in launched] for name, launched in made.items()}
    binary = next(iter(compiled.values())).binary
    return TargetReading(binaries.assembler(binary), kernels, launches)
