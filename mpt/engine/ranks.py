"""Reductions across ranks. They are queued like kernels: with NCCL the host does not wait for them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from mpt.engine import transfer
from mpt.engine.shards import Spread


def _for_backend(values: torch.Tensor, group: Any) -> torch.Tensor:
    """A contiguous copy on a device that the group can reduce on: NCCL has no way with offloaded tensors."""
    # Not `get_backend`, which says "undefined" where `init_process_group` was left to choose.
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    device = values.device if values.device.type in kinds else kinds[0]
    return values.to(device, copy=True, memory_format=torch.contiguous_format)


def all_reduced(values: torch.Tensor, group: Any) -> torch.Tensor:
    summed = _for_backend(values, group)
    dist.all_reduce(summed, group=group)
    return summed.to(values.device)


def all_gathered(values: torch.Tensor, group: Any) -> torch.Tensor:
    own = _for_backend(values, group)
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, own, group=group)
    return torch.stack(gathered).to(values.device)


def memberships(
    groups_of: Sequence[Iterable[Any]], device: torch.device, order: Iterable[Any] = ()
) -> list[tuple[Any, torch.Tensor]]:
    """Each distinct group, with the indices of those that list it.

    Sums over several groups are right only if all ranks take them in one order. That is the order in which they
    are first listed; where the lists differ between ranks, give one that does not.
    """
    members: dict[Any, list[int]] = {group: [] for group in order}
    for index, groups in enumerate(groups_of):
        for group in groups:
            members.setdefault(group, []).append(index)
    return [(group, transfer.to_device(np.array(own, np.int64), device)) for group, own in members.items() if own]


class Share(NamedTuple):
    """How a tensor relates to the other ranks."""

    spread: Spread | None = None
    replicated: bool = False  # every rank of the shard group holds this tensor, or a shard of a copy of it


class Ranks(NamedTuple):
    """Who takes part in a batch's totals. It lists all the tensors that there could be, with a gradient or not,
    so that every rank makes the same calls."""

    shares: Sequence[Share] = ()
    shard_group: Any = None


class Totals:
    """Adds up values of the local entries over all ranks, with every element counted once.

    Replicas take part with a weight of zero, which still lets an inf or a NaN through. So all ranks get the same
    bits, and agree on a skip even where their replicas have come to differ.
    """

    def __init__(self, ranks: Ranks, entries: Sequence[Share], device: torch.device) -> None:
        self._shard_group = ranks.shard_group
        kinds = list(dict.fromkeys(map(self._kind, ranks.shares)))
        place = {kind: k for k, kind in enumerate(kinds)}
        counted = np.zeros((len(kinds), len(entries), 1), bool)
        for index, share in enumerate(entries):
            counted[place[self._kind(share)], index] = share.spread is None or share.spread.is_first_replica()
        self._counted = transfer.to_device(counted, device)

        groups_of = [share.spread.groups() if share.spread else [] for share in kinds]
        # One more row holds whatever is not finite, and goes through every group.
        self._steps = memberships([*groups_of, dict.fromkeys(g for groups in groups_of for g in groups)], device)
        self._speaks = transfer.to_device(np.array([[self._speaks_for(share)] for share in kinds] + [[True]]), device)

    @staticmethod
    def _kind(share: Share) -> Share:
        """Tensors of one kind are reduced alike."""
        return (
            share._replace(spread=Spread(share.spread.mesh, (0,) * len(share.spread.cuts))) if share.spread else share
        )

    def _speaks_for(self, share: Share) -> bool:
        """Whether this rank is the first in the shard group among those that now hold the same total."""
        if self._shard_group is None or not (share.spread or share.replicated):
            return True
        holders = set(dist.get_process_group_ranks(self._shard_group))
        if share.spread and not share.replicated:
            holders &= set(share.spread.mesh.mesh.flatten().tolist())
        return dist.get_rank() == min(holders)

    def __call__(self, values: torch.Tensor, alarm: torch.Tensor | None = None) -> torch.Tensor:
        """From `[entries, k]` to `[1, k]`. An `alarm` that is not zero makes the result infinite everywhere."""
        faults = torch.where(values.isfinite(), 0.0, values).sum(0, keepdim=True)
        if alarm is not None:
            faults = torch.where(alarm.to(values.device) != 0, faults + torch.inf, faults)
        sums = torch.cat([torch.where(self._counted, values, 0.0).sum(1), faults])
        for group, rows in self._steps:
            sums.index_copy_(0, rows, all_reduced(sums[rows], group))
        total = torch.where(self._speaks, sums, 0.0).sum(0, keepdim=True)
        return total if self._shard_group is None else all_reduced(total, self._shard_group)
