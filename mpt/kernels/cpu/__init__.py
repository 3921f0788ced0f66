"""The Numba back end; see `backends.Backend`."""

from mpt.kernels.cpu.axis_sums import BAND_SHAPE, add_parts, sum_bands
from mpt.kernels.cpu.decide import decide
from mpt.kernels.cpu.fused import clip_units
from mpt.kernels.cpu.measure import measure
from mpt.kernels.cpu.reduce import reduce
from mpt.kernels.cpu.scaling import update_scale
from mpt.kernels.cpu.sums import sum_segments
from mpt.kernels.cpu.threads import launch_context
from mpt.kernels.cpu.update import tune, update

__all__ = [
    "BAND_SHAPE",
    "add_parts",
    "clip_units",
    "decide",
    "launch_context",
    "measure",
    "reduce",
    "sum_bands",
    "sum_segments",
    "tune",
    "update",
    "update_scale",
]
