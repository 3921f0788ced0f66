"""Parameters may be resized and pruned, and their state edited by torch's keys."""

import pytest
import torch

import mpt
from tests.helpers import (
    assert_equal,
    assert_same_bits,
    cases,
    clones,
    each_16_bit_format,
    host_logic,
    random_parameters,
    set_grad,
    snapshot,
    train,
)


@host_logic
@each_16_bit_format
@pytest.mark.parametrize("rows", [2, 4])
@pytest.mark.parametrize("new_parameter", [False, True])
def test_a_resized_parameter_keeps_its_moments_and_starts_a_new_master(device, dtype, master, rows, new_parameter):
    def resized(tensor):
        return torch.cat([tensor.detach(), torch.ones_like(tensor)])[:rows].clone()

    (p,) = random_parameters(device, dtype, [(3, 2)])
    train(opt := mpt.Adam([p], master=master), 1, 2)
    state, p.grad = opt.state.pop(p), None
    if new_parameter:
        p = opt.param_groups[0]["params"][0] = torch.nn.Parameter(resized(p))
    else:
        p.data = resized(p)
    for key in ("exp_avg", "exp_avg_sq"):
        state[key] = resized(state[key])
    opt.state[p] = state

    reference = mpt.Adam([twin := clones([p])[0]], master=master)
    reference.state[twin].update({key: state[key].clone() for key in ("step", "exp_avg", "exp_avg_sq")})
    assert_equal(opt.master_weights(p), p.float())
    train(opt, 3)
    train(reference, 3)
    assert_same_bits(snapshot(opt), snapshot(reference))
    assert opt.state[p]["step"] == 3


@each_16_bit_format
@cases("prune", {"filled": lambda half: half.zero_(), "masked": lambda half: half.mul_(0)})
def test_a_pruned_weight_has_a_master_of_exactly_zero(device, dtype, master, prune):
    model = torch.nn.Linear(16, 4, bias=False, device=device, dtype=dtype)
    train(opt := mpt.SGD(model.parameters(), lr=0.1, master=master), 1, 2)
    prune(model.weight.data[:2])
    assert_equal(opt.master_state_dict(model)["weight"][:2], 0.0)
    set_grad(model.weight, 0.0)
    opt.step()
    assert_equal(opt.master_weights(model.weight)[:2], 0.0)
