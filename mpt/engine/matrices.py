"""Runs rules' matrix passes on batches of like parameters, which take turns in a scratch buffer of bounded size."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mpt.engine import buffers
from mpt.engine.distributed import ranks, shards
from mpt.engine.layouts import Layout
from mpt.kernels.specs import MatrixFunction, MatrixPass, Rule, TotalPass

# Of a batch, on each rank, unless one matrix has more. A function's workspace is a few times this.
BATCH_ELEMENTS = 2**24


class Matrices(NamedTuple):
    """A parameter whose rule has matrix passes."""

    param: torch.Tensor
    layout: Layout  # of its shard
    rule: Rule
    replica_group: Any = None  # the ranks that hold the same plain tensor, with the same gradient

    @property
    def device(self) -> torch.device:
        return shards.local(self.param).device

    @property
    def is_gathered(self) -> bool:
        """Whether it is a DTensor, other than one that is cut only between its matrices, as experts are."""
        if not (spec := shards.shard_spec(self.param)):
            return False
        dims = max(each.function.matrix_dims(self.param.shape) for each in self.rule.matrix_passes)
        return not spec.cutting() or bool(spec.cutting(self.param.ndim - dims))

    @property
    def ranks(self) -> int:
        """Among which a batch of such parameters is dealt out."""
        if self.replica_group is not None:
            return dist.get_world_size(self.replica_group)
        return self.param.device_mesh.size() if self.is_gathered else 1  # type: ignore[attr-defined]

    @property
    def pitch(self) -> int:
        return buffers.aligned(self.layout[0].numel())


class _Batch(NamedTuple):
    like: Matrices
    rows: list[int]

    @property
    def size(self) -> int:
        """Padded, so that every rank gets as many."""
        return len(self.rows) + -len(self.rows) % self.like.ranks


def _form_batches(rows: Sequence[Matrices | None]) -> list[_Batch]:
    """The largest first. All ranks of a mesh form the same ones."""
    alike: dict[tuple[Any, ...], _Batch] = {}
    for row, each in enumerate(rows):
        if each:
            param: Any = each.param
            place = (param.device_mesh, param.placements, param.stride()) if each.is_gathered else each.layout
            alike.setdefault((each.rule, param.shape, each.device, place), _Batch(each, [])).rows.append(row)
    batches = []
    for like, members in alike.values():
        size = like.ranks * max(1, BATCH_ELEMENTS // max(1, like.param.numel()))
        batches += [_Batch(like, members[at : at + size]) for at in range(0, len(members), size)]
    return sorted(batches, key=lambda batch: -batch.size * batch.like.param.numel() // batch.like.ranks)


def _pieces(stack: torch.Tensor, matrix_dims: int) -> Iterator[torch.Tensor]:
    """Views of whole matrices. One parameter may hold more of them than a batch should."""
    if stack.numel() <= BATCH_ELEMENTS or stack.ndim == matrix_dims:
        yield stack
    elif count := BATCH_ELEMENTS // stack[0].numel():
        yield from stack.split(count)
    else:
        for part in stack:
            yield from _pieces(part, matrix_dims)


class Batches:
    """Of a plan's rows."""

    def __init__(self, rows: Sequence[Matrices | None], scratch: buffers.Scratch) -> None:
        self._batches = _form_batches(rows)
        self.rules = [batch.like.rule for batch in self._batches]
        self.numbers: list[int | None] = [None] * len(rows)  # each row's batch
        self.scratch_of: list[dict[int, torch.Tensor]] = [{} for _ in rows]  # each row's, by address column
        self._stacks: dict[tuple[int, int], torch.Tensor] = {}  # by batch and column
        self._workspaces: dict[tuple[type, torch.device], Any] = {}
        # Batches take turns in one place, unless all must have passed before a total lets any go on.
        waits = any(isinstance(x, TotalPass) for rule in self.rules for x in rule.passes[rule.first_matrix_pass :])
        offsets, ends = [], dict[torch.device, list[int]]()
        for batch in self._batches:
            offsets.append(max(ends.setdefault(batch.like.device, [0])) * waits)
            size = batch.size * batch.like.pitch * len(batch.like.rule.matrix_passes)
            ends[batch.like.device].append(offsets[-1] + size)
        memory = {device: buffers.at_least(scratch, max(each), torch.bfloat16, device) for device, each in ends.items()}
        for number, batch in enumerate(self._batches):
            (shape, strides), pitch = batch.like.layout, batch.like.pitch
            for k, each in enumerate(batch.like.rule.matrix_passes):
                place = (batch.size, *shape), (pitch, *strides), offsets[number] + k * batch.size * pitch
                stack = self._stacks[number, each.writes[0]] = memory[batch.like.device].as_strided(*place)
                for row, tensor in zip(batch.rows, stack, strict=False):
                    self.numbers[row], self.scratch_of[row][each.writes[0]] = number, tensor

    def __len__(self) -> int:
        return len(self._batches)

    def is_sharded(self, number: int) -> bool:
        return shards.is_distributed(self._batches[number].like.param)

    def claim_workspace(self) -> None:
        needs: dict[tuple[type, torch.device], tuple[int, MatrixFunction]] = {}
        for batch in self._batches:
            shape, key = batch.like.param.shape, batch.like.device
            for function in (each.function for each in batch.like.rule.matrix_passes):
                limit = max(BATCH_ELEMENTS, torch.Size(function.matrix_shape(shape)).numel())
                elements = min(limit, batch.size // batch.like.ranks * shape.numel())
                if elements >= needs.get((type(function), key), (0,))[0]:
                    needs[type(function), key] = elements, function
        self.free_workspace()  # that of a step which failed
        self._workspaces = {key: function.workspace(elements, key[1]) for key, (elements, function) in needs.items()}

    def free_workspace(self) -> None:
        self._workspaces = {}

    def apply(self, number: int, matrix_pass: MatrixPass) -> None:
        """Replaces what a batch has in that pass's scratch by the function of it."""
        like, function = self._batches[number].like, matrix_pass.function
        shape, workspace = like.param.shape, self._workspaces[type(function), like.device]

        def apply_(stack: torch.Tensor) -> torch.Tensor:
            for piece in _pieces(stack, function.matrix_dims(shape)) if stack.numel() else ():
                function.apply_(piece, function.matrix_shape(shape), workspace)
            return stack

        stack = self._stacks[number, matrix_pass.writes[0]]
        if like.is_gathered:
            stack.copy_(shards.map_wholes(apply_, stack, like.param))
        elif like.replica_group is not None:
            share, rank = len(stack) // like.ranks, dist.get_rank(like.replica_group)
            apply_(stack[: len(self._batches[number].rows)][rank * share :][:share])
            in_memory = stack.as_strided((like.ranks, share * like.pitch), (share * like.pitch, 1))
            in_memory.copy_(ranks.all_gathered(in_memory[rank], like.replica_group))
        else:
            apply_(stack)
