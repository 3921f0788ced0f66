"""`mpt tune`: fills the autotuning cache ahead of time."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

import mpt
from mpt.bench.errors import CheckFailed, UsageError
from mpt.bench.workloads import DTYPES
from mpt.kernels import backends

OPTIMIZERS: dict[str, Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer]] = {
    "adam": mpt.AdamW,
    "sgd": mpt.SGD,
    "sgd-momentum": lambda params: mpt.SGD(params, momentum=0.9),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Times every launch setting of the GPU kernels that these optimizers use, and saves the fastest. "
        "Whatever is not tuned here is tuned by the first step that needs it."
    )
    parser.add_argument(
        "--optimizer", nargs="+", default=["adam"], choices=list(OPTIMIZERS), help="adam covers AdamW (default: adam)"
    )
    parser.add_argument("--dtype", nargs="+", default=list(DTYPES), choices=list(DTYPES), help="default: all")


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
        for name in arguments.optimizer:
            for dtype in arguments.dtype:
                shown = len(searches)
                param = torch.nn.Parameter(torch.ones(1, dtype=DTYPES[dtype], device=device))
                param.grad = torch.ones_like(param)
                OPTIMIZERS[name]([param]).step()
                for search in searches[shown:]:
                    _show(search)
    if not all(search.saved for search in searches):
        raise CheckFailed("some results were not saved; free some GPU memory, or make XDG_CACHE_HOME writable")


def _show(search: Any) -> None:
    print(f"\n{search.kernel}, {search.size} models\n  block  warps  cache hint  programs/SM     GB/s")
    for setting, speed in search.speeds.items():
        hint, programs = "evict" if setting.streams else "none", setting.per_multiprocessor or "any"
        chosen = "  chosen" * (setting == search.best)
        print(f"  {setting.block:>5}  {setting.warps:>5}  {hint:>10}  {programs:>11}  {speed:>7.1f}{chosen}")
    print(f"  saved in {search.saved}" if search.saved else "  not saved", flush=True)
