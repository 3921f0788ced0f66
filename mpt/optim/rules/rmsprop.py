"""RMSprop (Tieleman and Hinton, 2012), and its centered form (Graves, 2013)."""

from typing import Any, ClassVar

import torch

from mpt.engine.settings import GroupSettings
from mpt.optim.groups import Group, GroupSpec
from mpt.optim.hyperparameters import EPSILON, FLAG, LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, Range, with_l2
from mpt.optim.namesake import SkipNamesake
from mpt.optim.optimizer import Optimizer


class RMSprop(Optimizer, SkipNamesake, torch.optim.RMSprop):
    """`torch.optim.RMSprop` with fp32 masters, clipping and skipping; see docs/api.md for the extra keywords.

    v = alpha * v + (1 - alpha) * g^2;  b = momentum * b + g / (sqrt(v) + eps);  w -= lr * b

    If `centered`, the square of the gradient's average is taken from v under the root.
    """

    hyperparameters: ClassVar = {
        "lr": 1e-2,
        "alpha": 0.99,
        "eps": 1e-8,
        "weight_decay": 0,
        "momentum": 0,
        "centered": False,
    }
    moments = ("momentum_buffer", "grad_avg")
    squares = ("square_avg",)

    @staticmethod
    def rule(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        g = with_l2(g, w, hp.weight_decay)
        variance = state.square_avg = hp.alpha * state.square_avg + (1 - hp.alpha) * g * g
        if hp.centered:
            state.grad_avg = state.grad_avg.lerp(g, 1 - hp.alpha)
            variance = variance - state.grad_avg * state.grad_avg
        direction = g / (variance.sqrt() + hp.eps)
        if hp.momentum is not None:
            direction = state.momentum_buffer = hp.momentum * state.momentum_buffer + direction
        return w - hp.lr * direction

    _positional = (*hyperparameters, "capturable", "foreach", "maximize", "differentiable")
    _ranges: ClassVar = {
        "lr": LEARNING_RATE,
        "alpha": Range("alpha"),
        "eps": EPSILON,
        "weight_decay": WEIGHT_DECAY,
        "momentum": MOMENTUM,
        "centered": FLAG,
    }
    _kept_flags = ("foreach", "capturable", "differentiable")
    _required_options = ("lr", "alpha", "eps")
    _checkpoint_defaults: ClassVar = {"momentum": 0, "centered": False, "maximize": False}

    def _read_group(self, group: Group, check: bool = True) -> tuple[GroupSpec, GroupSettings]:
        spec, settings = super()._read_group(group, check)
        if spec.state_dtype != torch.float32 and "grad_avg" in spec.format.names:
            raise ValueError(
                "centered=True takes the difference of two moments that can be nearly equal, and in fewer bits it "
                "would turn negative; use state_dtype=torch.float32"
            )
        return spec, settings
