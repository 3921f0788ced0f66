"""Prodigy (Mishchenko and Defazio, 2024)."""

import math
from typing import Any, ClassVar

import torch

from mpt.engine.settings import GroupSettings
from mpt.kernels.compiler.tracers import total
from mpt.optim.groups import Group, GroupSpec
from mpt.optim.hyperparameters import BETAS, EPSILON, FLAG, LEARNING_RATE, WEIGHT_DECAY, Range, select, with_l2
from mpt.optim.optimizer import Optimizer


class Prodigy(Optimizer):
    """The `prodigyopt` package's optimizer with fp32 masters, clipping and skipping: Adam that finds its own step size.

    That is `lr * d`, where `param_groups[0]["d"]` estimates the distance from the first weights to the solution.
    """

    hyperparameters: ClassVar = {
        "lr": 1.0,
        "betas": (0.9, 0.999),
        "beta3": None,
        "eps": 1e-8,
        "weight_decay": 0.0,
        "decouple": True,
        "use_bias_correction": False,
        "safeguard_warmup": False,
        "d0": 1e-6,
        "d_coef": 1.0,
        "growth_rate": math.inf,
    }
    moments, squares = ("exp_avg", "s"), ("exp_avg_sq",)
    slots: ClassVar = {"p0": "weight"} | dict.fromkeys(("d", "d_max", "d_hat", "d_numerator", "d_denom", "k"), "global")

    @staticmethod
    def rule(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        (b1, b2), k = hp.betas, state.k
        b3 = b2**0.5 if hp.beta3 is None else hp.beta3
        d, d_max = (torch.where(each == 0, hp.d0, each) for each in (state.d, state.d_max))
        size = d * hp.lr * ((1 - b2 ** (k + 1)) ** 0.5 / (1 - b1 ** (k + 1)) if hp.use_bias_correction else 1)
        if not hp.decouple:
            g = with_l2(g, w, hp.weight_decay)

        # With a learning rate of 0, a group's state stands still and counts for nothing.
        is_on = select(hp.lr > 0, 1.0, 0.0)
        keep1, keep2, keep3 = (select(hp.lr > 0, beta, 1.0) for beta in (b1, b2, b3))
        state.exp_avg = keep1 * state.exp_avg + d * (1 - keep1) * g
        state.exp_avg_sq = keep2 * state.exp_avg_sq + d * d * (1 - keep2) * g * g
        state.s = keep3 * state.s + is_on * d / hp.d0 * (d if hp.safeguard_warmup else size) * g
        distance = torch.where(state.p0 == w, 0.0, state.p0 - w)  # an infinite weight (a mask, say) must not spoil d
        # Weights may be loaded after a step that has moved nothing, so the start follows them until one does.
        state.p0, progress = torch.where(k == 0, w, state.p0), torch.where(k == 0, 0.0, (g * distance).sum())
        numerator = b3 * state.d_numerator + total(d / hp.d0 * size * progress)
        denominator = total(is_on * state.s.abs().sum())

        # Until some gradient is not zero, nothing moves.
        moves = denominator != 0
        d_hat = hp.d_coef * numerator / denominator
        new_d = torch.minimum(d_max.maximum(d_hat), torch.where(d == hp.d0, d.maximum(d_hat), d) * hp.growth_rate)
        state.d, state.d_max = torch.where(moves, new_d, d), torch.where(moves, d_max.maximum(d_hat), d_max)
        state.d_hat, state.d_denom = torch.where(moves, d_hat, d), denominator
        state.d_numerator, state.k = torch.where(moves, numerator, state.d_numerator), k + moves
        size = size * moves
        if hp.decouple:
            # Not w * (1 - x): while d is small, rounding that factor would distort the distance that d is found from.
            w = select(hp.weight_decay == 0, w, w - hp.weight_decay * size * w)
        direction = select(b1 == 0, state.d * g, state.exp_avg)  # without momentum, the package takes the new d
        return w - size * direction / (state.exp_avg_sq.sqrt() + state.d * hp.eps)

    _positional = (*hyperparameters, "fsdp_in_use", "slice_p")
    _ranges: ClassVar = {
        "lr": LEARNING_RATE,
        "betas": BETAS,
        "beta3": Range("beta3", below=1.0, may_be_none=True),
        "eps": EPSILON,
        "weight_decay": WEIGHT_DECAY,
        "d0": Range("d0", low=math.ulp(0.0)),
        **dict.fromkeys(("decouple", "use_bias_correction", "safeguard_warmup"), FLAG),
    }
    _own_options: ClassVar = {"fsdp_in_use": False, "slice_p": 1}
    _required_options = ("lr", "d0", "d", "d_numerator")

    def _read_group(self, group: Group, check: bool = True) -> tuple[GroupSpec, GroupSettings]:
        if group.get("slice_p", 1) != 1:
            raise ValueError(
                f"slice_p={group['slice_p']} is not supported; use 1, and save memory with state_dtype=torch.bfloat16"
            )
        return super()._read_group(group, check)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        for name in ("d", "d_max") if len(self.param_groups) == 1 else ():  # trainers log them before the first step
            param_group[name] = param_group[name] or param_group["d0"]
