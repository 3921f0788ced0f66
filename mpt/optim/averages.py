"""The weight averages of `ema_decay`: one more slot, and one more line behind any rule."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import torch

from mpt.engine.distributed import shards
from mpt.kernels.slots import Slot
from mpt.optim.groups import Group, ParamRef, param_refs
from mpt.optim.masters import Masters
from mpt.optim.swap import or_else

SLOT = Slot("ema", starts_from_weight=True)


def averaging(rule: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(rule)
    def with_average(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        w = rule(w, g, state, hp, step)
        # As d * ema + (1 - d) * w, rounding d to fp32 would bias it. An infinite weight (a mask, say) stays one.
        state.ema = torch.where(w == state.ema, state.ema, state.ema + (1 - hp.ema_decay) * (w - state.ema))
        return w

    return with_average


def decay_of(group: Group) -> float | None:
    """That key is absent unless it is set, as it is from older checkpoints."""
    if (decay := group.get("ema_decay")) is None:
        return None
    if not isinstance(decay, numbers.Real) or not 0 <= float(decay) <= 1:
        raise ValueError(f"Invalid ema_decay: {decay!r}; use a number from 0 to 1, or None to keep no average")
    return float(decay)


def reader(masters: Masters, read_master: Callable[[ParamRef], torch.Tensor]) -> Callable[[ParamRef], torch.Tensor]:
    """It gives a copy of a parameter's average, with the master wherever that has not started."""
    averages = stored(masters)

    def read(ref: ParamRef) -> torch.Tensor:
        master = read_master(ref)
        if ref.param not in averages:
            return master
        return shards.wrapped_like(or_else(averages[ref.param], shards.local(master)), ref.param)

    return read


def stored(masters: Masters) -> dict[torch.Tensor, torch.Tensor]:
    """By parameter, this rank's shards."""
    if not any(SLOT in masters.spec_of(index).rule.slots for index in range(len(masters.groups))):
        raise RuntimeError("this optimizer keeps no averages; give it, or one of its groups, an ema_decay")
    found = {}
    for ref in param_refs(masters.groups):
        average = masters.state.get(ref.param, {}).get(SLOT.name)
        if SLOT in masters.spec_of(ref.group).rule.slots and average is not None:
            ref.check()
            found[ref.param] = ref.shard_of(SLOT.name, average)
    return found
