"""Each state tensor has memory of its own, which comes back when it is given up."""

import mmap
import pickle
import sys
import weakref
from pathlib import Path

import pytest
import torch

import mpt
from tests.helpers import (
    assert_equal,
    assert_same_bits,
    clones,
    host_logic,
    parameter,
    random_parameters,
    snapshot,
    through_a_file,
    train,
)


def trained_pair(device):
    params = random_parameters(device, shapes=[(16,)] * 3)
    pair = mpt.Adam(params), mpt.Adam(clones(params))
    for opt in pair:
        train(opt, 1)
    return params, *pair


@host_logic
def test_growing_a_moment_is_refused_and_spares_its_neighbours(device):
    params, opt, reference = trained_pair(device)
    with pytest.raises(RuntimeError, match="not resizable"):
        opt.state[params[0]]["exp_avg"].resize_(48)
    with pytest.raises(ValueError, match="exp_avg"):  # torch has set the new shape all the same
        opt.step()
    opt.state[params[0]]["exp_avg"].resize_(16)
    assert_same_bits(snapshot(opt), snapshot(reference))


@host_logic
def test_freeing_a_storage_under_the_kernels_is_refused(device):
    _, opt, reference = trained_pair(device)
    for tensor in [tensor for state in opt.state.values() for tensor in state.values()]:
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
    train(opt, 2)
    train(reference, 2)
    assert_same_bits(snapshot(opt), snapshot(reference))


@host_logic
def test_each_state_tensor_has_a_storage_of_its_own_size(device):
    _, opt, _ = trained_pair(device)
    for own in opt.state.values():
        assert {key: value.untyped_storage().nbytes() for key, value in own.items()} == {
            "step": 4,
            "exp_avg": 64,
            "exp_avg_sq": 64,
        }


@host_logic
@pytest.mark.parametrize("stepped", [False, True])
def test_one_dict_as_the_state_of_two_parameters_is_refused(device, stepped):
    p, q = parameter([1.0], device, grad=1.0), parameter([1.0] * 64, device, grad=1.0)
    opt = mpt.Adam([p, q])
    if stepped:
        opt.step()
    opt.state[p] = opt.state[q] = opt.state[p] if stepped else {}
    before = snapshot(opt)
    with pytest.raises(ValueError, match="parameter"):
        opt.step()
    assert_same_bits(snapshot(opt), before)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("count", [8, 512])
def test_the_memory_of_deleted_state_comes_back(count):
    state_bytes = 64 << 20
    params = [parameter(torch.ones(state_bytes // 4 // count), "cpu", grad=1.0) for _ in range(count)]
    (opt := mpt.SGD(params, momentum=0.5)).step()
    before = resident_bytes()
    for kept in range(1, 7):  # a survivor of each round could pin all that was allocated with it
        for p in params[kept:]:
            del opt.state[p]
        opt.step()
    assert resident_bytes() - before < state_bytes


def test_state_may_move_to_shared_memory_under_a_state_dict():
    p = parameter([1.0] * 4, "cpu", grad=1.0)
    (opt := mpt.SGD([p], momentum=0.5)).step()
    saved = opt.state_dict()
    opt.state[p]["momentum_buffer"].share_memory_()
    opt.step()
    assert_equal(saved["state"][0]["momentum_buffer"], 1.5)


def test_state_pickles_as_plain_tensors_without_their_buffers():
    params = [parameter(torch.ones(1000), "cpu", grad=1.0) for _ in range(20)]
    (opt := mpt.SGD(params, momentum=0.5)).step()
    assert len(pickle.dumps(opt.state_dict())) < 1.5 * 20 * 4000
    assert type(through_a_file(opt.state[params[3]])["momentum_buffer"]) is torch.Tensor


def test_clearing_the_state_frees_it():
    p = parameter([0.0], "cpu", grad=1.0)
    (opt := mpt.Adam([p])).step()
    moment = weakref.ref(opt.state[p]["exp_avg"])
    opt.state.clear()
    assert moment() is None
