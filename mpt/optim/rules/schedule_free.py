"""Schedule-free AdamW (Defazio et al., 2024)."""

from typing import Any, ClassVar

import torch

from mpt.engine.settings import GroupSettings
from mpt.optim.groups import Group, GroupSpec
from mpt.optim.hyperparameters import BETAS, EPSILON, LEARNING_RATE, WEIGHT_DECAY, Range, select, with_l2
from mpt.optim.optimizer import Optimizer


def _z(w: Any, state: Any) -> Any:
    """It is the weight until a step has had a rate. Distributed checkpointing steps with 0 before it loads weights."""
    return torch.where(state.lr_max > 0, state.z, w)


class AdamWScheduleFree(Optimizer):
    """The `schedulefree` package's optimizer with fp32 masters, clipping and skipping. It needs no scheduler.

    AdamW without momentum moves `z`. The weights to evaluate are an average of all its values so far, and gradients
    are taken between the two. Call `eval()` before evaluating or saving the model, and `train()` afterwards.
    """

    hyperparameters: ClassVar = {
        "lr": 0.0025,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0.0,
        "warmup_steps": 0,
        "r": 0.0,
        "weight_lr_power": 2.0,
    }
    squares = ("exp_avg_sq",)
    slots: ClassVar = {"z": "weight", "lr_max": "tensor", "weight_sum": "tensor"}

    @staticmethod
    def rule(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        b1, b2 = hp.betas
        lr = hp.lr * (step / select(step < hp.warmup_steps, hp.warmup_steps, step))
        z, state.lr_max = _z(w, state), state.lr_max.clamp(min=lr)
        weight = step**hp.r * state.lr_max**hp.weight_lr_power
        state.weight_sum = state.weight_sum + weight
        share = torch.where(state.weight_sum == 0, 0.0, weight / state.weight_sum)  # of this z in the average
        state.exp_avg_sq = b2 * state.exp_avg_sq + (1 - b2) * g * g
        update = with_l2(g / ((state.exp_avg_sq / (1 - b2**step)).sqrt() + hp.eps), w, hp.weight_decay)
        state.z = z - lr * update
        return w.lerp(z, share) + lr * (b1 * (1 - share) - 1) * update

    @staticmethod
    def evaluated(w: Any, state: Any, hp: Any) -> Any:
        return w.lerp(_z(w, state), 1 - 1 / hp.betas[0])

    @staticmethod
    def _trained(evaluated: Any, state: Any, hp: Any) -> Any:
        return evaluated.lerp(_z(evaluated, state), 1 - hp.betas[0])

    _positional = (*hyperparameters, "foreach")
    _ranges: ClassVar = {
        "lr": LEARNING_RATE,
        "betas": BETAS,
        "eps": EPSILON,
        "weight_decay": WEIGHT_DECAY,
        "warmup_steps": Range("warmup_steps"),
    }
    _kept_flags = ("foreach",)
    _required_options = ("lr", "betas", "warmup_steps", "weight_lr_power", "train_mode")

    def _read_group(self, group: Group, check: bool = True) -> tuple[GroupSpec, GroupSettings]:
        found = super()._read_group(group, check)
        if check and not torch.is_tensor(beta := next(iter(group.get("betas", self.defaults["betas"])))) and not beta:
            raise ValueError("Invalid betas: with a first beta of 0 the average is not kept; use one in (0, 1)")
        return found
