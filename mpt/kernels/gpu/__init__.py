"""The Triton back end; see `backends.Backend`."""

from collections.abc import Callable, Iterable

from mpt.kernels.gpu import tuning
from mpt.kernels.gpu.axis_sums import BAND_SHAPE, add_parts, sum_bands
from mpt.kernels.gpu.decide import decide
from mpt.kernels.gpu.jit import launch_context
from mpt.kernels.gpu.measure import measure, measure_pass
from mpt.kernels.gpu.passes import Pass, Walk
from mpt.kernels.gpu.reduce import reduce, reduce_pass
from mpt.kernels.gpu.scaling import update_scale
from mpt.kernels.gpu.sums import sum_segments
from mpt.kernels.gpu.update import update, update_pass
from mpt.kernels.specs import NormSpec, PassSpec, ReduceSpec, UpdateSpec
from mpt.kernels.tables import Span, Tables

__all__ = [
    "BAND_SHAPE",
    "add_parts",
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


def tune(tables: Tables, passes: Iterable[tuple[PassSpec, Span]], capturing: bool) -> None:
    makers: dict[type, Callable[..., Pass]] = {NormSpec: measure_pass, ReduceSpec: reduce_pass, UpdateSpec: update_pass}
    tuning.choose_settings([Walk(makers[type(spec)](spec), tables, span) for spec, span in passes], capturing)
