"""The process group over which an optimizer's plain-tensor parameters are sharded."""

import inspect
import sys
from typing import Any, NamedTuple

import torch.distributed as dist


class ShardGroup(NamedTuple):
    group: Any

    def __deepcopy__(self, memo: Any) -> "ShardGroup":
        return self

    def __reduce__(self) -> Any:
        if self.group is not None:
            raise TypeError("an optimizer with a shard_group cannot be pickled; save its state_dict()")
        return ShardGroup, (None,)


def shard_group_of(given: Any) -> ShardGroup:
    if given is None:
        return ShardGroup(_group_of_calling_zero())
    if not dist.is_available() or not isinstance(given, dist.ProcessGroup):
        raise TypeError(
            f"Invalid shard_group: {given!r}; pass a process group that this rank is in, such as "
            "torch.distributed.group.WORLD or mesh.get_group()"
        )
    return ShardGroup(given)


def _group_of_calling_zero() -> Any:
    """`ZeroRedundancyOptimizer` builds its local optimizer without a word about the other ranks. Left at that,
    each rank would clip by the norm of its own share and skip alone."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = inspect.currentframe() if module else None
    while module and frame:
        if frame.f_globals is vars(module) and isinstance(frame.f_locals.get("self"), module.ZeroRedundancyOptimizer):
            return frame.f_locals["self"].process_group
        frame = frame.f_back
    return None
