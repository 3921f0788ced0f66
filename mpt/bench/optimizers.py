"""The built-in optimizers that can be benchmarked, each with its settings and the optimizer of its stock recipe."""

import contextlib
import io
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch

import mpt
from mpt.bench.stock_muon import MuonWithAdamW
from mpt.kernels.slots import Extent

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
    moments: tuple[str, ...]  # the check of agreement compares the first
    stock: Callable[..., torch.optim.Optimizer]
    stock_bytes: int
    foreach_bytes: int | None = None  # of torch's foreach form, if there is one
    tolerance: float = _TIGHT
    stock_temporary_bytes: int = 0
    stock_package: str | None = None
    foreach_on_gpu: bool = False  # whether `stock` is told to use foreach on a GPU, and its faster loop on a CPU
    stock_axis_bytes: Mapping[Extent, int] = {}  # further bytes for each row, column and matrix
    estimates: tuple[str, ...] = ()  # group keys that the optimizer works out, which are compared too
    takes: Callable[[Sequence[int]], bool] = lambda shape: True
    others: "Algorithm | None" = None  # what it amounts to for the shapes that it does not take
    others_group: Mapping[str, Any] = {}  # their options, if they need a group of their own

    def of(self, shape: Sequence[int]) -> "Algorithm":
        return self.others if self.others and not self.takes(shape) else self

    def groups(self, params: Sequence[torch.Tensor]) -> list[Any]:
        """The first argument of `ours` and of `stock`."""
        if not self.others_group:
            return list(params)
        taken, rest = ([p for p in params if self.takes(p.shape) == wanted] for wanted in (True, False))
        return [{"params": taken}, {"params": rest, **self.others_group}] if rest else [{"params": taken}]


def _timm(name: str, params: Any, **options: Any) -> torch.optim.Optimizer:
    return getattr(import_module("timm.optim"), name)(params, **options)


def _timm_lamb(params: Any, **options: Any) -> torch.optim.Optimizer:
    """The recipe has already clipped. Foreach makes fewer passes than the loop, so it is faster on a CPU too."""
    return _timm("Lamb", [{"params": params, "foreach": True}], max_grad_norm=None, **options)


def _schedule_free(params: Any, **options: Any) -> torch.optim.Optimizer:
    optimizer = import_module("schedulefree").AdamWScheduleFree(params, **options)
    optimizer.train()
    return optimizer


def _prodigy(params: Any, **options: Any) -> torch.optim.Optimizer:
    with contextlib.redirect_stdout(io.StringIO()):  # it announces its weight decay
        return import_module("prodigyopt").Prodigy(params, **options)


def is_hidden_matrix(shape: Sequence[int]) -> bool:
    """The limit leaves out a table of tokens, which Muon is not meant for."""
    return len(shape) == 2 and max(shape) < 30_000


def _sgd(title: str, moments: tuple[str, ...], stock_bytes: int, foreach_bytes: int, **more: Any) -> Algorithm:
    def options(parameters: int) -> dict[str, Any]:
        return {"lr": LEARNING_RATE * math.sqrt(parameters), **more}  # the clipped gradients' norm is 1

    return Algorithm(
        title, mpt.SGD, options, moments, partial(torch.optim.SGD, fused=True), stock_bytes, foreach_bytes, _LOOSE
    )


_ADAMS = ("exp_avg", "exp_avg_sq")
_ADAMW = Algorithm("AdamW", mpt.AdamW, lambda _: ADAMW, _ADAMS, partial(torch.optim.AdamW, fused=True), 28, 80)
_UNFACTORED = Algorithm(
    "Adafactor",
    mpt.Adafactor,
    # A step is relative to the weights, about 0.02. The decay is large enough to show beyond the tolerance.
    lambda _: {"lr": LEARNING_RATE / 0.02, "weight_decay": 0.5},
    ("variance",),
    torch.optim.Adafactor,
    stock_bytes=84,
    foreach_bytes=92,
    tolerance=_LOOSE,
    stock_temporary_bytes=4,
    foreach_on_gpu=True,
)
# Adam, SGD and RMSprop have no decay: theirs is added to the gradient, and would hide a missing clip.
OPTIMIZERS = {
    DEFAULT: _ADAMW,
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
        tolerance=_LOOSE,
        stock_temporary_bytes=8,
        stock_package="timm",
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
    "adafactor": _UNFACTORED._replace(
        moments=("row_var", "col_var"),
        stock_bytes=76,
        foreach_bytes=84,
        stock_axis_bytes={Extent.ROW: 40, Extent.COLUMN: 36, Extent.MATRIX: 16},
        takes=lambda shape: len(shape) >= 2,
        others=_UNFACTORED,
    ),
    "schedule-free": Algorithm(
        "Schedule-free AdamW",
        mpt.AdamWScheduleFree,
        lambda _: ADAMW,
        ("exp_avg_sq",),
        _schedule_free,
        stock_bytes=104,
        stock_temporary_bytes=4,
        stock_package="schedulefree",
        foreach_on_gpu=True,
    ),
    "prodigy": Algorithm(
        "Prodigy",
        mpt.Prodigy,
        # Its first steps are 3 to 4 times d0. The same gradients on every step would make d grow without end, so
        # growth_rate keeps its first estimate. The first root is a thirtieth of the gradient, hence the small eps.
        lambda _: {"d0": LEARNING_RATE / 4, "growth_rate": 1.0, "eps": 1e-10, "weight_decay": 0.1},
        _ADAMS,
        _prodigy,
        stock_bytes=132,
        stock_package="prodigyopt",
        estimates=("d",),
    ),
    "muon": Algorithm(
        "Muon",
        mpt.Muon,
        # Newton-Schulz rounds to bf16, hence the tolerance. The decay is large enough to show beyond it.
        lambda _: {"lr": LEARNING_RATE, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 20.0},
        ("momentum_buffer",),
        MuonWithAdamW,
        stock_bytes=48,  # without Newton-Schulz, as mpt's count is
        tolerance=_LOOSE,
        takes=is_hidden_matrix,
        others=_ADAMW,
        others_group={"use_muon": False, **ADAMW},
    ),
}
