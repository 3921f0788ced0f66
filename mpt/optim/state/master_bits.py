"""What a master keeps beside its 16-bit weight: a remainder or a full copy."""

from typing import Any

import torch
import torch.distributed as dist

from mpt.engine.distributed import shards
from mpt.kernels import eager
from mpt.kernels.specs import Master
from mpt.kernels.tables import Row
from mpt.optim.groups import ParamRef
from mpt.optim.state.formats import Field, Values

KEYS = {Master.SPLIT: "remainder", Master.FULL: "master"}
FIELDS = {"remainder": Field(torch.int16, Row.MASTER), "master": Field(torch.float32, Row.MASTER)}


def export_(ref: ParamRef, entry: Values, values: Values) -> None:
    """Edits the `values` that are saved of a parameter's `entry`."""
    if ref.param.dtype == torch.float32 and not getattr(entry, "has_pending_master", False):
        for key in FIELDS:  # left from before a cast, and a loader would apply it
            values.pop(key, None)
    is_among_ranks = dist.is_available() and dist.is_initialized()
    if is_among_ranks and getattr(values.get("remainder"), "dtype", None) == torch.int16:
        values["remainder"] = values["remainder"].int()  # neither NCCL nor gloo moves int16


def narrowed(key: str, value: Any) -> Any:
    """Undoes `export_`. Not only on loading: `ZeroRedundancyOptimizer` puts state in place by itself."""
    return value.short() if key == "remainder" and getattr(value, "dtype", None) == torch.int32 else value


def key_in(values: Values, dtype: torch.dtype, shape: torch.Size) -> str | None:
    """The key of the remainder or full master that can belong to such a weight, if there is one.

    In another dtype it has been through torch's `load_state_dict`, which casts. In another shape it was left behind
    by someone who resized the parameter and knew only torch's keys. Either way it means nothing.
    """
    for key in {torch.bfloat16: ("remainder", "master"), torch.float16: ("master",)}.get(dtype, ()):
        allowed = (torch.int16, torch.int32) if key == "remainder" else (torch.float32,)
        value = values.get(key)
        if isinstance(value, torch.Tensor) and value.dtype in allowed and not value.is_nested and value.shape == shape:
            return key
    return None


def stored(ref: ParamRef, values: Values, dtype: torch.dtype | None = None) -> torch.Tensor | None:
    """This rank's shard of the remainder or full master, checked."""
    if (key := key_in(values, dtype or ref.param.dtype, ref.param.shape)) is None:
        return None
    return ref.shard_of(key, narrowed(key, values[key]))


def read(ref: ParamRef, values: Values) -> torch.Tensor:
    """The master in fp32: a copy, of this rank's shard."""
    if (master := pending(ref, values)) is not None:
        return master
    weight, bits = ref.weight.detach(), stored(ref, values)
    return eager.read_master(weight, None if bits is None else bits.to(weight.device))


def pending(ref: ParamRef, values: Values) -> torch.Tensor | None:
    """If a 16-bit run's checkpoints were loaded onto an fp32 parameter: the master that they hold between them."""
    weight = ref.weight.detach()
    if weight.dtype == torch.float32 and getattr(values, "has_pending_master", False):
        for dtype in (torch.bfloat16, torch.float16):
            bits = stored(ref, values, dtype)
            if bits is not None and torch.equal((narrow := weight.to(dtype)).float(), weight):
                return eager.read_master(narrow, bits.to(weight.device))
    return None


def converted_weight(ref: ParamRef, entry: Values, old: Values, new: Values) -> torch.Tensor | None:
    """The weight that goes with a master in a new format, since formats round ties differently. Fills that master."""
    if ref.param.dtype == torch.float32:
        return pending(ref, entry)
    key = next((key for key in FIELDS if key in new and key not in old), None)
    if key is None or not old.keys() & FIELDS.keys():
        return None
    weight = torch.empty_like(ref.weight.detach())
    eager.write_master(read(ref, old), weight, shards.local(new[key]))
    return weight
