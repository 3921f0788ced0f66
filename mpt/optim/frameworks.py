"""What mpt must know of other people's wrappers and scalers. docs/architecture.md lists the private parts."""

import contextlib
import gc
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from mpt.engine.distributed import shards

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"

# The classes whose `step` is known to leave gradients alone until it calls that of the optimizer within.
_TRANSPARENT = {
    (_ZERO, "ZeroRedundancyOptimizer"),
    ("torch.distributed.optim.post_localSGD_optimizer", "PostLocalSGDOptimizer"),
    ("mpt.optim.wrapping", "MasterOptimizer"),
    ("accelerate.optimizer", "AcceleratedOptimizer"),
    ("lightning.fabric.wrappers", "_FabricOptimizer"),
    ("lightning_fabric.wrappers", "_FabricOptimizer"),
    ("lightning.pytorch.core.optimizer", "LightningOptimizer"),
    ("pytorch_lightning.core.optimizer", "LightningOptimizer"),
}
# The modules that put a function in place of an optimizer's `step`, only to note that it was called.
_TRANSPARENT_PATCHES = {"torch.optim.lr_scheduler", "accelerate.optimizer"}


def layers(optimizer: Any) -> list[Any]:
    """An optimizer and what it wraps, from the outside in."""
    found: list[Any] = []
    while optimizer is not None and not any(optimizer is layer for layer in found):
        found.append(optimizer)
        optimizer = getattr(optimizer, "optim", None) or getattr(optimizer, "optimizer", None)
    return found


def is_transparent(layer: Any, fused_step: Any) -> bool:
    """Whether this layer's `step` leaves the gradients alone until `fused_step`, which is mpt's, has them.

    Step hooks do not count: as with torch's fused optimizers, they see scaled gradients.
    """
    patch = getattr(layer, "__dict__", {}).get("step")
    is_patched = patch is not None and getattr(patch, "__self__", None) is not layer
    if is_patched and getattr(patch, "__globals__", {}).get("__name__") not in _TRANSPARENT_PATCHES:
        return False
    step = inspect.unwrap(getattr(type(layer), "step", len))  # torch wraps it anew in each subclass, for its hooks
    return step is inspect.unwrap(fused_step) or (step.__module__, step.__qualname__.partition(".")[0]) in _TRANSPARENT


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def stepped_by_grad_scaler() -> Any:
    """What `torch.amp.GradScaler.step` was given, if that is among the callers. It sets its scale on that object,
    which may be a wrapper that forwards attribute reads but not writes."""
    step = torch.amp.GradScaler.step.__code__
    return next((frame.f_locals["optimizer"] for frame in _callers() if frame.f_code is step), None)


def is_distributed_checkpoint_calling() -> bool:
    """Its checkpoints must load into any number of ranks, also when a single process saves or loads them."""
    module = sys.modules.get("torch.distributed.checkpoint.state_dict")
    return module is not None and any(frame.f_globals is vars(module) for frame in _callers())


def fsdp_modules(params: Collection[torch.Tensor]) -> list[Any]:
    """All of them, if any of the parameters could be theirs. FSDP2 keeps a registry of its modules."""
    fsdp, registry = sys.modules.get("torch.distributed.fsdp"), sys.modules.get("torch.distributed._composable_state")
    if not fsdp or not registry or not shards.any_distributed(params):
        return []
    return [module for module in list(registry._module_state_mapping) if isinstance(module, fsdp.FSDPModule)]


def wait_for_fsdp_gradients(params: Collection[Any]) -> None:
    """After `set_is_last_backward(False)`, a backward pass ends while FSDP2's streams still reduce or offload them."""
    if not all(module._get_fsdp_state()._state_ctx.is_last_backward for module in fsdp_modules(params)):
        for kind in {p.device_mesh.device_type for p in params if shards.is_distributed(p) and p.grad is not None}:
            torch.get_device_module(kind).synchronize()


def _tracked_objects(must_include: list[torch.Tensor]) -> list[Any]:
    """The garbage collector does not list what `gc.freeze()` has frozen, so that is thawed for a moment."""
    objects = gc.get_objects()
    if gc.get_freeze_count() and not set(map(id, must_include)) <= set(map(id, objects)):
        gc.collect()  # or the garbage would be frozen with the rest
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    return objects


def is_under_ddp(params: Iterable[torch.Tensor]) -> bool:
    """DDP has no registry, and leaves no mark on a parameter that Python can see. So this searches the heap.

    It reduces no DTensors, and its wrapper is younger than its parameters: if they are not frozen, nor is it.
    """
    plain = [param for param in params if not shards.is_distributed(param)]
    if not plain or not dist.is_available() or not dist.is_initialized():
        return False
    ddp = torch.nn.parallel.DistributedDataParallel
    wrappers = [each for each in _tracked_objects(plain) if issubclass(type(each), ddp)]
    reduced = {id(param) for wrapper in wrappers for param in vars(wrapper).get("_module_parameters", ())}
    return not reduced.isdisjoint(map(id, plain))


def post_accumulate_grad_hooks(param: Any) -> dict[Any, Any]:
    """The dict whose values autograd and FSDP2 call. An entry costs a fifth of what registering a hook does."""
    if param._post_accumulate_grad_hooks is None:
        param.register_post_accumulate_grad_hook(len).remove()
    return param._post_accumulate_grad_hooks


@contextlib.contextmanager
def step_hooks(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Runs them around this block, as torch does around `step`."""
    for before in (*_global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values()):
        before(optimizer, (optimizer,), {})
    yield
    for after in (*optimizer._optimizer_step_post_hooks.values(), *_global_optimizer_post_hooks.values()):
        after(optimizer, (optimizer,), {})


def shard_group_of(given: Any) -> Any:
    """The process group over which an optimizer's plain-tensor parameters are sharded, or None."""
    return _group_of_calling_zero() if given is None else checked_group(given, "shard_group")


def checked_group(given: Any, name: str) -> Any:
    if given is not None and not (dist.is_available() and isinstance(given, dist.ProcessGroup)):
        raise TypeError(
            f"Invalid {name}: {given!r}; pass a process group that this rank is in, such as "
            "torch.distributed.group.WORLD or mesh.get_group()"
        )
    return given


def _group_of_calling_zero() -> Any:
    """`ZeroRedundancyOptimizer` builds its local optimizer without a word about the other ranks. Left at that,
    each rank would clip by the norm of its own share and skip alone."""
    if module := sys.modules.get(_ZERO):
        for frame in _callers():
            if frame.f_globals is vars(module) and isinstance(
                frame.f_locals.get("self"), module.ZeroRedundancyOptimizer
            ):
                return frame.f_locals["self"].process_group
    return None


def take_over_group_keys(group: dict[str, Any], keywords: dict[str, Any]) -> None:
    """`ZeroRedundancyOptimizer` repeats the optimizer's `keywords` in every group. Other values are a mistake."""
    for key, value in keywords.items():
        if group.get(key) not in (None, value):
            raise ValueError(f"{key} holds for the whole optimizer, not for one group; pass it to the constructor")
    for key in group.keys() & {"shard_group", "replica_group"}:
        group[key] = None  # the wrapper copies this back, which keeps its checkpoints picklable


def check_not_orphaned(params: list[torch.Tensor], state: Any) -> None:
    """For FSDP2, Accelerate puts shards in the groups and leaves the state under the parameters that they replace."""
    if state and shards.any_distributed(params) and not any(param in state for param in params):
        raise RuntimeError(
            "the optimizer's parameters were replaced by shards after it had state, so its masters and moments "
            "would be lost; shard first, then load checkpoints or masters, and call cast_model without optimizer="
        )
