"""The mixed-precision optimizer step for PyTorch, at the speed of memory."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from mpt import legacy as _legacy
from mpt.casting import cast_model
from mpt.context.config import MixedPrecisionConfig
from mpt.context.context import MixedPrecisionContext
from mpt.context.flat import FlatBuffer
from mpt.engine.newton_schulz import orthogonalize
from mpt.gradients import (
    accumulate_,
    are_gradients_exploding,
    are_gradients_vanishing,
    clip_adaptive,
    clip_adaptive_,
    clip_by_global_norm,
    clip_by_global_norm_,
    clip_by_norm,
    clip_by_norm_,
    clip_by_value,
    clip_by_value_,
    clip_grad_norm_,
    clip_grad_value_,
    global_norm,
    norms,
    unscale_,
    zero_,
)
from mpt.huggingface import TrainerMixin
from mpt.kernels.compiler.tracers import total
from mpt.optim.optimizer import Optimizer
from mpt.optim.rules.adafactor import Adafactor
from mpt.optim.rules.adam import Adam, AdamW
from mpt.optim.rules.lamb import Lamb
from mpt.optim.rules.lion import Lion
from mpt.optim.rules.muon import Muon
from mpt.optim.rules.prodigy import Prodigy
from mpt.optim.rules.rmsprop import RMSprop
from mpt.optim.rules.schedule_free import AdamWScheduleFree
from mpt.optim.rules.sgd import SGD
from mpt.optim.wrapping import MasterOptimizer
from mpt.policy import PrecisionConfig, PrecisionPolicy, select_dtype
from mpt.scaler import LossScaler

if _TYPE_CHECKING:
    from mpt.bench.callables import benchmark
else:

    def __getattr__(name: str) -> object:
        """`benchmark` is built on the rest of the package and training never needs it, so it loads on first use."""
        if name != "benchmark":
            raise AttributeError(f"module 'mpt' has no attribute {name!r}")
        from mpt.bench.callables import benchmark

        return benchmark


_legacy.register(vars())

__version__ = "0.3.0"

__all__ = [
    "SGD",
    "Adafactor",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "FlatBuffer",
    "Lamb",
    "Lion",
    "LossScaler",
    "MasterOptimizer",
    "MixedPrecisionConfig",
    "MixedPrecisionContext",
    "Muon",
    "Optimizer",
    "PrecisionConfig",
    "PrecisionPolicy",
    "Prodigy",
    "RMSprop",
    "TrainerMixin",
    "accumulate_",
    "are_gradients_exploding",
    "are_gradients_vanishing",
    "benchmark",
    "cast_model",
    "clip_adaptive",
    "clip_adaptive_",
    "clip_by_global_norm",
    "clip_by_global_norm_",
    "clip_by_norm",
    "clip_by_norm_",
    "clip_by_value",
    "clip_by_value_",
    "clip_grad_norm_",
    "clip_grad_value_",
    "global_norm",
    "norms",
    "orthogonalize",
    "select_dtype",
    "total",
    "unscale_",
    "zero_",
]
