"""DTensors as the kernels see them: a local shard, and how it lies in its mesh."""

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

_PLAIN = {torch.Tensor, torch.nn.Parameter, type(None)}
_shard = attrgetter("_local_tensor")


def _module() -> Any:
    """The DTensor module, or None if it is not imported: then no DTensor exists, and importing takes a second."""
    return sys.modules.get("torch.distributed.tensor")


def is_distributed(value: Any) -> bool:
    return (module := _module()) is not None and isinstance(value, module.DTensor)


def any_distributed(values: Iterable[Any]) -> bool:
    return (module := _module()) is not None and any(issubclass(t, module.DTensor) for t in set(map(type, values)))


def any_wrapped(values: Iterable[Any]) -> bool:
    """Whether any value is a DTensor or a collective's pending result, which `local` would unwrap."""
    return not _PLAIN.issuperset(map(type, values)) and any(local(value) is not value for value in values)


def local(value: Any) -> Any:
    """A DTensor's shard, itself and not a view; the result of a collective, once it is there; else the value."""
    if type(value) in _PLAIN:
        return value
    if is_distributed(value):
        value = value._local_tensor
    return value.wait() if hasattr(type(value), "trigger_wait") else value


def local_each(values: Sequence[Any]) -> list[Any]:
    """`local` of each, in C loops if all are DTensors whose shards are there."""
    if set(map(type, values)) == {_module().DTensor}:
        values = list(map(_shard, values))
    return list(values) if _PLAIN.issuperset(map(type, values)) else list(map(local, values))


def placed_otherwise(tensors: Sequence[Any], partners: Sequence[Any]) -> list[int]:
    """The indices of the tensors that may be distributed unlike their partners. FSDP2 gives a gradient the very
    object that describes its parameter's mesh, placements and shape."""
    dtensor = _module().DTensor
    return [
        index
        for index, (tensor, partner) in enumerate(zip(tensors, partners, strict=True))
        if not (type(tensor) is dtensor is type(partner) and tensor._spec is partner._spec)
        and not (tensor is None or (type(tensor) in _PLAIN and type(partner) in _PLAIN))
    ]


def is_offloaded(param: Any) -> bool:
    return is_distributed(param) and param.device_mesh.device_type == "cuda" and local(param).is_cpu


def wait_for_uploads(params: Iterable[Any]) -> None:
    """Call before writing `params`. Under FSDP2's CPU offload, a forward pass only queues the copies of the pinned
    shards to the GPU, in a stream of its own; a write on the host would overtake those."""
    if any(map(is_offloaded, params)):
        torch.cuda.synchronize()


def scalar(value: Any, name: str) -> Any:
    """The whole of a tensor of one element, as a plain tensor. For a DTensor this may be a collective."""
    if is_distributed(value) and value.numel() == 1:
        check(value, name, may_be_partial=True)
        if not all(placement.is_replicate() for placement in value.placements):
            value = value.detach().full_tensor()
    elif is_distributed(value):
        raise ValueError(f"Tensor {name} must be 1-element; got shape {tuple(value.shape)}")
    return local(value)


class ShardSpec(NamedTuple):
    """A DTensor's mesh and, for each of its dimensions, the tensor dimension that is cut along it, if any."""

    mesh: Any
    cuts: tuple[int | None, ...]

    def groups(self, selected: Iterable[bool] | None = None) -> list[Any]:
        """The process groups of the mesh's dimensions, or of the chosen ones, that have more than one rank."""
        chosen = [True] * len(self.cuts) if selected is None else list(selected)
        return [self.mesh.get_group(dim) for dim, taken in enumerate(chosen) if taken and self.mesh.size(dim) > 1]

    def cutting(self, first_dim: int = 0) -> list[Any]:
        """The groups along which the tensor's dimensions from `first_dim` on are cut."""
        return self.groups(cut is not None and cut >= first_dim for cut in self.cuts)

    def shard_number(self) -> int:
        """Which of the tensor's shards this rank has. Replicas have the same."""
        number = 0
        for dim, (index, cut) in enumerate(zip(self.mesh.get_coordinate(), self.cuts, strict=True)):
            number = number if cut is None else number * self.mesh.size(dim) + index
        return number

    def is_first_replica(self) -> bool:
        place = self.mesh.get_coordinate()
        return all(index == 0 for index, cut in zip(place, self.cuts, strict=True) if cut is None)


def shard_spec(tensor: Any) -> ShardSpec | None:
    if not is_distributed(tensor):
        return None
    return ShardSpec(tensor.device_mesh, tuple(getattr(placement, "dim", None) for placement in tensor.placements))


def _is_fsdp1(tensor: Any) -> bool:
    return getattr(tensor, "_fsdp_flattened", False) or getattr(tensor, "_is_flat_param", False)


