"""Lion (Chen et al., 2023, "Symbolic Discovery of Optimization Algorithms")."""

from typing import Any, ClassVar

import torch

from mpt.optim.hyperparameters import BETAS, LEARNING_RATE, WEIGHT_DECAY
from mpt.optim.optimizer import Optimizer


class Lion(Optimizer):
    """Lion with decoupled decay, fp32 masters, clipping and skipping; see docs/api.md for the extra keywords.

    w = w * (1 - lr * weight_decay) - lr * sign(b1 * m + (1 - b1) * g);  m = b2 * m + (1 - b2) * g
    """

    hyperparameters: ClassVar = {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0}
    moments = ("exp_avg",)

    @staticmethod
    def rule(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        b1, b2 = hp.betas
        blend = b1 * state.exp_avg + (1 - b1) * g
        state.exp_avg = b2 * state.exp_avg + (1 - b2) * g
        sign = torch.where(blend > 0, 1.0, torch.where(blend < 0, -1.0, blend))  # torch.sign would hide a NaN
        return w * (1 - hp.lr * hp.weight_decay) - hp.lr * sign

    _positional = ("lr", "betas", "weight_decay")
    _ranges: ClassVar = {"lr": LEARNING_RATE, "betas": BETAS, "weight_decay": WEIGHT_DECAY}
    _kept_flags = ("differentiable",)
    _required_options = ("lr", "betas")
    _foreign_options = ("eps",)  # Adam and all its relatives
