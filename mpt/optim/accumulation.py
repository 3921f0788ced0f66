"""Sums of micro-batches' gradients in fp32, and their average over the ranks that hold the same parameters."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from mpt.engine import buffers, layouts, operations, transfer
from mpt.engine.admission import Operand
from mpt.engine.distributed import ranks, shards
from mpt.kernels.launches import ASSIGNMENT, Launch, Queue, run_uninterrupted
from mpt.optim import frameworks
from mpt.optim.groups import ParamRef
from mpt.optim.parameters import ParamList


def _kind(ref: ParamRef) -> tuple[Any, ...]:
    """What its sum is made for."""
    return id(ref.param), ref.weight.shape, ref.weight.device


def _ranks(group: Any) -> set[int]:
    return set(dist.get_process_group_ranks(group))


class Sums:
    """One flat buffer for each device's plain tensors, and one for its shards. They are kept from step to step."""

    def __init__(self, replica_group: Any, shard_group: Any) -> None:
        if replica_group and shard_group and len(_ranks(replica_group) & _ranks(shard_group)) > 1:
            raise ValueError(
                "replica_group and shard_group have other ranks in common, which cannot hold both the same parameters "
                "and different ones; under ZeroRedundancyOptimizer, leave replica_group out and let DDP average"
            )
        self._replica_group, self._shard_group = replica_group, shard_group
        self._not_under_ddp: ParamList | None = None  # as was found by a slow search
        self._kinds: list[tuple[Any, ...]] = []
        self._refs: list[ParamRef] = []  # the parameters that have a place, kept so that their ids stay theirs
        self._views: dict[int, torch.Tensor] = {}  # by the parameter's id
        # Each buffer of plain tensors, its parameters, and its end, which has a flag for each: whether it was reached.
        self._replicated: list[tuple[torch.Tensor, list[ParamRef], torch.Tensor]] = []
        # The ids of the parameters that have been reached since the last step. Only their sums mean anything.
        self._reached: set[int] = set()
        self._closed: set[int] = set()  # those whose sums have been handed out: averaged, and perhaps unscaled

    @property
    def are_used(self) -> bool:
        """Whether the next step takes the sums, and not `.grad`."""
        return bool(self._reached) or self._replica_group is not None

    def wait_out_priming(self) -> bool:
        """A distributed checkpoint makes the state by a step on zeros and a `zero_grad()`. Those leave the sums."""
        return self.are_used and frameworks.is_distributed_checkpoint_calling()

    def is_closed(self, param: torch.Tensor) -> bool:
        """Whether `close` has given a sum for it, which has not been cleared since."""
        return id(param) in self._closed

    def _make_room(self, refs: Sequence[ParamRef]) -> None:
        """For all that may get a gradient, so that replicas agree on the buffers. What has been summed moves along."""
        refs = [r for r in refs if r.param.requires_grad or r.param.grad is not None or id(r.param) in self._reached]
        refs = [ref for ref in refs if not torch.nn.parameter.is_lazy(ref.param)]
        if (kinds := list(map(_kind, refs))) == self._kinds:
            return
        by_place, views, replicated = defaultdict(list), dict[int, torch.Tensor](), []
        for ref in refs:
            self._check_mesh(ref)
            by_place[ref.weight.device, shards.is_distributed(ref.param)].append(ref)
        with torch.inference_mode(False), torch.no_grad():
            for (device, is_sharded), members in by_place.items():
                places = [*(layouts.layout_of(ref.weight) for ref in members), (torch.Size([len(members)]), (1,))]
                flat, (*found, flags) = buffers.allocate(places, torch.float32, device)
                views |= {id(r.param): shards.wrapped_like(v, r.param) for r, v in zip(members, found, strict=True)}
                replicated += [] if is_sharded else [(flat, members, flags)]
            for key in self._reached & views.keys():
                shards.local(views[key]).copy_(shards.local(self._views[key]))
        vars(self).update(_kinds=kinds, _refs=refs, _views=views, _replicated=replicated)

    def _check_mesh(self, ref: ParamRef) -> None:
        """Shards are not averaged, so their mesh must do that for all of the replica group."""
        shard = self._replica_group is not None and shards.shard_spec(ref.param)
        if shard and not _ranks(self._replica_group) <= set(shard.mesh.mesh.flatten().tolist()):
            raise ValueError(
                f"{ref.name} is a DTensor whose mesh lacks ranks of the replica_group, which averages only plain "
                "tensors; put data parallelism into its mesh with fully_shard, or give it an optimizer of its own"
            )

    def accumulate(self, params: ParamList) -> None:
        if self._replica_group is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self._check_no_replicas(params)
        frameworks.wait_for_fsdp_gradients(params.tensors)
        self._add(params.refs)

    def _check_no_replicas(self, params: ParamList) -> None:
        for ref in params.refs if self._shard_group is None else ():
            if ref.param.grad is not None and not shards.is_distributed(ref.param):
                raise RuntimeError(
                    f"{ref.name} is a plain tensor in a run of several ranks, and DDP cannot average the sums of "
                    "accumulate(); give the optimizer the replica_group that holds the same parameters, or the "
                    "shard_group that holds different ones"
                )
        if self._shard_group is not None and params is not self._not_under_ddp:
            if frameworks.is_under_ddp(params.tensors):
                raise RuntimeError(
                    "DDP cannot average the sums of accumulate(); give the optimizer DDP's ranks as replica_group, "
                    "or use fully_shard (FSDP2) in place of ZeroRedundancyOptimizer"
                )
            self._not_under_ddp = params

    def _add(self, refs: Sequence[ParamRef]) -> None:
        """Adds each `.grad` and frees it, all or none. The first is copied, so no pass has to clear the sums."""
        if any(map(transfer.is_capturing, {ref.weight.device for ref in refs})):
            raise RuntimeError(
                "accumulate() and replica_group cannot be used with a CUDA graph, whose replays would not know when "
                "the sums begin anew; let micro-batches add up in .grad, or capture nothing"
            )
        given = [ref for ref in refs if ref.param.grad is not None]
        if given and self._closed:
            raise RuntimeError(
                f"{given[0].name} got a gradient after the sums of accumulate() or replica_group were unscaled or "
                "read; finish all backward passes before unscale_() and step(), or begin anew with the optimizer's "
                "zero_grad(), since the model's leaves the sums"
            )
        self._make_room(refs)
        calls = []
        for is_reached, operation in ((False, operations.copy), (True, operations.add)):
            if chosen := [ref for ref in given if (id(ref.param) in self._reached) == is_reached]:
                name = partial(_gradient_name, chosen)
                sums, grads = [self._views[id(r.param)] for r in chosen], [r.param.grad for r in chosen]
                calls.append(operation(Operand(sums, name), Operand(grads, name)))
        freeing = (partial(setattr, ref.param, "grad", None) for ref in given)
        noting = partial(self._reached.update, [id(ref.param) for ref in given])
        launches = [launch for call in calls for launch in call.queue.launches]
        Queue([*launches, Launch(ASSIGNMENT, (noting, *freeing), native=True)]).run()

    def close(self, refs: Sequence[ParamRef]) -> list[torch.Tensor | None]:
        """The step's gradient for each. The first call is a collective, if there are replicas."""
        self._add(refs)
        averaging = [] if self._closed else [self._average]
        run_uninterrupted(*averaging, partial(self._closed.update, self._reached))
        return [self._views[id(ref.param)] if id(ref.param) in self._reached else None for ref in refs]

    def stand_ins(self, refs: Sequence[ParamRef]) -> list[ParamRef]:
        """For code that looks at `.grad`: in place of each parameter that has a sum, a tensor with that as its own."""
        found = []
        for ref, grad in zip(refs, self.close(refs), strict=True):
            if grad is not None:
                found.append(ref._replace(param=grad.detach()))
                found[-1].param.grad = grad
        return found

    @torch.no_grad()
    def _average(self) -> None:
        for flat, members, flags in self._replicated if self._replica_group is not None else ():
            reached = np.array([id(ref.param) in self._reached for ref in members], np.float32)
            if stale := [self._views[id(ref.param)] for ref, flag in zip(members, reached, strict=True) if not flag]:
                torch._foreach_zero_(stale)
            transfer.send(reached, flags)
            ranks.all_reduce_(flat, self._replica_group).div_(dist.get_world_size(self._replica_group))
            if stale:  # only then does the host wait, to learn what other ranks have reached
                self._reached.update(id(r.param) for r, flag in zip(members, flags.tolist(), strict=True) if flag)

    def clearing(self) -> Launch:
        return Launch(ASSIGNMENT, (self._reached.clear, self._closed.clear), native=True)

    def clear(self) -> None:
        if not self.wait_out_priming():
            self.clearing().run()

    def clear_one(self, param: torch.Tensor, set_to_none: bool) -> None:
        self._closed.discard(id(param))
        if set_to_none:
            self._reached.discard(id(param))
        elif id(param) in self._reached:
            self._views[id(param)].zero_()


def _gradient_name(refs: Sequence[ParamRef], index: int) -> str:
    return f"the gradient of {refs[index].name}"
