"""Makes Triton compile whatever is launched, and run nothing. It changes Triton, so it needs a process of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from triton.compiler import CompiledKernel
from triton.errors import TritonError
from triton.runtime.autotuner import Autotuner

from mpt.audit import binaries
from mpt.audit.occupancy import MULTIPROCESSORS
from mpt.kernels.gpu import standin


class _Driver(standin.StandInDriver):
    """Also answers what launchers ask in order to size their grids."""

    def get_device_properties(self, device: int) -> dict[str, int]:
        unit, lanes = MULTIPROCESSORS[self.target], self.get_current_target().warp_size
        known = {"max_shared_mem": unit.shared_bytes - unit.shared_reserved, "max_num_regs": 65536, "warpSize": lanes}
        return super().get_device_properties(device) | known

    def get_device_interface(self) -> Any:
        return torch.cuda  # so `do_bench` fails as any other request for a GPU does


@dataclass
class Capture:
    launched: dict[str, Any] = field(default_factory=dict)  # Triton's compiled kernels, by hash
    refused: dict[str, str] = field(default_factory=dict)  # why a configuration of an autotuner does not compile

    def load(self, binary: Any) -> None:
        """Replaces Triton's loading of a kernel onto the GPU, which would refuse a kernel that does not fit."""
        if binary._run is None:
            reading = binaries.read(binary)
            binary.n_regs, binary.n_spills = reading.registers, reading.spill_bytes // 4
            binary._run = lambda *arguments: None
            self.launched.setdefault(binary.hash, binary)

    def run_every_config(self, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Replaces `Autotuner.run`. Nothing is pruned or timed, so no false timing is stored."""
        binary, errors = None, []
        for config in tuner.configs:
            options = config.all_kwargs()
            if config.pre_hook:
                config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | options)
            try:
                binary, tuner.best_config = tuner.fn.run(*args, **kwargs, **options), config
            except (TritonError, RuntimeError) as error:  # the compiler's passes raise the latter
                errors.append(error)
                details = ", ".join(f"{name}={value}" for name, value in options.items())
                self.refused[f"{tuner.base_fn.__name__}[{details}]"] = _reason(error)
        if len(errors) == len(tuner.configs):
            raise errors[0]
        return binary


def _reason(error: BaseException) -> str:
    """The last line of the first cause. The lines before it quote the source."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip(" ^\n").rpartition("\n")[2] or type(error).__name__


@contextmanager
def compiling(target: str) -> Iterator[Capture]:
    capture = Capture()
    CompiledKernel._init_handles = lambda binary: capture.load(binary)
    Autotuner.run = lambda tuner, /, *args, **kwargs: capture.run_every_config(tuner, *args, **kwargs)
    with standin.standing_in(_Driver(target)):
        yield capture
