"""State behaves as torch's does: users may supply its tensors, and edit them."""

import pytest
import torch

import mpt
from tests.helpers import (
    BF16,
    FP32,
    assert_equal,
    assert_same_bits,
    assert_ulps,
    cases,
    clones,
    host_logic,
    parameter,
    random_parameters,
    snapshot,
    train,
)


def test_a_buffer_that_is_put_in_before_each_step_is_updated_in_place(device):
    p, buffer = parameter([0.0], device, grad=1.0), torch.zeros(1, device=device)
    opt = mpt.SGD([p], lr=1.0, momentum=0.5)
    for _ in range(3):
        opt.state[p]["momentum_buffer"] = buffer
        opt.step()
    assert (p.item(), buffer.item()) == (-4.25, 1.75)


@host_logic
def test_two_sets_of_state_may_take_turns(device):
    p = parameter([0.0], device, grad=1.0)
    opt = mpt.Adam([p], betas=(0.5, 0.5))
    keys = {"step": (), "exp_avg": (1,), "exp_avg_sq": (1,)}
    sets = [{key: torch.zeros(shape, device=device) for key, shape in keys.items()} for _ in range(2)]
    for turn in (0, 1, 0):
        opt.state[p] = sets[turn]
        opt.step()
    assert [(own["step"].item(), own["exp_avg"].item()) for own in sets] == [(2, 0.75), (1, 0.5)]


@pytest.mark.parametrize("offset", [1, 3])
@cases("dtype", {"fp32": FP32, "bf16": BF16})
def test_misaligned_slices_of_a_flat_buffer_are_updated_in_place(device, offset, dtype):
    size = 1031
    params = random_parameters(device, dtype, [(size,)])
    opt, reference = mpt.Adam(params), mpt.Adam(clones(params))
    flat = torch.full((offset + 2 * size + 5,), 7.0, device=device)
    moments = flat[offset:-5].zero_().view(2, size)
    opt.state[params[0]].update(step=torch.zeros((), device=device), exp_avg=moments[0], exp_avg_sq=moments[1])
    train(opt, 1, 2)
    train(reference, 1, 2)
    assert_same_bits(snapshot(opt), expected := snapshot(reference))
    assert_equal(moments, torch.stack([expected["exp_avg of parameter 0"], expected["exp_avg_sq of parameter 0"]]))
    assert_equal(torch.cat([flat[:offset], flat[-5:]]), 7.0)


@host_logic
@cases(
    "unfit",
    {
        "fp64": lambda ones: ones.double(),
        "expanded": lambda ones: ones[0, 0].expand(2, 2),
        "with-gaps": lambda ones: ones.repeat(1, 2)[:, ::2],
        "negated-view": lambda ones: torch._neg_view(-ones),
    },
)
def test_a_buffer_that_does_not_fit_gives_its_values(device, unfit):
    p = parameter(torch.zeros(2, 2), device, grad=1.0)
    opt = mpt.SGD([p], lr=1.0, momentum=0.5)
    opt.state[p]["momentum_buffer"] = unfit(torch.ones(2, 2, device=device))
    opt.step()
    opt.step()
    assert_equal(p, -3.25)


@host_logic
@pytest.mark.parametrize("stepped", [False, True])
@cases(
    "share",
    {
        "two-keys": lambda a, b, p: a.update(exp_avg=a["exp_avg_sq"]),
        "two-parameters": lambda a, b, p: a.update(exp_avg=b["exp_avg"]),
        "one-count": lambda a, b, p: a.update(step=b["step"]),
        "overlapping-slices": lambda a, b, p: a.update(exp_avg=(flat := p.new_ones(6))[:4], exp_avg_sq=flat[2:]),
        "the-weight": lambda a, b, p: a.update(exp_avg=p.detach()),
        "the-gradient": lambda a, b, p: a.update(exp_avg=p.grad),
    },
)
def test_state_that_overlaps_something_is_copied_away(device, share, stepped):
    def run(separate):
        p, q = (parameter([1.0, 2.0, 3.0, 4.0], device, grad=grad) for grad in (1.0, -2.0))
        opt = mpt.Adam([p, q], lr=0.1)
        for each in (p, q):
            opt.state[each].update(step=p.new_ones(()), exp_avg=p.new_ones(4), exp_avg_sq=p.new_ones(4))
        if stepped:
            opt.step()
        share(opt.state[p], opt.state[q], p)
        if separate:
            opt.state[p].update({key: value.clone() for key, value in opt.state[p].items()})
        opt.step()
        opt.step()
        assert_equal(p.grad, 1.0)
        return snapshot(opt)

    assert_same_bits(run(separate=False), run(separate=True))


@host_logic
def test_a_buffer_that_was_taken_out_is_left_alone(device):
    p = parameter([0.0], device, grad=1.0)
    (opt := mpt.SGD([p], lr=1.0, momentum=0.5)).step()
    taken = opt.state[p]["momentum_buffer"]
    opt.state[p]["momentum_buffer"] = taken * 4
    opt.step()
    assert (p.item(), taken.item()) == (-4.0, 1.0)


@host_logic
def test_a_users_buffer_is_followed_to_new_memory(device):
    p, buffer = parameter([0.0], device, grad=1.0), torch.zeros(1, device=device)
    opt = mpt.SGD([p], lr=1.0, momentum=0.5)
    opt.state[p]["momentum_buffer"] = buffer
    opt.step()
    old, buffer.data = buffer.data, torch.full((1,), 4.0, device=device)
    opt.step()
    assert (p.item(), buffer.item(), old.item()) == (-4.0, 3.0, 1.0)


@host_logic
def test_loading_copies_the_checkpoint(device):
    params = random_parameters(device)
    train(source := torch.optim.Adam(params), 1)
    (opt := mpt.Adam(clones(params))).load_state_dict(source.state_dict())
    before = snapshot(source)
    train(opt, 2)
    assert_same_bits(snapshot(source), before)


def test_a_momentum_buffer_set_by_hand_is_not_a_new_one():
    p = parameter([0.0], "cpu", grad=1.0)
    opt = mpt.SGD([p], lr=1.0, momentum=0.9, dampening=0.5)
    opt.state[p]["momentum_buffer"] = torch.ones(1)
    opt.step()
    assert_ulps(p, -1.4, 1)
