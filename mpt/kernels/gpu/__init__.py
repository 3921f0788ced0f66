"""The Triton back end; see `backends.Backend`."""

from mpt.kernels.gpu.decide import decide
from mpt.kernels.gpu.measure import measure
from mpt.kernels.gpu.scaling import update_scale
from mpt.kernels.gpu.update import update, warm_up

__all__ = ["decide", "measure", "update", "update_scale", "warm_up"]
