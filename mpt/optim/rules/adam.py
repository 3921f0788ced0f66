"""Adam (Kingma and Ba, 2015), AMSGrad (Reddi et al., 2018) and AdamW (Loshchilov and Hutter, 2019)."""

from typing import Any, ClassVar

import torch

from mpt.optim.hyperparameters import BETAS, EPSILON, FLAG, LEARNING_RATE, WEIGHT_DECAY, with_l2
from mpt.optim.namesake import SkipNamesake
from mpt.optim.optimizer import Optimizer


class Adam(Optimizer, SkipNamesake, torch.optim.Adam):  # type: ignore[override]
    """`torch.optim.Adam` with fp32 masters, clipping and skipping; see docs/api.md for the extra keywords.

    m = b1 * m + (1 - b1) * g;  v = b2 * v + (1 - b2) * g^2
    w -= lr * (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)
    """

    hyperparameters: ClassVar = {
        "lr": 1e-3,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0,
        "amsgrad": False,
        "decoupled_weight_decay": False,
    }
    moments = ("exp_avg",)
    squares = ("exp_avg_sq", "max_exp_avg_sq")

    @staticmethod
    def rule(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        b1, b2 = hp.betas
        if not hp.decoupled_weight_decay:
            g = with_l2(g, w, hp.weight_decay)
        state.exp_avg = b1 * state.exp_avg + (1 - b1) * g
        v = state.exp_avg_sq = b2 * state.exp_avg_sq + (1 - b2) * g * g
        if hp.amsgrad:
            v = state.max_exp_avg_sq = torch.where(state.max_exp_avg_sq > v, state.max_exp_avg_sq, v)
        direction = state.exp_avg / (v.sqrt() / (1 - b2**step) ** 0.5 + hp.eps)
        if hp.decoupled_weight_decay:
            w = w * (1 - hp.lr * hp.weight_decay)
        return w - hp.lr / (1 - b1**step) * direction

    _positional = ("lr", "betas", "eps", "weight_decay", "amsgrad")
    _ranges: ClassVar = {
        "lr": LEARNING_RATE,
        "betas": BETAS,
        "eps": EPSILON,
        "weight_decay": WEIGHT_DECAY,
        "amsgrad": FLAG,
        "decoupled_weight_decay": FLAG,
    }
    _kept_flags = ("foreach", "capturable", "differentiable", "fused")
    _required_options = ("lr", "betas", "eps")
    _foreign_options = ("step", "weight_lr_power", "d_numerator", "always_adapt")  # Adam's relatives
    _checkpoint_defaults: ClassVar = {"amsgrad": False, "maximize": False, "decoupled_weight_decay": False}


class AdamW(Adam, torch.optim.AdamW):  # type: ignore[override]
    """`torch.optim.AdamW`: `Adam`, with w *= 1 - lr * weight_decay before each update."""

    hyperparameters: ClassVar = Adam.hyperparameters | {"weight_decay": 1e-2, "decoupled_weight_decay": True}
    _positional = Adam._positional
    _fixed_options: ClassVar = {"decoupled_weight_decay": True}  # as in torch, also after a checkpoint of Adam
