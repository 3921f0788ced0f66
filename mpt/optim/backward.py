"""`Optimizer.in_backward`: parameters are updated in buckets, soon after their gradients are whole."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.autograd import Variable

from mpt.engine.admission import check_not_tracing
from mpt.engine.settings import GroupSettings, Settings
from mpt.kernels.launches import always_undone
from mpt.optim import frameworks
from mpt.optim.buckets import Bucket, Lane, Lanes, StreamOrder, current_stream
from mpt.optim.parameters import ParamList
from mpt.optim.state.tensors import States
from mpt.optim.stepper import Measured, Stepper
from mpt.optim.swap import Swap

_REMEDY = "use an ordinary step(), or clip with adaptive_clip=, which needs only the parameter's own gradient"
_DDP = (
    "in_backward() cannot work under DistributedDataParallel, which averages a gradient only after it is whole; "
    "use an ordinary step(), or fully_shard (FSDP2) in its place"
)
_NO_PASS = -1  # autograd's id for the current backward pass, outside any

_open_blocks: dict["InBackward", "_Block"] = {}


def refuse_scaled_loss(grad: torch.Tensor) -> None:
    """A hook for a loss that a scaler has multiplied. It runs before any parameter's."""
    if _open_blocks:
        raise RuntimeError(
            "in_backward() cannot work with a loss scaler, which must see all gradients before any is applied; "
            f"nothing was updated. Train in bfloat16 without a scaler; to bound the gradients, {_REMEDY}"
        )


