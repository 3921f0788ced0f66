"""`Optimizer.in_backward`: each parameter takes a step of its own as soon as its gradient is whole."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from mpt.engine.admission import check_not_tracing
from mpt.engine.distributed import shards
from mpt.engine.settings import GroupSettings, Settings, StepSettings
from mpt.engine.status import StepStatus
from mpt.kernels.launches import ASSIGNMENT, Launch, always_undone
from mpt.kernels.tables import OnNonfinite
from mpt.optim import frameworks
from mpt.optim.parameters import ParamList
from mpt.optim.state.tensors import States
from mpt.optim.stepper import Stepper
from mpt.optim.swap import Swap

_REMEDY = "use an ordinary step(), or clip with adaptive_clip=, which needs only the parameter's own gradient"
_DDP = (
    "in_backward() cannot work under DistributedDataParallel, which averages a gradient only after it is whole; "
    "use an ordinary step(), or fully_shard (FSDP2) in its place"
)

_open_blocks: list["InBackward"] = []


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
        self._without_ddp: ParamList | None = None  # the last that was found to be
        self._stepped: ParamList | None = None  # by a block that no `step()` has followed yet
        self._is_within_step = False
        self._done: dict[int, StepStatus] = {}  # in the open block, by the parameter's index
        self._streams: dict[torch.device, torch.cuda.Stream] = {}  # of each device's last update there

    def check(self, optimizer: torch.optim.Optimizer) -> None:
        check_not_tracing()
        for name in ("max_grad_norm", "skip_grad_norm", "grad_scale"):
            if getattr(optimizer, name, None) is not None:
                raise RuntimeError(
                    f"in_backward() cannot work with {name}, which needs the global norm first; {_REMEDY}"
                )
        if self in _open_blocks:
            raise RuntimeError("in_backward() is already open for this optimizer; use one block around backward()")
        self._swap.before_update()

    def check_not_updating(self) -> None:
        if self in _open_blocks and self._done:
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
        stepped = self._stepped
        return bool(stepped and self._stepper.shard_group is None and all(grad is None for grad in stepped.grads()))

    def forget_step(self) -> None:
        self._stepped = None

    @contextlib.contextmanager
    def updating(
        self, params: ParamList, state: Callable[[], States], groups: tuple[GroupSettings, ...], skips: bool
    ) -> Iterator[None]:
        if params is not self._without_ddp and frameworks.is_under_ddp(params.tensors):
            raise RuntimeError(_DDP)
        self._without_ddp, self._done, self._streams = params, {}, {}
        settings = Settings(StepSettings(on_nonfinite=OnNonfinite.SKIP if skips else OnNonfinite.IGNORE), groups)
        update = partial(self._update, params, state, settings)
        stack = contextlib.ExitStack()

        def open_block() -> None:
            _open_blocks.append(self)
            stack.callback(_open_blocks.remove, self)
            stack.enter_context(_refusing_grad_scaler())
            for index, param in enumerate(params.tensors):
                if param.requires_grad:
                    stack.enter_context(param.register_post_accumulate_grad_hook(partial(update, index)))

        with always_undone(open_block, stack.close):
            yield
            for index, ref in enumerate(params.refs):  # those that only earlier micro-batches reached
                if index in self._done and ref.param.grad is not None:
                    raise RuntimeError(f"{ref.name} was given a gradient again after its update. If DDP did: {_DDP}")
                update(index, ref.param)
        self._stepper.record_subsets(params, self._done, skips)
        self._stepped = params

    @torch._disable_dynamo
    def _update(
        self, params: ParamList, state: Callable[[], States], settings: Settings, index: int, param: torch.Tensor
    ) -> None:
        if param.grad is None:
            return
        if index in self._done:
            raise RuntimeError(
                f"the gradient of {params.refs[index].name} was finished twice within in_backward(), and the second "
                "part was not applied; call backward() once in the block and accumulate before it, and checkpoint "
                "activations with use_reentrant=False"
            )
        self._swap.check_not_swapped()
        self._order_streams(param.grad, shares_scratch=bool(params.specs[params.refs[index].group].rule.matrix_passes))
        measures = settings.step.on_nonfinite == OnNonfinite.SKIP
        call = self._stepper.prepare(params, (index,), [param.grad], state(), settings, measures)
        free, note = partial(setattr, param, "grad", None), partial(self._done.__setitem__, index, call.plan.status)
        call.run(Launch(ASSIGNMENT, (free, note), native=True))

    def _order_streams(self, grad: torch.Tensor, shares_scratch: bool) -> None:
        """A hook runs in whatever stream finished its gradient, such as FSDP2's for collectives."""
        shard = shards.local(grad)
        if shard.is_cuda:
            stream = torch.cuda.current_stream(shard.device)
            shard.record_stream(stream)  # it is freed at once, and may have been allocated in another
            if shares_scratch:
                last, self._streams[shard.device] = self._streams.get(shard.device, stream), stream
                if last != stream:
                    stream.wait_stream(last)
        elif shards.is_distributed(grad) and grad.device_mesh.device_type == "cuda":  # type: ignore[attr-defined]
            torch.cuda.current_stream().synchronize()  # older FSDP2 calls hooks before its copy to the host has ended
