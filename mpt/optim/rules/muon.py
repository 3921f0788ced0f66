"""Muon (Jordan et al., 2024), with AdamW for what is not a matrix."""

from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from mpt.engine.newton_schulz import COEFFICIENTS, EPS, STEPS, NewtonSchulz, count_of_triples
from mpt.engine.settings import GroupSettings
from mpt.kernels.compiler.tracers import with_gain
from mpt.optim.groups import Group, GroupSpec
from mpt.optim.hyperparameters import LEARNING_RATE, LIVE_FLAG, WEIGHT_DECAY, Range, select
from mpt.optim.namesake import SkipNamesake
from mpt.optim.optimizer import Optimizer
from mpt.optim.rules.adam import AdamW
from mpt.optim.text import as_flag


def _cycles_beta(group: Group) -> bool:
    """`OneCycleLR` and `CyclicLR` look at an optimizer's defaults, so they write `momentum` into all its groups."""
    return "max_momentum" in group and not group.get("use_muon", True)


def _with_cycled_beta(group: Group) -> Group:
    return {**group, "betas": (group["momentum"], group["betas"][1])} if _cycles_beta(group) else group


def _implied_steps(options: Group) -> Group:
    """One triple of coefficients for each step says how many steps there are, unless the options do."""
    count = count_of_triples(options.get("ns_coefficients"))
    return {"ns_steps": count} if count and "ns_steps" not in options else {}


class Muon(Optimizer, SkipNamesake, torch.optim.Muon):
    """`torch.optim.Muon` with fp32 masters, clipping and skipping; see docs/muon.md.

    b = lerp(b, g, 1 - momentum);  w = w * (1 - lr * weight_decay) - lr' * NewtonSchulz(lerp(g, b, momentum) or b)

    A group with `use_muon=False` is AdamW. A parameter of more than two dimensions needs `matrices` in its group.
    With `split_sizes`, the rows of a fused weight are separate matrices.
    """

    hyperparameters: ClassVar = {"lr": 1e-3, "weight_decay": 0.1, "momentum": 0.95, "nesterov": True}
    moments = ("momentum_buffer",)

    @staticmethod
    def rule(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        buffer = state.momentum_buffer = state.momentum_buffer.lerp(g, 1 - hp.momentum)
        update = select(hp.nesterov == 0, buffer, g.lerp(buffer, hp.momentum))
        iteration = getattr(hp, "newton_schulz", None) or NewtonSchulz.of(vars(hp))
        return w * (1 - hp.lr * hp.weight_decay) - hp.lr * with_gain(iteration, update)

    _positional = ("lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn")
    _ranges: ClassVar = {
        "lr": LEARNING_RATE,
        "weight_decay": WEIGHT_DECAY,
        "momentum": Range("momentum"),
        "nesterov": LIVE_FLAG,
    }
    _own_options: ClassVar = {
        "ns_coefficients": COEFFICIENTS,
        "eps": EPS,
        "ns_steps": STEPS,
        "adjust_lr_fn": None,
        "matrices": None,
        "use_muon": True,
        "split_sizes": None,
    }
    _omitted_if_none = (*Optimizer._omitted_if_none, "split_sizes")
    _required_options = ("lr", "momentum", "ns_steps")
    _lazy_buffers = ("momentum_buffer",)

    def __init__(self, params: ParamsT, *values: Any, **options: Any) -> None:
        implied = _implied_steps(dict(zip(self._positional, values, strict=False)) | options)
        super().__init__(params, *values, **options, **implied)

    def _read_group(self, group: Group, check: bool = True) -> tuple[GroupSpec, GroupSettings]:
        group = {**self.defaults, **group}
        if not as_flag(group["use_muon"], "use_muon"):
            return self._read_as(AdamW, _with_cycled_beta(group), check)
        spec, settings = self._read_as(type(self), group, check, newton_schulz=(iteration := NewtonSchulz.of(group)))
        if any(each.function == NewtonSchulz() != iteration for each in spec.rule.matrix_passes):
            raise TypeError(
                f"{type(self).__name__} calls Muon.rule with an hp that lacks the group's options for Newton-Schulz; "
                "pass the rule's own hp, or add newton_schulz=hp.newton_schulz"
            )
        return spec, settings

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            param_group.update(_implied_steps(param_group))
            for key in () if param_group.get("use_muon", True) else ("betas", "eps"):
                param_group.setdefault(key, AdamW.hyperparameters[key])
        super().add_param_group(param_group)

    # Earlier releases ignored the cycled momentum. So what is stored has the beta that was in use, under its own key.

    def state_dict(self) -> dict[str, Any]:
        packed = super().state_dict()
        return {**packed, "param_groups": list(map(_with_cycled_beta, packed["param_groups"]))}

    def __getstate__(self) -> dict[str, Any]:
        for group in filter(_cycles_beta, self.param_groups):
            group.update(_with_cycled_beta(group))
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        for group in filter(_cycles_beta, state["param_groups"]):
            group["momentum"] = group["betas"][0]
        super().__setstate__(state)
