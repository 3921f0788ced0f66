"""`mpt tune`: fills the autotuning cache ahead of time."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import mpt
from mpt.bench import optimizers
from mpt.bench.workloads import DTYPES
from mpt.kernels import backends
from mpt.reporting.errors import CheckFailed, UsageError

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    **{name: algorithm.ours for name, algorithm in optimizers.OPTIMIZERS.items()},
    "adam": mpt.AdamW,
    "sgd-momentum": lambda params, **options: mpt.SGD(params, momentum=0.9, **options),
    # Its passes depend on the dtype alone.
    "master-optimizer": lambda params, **_: mpt.MasterOptimizer(torch.optim.SGD, params),
}
STATE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}
STEP_CLIPS = ({"clip_value": 1.0}, {"adaptive_clip": 0.01}, {"clip_value": 1.0, "adaptive_clip": 0.01})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Times every launch setting of the GPU kernels that these optimizers use, and saves the results. "
        "Whatever is not tuned here is tuned by the first step that needs it."
    )
    parser.add_argument(
        "--optimizer", nargs="+", default=["adam"], choices=list(OPTIMIZERS), help="adam covers AdamW (default: adam)"
    )
    parser.add_argument("--dtype", nargs="+", default=list(DTYPES), choices=list(DTYPES), help="default: all")
    parser.add_argument("--master", default="auto", choices=["auto", "fp32", "none"], help="as in the optimizers")
    parser.add_argument("--state-dtype", default="fp32", choices=list(STATE_DTYPES), help="of the moments")
    parser.add_argument("--ema", action="store_true", help="for optimizers with an ema_decay")
    parser.add_argument(
        "--clips", action="store_true", help="also steps with clip_value or adaptive_clip, and the clipping functions"
    )


def _with_gradient(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.nn.Parameter:
    param = torch.nn.Parameter(torch.ones(shape, dtype=dtype, device=device))
    param.grad = torch.ones_like(param)
    return param


def _use_kernels(arguments: argparse.Namespace, device: torch.device) -> Iterator[object]:
    """Makes the calls that need the chosen kernels, and yields after each, so that its searches can be shown."""
    mode = {"master": arguments.master, "state_dtype": STATE_DTYPES[arguments.state_dtype]}
    mode["ema_decay"] = 0.999 if arguments.ema else None
    clip_options = ({}, *STEP_CLIPS) if arguments.clips else ({},)
    for dtype in arguments.dtype:
        matrix, vector = (_with_gradient(shape, DTYPES[dtype], device) for shape in ((2, 2), (2,)))
        for name, options in itertools.product(arguments.optimizer, clip_options):
            params = [matrix, vector] if name == "adafactor" else [matrix]  # it has other kernels for each
            yield OPTIMIZERS[name](params, **mode, **options).step()
        if arguments.clips:
            grad = torch.ones_like(matrix)
            yield mpt.clip_by_value_(grad)
            for clip in (mpt.clip_by_global_norm, mpt.clip_by_global_norm_, mpt.clip_by_norm, mpt.clip_by_norm_):
                yield clip(grad)
            yield mpt.clip_adaptive_(grad, matrix)


def run(arguments: argparse.Namespace) -> None:
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    if backends.choose(device)[0] != "triton":
        raise UsageError("there is no GPU to tune for; the CPU kernels need no tuning")
    backends.backend_for(device)
    from mpt.kernels.gpu import passes, tuning

    if not (gpu := passes.hardware(device)):
        raise UsageError("Triton's interpreter cannot be timed; unset TRITON_INTERPRET")
    print(f"Tuning for {gpu.name}", flush=True)
    with tuning.searching_afresh() as searches:
        shown = 0
        for _ in _use_kernels(arguments, device):
            for search in searches[shown:]:
                _show(search)
            shown = len(searches)
    if not all(search.saved for search in searches):
        raise CheckFailed(
            "some results were not saved; mend any failure above, free some GPU memory, or make XDG_CACHE_HOME writable"
        )


def _columns(setting: Any) -> str:
    hint, programs = "evict" if setting.streams else "none", setting.per_multiprocessor or "any"
    return f"  {setting.block:>5}  {setting.warps:>5}  {hint:>10}  {programs:>11}"


def _show(search: Any) -> None:
    print(f"\n{search.kernel}, {search.size} models\n  block  warps  cache hint  programs/SM     GB/s")
    for setting, speed in search.speeds.items():
        print(f"{_columns(setting)}  {speed:>7.1f}" + ("  chosen" if setting == search.best else ""))
    for setting, failure in search.dropped.items():
        fate = "cannot run on this GPU" if failure.lasting else "failed, and will be tried again"
        print(f"{_columns(setting)}  {'-':>7}  {fate}: {failure.reason}")
    print(f"  saved in {search.saved}" if search.saved else "  not saved", flush=True)
