"""Tells a seed, which is mpt's early copy of the weight in a slot that starts from it, from a value that a user gave.

State may be made long before the first step, and the weight be loaded in between. A seed is replaced in the first step
that counts; a user's value is kept.
"""

from typing import Any

import torch

from mpt.engine.distributed import shards
from mpt.kernels import eager
from mpt.optim.groups import GroupSpec
from mpt.optim.state import tensors
from mpt.optim.state.formats import Values


def fingerprint(group: GroupSpec, values: Values) -> torch.Tensor | None:
    """The sum of the values' bits as integers, which is the same in any order and on any device."""
    found = [shards.local(values.get(name)) for name in group.format.from_weight]
    if not found or not all(torch.is_tensor(each) and each.dtype == torch.float32 for each in found):
        return None
    return torch.stack([part.view(torch.int32).sum() for each in found for (part,) in eager.pieces(each)]).sum()


def is_unedited(group: GroupSpec, values: Values) -> bool:
    """Whether its count started from zero and its slots from the weight, and only steps have written them since."""
    names = group.format.from_weight
    return bool(names) and all(tensors.is_unedited(values.get(key)) for key in ("step", *names))


def is_seeded(group: GroupSpec, entry: Any) -> bool:
    """It matters only until a step counts. Where something has copied or written the state, as an offloader does, the
    values decide, which waits for the device."""
    if is_unedited(group, entry):
        return True
    if (seed := getattr(entry, "seed_fingerprint", None)) is None:
        return False
    now = fingerprint(group, entry)
    if now is None or not torch.equal(now.to(seed.device), seed):
        entry.seed_fingerprint = None
    return entry.seed_fingerprint is not None
