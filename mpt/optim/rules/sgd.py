"""Stochastic gradient descent."""

import math
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from mpt.optim.hyperparameters import LEARNING_RATE, LIVE_FLAG, MOMENTUM, WEIGHT_DECAY, Range, select, with_l2
from mpt.optim.namesake import SkipNamesake
from mpt.optim.optimizer import Optimizer


class SGD(Optimizer, SkipNamesake, torch.optim.SGD):  # type: ignore[override]
    """`torch.optim.SGD` with fp32 masters, clipping and skipping; see docs/api.md for the extra keywords.

    b = momentum * b + (1 - dampening) * g;  w -= lr * (g + momentum * b if nesterov else b)
    """

    hyperparameters: ClassVar = {"lr": 1e-3, "momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False}
    moments = ("momentum_buffer",)

    @staticmethod
    def rule(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        g = with_l2(g, w, hp.weight_decay)
        if hp.momentum is None:
            return w - hp.lr * g
        # As in torch, the first gradient enters the buffer undamped.
        state.momentum_buffer = hp.momentum * state.momentum_buffer + select(step == 1, 1.0, 1 - hp.dampening) * g
        return w - hp.lr * select(hp.nesterov == 0, state.momentum_buffer, g + hp.momentum * state.momentum_buffer)

    _positional = tuple(hyperparameters)
    _ranges: ClassVar = {
        "lr": LEARNING_RATE,
        "momentum": MOMENTUM,
        "dampening": Range("dampening", low=-math.inf),
        "weight_decay": WEIGHT_DECAY,
        "nesterov": LIVE_FLAG,
    }
    _kept_flags = ("foreach", "differentiable", "fused")
    _required_options = ("lr", "momentum", "dampening")
    _checkpoint_defaults: ClassVar = {"nesterov": False, "maximize": False}
    _lazy_buffers = ("momentum_buffer",)

    def __init__(self, params: ParamsT, *values: Any, **options: Any) -> None:
        super().__init__(params, *values, **options)
        momentum, dampening, nesterov = (self.defaults[key] for key in ("momentum", "dampening", "nesterov"))
        # Only here, as in torch: a schedule may take the momentum through zero later.
        if nesterov and (_is_zero(momentum) or not _is_zero(dampening)):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening; set both, or drop it")


def _is_zero(value: float | torch.Tensor) -> bool:
    """A tensor on a GPU is never read, and counts as not zero."""
    return (not isinstance(value, torch.Tensor) or value.is_cpu) and bool(value == 0)
