"""The Numba back end; see `backends.Backend`."""

from mpt.kernels.cpu.decide import decide
from mpt.kernels.cpu.fused import clip_units
from mpt.kernels.cpu.measure import measure
from mpt.kernels.cpu.reduce import reduce
from mpt.kernels.cpu.scaling import update_scale
from mpt.kernels.cpu.sums import sum_segments
from mpt.kernels.cpu.threads import launch_context
from mpt.kernels.cpu.update import tune, update

__all__ = [
    "clip_units",
    "decide",
    "launch_context",
    "measure",
    "reduce",
    "sum_segments",
    "tune",
    "update",
    "update_scale",
]
