"""The mixed-precision optimizer step for PyTorch, at the speed of memory."""

from mpt.casting import cast_model
from mpt.optim.adam import Adam, AdamW
from mpt.optim.sgd import SGD
from mpt.scaler import LossScaler

__version__ = "0.1.0"

__all__ = ["SGD", "Adam", "AdamW", "LossScaler", "cast_model"]
