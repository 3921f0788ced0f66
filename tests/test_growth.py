"""The host's work and its temporaries grow no faster than they must. Both are counted, not timed."""

import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mpt
from tests.helpers import BF16, assert_equal, cases, each_16_bit_format, parameter
from tests.tracing import lines_of


@cases(
    "cut",
    {
        "chunks": lambda matrix: matrix.chunk(3, 1),
        "uneven": lambda matrix: matrix.split([1000, 5000, 144], 1),
        "heads": lambda matrix: matrix.view(2048, 16, 3, 128).unbind(2),
        "interleaved": lambda matrix: (matrix[:, ::2], matrix[:, 1::2]),
    },
)
def test_blocks_of_one_matrix_are_told_apart_without_a_search(cut, monkeypatch):
    # NumPy's exact test of overlap tries candidates one by one, and raises beyond this many.
    monkeypatch.setattr(np, "shares_memory", partial(np.shares_memory, max_work=1000))
    matrix = torch.ones(2048, 6144)
    blocks = cut(matrix)
    with Allocations() as allocations:
        mpt.clip_by_value_(blocks, 0.5)
    # A dense copy of a block is needed. A list of its offsets, in int64, would be twice the size.
    assert allocations.largest_temporary() <= max(block.nbytes for block in blocks)
    assert matrix.min() == matrix.max() == 0.5


def for_each(method):
    return lambda opt, model: [method(opt, p) for p in model]


@pytest.mark.parametrize("stepped", [False, True])
@cases(
    "work",
    {
        "master_weights": for_each(lambda opt, p: opt.master_weights(p)),
        "set_master_weights": for_each(lambda opt, p: opt.set_master_weights(p, torch.ones(2))),
        "master_state_dict": lambda opt, model: opt.load_master_state_dict(model, opt.master_state_dict(model)),
        "checkpoint": lambda opt, _: opt.load_state_dict(opt.state_dict()),
        "step": lambda opt, _: opt.step(),
    },
)
@cases("groups", {"one-group": list, "a-group-each": lambda model: [{"params": [p]} for p in model]})
@pytest.mark.thorough
def test_work_is_linear_in_the_number_of_parameters(work, stepped, groups):
    def lines(count):
        model = torch.nn.ParameterList(parameter([1.0, 2.0], "cpu", BF16, grad=1.0) for _ in range(count))
        opt = mpt.AdamW(groups(model))
        if stepped:
            opt.step()
        return len(lines_of(partial(work, opt, model)))

    lines(2)  # compiles the kernels
    assert lines(160) <= 4.2 * lines(40)


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def storages(values):
            return [value.untyped_storage() for value in tree_leaves(values) if torch.is_tensor(value)]

        result = func(*args, **(kwargs or {}))
        given = {storage.data_ptr() for storage in storages((args, kwargs))}
        self.made += [(weakref.ref(new), new.nbytes()) for new in storages(result) if new.data_ptr() not in given]
        return result

    def largest_temporary(self):
        return max((size for storage, size in self.made if storage() is None), default=0)


@each_16_bit_format
def test_cast_model_makes_no_temporary_that_grows_with_the_tensor(dtype, master):
    def largest_temporary(size):
        model = torch.nn.ParameterList([torch.full((size,), 1.001)])
        opt = mpt.SGD(model.parameters(), master=master)
        with Allocations() as allocations:
            mpt.cast_model(model, dtype, optimizer=opt)
        assert allocations.made
        assert_equal(opt.master_weights(model[0])[-9:], 1.001)
        return allocations.largest_temporary()

    assert largest_temporary(1 << 23) <= largest_temporary(1 << 22)
