"""Adafactor (Shazeer and Stern, 2018)."""

from typing import Any, ClassVar

import torch

from mpt.optim.hyperparameters import FLAG, LEARNING_RATE, WEIGHT_DECAY, Range, select
from mpt.optim.namesake import SkipNamesake
from mpt.optim.optimizer import Optimizer


class Adafactor(Optimizer, SkipNamesake, torch.optim.Adafactor):
    """`torch.optim.Adafactor` with fp32 masters, clipping and skipping. A matrix keeps no state for each element.

    With `scale_parameter=False` the size of a step is plain `lr`, and not relative to the size of the weights.
    """

    hyperparameters: ClassVar = {
        "lr": 1e-2,
        "beta2_decay": -0.8,
        "eps": (None, 1e-3),
        "d": 1.0,
        "weight_decay": 0.0,
        "scale_parameter": True,
    }
    squares = ("variance",)
    slots: ClassVar = {"row_var": "row", "col_var": "column"}

    @staticmethod
    def rule(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        rate, (tiny, smallest_scale) = step**hp.beta2_decay, hp.eps
        tiny = torch.finfo(torch.float32).eps if tiny is None else tiny
        if w.ndim >= 2:
            rows = state.row_var = state.row_var.lerp(g.square().mean(-1, keepdim=True), rate)
            columns = state.col_var = state.col_var.lerp(g.square().mean(-2, keepdim=True), rate)
            # Each factor has its own root, since their product may be too small for fp32.
            root = (rows / rows.mean(-2, keepdim=True).clamp(min=tiny)).sqrt() * columns.sqrt()
        else:
            state.variance = state.variance.lerp(g.square(), rate)
            root = state.variance.sqrt()
        update, size = g / root.clamp(min=tiny), hp.lr
        if hp.scale_parameter:
            size = select(hp.lr < step**-0.5, hp.lr, step**-0.5) * w.square().mean().sqrt().clamp(min=smallest_scale)
        excess = (update.square().mean().sqrt() / hp.d).clamp(min=1.0)
        return w * (1 - hp.lr * hp.weight_decay) - size / excess * update

    _positional = ("lr", "beta2_decay", "eps", "d", "weight_decay")
    _ranges: ClassVar = {
        "lr": LEARNING_RATE,
        "beta2_decay": Range("beta2_decay", low=-torch.inf, at_most=0.0),
        "eps": Range("epsilon at index {} (eps)", may_be_none=True),
        "d": Range("clipping threshold (d)", low=1.0),
        "weight_decay": WEIGHT_DECAY,
        "scale_parameter": FLAG,
    }
    _kept_flags = ("foreach",)
    _required_options = ("lr", "beta2_decay", "eps", "d")
    _checkpoint_defaults: ClassVar = {"scale_parameter": True}
