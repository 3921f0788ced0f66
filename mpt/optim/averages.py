"""The weight averages of `ema_decay`: reading them, and lending them to the model."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from mpt.engine.distributed import shards
from mpt.kernels.launches import run_atomically
from mpt.optim import frameworks, masters
from mpt.optim.groups import AVERAGE_KEY, Group, Member, members
from mpt.optim.state import check_parameter, check_value


def _is_averaged(optimizer: Any, group: Group) -> bool:
    return group.get("ema_decay", optimizer.defaults.get("ema_decay")) is not None


def check_kept(optimizer: Any) -> None:
    if not any(_is_averaged(optimizer, group) for group in optimizer.param_groups):
        raise RuntimeError("this optimizer keeps no averages; give it, or one of its groups, an ema_decay")


def _stored(optimizer: Any, member: Member) -> torch.Tensor | None:
    """This rank's shard of it, if the parameter has one. Before its first step it has none. Waits for the device."""
    values = optimizer.state.get(member.param, {})
    if not _is_averaged(optimizer, optimizer.param_groups[member.group]) or values.get(AVERAGE_KEY) is None:
        return None
    if not float(values.get("step", 1)):
        return None
    check_parameter(member)
    check_value(member, AVERAGE_KEY, values[AVERAGE_KEY])
    return shards.local(shards.placed_like(values[AVERAGE_KEY], member.param))


def get(optimizer: Any, member: Member) -> torch.Tensor:
    """A copy of the average, or of the master where there is none."""
    if (average := _stored(optimizer, member)) is None:
        return masters.get(optimizer, member)
    return shards.wrapped_like(average.to(member.weight.device, torch.float32, copy=True), member.param)


@contextlib.contextmanager
def in_model(optimizer: Any) -> Iterator[None]:
    """Only the weights are swapped. What their masters keep beside them is valid again once they are back."""
    check_kept(optimizer)
    everyone = list(members(optimizer.param_groups))
    averages = [(member, own) for member in everyone if (own := _stored(optimizer, member)) is not None]
    kept = [member.weight.detach().clone() for member, _ in averages]
    params = [member.param for member, _ in averages]
    sharded_modules = frameworks.fsdp_modules() if shards.any_distributed(params) else []

    def write(values: list[torch.Tensor], lent: bool) -> None:
        for module in sharded_modules:  # after a forward pass alone, they may still hold gathered weights
            module.reshard()
        shards.wait_for_uploads(params)
        weights = (shards.local(param).detach() for param in params)
        copies = [partial(weight.copy_, value) for weight, value in zip(weights, values, strict=True)]
        run_atomically([*copies, partial(vars(optimizer).update, _lends_averages=lent)])

    try:
        write([average for _, average in averages], lent=True)
        yield
    finally:
        write(kept, lent=False)
