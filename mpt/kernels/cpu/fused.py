"""Unit-wise clipping in one pass on the CPU: each unit is scaled while it is still in the cache from being measured.

A step cannot do this, since it must know the global norm before it writes.
"""

import functools

from mpt.kernels.cpu import threads, units, vectors
from mpt.kernels.cpu.update import update_range
from mpt.kernels.layout import GRAD, Gauge, Span, Table, Variant
from mpt.kernels.tile import constants


@functools.cache
def _kernel(gauge: Gauge, variant: Variant) -> threads.Kernel:
    body = vectors.traced(update_range, **constants(variant), READS=(GRAD,), BYPASSES=False)
    return units.kernel(gauge, variant, body)


def clip_units(table: Table, gauge: Gauge, variant: Variant, span: Span) -> None:
    """`measure` and `update` together. No unit may be a long one, and the coefficients must be set."""
    t = table
    tensors = (t.rows, t.owners, t.settings, t.partials, t.pieces, t.factors, t.coefs, t.status)
    threads.run(_kernel(gauge, variant), span, *(tensor.data_ptr() for tensor in tensors))
