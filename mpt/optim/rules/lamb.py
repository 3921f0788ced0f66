"""LAMB (You et al., 2020, "Large Batch Optimization for Deep Learning")."""

from typing import Any, ClassVar

import torch

from mpt.optim.hyperparameters import BETAS, EPSILON, LEARNING_RATE, LIVE_FLAG, WEIGHT_DECAY, with_l2
from mpt.optim.optimizer import Optimizer


class Lamb(Optimizer):
    """LAMB as timm and apex have it, with fp32 masters and skipping; see docs/api.md for the extra keywords.

    u = Adam's direction + weight_decay * w;  w -= lr * (‖w‖ / ‖u‖) * u

    The ratio of norms counts only for a group with weight decay, or with `always_adapt`. Unlike those two, it clips
    only if `max_grad_norm` is given.
    """

    hyperparameters: ClassVar = {
        "lr": 1e-3,
        "betas": (0.9, 0.999),
        "eps": 1e-6,
        "weight_decay": 0.01,
        "always_adapt": False,
    }
    moments = ("exp_avg",)
    squares = ("exp_avg_sq",)

    @staticmethod
    def rule(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        b1, b2 = hp.betas
        state.exp_avg = b1 * state.exp_avg + (1 - b1) * g
        state.exp_avg_sq = b2 * state.exp_avg_sq + (1 - b2) * g * g
        u = state.exp_avg / (1 - b1**step) / (state.exp_avg_sq.sqrt() / (1 - b2**step) ** 0.5 + hp.eps)
        u = with_l2(u, w, hp.weight_decay)
        adapts = (w.norm() > 0) & (u.norm() > 0) & (hp.weight_decay + hp.always_adapt > 0)
        return w - hp.lr * torch.where(adapts, w.norm() / u.norm(), 1.0) * u

    _positional = ("lr", "betas", "eps", "weight_decay")
    _ranges: ClassVar = {
        "lr": LEARNING_RATE,
        "betas": BETAS,
        "eps": EPSILON,
        "weight_decay": WEIGHT_DECAY,
        "always_adapt": LIVE_FLAG,
    }
    _required_options = ("lr", "betas", "eps", "always_adapt")
