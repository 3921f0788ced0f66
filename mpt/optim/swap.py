"""Puts other weights into the model for a while, as `ema_weights()` does, and sees that training never takes them.

Only the weights are swapped. What their masters keep beside them is valid again once they are back.
"""

import contextlib
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from mpt.engine.distributed import shards
from mpt.kernels.launches import always_undone, run_atomically
from mpt.optim import frameworks

Weights = Mapping[torch.Tensor, torch.Tensor]  # by parameter, this rank's shards


class Swap:
    def __init__(self) -> None:
        self.training_weights: Weights | None = None  # while others are in the model
        # From a checkpoint that was saved meanwhile, until the next update: those, and the others.
        self._loaded: tuple[Weights, Weights] | None = None

    def _write(self, weights: Weights, **attributes: Any) -> None:
        """Together with the attributes, and so that no copy of the old weights stays in use."""
        for module in frameworks.fsdp_modules(weights):  # after a forward pass alone, they may hold gathered weights
            module.reshard()
        shards.wait_for_uploads(weights)
        copies = [partial(shards.local(param).detach().copy_, value) for param, value in weights.items()]
        run_atomically([*copies, torch.clear_autocast_cache, partial(vars(self).update, attributes)])
        # After `set_post_optim_event`, FSDP2's next all-gather would not wait for these copies.
        for device in {param.device for param in weights if shards.is_distributed(param) and param.is_cuda}:
            torch.cuda.current_stream(device).synchronize()

    def _swap_back(self) -> None:
        if self.training_weights is not None:
            self._write(self.training_weights, training_weights=None)

    def swapped(self, weights: Weights) -> contextlib.AbstractContextManager[None]:
        self.check_not_swapped()
        self.undo_loaded_swap()
        kept = {param: shards.local(param).detach().clone() for param in weights}
        return always_undone(partial(self._write, weights, training_weights=kept), self._swap_back)

    def check_not_swapped(self) -> None:
        if self.training_weights is not None:
            raise RuntimeError("the model holds the averages in place of its weights; do this outside ema_weights()")

    def resume(self, training_weights: Weights, swapped: Weights) -> None:
        """From a checkpoint. If it was saved during a swap, the model's part holds the `swapped` weights."""
        self._write(training_weights, _loaded=(training_weights, swapped) if training_weights else None)

    def before_update(self) -> None:
        if self.training_weights is not None or self._loaded:
            self.check_not_swapped()
            self.undo_loaded_swap()
            self._loaded = None

    def undo_loaded_swap(self) -> None:
        """If the model's part of such a checkpoint was loaded last."""
        if not self._loaded or self.training_weights is not None:
            return
        training, swapped = self._loaded

        def holds(param: torch.Tensor, value: torch.Tensor) -> bool:
            weight = shards.local(param).detach()
            return torch.equal(weight, value.to(training[param].dtype).to(weight))

        if overwritten := {p: training[p] for p in swapped if holds(p, swapped[p]) and not holds(p, training[p])}:
            self._write(overwritten, _loaded=None)
            warnings.warn(
                "this checkpoint was saved within ema_weights(), and loading the model after the optimizer has put the "
                "averages in place of the training weights. Those are back now, but any gradient so far was taken at "
                "the averages; load the model first, or save outside that block",
                stacklevel=2,
            )
