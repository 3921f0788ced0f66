"""Makes Triton compile whatever is launched, and run nothing. It changes Triton, so it needs a process of its own."""

import dataclasses
import functools
import hashlib
import math
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import triton.testing
from tqdm import tqdm
from triton.compiler import ASTSource, CompiledKernel
from triton.errors import TritonError
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import FileCacheManager, get_cache_manager
from triton.runtime.jit import JITFunction

from mpt.audit import accesses, binaries, cuda, variants
from mpt.audit.occupancy import occupancy
from mpt.audit.readings import Atomics, ScriptKernel
from mpt.audit.work import LARGE, UNCOMPUTED, KernelLaunch, Recorder, set_mark, tensors_in
from mpt.kernels.gpu import standin

# A kernel's reading is stored beside its binary in Triton's cache. Its file name changes with the audit's source.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_READING = f"mpt-{hashlib.sha256(_SOURCES).hexdigest()[:16]}.pickle"


class _Cache(FileCacheManager):
    def get_group(self, filename: str) -> Any:
        """Misses unless the reading is cached too: an old binary may name lines of a file that has changed or gone."""
        return super().get_group(filename) if self.has_file(_READING) else None


class _Driver(standin.StandInDriver):
    """Also answers what launchers ask in order to size their grids."""

    def get_device_properties(self, device: int) -> dict[str, int]:
        described = cuda.properties(self.target)
        return {
            "max_shared_mem": described.shared_memory_per_block_optin,
            "multiprocessor_count": described.multi_processor_count,
            "max_num_regs": 65536,
            "warpSize": described.warp_size,
        }

    def get_active_torch_device(self) -> torch.device:
        return cuda.DEVICE

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Any:
        return _call_once


def _call_once(function: Callable[[], Any], *args: Any, quantiles: Any = None, **kwargs: Any) -> Any:
    """Replaces `do_bench`."""
    function()
    return [1.0] * len(quantiles) if quantiles and len(quantiles) > 1 else 1.0


