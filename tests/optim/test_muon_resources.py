"""What a step of Muon asks of torch: its operators and its memory."""

from torch.utils._python_dispatch import TorchDispatchMode

import mpt
from mpt.bench import memory
from mpt.optim import matrices
from tests.helpers import (
    BF16,
    NAN,
    cases,
    clones,
    host_logic,
    random_parameters,
    set_random_grads,
    train,
)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def operators_of_a_step(device, count, gradient=1.0):
    params = random_parameters(device, BF16, [(12, 20)] * count)
    opt = mpt.Muon(params)
    train(opt, 0)
    params[0].grad.fill_(gradient)
    opt.step()
    with Operators() as seen:
        opt.step()
    return seen.names


@host_logic
def test_operator_calls_grow_only_with_the_number_of_batches(device, monkeypatch):
    monkeypatch.setattr(matrices, "BATCH_ELEMENTS", 40 * 12 * 20)
    few = operators_of_a_step(device, 2)
    assert few.count("baddbmm.default") == 10
    assert operators_of_a_step(device, 40) == few
    assert operators_of_a_step(device, 41).count("baddbmm.default") == 20


@host_logic
def test_the_host_never_asks_whether_a_step_is_skipped(device):
    skipped = operators_of_a_step(device, 2, NAN)
    assert skipped == operators_of_a_step(device, 2)
    assert "_local_scalar_dense.default" not in skipped


@host_logic
@cases(("shapes", "largest"), {"many": ([(64, 64)] * 128, 64 * 64), "one batch": ([(128, 64, 64)], 128 * 64 * 64)})
def test_temporary_memory_is_bounded(device, monkeypatch, shapes, largest):
    """Up to five fp32 arrays of a batch's size. The scratch and the result are bf16, and hold whole parameters."""
    monkeypatch.setattr(matrices, "BATCH_ELEMENTS", bound := 4 * 64 * 64)
    params = random_parameters(device, BF16, shapes)
    train(mpt.Muon([{"params": clones(params), "matrices": "batch"}]), 0)  # Compilation allocates too.
    set_random_grads(params)
    opt = mpt.Muon([{"params": params, "matrices": "batch"}], ns_steps=2)
    with memory.track(device) as usage:
        opt.step()
    state, tables = sum(6 * p.numel() for p in params), 1000 * len(params)
    assert usage.peak - usage.python_peak <= state + tables + 20 * bound + 4 * max(bound, largest)
