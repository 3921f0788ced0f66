"""Puts other weights into the model for a while, as `ema_weights()` and `eval()` do, and keeps training from them.

Only the weights are swapped. What their masters keep beside them is valid again once they are back.
"""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

import torch

from mpt.engine.distributed import shards
from mpt.kernels.launches import always_undone, run_atomically, run_uninterrupted
from mpt.optim import frameworks
from mpt.optim.state.tensors import States

Weights = Mapping[torch.Tensor, torch.Tensor]  # by parameter, this rank's shards


def or_else(value: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Like `weight`, which stands in wherever the value has not started."""
    value = value.to(weight)
    return torch.where(value.isnan(), weight, value)


def write_weights(weights: Weights) -> None:
    if weights:
        with _writing(weights):
            run_atomically([partial(shards.local(param).detach().copy_, value) for param, value in weights.items()])


def _version(param: torch.Tensor) -> int:
    return 0 if param.is_inference() else param._version


@contextlib.contextmanager
def _writing(params: Collection[torch.Tensor]) -> Iterator[None]:
    """So that no copy of the old weights stays in use, and none is made of half the new ones."""
    for module in frameworks.fsdp_modules(params):  # after a forward pass alone, they may hold gathered weights
        module.reshard()
    shards.wait_for_uploads(params)
    yield
    torch.clear_autocast_cache()
    # After `set_post_optim_event`, FSDP2's next all-gather would not wait for these copies.
    for device in {param.device for param in params if shards.is_distributed(param) and param.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


class Swap:
    def __init__(self) -> None:
        self.training_weights: Weights | None = None  # while others are in the model
        self.is_evaluating = False  # they are there until `train()`, and not only for a block
        self._versions: dict[torch.Tensor, int] = {}  # of the parameters, as `eval()` left them
        # From a checkpoint that was saved meanwhile, until the next update: those, and the others.
        self._loaded: tuple[Weights, Weights] | None = None

    def _swap_back(self) -> None:
        if self.training_weights is not None:
            write_weights(self.training_weights)
            self.training_weights = None

    def _swap_in(self, others: Weights) -> None:
        """Where one of the `others` is NaN, because it has not started, the weight stays."""
        self.training_weights = kept = {param: shards.local(param).detach().clone() for param in others}
        with _writing(others):
            for param, other in others.items():
                shards.local(param).detach().copy_(or_else(other, kept[param]))

    def swapped(self, others: Weights) -> contextlib.AbstractContextManager[None]:
        self.require_training_weights()
        return always_undone(partial(self._swap_in, others), self._swap_back)

    def begin_evaluating(self, others: Weights, then: Sequence[Callable[[], object]]) -> None:
        """If the swap fails half way, `end_evaluating` still undoes it."""

        def begin() -> None:
            self._loaded = None
            self.hold({})
            run_atomically(then)
            self._swap_in(others)
            self._versions = {param: _version(param) for param in others}

        run_uninterrupted(begin)

    def end_evaluating(self, then: Sequence[Callable[[], object]]) -> None:
        run_uninterrupted(self._swap_back, partial(self.hold, None), *then)

    def was_written(self, param: torch.Tensor) -> bool:
        """Whether torch has counted a write to it since `eval()`."""
        return param in self._versions and self._versions[param] != _version(param)

    def hold(self, training_weights: Weights | None) -> None:
        """Takes the model to be evaluating, with these kept aside; or, with None, to be training."""
        self._versions = {}
        self.training_weights, self.is_evaluating = training_weights, training_weights is not None

    def check_not_swapped(self) -> None:
        if self.is_evaluating:
            raise RuntimeError("the model holds the weights to evaluate; call the optimizer's train() first")
        if self.training_weights is not None:
            raise RuntimeError("the model holds the averages in place of its weights; do this outside ema_weights()")

    def resume(self, training_weights: Weights, swapped: Weights, now: bool) -> None:
        """From a checkpoint or a copy that was made during a swap, so that its model holds the `swapped` weights."""
        self._loaded = training_weights, swapped
        if now:
            write_weights(training_weights)

    def forget_loaded(self, unless_in: States) -> None:
        """After another checkpoint. One that hands the same state back is only a round trip."""
        live = (id(shards.local(value)) for entry in unless_in.values() for value in entry.values())
        if self._loaded and not set(live).issuperset(map(id, self._loaded[1].values())):
            self._loaded = None

    def require_training_weights(self, of: torch.Tensor | None = None) -> None:
        """Before anything takes the model's weights, or just that one, for those that are trained."""
        self.check_not_swapped()
        self.undo_loaded_swap(of)

    def before_update(self) -> None:
        if self.training_weights is not None or self._loaded:
            self.require_training_weights()
            self._loaded = None

    def undo_loaded_swap(self, if_it_reached: torch.Tensor | None = None) -> None:
        """If the model's part of such a checkpoint was loaded last."""
        if not self._loaded or self.training_weights is not None:
            return
        training, swapped = self._loaded

        def is_overwritten(param: torch.Tensor) -> bool:
            weight = shards.local(param).detach()
            trained = training[param].to(weight.device)
            other = or_else(swapped[param], trained).to(weight.dtype)
            return torch.equal(weight, other) and not torch.equal(weight, trained.to(weight.dtype))

        if if_it_reached is not None and not (if_it_reached in swapped and is_overwritten(if_it_reached)):
            return
        if overwritten := {param: training[param] for param in filter(is_overwritten, swapped)}:
            write_weights(overwritten)
            warnings.warn(
                "this optimizer was saved or copied within ema_weights(), and its model held the averages in place of "
                "the training weights. Those are back now, but any gradient so far was taken at the averages; load the "
                "model first, or save outside that block",
                stacklevel=2,
            )