def check_each(tensors: list[Any], name: Callable[[int], str]) -> None:
    """`check` of each. Making the names takes longer than finding that there is nothing to check."""
    if any_distributed(tensors) or any(map(_is_fsdp1, tensors)):
        for index, tensor in enumerate(tensors):
            check(tensor, name(index))


def check(tensor: Any, name: str, may_be_partial: bool = False) -> None:
    if _is_fsdp1(tensor):
        raise TypeError(
            f"{name} belongs to FullyShardedDataParallel (FSDP1), which mpt does not support; "
            "use torch.distributed.fsdp.fully_shard (FSDP2)"
        )
    if not is_distributed(tensor):
        return
    if tensor.device_mesh.get_coordinate() is None:
        raise ValueError(f"{name} is on a mesh that this rank is not part of; pass only this rank's tensors")
    if not may_be_partial and _is_partial(tensor):
        raise ValueError(f"{name} has a Partial placement; redistribute it to Replicate or Shard")


def _is_partial(tensor: Any) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def check_partner(tensor: Any, name: str, partner: Any, partner_name: str) -> None:
    """Raises unless `placed_like` can bring `tensor` to where `partner` is."""
    if is_distributed(tensor) != is_distributed(partner):
        raise TypeError(f"only one of {name} and {partner_name} is a DTensor; distribute both or neither")
    if is_distributed(tensor) and (tensor.device_mesh != partner.device_mesh or tensor.shape != partner.shape):
        raise ValueError(f"{name} and {partner_name} differ in mesh or shape; distribute them alike")


def reduced(tensor: Any) -> Any:
    """All-reduces any Partial placement, as in a sequence-parallel norm's gradient. This is a collective."""
    if not is_distributed(tensor) or not _is_partial(tensor):
        return tensor
    placements = [_module().Replicate() if p.is_partial() else p for p in tensor.placements]
    return tensor.detach().redistribute(placements=placements)


def placed_like(value: Any, model: Any) -> Any:
    """`value`, a whole tensor or a DTensor, distributed as `model` is. From a DTensor this may be a collective."""
    if not is_distributed(model):
        return value.full_tensor() if is_distributed(value) else value
    if not is_distributed(value):
        return _module().distribute_tensor(value.detach(), model.device_mesh, model.placements, src_data_rank=None)
    return value if value.placements == model.placements else value.detach().redistribute(placements=model.placements)


def wrapped_like(shard: torch.Tensor, model: Any) -> Any:
    """A local shard as a tensor of the same kind as `model`."""
    if not is_distributed(model):
        return shard
    # Not `from_local`: that takes a view, moves an offloaded shard to the mesh's device, and from a shard with a
    # storage offset makes a DTensor that cannot be pickled.
    wrapped: Any = torch.empty_like(model.detach(), dtype=shard.dtype)
    wrapped._local_tensor = shard
    return wrapped


def reduced_like(model: Any, shard: torch.Tensor, dims: Collection[int]) -> Any:
    """A local shard as the sums of `model` over these dimensions. Ranks that share a sum each hold all of it."""
    if not is_distributed(model):
        return shard
    shape = torch.Size([1 if dim in dims else size for dim, size in enumerate(model.shape, -model.ndim)])
    cut = [_module().Replicate() if getattr(p, "dim", model.ndim) - model.ndim in dims else p for p in model.placements]
    described = {"shape": shape, "stride": torch.empty(shape, device="meta").stride()}
    # Only for its spec: `from_local` would move an offloaded shard to the mesh's device.
    blank = _module().DTensor.from_local(shard.to("meta"), model.device_mesh, cut, **described)
    return _module().DTensor(shard, blank._spec, requires_grad=False)


def map_wholes(function: Callable[[torch.Tensor], torch.Tensor], stack: torch.Tensor, model: Any) -> torch.Tensor:
    """`stack[k]` are shards of tensors like `model`, as many as a multiple of its mesh's ranks. Each rank gets some of
    those tensors whole and applies `function` to their stack; this returns its shards of all results. A collective."""
    module, mesh = _module(), model.device_mesh
    spread = list(map(_stacked_placement, model.placements))
    dealt, shape = [module.Shard(0)] * mesh.ndim, torch.Size([len(stack), *model.shape])
    described = {"shape": shape, "stride": torch.empty(shape, device="meta").stride()}
    wholes = module.DTensor.from_local(stack.contiguous(), mesh, spread, **described).redistribute(placements=dealt)
    results = module.DTensor.from_local(function(local(wholes)).contiguous(), mesh, dealt, **described)
    return local(results.redistribute(placements=spread))


def _stacked_placement(placement: Any) -> Any:
    """The placement with one more dimension in front. FSDP2 over tensor parallelism adds a `split_factor`."""
    if not hasattr(placement, "dim"):
        return placement
    options = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(placement.dim + 1, **options)
