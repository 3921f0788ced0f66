"""What a step of Muon asks of torch: its operators and its memory."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mpt
from mpt.bench import memory
from mpt.engine import matrices
from tests.helpers import (
    BF16,
    NAN,
    assert_same_bits,
    cases,
    clones,
    host_logic,
    parameters_of,
    random_parameters,
    set_random_grads,
    snapshot,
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
    assert few.count("baddbmm.out") == 10
    assert operators_of_a_step(device, 40) == few
    assert operators_of_a_step(device, 41).count("baddbmm.out") == 20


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


# Running out of memory

PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "matmul"}


def beside_an_adamw_group(device):
    """With two shapes of matrix, and so two batches."""
    vector, *rest = random_parameters(device, BF16, [(9,), (12, 20), (33, 9), (12, 20)])
    return mpt.Muon([{"params": [vector], "use_muon": False}, {"params": rest}], lr=0.02)


class OutOfMemory(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in PRODUCTS:
            raise torch.OutOfMemoryError
        return func(*args, **(kwargs or {}))


@host_logic
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_running_out_of_memory_in_the_iteration_changes_nothing(device, earlier_steps):
    opt, undisturbed = (torch.manual_seed(0) and beside_an_adamw_group(device) for _ in range(2))
    train(opt, *range(earlier_steps))
    before = snapshot(opt)
    set_random_grads(parameters_of(opt))
    with pytest.raises(torch.OutOfMemoryError), OutOfMemory():
        opt.step()
    assert_same_bits({key: value for key, value in snapshot(opt).items() if key in before}, before)
    train(opt, earlier_steps)
    train(undisturbed, *range(earlier_steps + 1))
    assert_same_bits(snapshot(opt), snapshot(undisturbed))


class LateAllocations(Operators):
    """Lists the operators that return a new matrix once any of `watched` has changed."""

    def __init__(self, watched):
        super().__init__()
        self.watched, self.late = [(tensor, tensor.clone()) for tensor in watched], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def storages(values):
            tensors = [value for value in tree_leaves(values) if torch.is_tensor(value)]
            return {tensor.untyped_storage().data_ptr(): tensor.numel() for tensor in tensors}

        result = super().__torch_dispatch__(func, types, args, kwargs)
        given = storages((args, kwargs))
        allocates = any(size >= 9 * 9 for address, size in storages(result).items() if address not in given)
        if allocates and not all(torch.equal(*pair) for pair in self.watched):
            self.late.append(func.__name__)
        return result


@host_logic
def test_no_matrix_is_allocated_after_the_first_write(device):
    train(opt := beside_an_adamw_group(device), 0)
    set_random_grads(params := parameters_of(opt))
    watched = [tensor.detach() for p in params for tensor in (p, *opt.state[p].values())]
    with LateAllocations(watched) as seen:
        opt.step()
    assert PRODUCTS & {name.split(".")[0] for name in seen.names}
    assert seen.late == []
