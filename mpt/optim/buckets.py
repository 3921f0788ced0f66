"""Where finished gradients wait during a backward pass, so that several parameters share one set of launches."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any

import torch

from mpt.engine.distributed import shards
from mpt.optim.parameters import ParamList

WAITING_SHARE = 1 / 32  # of all gradients' bytes

Finished = tuple[torch.Tensor, torch.cuda.Stream | None]  # a gradient, and the stream in which a GPU finished it

_size = attrgetter("size")
_gradient_kind = attrgetter("requires_grad", "grad_dtype", "dtype", "shape")


class Bucket:
    """Parameters that are updated together, by their index."""

    def __init__(self) -> None:
        self.members: tuple[int, ...] = ()  # fixed by its first update
        self.waiting: dict[int, Finished] = {}
        self.size = 0  # the bytes that wait


class Lane:
    """The buckets of one mesh on one device. Lanes fill independently, so that the ranks of a mesh make the same
    collectives whatever other gradients each has.

    A parameter joins a bucket when its gradient first arrives, and stays there. So another order in a later step
    leaves gaps in some updates, and needs no new binding.
    """

    def __init__(self) -> None:
        self._homes: dict[int, Bucket] = {}
        self._newest = Bucket()
        self._filling: dict[Bucket, None] = {}  # an ordered set
        self._size, self._limit = 0, 0.0  # the bytes that wait, and how many may
        self._awaited: set[int] = set()

    def expect(self, sizes: Mapping[int, int]) -> None:
        """Starts a step with the bytes of its gradients."""
        self._limit = limit = sum(sizes.values()) * WAITING_SHARE
        # Nothing waits for the larger ones alone. The last is mostly an embedding's, at which memory peaks.
        self._awaited = {index for index, size in sizes.items() if size <= limit}

    def add(self, index: int, gradient: Finished, size: int) -> None:
        bucket = self._homes.get(index, self._newest)
        self._filling[bucket] = None
        bucket.waiting[index] = gradient
        bucket.size += size
        self._size += size
        self._awaited.discard(index)

    def drain(self, empty: Callable[[Bucket], None], fully: bool = True) -> None:
        """Calls `empty` on the fullest bucket, again and again. Unless `fully`, it stops once the rest may wait."""
        while self._filling and (fully or self._size > self._limit or not self._awaited):
            bucket = max(self._filling, key=_size)
            if bucket.waiting:  # or else the last call was interrupted
                if not bucket.members:
                    self._newest, bucket.members = Bucket(), tuple(sorted(bucket.waiting))
                    self._homes.update(dict.fromkeys(bucket.members, bucket))
                empty(bucket)
            bucket.size = 0
            del self._filling[bucket]
            self._size = sum(map(_size, self._filling))


class Lanes:
    """Those of an optimizer's parameters. They last from step to step."""

    def __init__(self, params: ParamList) -> None:
        self.params = params
        by_place: dict[tuple[Any, torch.device], Lane] = defaultdict(Lane)
        self.by_index = [by_place[getattr(ref.param, "device_mesh", None), ref.weight.device] for ref in params.refs]
        self.all = list(by_place.values())
        self.sizes: list[int] = []  # of each gradient
        self._expected: dict[Lane, dict[int, int]] = {}  # the same for each lane, without the frozen parameters
        self._kinds: list[Any] = []

    def start_step(self) -> None:
        """Parameters may have been frozen, cast or resized since the last."""
        tensors = self.params.tensors
        if (kinds := list(map(_gradient_kind, tensors))) != self._kinds:
            self._kinds, self.sizes = [], list(map(_gradient_bytes, tensors))
            self._expected = {lane: {} for lane in self.all}
            for index, lane in enumerate(self.by_index):
                if tensors[index].requires_grad:
                    self._expected[lane][index] = self.sizes[index]
            self._kinds = kinds
        for lane, sizes in self._expected.items():
            lane.expect(sizes)


def _gradient_bytes(param: torch.Tensor) -> int:
    """Of the average shard, which is the same on all ranks."""
    spec = shards.shard_spec(param)
    parts = math.prod(spec.mesh.size(dim) for dim, cut in enumerate(spec.cuts) if cut is not None) if spec else 1
    return -(-param.numel() * (param.grad_dtype or param.dtype).itemsize // parts)


def current_stream(grad: torch.Tensor) -> torch.cuda.Stream | None:
    """Of the GPU that made this gradient, if one did."""
    shard = shards.local(grad)
    if shard.is_cuda:
        return torch.cuda.current_stream(shard.device)
    return torch.cuda.current_stream() if shard is not grad and shards.is_offloaded(grad) else None


class StreamOrder:
    """A hook runs in whatever stream finished its gradient, such as FSDP2's for collectives."""

    def __init__(self) -> None:
        self._last: dict[torch.device, torch.cuda.Stream] = {}  # of each device's last update

    def before_update(self, gradients: Iterable[Finished]) -> None:
        """Puts the update behind these gradients, and behind the last update, whose tables or scratch it may share."""
        by_stream = defaultdict(list)
        for grad, stream in gradients:
            if stream is not None:
                by_stream[stream].append(shards.local(grad))
        for stream, finished in by_stream.items():
            if not finished[0].is_cuda:
                stream.synchronize()  # older FSDP2 calls hooks before its copy to the host has ended
                continue
            current = torch.cuda.current_stream(stream.device)
            for earlier in {stream, self._last.get(stream.device, current)} - {current}:
                current.wait_stream(earlier)
            self._last[stream.device] = current
            for shard in finished:
                shard.record_stream(current)  # it is freed at once, and may have been allocated in another
