"""The built-in optimizers that can be benchmarked, each with its settings and the optimizer of its stock recipe."""

import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch

import mpt

# Every optimizer's settings make a step move a weight by about this much, so that the same checks suit them all.
LEARNING_RATE = 1e-3
ADAMW: dict[str, Any] = {"lr": LEARNING_RATE, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
DEFAULT = "adamw"

# How far two masters may differ after two steps, as a share of `LEARNING_RATE`. Rounding differs by less than
# 0.002%, and a missing decay by 0.2% a step.
_TIGHT = 2e-4
# For a step that is proportional to one of torch's norms, which drift on long tensors. A missing clip is 3 or more.
_LOOSE = 0.3


class Algorithm(NamedTuple):
    """Bytes are for each fp32 parameter, of the optimizer's `step` alone."""

    title: str
    ours: type[mpt.Optimizer]
    options: Callable[[int], dict[str, Any]]  # from the number of parameters
    moments: tuple[str, ...]
    stock: Callable[..., torch.optim.Optimizer]
    stock_bytes: int
    foreach_bytes: int | None  # of torch's foreach form, if there is one
    tolerance: float = _TIGHT
    stock_temporary_bytes: int = 0
    stock_package: str | None = None
    reduces: bool = False  # whether mpt first reads all that the update reads, for the rule's norms


def _timm(name: str, params: Any, **options: Any) -> torch.optim.Optimizer:
    return getattr(import_module("timm.optim"), name)(params, **options)


def _timm_lamb(params: Any, **options: Any) -> torch.optim.Optimizer:
    """The recipe has already clipped. Foreach makes fewer passes than the loop, so it is faster on a CPU too."""
    return _timm("Lamb", [{"params": params, "foreach": True}], max_grad_norm=None, **options)


def _sgd(title: str, moments: tuple[str, ...], stock_bytes: int, foreach_bytes: int, **more: Any) -> Algorithm:
    def options(parameters: int) -> dict[str, Any]:
        return {"lr": LEARNING_RATE * math.sqrt(parameters), **more}  # the clipped gradients' norm is 1

    return Algorithm(
        title, mpt.SGD, options, moments, partial(torch.optim.SGD, fused=True), stock_bytes, foreach_bytes, _LOOSE
    )


_ADAMS = ("exp_avg", "exp_avg_sq")
# Adam, SGD and RMSprop have no decay: theirs is added to the gradient, and would hide a missing clip.
OPTIMIZERS = {
    DEFAULT: Algorithm("AdamW", mpt.AdamW, lambda _: ADAMW, _ADAMS, partial(torch.optim.AdamW, fused=True), 28, 80),
    "adam": Algorithm(
        "Adam", mpt.Adam, lambda _: {"lr": LEARNING_RATE}, _ADAMS, partial(torch.optim.Adam, fused=True), 28, 72
    ),
    "sgd": _sgd("SGD", (), 12, 12),
    "sgd-momentum": _sgd("Momentum SGD", ("momentum_buffer",), 20, 32, momentum=0.9),
    "lion": Algorithm(
        "Lion",
        mpt.Lion,
        lambda _: {"lr": LEARNING_RATE, "weight_decay": 0.1},
        ("exp_avg",),
        partial(_timm, "Lion"),
        stock_bytes=52,
        foreach_bytes=None,
        stock_temporary_bytes=4,
        stock_package="timm",
    ),
    "lamb": Algorithm(
        "LAMB",
        mpt.Lamb,
        lambda _: {"lr": LEARNING_RATE / 0.02, "weight_decay": 0.1},  # a step is relative to the weights, about 0.02
        _ADAMS,
        _timm_lamb,
        stock_bytes=92,
        foreach_bytes=None,
        tolerance=_LOOSE,
        stock_temporary_bytes=8,
        stock_package="timm",
        reduces=True,
    ),
    "rmsprop": Algorithm(
        "RMSprop",
        mpt.RMSprop,
        lambda _: {"lr": LEARNING_RATE / 10, "eps": 1e-9},  # the first root is a tenth of the gradient
        ("square_avg",),
        torch.optim.RMSprop,  # there is no fused form; torch chooses foreach on a GPU and a loop on a CPU
        stock_bytes=52,
        foreach_bytes=52,
        stock_temporary_bytes=4,
    ),
}
