"""Runs a rule once over tensors that have no optimizer state."""

from collections.abc import Callable, Sequence

import torch

from mpt.engine import tensors
from mpt.engine.batch import Batch, Entry
from mpt.engine.ledger import Ledger
from mpt.engine.settings import GroupSettings, Scalar, StepSettings
from mpt.kernels import rules
from mpt.kernels.layout import DTYPES, GRAD, WEIGHT, Variant


def divide_(targets: Sequence[torch.Tensor], name: Callable[[int], str], divisor: Scalar) -> torch.Tensor:
    """Divides in place, in one pass. Returns a 0-dim bool: whether any result is not finite."""
    for index, target in enumerate(targets):
        tensors.check(target, name(index))
    tensors.check_disjoint(targets, name)
    dense = [t if tensors.is_dense(t) else tensors.copy_as(t, tensors.layout_of(t)) for t in targets]
    entries = [Entry(t.device, Variant(rules.DIVIDE, DTYPES[t.dtype], DTYPES[t.dtype]), t.numel(), 0, 0) for t in dense]
    ledger = Ledger()
    batch = Batch(entries, 1, ledger, torch.device("cpu"))
    for column in (GRAD, WEIGHT):
        batch.point(column, [t.data_ptr() for t in dense])
    batch.configure(StepSettings(), [GroupSettings((divisor,))], False, batch.is_capturing())
    batch.decide(rules.DIVIDE.prepare)
    batch.update()
    for target, copy in zip(targets, dense, strict=True):
        if copy is not target:
            target.detach().copy_(copy)
    torch.autograd.graph.increment_version(targets)
    return ledger.wrote_nonfinite()