@contextlib.contextmanager
def _refusing_grad_scaler() -> Iterator[None]:
    """torch's scaler tells an optimizer nothing until its `step`, by when the scaled gradients would be applied."""
    scale = torch.amp.GradScaler.scale

    def refusing(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled():
            refuse_scaled_loss(outputs)
        return scale(scaler, outputs)

    torch.amp.GradScaler.scale = refusing  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        torch.amp.GradScaler.scale = scale  # type: ignore[method-assign]


class InBackward:
    """One optimizer's blocks."""

    def __init__(self, stepper: Stepper, swap: Swap) -> None:
        self._stepper, self._swap = stepper, swap
        self._lanes: Lanes | None = None  # of the last parameters, which were found not to be under DDP
        self._stepped: ParamList | None = None  # by a block that no `step()` has followed yet
        self._is_within_step = False

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        check_not_tracing()
        for name in ("max_grad_norm", "skip_grad_norm", "grad_scale"):
            if getattr(optimizer, name, None) is not None:
                raise RuntimeError(
                    f"in_backward() cannot work with {name}, which needs the global norm first; {_REMEDY}"
                )
        if self._stepper.sums.are_used:
            raise RuntimeError(
                "in_backward() cannot work with replica_group or after accumulate(), whose sums are whole only in "
                "step(); use an ordinary step(), or let earlier micro-batches add up in .grad"
            )
        if self in _open_blocks:
            raise RuntimeError("in_backward() is already open for this optimizer; use one block around backward()")
        self._swap.before_update()

    def check_not_updating(self) -> None:
        if self in _open_blocks and _open_blocks[self].arrived:
            raise RuntimeError(
                "in_backward() has begun to update the weights, so they cannot be swapped; "
                "use ema_weights() before backward(), or after that block"
            )

    def within_step(self, closure: Callable[[], Any]) -> Any:
        try:
            self._is_within_step = True
            return closure()
        finally:
            self._is_within_step = False

    def hooks(self, optimizer: torch.optim.Optimizer) -> contextlib.AbstractContextManager[None]:
        """Runs the step hooks around a block, unless it is in the closure of a `step()` that runs them."""
        return contextlib.nullcontext() if self._is_within_step else frameworks.step_hooks(optimizer)

    def has_taken_step(self) -> bool:
        """Whether a `step()` now would only repeat the last block, as a trainer's does that knows nothing of it.

        In a shard group, other ranks may have gradients where this one has none, and would wait for it.
        """
        stepped = None if self._stepper.sums.are_used else self._stepped
        return bool(stepped and self._stepper.shard_group is None and all(grad is None for grad in stepped.grads()))

    def forget_step(self) -> None:
        self._stepped = None

    @contextlib.contextmanager
    def updating(
        self, params: ParamList, state: Callable[[], States], groups: tuple[GroupSettings, ...], skips: bool
    ) -> Iterator[None]:
        if not self._lanes or self._lanes.params is not params:
            rules = {params.specs[ref.group].of(ref.param).rule for ref in params.refs if ref.param.requires_grad}
            if any(rule.total_passes or rule.of_globals for rule in rules):
                raise RuntimeError(
                    "in_backward() cannot work with a rule that has totals or globals, such as Prodigy's, since those "
                    "need all gradients first; use an ordinary step()"
                )
            if frameworks.is_under_ddp(params.tensors):
                raise RuntimeError(_DDP)
            self._lanes = Lanes(params)
        self._lanes.start_step()
        block = _Block(self._stepper, self._swap, self._lanes, state, Settings(groups=groups), skips)
        stack = contextlib.ExitStack()

        def open_block() -> None:
            _open_blocks[self] = block
            stack.callback(_open_blocks.pop, self)
            stack.callback(block.close)
            stack.enter_context(_refusing_grad_scaler())
            block.open()

        with always_undone(open_block, stack.close):
            yield
            block.finish()
        self._stepper.record_subsets(params, block.measured)
        self._stepped = params


class _Block:
    """Takes each finished gradient from its parameter into a bucket, and updates the buckets."""

    def __init__(
        self, stepper: Stepper, swap: Swap, lanes: Lanes, state: Callable[[], States], settings: Settings, skips: bool
    ) -> None:
        self._stepper, self._swap, self._lanes, self._state, self._settings = stepper, swap, lanes, state, settings
        self._params = lanes.params
        self.arrived: set[int] = set()
        self.measured: Measured | None = {} if skips else None
        self._hooks: list[dict[Any, Any]] = []  # each parameter's, among which one is the block's
        self._streams = StreamOrder()
        self._passes: dict[Lane, int] = {}  # the backward pass whose end will empty each lane
        self._lock = threading.RLock()  # autograd has a thread for each device

    def open(self) -> None:
        for index, param in enumerate(self._params.tensors):
            if param.requires_grad:
                self._hooks.append(hooks := frameworks.post_accumulate_grad_hooks(param))
                hooks[self] = partial(self._arrive, index)

    def finish(self) -> None:
        for index, grad in enumerate(self._params.grads()):  # those that only earlier micro-batches reached
            if grad is None:
                continue
            ref = self._params.refs[index]
            if index in self.arrived:
                raise RuntimeError(f"{ref.name} was given a gradient again after its update. If DDP did: {_DDP}")
            self._arrive(index, ref.param)
        for lane in self._lanes.all:
            self._empty(lane)

    def close(self) -> None:
        """After an exception, what waits is not applied: the other ranks may not be there for the collectives."""
        for hooks in self._hooks:
            hooks.pop(self, None)
        for lane in self._lanes.all:
            lane.drain(self._give_back)

    @torch._disable_dynamo
    def _arrive(self, index: int, param: torch.Tensor) -> None:
        if (grad := param.grad) is None:
            return
        lane = self._lanes.by_index[index]
        if index in self.arrived:
            self._empty(lane)
            raise RuntimeError(
                f"the gradient of {self._params.refs[index].name} was finished twice within in_backward(), and the "
                "second part was not applied; call backward() once in the block and accumulate before it, and "
                "checkpoint activations with use_reentrant=False"
            )
        self._swap.check_not_swapped()
        with self._lock:
            self.arrived.add(index)
            lane.add(index, (grad, current_stream(grad)), self._lanes.sizes[index])
            param.grad = None  # or a second part would be added to it
            lane.drain(self._update, fully=False)
            if (current := torch._C._current_graph_task_id()) not in (_NO_PASS, self._passes.get(lane)):
                Variable._execution_engine.queue_callback(partial(self._empty, lane))
                self._passes[lane] = current

    @torch._disable_dynamo
    def _empty(self, lane: Lane) -> None:
        with self._lock:
            self._passes.pop(lane, None)  # FSDP2 may finish more gradients in a callback of its own
            lane.drain(self._update)

    def _update(self, bucket: Bucket) -> None:
        waiting = bucket.waiting
        self._streams.before_update(waiting.values())
        grads = [waiting[index][0] if index in waiting else None for index in bucket.members]
        self._stepper.step_subset(
            self._params, bucket.members, grads, self._state(), self._settings, self.measured, waiting.clear
        )

    def _give_back(self, bucket: Bucket) -> None:
        for index, (grad, _) in bucket.waiting.items():
            if (param := self._params.tensors[index]).grad is None:
                param.grad = grad
        bucket.waiting.clear()
