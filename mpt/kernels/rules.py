"""The rules behind the gradient functions and `MasterOptimizer`. They move so few bytes that on a CPU every
multiplication shows, so each rule turns off the parts of a step that it does not need."""

from typing import Any

import torch

from mpt.kernels.compiler.codegen import compile_rule
from mpt.kernels.compiler.tracing import LIVE, trace
from mpt.kernels.slots import Slot
from mpt.kernels.tables import Row


def _keep_gradient(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
    state.grad = g
    return w


_COPY = compile_rule("copy", trace(lambda w, g, *_: g))._replace(reads=(Row.GRAD,))
_DIVIDE = compile_rule("divide", trace(lambda w, g, _, hp, step: g / hp.by, hypers={"by": LIVE}, exact_division=True))
_ZERO = compile_rule("zero", trace(lambda w, g, *_: torch.where(g > 0, 0.0, 0.0)))

COPY = _COPY._replace(scales=False, write_only=True)
SHRINK = _COPY._replace(name="shrink", scales=False, skip_unchanged=True)
SCALED_COPY = _COPY._replace(name="scaled_copy", write_only=True)
RESCALE = _COPY._replace(name="rescale")
DIVIDE = _DIVIDE._replace(reads=(Row.GRAD,), scales=False, flags_nonfinite=True)
ZERO = _ZERO._replace(reads=(), scales=False, write_only=True)
ADD = compile_rule("add", trace(lambda w, g, *_: w + g))._replace(scales=False)
# Leaves the unscaled, clipped gradient in fp32 for another optimizer.
WIDEN = compile_rule("widen", trace(_keep_gradient, [Slot("grad")]))._replace(keeps_weight=True, write_only=True)