class Capture:
    def __init__(self, target: str, patterns: Sequence[str], recorder: Recorder, progress: "tqdm[Any]") -> None:
        self._target, self._patterns, self._recorder, self._progress = target, patterns, recorder, progress
        self.kernels: list[ScriptKernel] = []
        self.assembler = ""
        self.compiled = 0  # how many of `kernels` were not in the cache
        self.refused: dict[str, str] = {}  # why a configuration of an autotuner does not compile
        self.left_out: set[str] = set()  # the functions that no pattern matches
        self._tried: list[KernelLaunch] | None = None  # while an autotuner runs: the launch of each configuration

    def _is_wanted(self, function: str) -> bool:
        if not variants.is_chosen(function, self._patterns):
            self.left_out.add(function)
        return function not in self.left_out

    def run_if_wanted(self, run: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Replaces `JITFunction.run`."""
        if self._is_wanted(function.__name__) or kwargs.get("warmup"):
            return run(function, *args, **kwargs)
        return _mark_results(tensors_in(args, kwargs))

    def load(self, binary: Any) -> None:
        """Replaces Triton's loading of a kernel onto the GPU, which would refuse a kernel that does not fit."""
        if binary._run is None:
            reading, is_cached = self._read(binary)
            if reading in self.kernels:  # Triton compiles the same code twice if an argument typed `int` is once 1.
                reading = self.kernels[self.kernels.index(reading)]
            elif self._is_wanted(binary.src.fn.__name__):
                self.kernels.append(reading)
                self.compiled += not is_cached
                self.assembler = self.assembler or binaries.assembler(binary)
            binary.n_regs, binary.n_spills = reading.registers, reading.spill_bytes // 4
            binary._run = functools.partial(self._launch, reading, "tt.int_to_ptr" in _ir(binary))
            self._progress.set_postfix_str(binary.name, refresh=False)
            self._progress.update()

    def _read(self, binary: Any) -> tuple[ScriptKernel, bool]:
        """The reading, and whether it was in the cache."""
        cache = get_cache_manager(binary.hash)
        if path := cache.get_file(_READING):
            return dataclasses.replace(pickle.loads(Path(path).read_bytes()), variant=variants.variant(binary)), True
        resources, code = binaries.read(binary), binaries.listing(binary)
        share, limited_by = occupancy(self._target, resources, getattr(binary.metadata, "tmem_size", 0))
        reading = ScriptKernel(
            **vars(resources),
            function=binary.name,
            variant=variants.variant(binary),
            occupancy=share,
            limited_by=limited_by,
            instructions=len(code.instructions),
            accesses=accesses.read(code),
            atomics=accesses.atomics(_ir(binary)),
        )
        cache.put(pickle.dumps(reading), _READING)
        return reading, False

    def _launch(self, kernel: ScriptKernel, makes_pointers: bool, *arguments: Any) -> None:
        """Replaces Triton's launcher, which takes the grid, six handles and hooks, and the kernel's arguments."""
        grid, tensors = tuple(map(int, arguments[:3])), tensors_in(arguments[9:])
        atomics = Atomics(*(math.prod(grid) * count for count in dataclasses.astuple(kernel.atomics)))
        _mark_results(tensors)
        kernel.launches[self._recorder.test] = kernel.launches.get(self._recorder.test, 0) + 1
        if makes_pointers:
            self._recorder.blind_spot("launches a kernel on raw addresses, whose bytes are not counted")
        record = self._recorder.kernel if self._tried is None else self._tried.append
        record(KernelLaunch(kernel, grid, tensors, atomics))

    def run_every_config(self, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Replaces `Autotuner.run`. It counts as one launch. Nothing is timed, so no false timing is stored."""
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
        binary, errors, self._tried = None, [], []
        try:
            for config in configs:
                options = config.all_kwargs()
                if config.pre_hook:
                    config.pre_hook(tuner.nargs | kwargs | options)
                self._recorder.is_paused = True  # for the hooks of the further configurations
                try:
                    binary, tuner.best_config = tuner.fn.run(*args, **kwargs, **options), config
                except (TritonError, RuntimeError) as error:  # the compiler's passes raise the latter
                    errors.append(error)
                    details = ", ".join(f"{name}={value}" for name, value in options.items())
                    self.refused[f"{tuner.base_fn.__name__}[{details}]"] = reason(error)
        finally:
            tried, self._tried, self._recorder.is_paused = self._tried, None, False
        if len(errors) == len(configs):
            raise errors[0]
        # Heuristics and hooks make further facts follow from the configuration, such as a descriptor's block shape.
        tuned = [
            *(name for each in configs for name in each.all_kwargs()),
            *variants.differing([t.kernel for t in tried]),
        ]
        for each in tried:
            each.kernel.tuned[:] = dict.fromkeys(each.kernel.tuned + tuned)
        if tried:  # Any configuration may win on a GPU, so count the most atomics that one of them makes.
            most = map(max, zip(*(dataclasses.astuple(each.atomics) for each in tried), strict=True))
            self._recorder.kernel(tried[0]._replace(atomics=Atomics(*most)))
        return binary


def _ir(binary: Any) -> str:
    return binary.asm.get("ttir") or binary.asm["ttgir"]  # Gluon has only the latter


def _mark_results(tensors: list[torch.Tensor]) -> None:
    """Marks what a kernel may have written. Small integer tensors with unequal values are taken for its inputs."""
    with torch.utils._python_dispatch._disable_current_modes():
        for each in tensors:
            if each.is_floating_point() or each.numel() >= LARGE or (each == each.flatten()[:1]).all():
                set_mark([each], UNCOMPUTED)


def reason(error: BaseException) -> str:
    """The last line of the first cause. The lines before it quote the source."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip(" ^\n").rpartition("\n")[2] or type(error).__name__


@contextmanager
def compiling(target: str, capture: Capture) -> Iterator[None]:
    run, source_hash = JITFunction.run, ASTSource.hash
    JITFunction.run = lambda function, /, *args, **kwargs: capture.run_if_wanted(run, function, *args, **kwargs)
    Autotuner.run = lambda tuner, /, *args, **kwargs: capture.run_every_config(tuner, *args, **kwargs)
    CompiledKernel._init_handles = lambda binary: capture.load(binary)
    # A reading holds its file's name, so the key must too. The folder stays out, so that two checkouts share the cache.
    ASTSource.hash = lambda source: source_hash(source) + os.path.basename(source.fn.fn.__code__.co_filename)
    triton.knobs.cache.manager_class = _Cache
    triton.testing.assert_close = cuda.returning(None)
    triton.testing.do_bench = triton.testing.do_bench_cudagraph = _call_once
    with standin.standing_in(_Driver(target)):
        yield
