"""Unit-wise clipping in one pass on the CPU: each unit is scaled while it is still in the cache from being measured.

A step cannot do this, since it must know the global norm before it writes.
"""

import functools

from mpt.kernels.cpu import threads, units
from mpt.kernels.cpu.lanes import traced
from mpt.kernels.cpu.update import CACHE_LINE, update_range
from mpt.kernels.launches import Launch
from mpt.kernels.specs import NormSpec, UpdateSpec
from mpt.kernels.tables import Row, Span, Tables
from mpt.kernels.tile import constants


@functools.cache
def _kernel(norm_spec: NormSpec, update_spec: UpdateSpec) -> threads.Kernel:
    body = traced(update_range, **constants(update_spec), READS=(Row.GRAD,), BYPASSES=False, LANES=CACHE_LINE)
    return units.kernel(norm_spec, update_spec, body)


def clip_units(tables: Tables, norm_spec: NormSpec, update_spec: UpdateSpec, span: Span) -> Launch:
    """`measure` and `update` together. No unit may be a long one, and the coefficients must be set."""
    return threads.parallel("clip_units", _kernel(norm_spec, update_spec), tables, span)
