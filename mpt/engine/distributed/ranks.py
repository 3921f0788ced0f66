"""Reductions across ranks. They are queued like kernels: with NCCL the host does not wait for them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from mpt.engine import transfer
from mpt.engine.distributed.shards import ShardSpec


def _for_backend(values: torch.Tensor, group: Any) -> torch.Tensor:
    """Contiguous, and on a device that the group can reduce on: NCCL cannot take offloaded tensors."""
    # Not `get_backend`, which says "undefined" where `init_process_group` was left to choose.
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return (values if values.device.type in kinds else values.to(kinds[0])).contiguous()


def all_reduce_(values: torch.Tensor, group: Any) -> torch.Tensor:
    summed = _for_backend(values, group)
    dist.all_reduce(summed, group=group)
    return values if summed is values else values.copy_(summed)


def all_gathered(values: torch.Tensor, group: Any) -> torch.Tensor:
    local = _for_backend(values, group)
    gathered = [torch.empty_like(local) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, local, group=group)
    return torch.stack(gathered).to(values.device)


def memberships(
    groups_of: Sequence[Iterable[Any]], device: torch.device, order: Iterable[Any] = ()
) -> list[tuple[Any, torch.Tensor]]:
    """Each distinct process group, with the indices of the entries of `groups_of` that list it.

    Sums over several groups are right only if all ranks take them in one order. That is the order in which they
    are first listed; where the lists differ between ranks, give one that does not.
    """
    members: dict[Any, list[int]] = {group: [] for group in order}
    for index, groups in enumerate(groups_of):
        for group in groups:
            members.setdefault(group, []).append(index)
    return [(group, transfer.to_device(np.array(rows, np.int64), device)) for group, rows in members.items() if rows]


class Replication(NamedTuple):
    """How a tensor relates to the other ranks."""

    shard: ShardSpec | None = None
    replicated: bool = False  # every rank of the shard group holds this tensor, or a shard of a copy of it


class Ranks(NamedTuple):
    """The ranks in a plan's reductions. It lists all the tensors that there could be, by position, with a
    gradient or not, so that every rank makes the same calls."""

    tensors: Mapping[int, Replication] = {}
    shard_group: Any = None
    uneven: bool = False  # the ranks list only what has a gradient, so only their meshes are sure to match


def reports(tensor: Replication, shard_group: Any) -> bool:
    """Whether this rank is the first in the shard group among those that now hold the same total."""
    if shard_group is None or not (tensor.shard or tensor.replicated):
        return True
    holders = set(dist.get_process_group_ranks(shard_group))
    if tensor.shard and not tensor.replicated:
        holders &= set(tensor.shard.mesh.mesh.flatten().tolist())
    return dist.get_rank() == min(holders)


class Totals:
    """Adds up each tensor's sums over its shards, and all of them over the shard group.

    Each tensor has a slot, which is a row of `sums`. A replica that is not the first leaves zero there. One more
    slot gathers whatever is not finite, and goes through every group. So all ranks get the same bits, and agree on
    a skip even where their replicas have come to differ.
    """

    def __init__(self, ranks: Ranks, width: int, device: torch.device) -> None:
        self._shard_group = ranks.shard_group
        # Tensors of one mesh are neighbours, so that a collective can work on their slots in place.
        meshes: dict[Any, list[int]] = {None: []}
        for position, tensor in ranks.tensors.items():
            meshes.setdefault(tensor.shard and tensor.shard.mesh, []).append(position)
        self.slots = {position: slot for slot, position in enumerate(chain.from_iterable(meshes.values()))}
        tensors = [ranks.tensors[position] for position in self.slots]
        self.counted = [tensor.shard is None or tensor.shard.is_first_replica() for tensor in tensors] + [False]
        self.is_plain = transfer.to_device(np.array([[not tensor.shard] for tensor in tensors] + [[False]]), device)
        self.local = torch.zeros((2, len(tensors) + 1, width), dtype=torch.float64, device=device)
        self.sums, self._faults = self.local  # what `Backend.sum_segments` fills in
        self._fault_slot, self._alarm_slot, self._zero = self.sums[-1], self._faults[-1], self.sums.new_zeros(())
        self.result = self.sums if ranks.shard_group is None else self.sums.new_zeros((1, width))

        groups_of = [tensor.shard.groups() if tensor.shard else [] for tensor in tensors]
        groups_of.append(list(dict.fromkeys(chain.from_iterable(groups_of))))
        self._steps = []
        for group, slots in memberships(groups_of, device):
            tail = groups_of[len(groups_of) - len(slots) :]
            self._steps.append((group, slots, self.sums[-len(tail) :] if all(group in each for each in tail) else None))
        self._pooled, self._pools = None, []
        if ranks.uneven and self._steps:  # add up each mesh's tensors first, and reduce those sums
            by_mesh = [positions for positions in meshes.values() if positions]
            self._pooled = Totals(Ranks({first: ranks.tensors[first] for first, *_ in by_mesh}), width, device)
            self._pools = [self.local[:, self.slots[run[0]] : self.slots[run[-1]] + 1] for run in by_mesh]
            self.result = self._pooled.result
        reporting = {tensor: reports(tensor, ranks.shard_group) for tensor in set(tensors)}
        self._reported = transfer.to_device(np.array([[reporting[tensor]] for tensor in tensors] + [[True]]), device)

    def reduce(self, alarm: torch.Tensor | None = None) -> None:
        """From `local` to `result`, whose rows add up to the global totals.

        An `alarm` that is not zero makes those infinite on every rank.
        """
        if self._pooled:
            for slot, pool in enumerate(self._pools):
                torch.sum(pool, 1, out=self._pooled.local[:, slot])
            return self._pooled.reduce(alarm)
        if alarm is not None:
            flag = alarm.to(self.sums.device, torch.bool)
            self._alarm_slot.masked_fill_(flag.reshape(()) if flag.ndim else flag, torch.inf)
        torch.sum(self._faults, 0, out=self._fault_slot)
        self.reduce_shards()
        if self._shard_group is not None:
            torch.sum(torch.where(self._reported, self.sums, self._zero), 0, keepdim=True, out=self.result)
            all_reduce_(self.result, self._shard_group)

    def reduce_each(self) -> None:
        """From `local` to `sums`, for tensors that skip by themselves: a replica's fault stays in the tensor's slot."""
        self.sums += self._faults
        self.reduce_shards()

    def reduce_shards(self) -> None:
        """All-reduces `sums` in place, so that each slot holds the sums of a whole tensor."""
        for group, slots, neighbours in self._steps:
            if neighbours is None:
                self.sums.index_copy_(0, slots, all_reduce_(self.sums[slots], group))
            else:
                all_reduce_(neighbours, group)

    def on_any_rank(self, flag: torch.Tensor) -> torch.Tensor:
        """Whether `flag` is set on any rank. It reduces one number, so the ranks may list different tensors."""
        count = flag.to(self.sums.device, torch.float64).reshape(1)
        for group in filter(None, [*(group for group, _, _ in self._steps), self._shard_group]):
            all_reduce_(count, group)
        return count[0] != 0
