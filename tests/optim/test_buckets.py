"""`in_backward()` on so many parameters that they share launches."""

import contextlib
import random
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mpt
from mpt.engine.plan import Plan
from mpt.kernels import launches
from mpt.optim import buckets
from mpt.optim.parameters import BoundParameters
from tests.helpers import (
    BF16,
    FP32,
    INF,
    NAN,
    assert_equal,
    assert_same_bits,
    cases,
    parameters_of,
    random_parameters,
    snapshot,
)
from tests.interrupts import Scene, check_interrupts, last_visits

COUNT = 96  # of equal parameters, so three may wait, and a fourth fills a bucket
BUCKETS = COUNT // 4


def start(device="cpu", kind=mpt.AdamW, shapes=((2, 3),) * COUNT, dtype=FP32, **options):
    torch.manual_seed(0)
    params = random_parameters(device, dtype, shapes)
    return params, kind(params, **options)


def loss_of(params, order=None, factors=None):
    """The gradients are finished in this order."""
    order = range(len(params)) if order is None else order
    return sum(params[k].square().sum() * (factors or {}).get(k, 1.0) for k in reversed(order))


def step_during(opt, *args, **kwargs):
    with opt.in_backward():
        loss_of(parameters_of(opt), *args, **kwargs).backward()


def step_after(opt, *args, **kwargs):
    loss_of(parameters_of(opt), *args, **kwargs).backward()
    opt.step()
    opt.zero_grad()


def steps_taken(opt):
    return [int(opt.state[p].get("step", 0)) for p in parameters_of(opt)]


@contextlib.contextmanager
def counted_launches():
    stages = Counter()
    with launches.observed(lambda launch: (stages.update([launch.stage]), launch.run())):
        yield stages


@pytest.fixture
def few_buckets(monkeypatch):
    """Eight parameters make two buckets, which is quick on the emulator too."""
    monkeypatch.setattr(buckets, "WAITING_SHARE", 3 / 8)
    return ((2, 3),) * 8


def test_a_bucket_takes_one_set_of_launches(device):
    (_, opt), (_, ordinary) = start(device), start(device)
    for _ in range(2):
        with counted_launches() as stages:
            step_during(opt)
        step_after(ordinary)
        assert stages == dict.fromkeys(("measure", "sum_segments", "decide", "update"), BUCKETS)
    assert_same_bits(snapshot(opt), snapshot(ordinary))
    assert_equal(opt.grad_norms, ordinary.grad_norms)


@cases("kind", {"AdamW": mpt.AdamW, "Lamb": mpt.Lamb})
@cases("factor", {"inf": INF, "nan": NAN, "norm-beyond-fp32": 1e38})
def test_a_nonfinite_gradient_skips_only_its_own_parameter(device, few_buckets, kind, factor):
    (params, opt), (twins, ordinary) = (start(device, kind, few_buckets) for _ in range(2))
    step_during(opt)
    step_after(ordinary)
    for each in (params, twins):
        each[1].data.fill_(1.0)
    step_during(opt, factors={1: factor})
    step_after(ordinary, [k for k in range(8) if k != 1])
    assert_same_bits(snapshot(opt), snapshot(ordinary))
    assert (bool(opt.step_skipped), opt.skipped_steps, opt.nonfinite_parameters()) == (True, 1, [1])
    assert opt.grad_norms.isfinite().tolist() == [k != 1 for k in range(8)]
    assert not opt.grad_norm.isfinite()

    step_during(opt, [0, 2, 3])  # The fault is not remembered for a parameter without a gradient.
    assert (bool(opt.step_skipped), opt.skipped_steps) == (False, 1)


def test_finite_norms_whose_total_overflows_skip_nothing(device, few_buckets):
    params, opt = start(device, mpt.Lion, few_buckets)
    with opt.in_backward():
        torch.autograd.backward(params, [torch.full_like(p, 1.2e38) for p in params])
    assert (bool(opt.step_skipped), steps_taken(opt)) == (False, [1] * 8)


def test_without_the_finite_check_nothing_is_skipped(device, few_buckets):
    params, opt = start(device, shapes=few_buckets)
    step_during(opt, factors={1: NAN})
    opt.skip_nonfinite = False
    step_during(opt, factors={2: NAN})
    assert [bool(p.isnan().any()) for p in params] == [k == 2 for k in range(8)]
    assert (steps_taken(opt)[:3], bool(opt.step_skipped), opt.grad_norm) == ([2, 1, 2], False, None)


def test_a_skipped_matrix_leaves_the_rest_of_its_batch_alone(few_buckets):
    (_, opt), (_, ordinary) = (start("cpu", mpt.Muon, few_buckets, BF16) for _ in range(2))
    for culprit in (5, 0):
        step_during(opt, factors={culprit: NAN})
        step_after(ordinary, [k for k in range(8) if k != culprit])
    assert_same_bits(snapshot(opt), snapshot(ordinary))


def test_a_bucket_may_hold_several_groups_and_dtypes():
    def mixed():
        torch.manual_seed(0)
        params = [random_parameters("cpu", (FP32, BF16)[k % 2], [(2, 3)])[0] for k in range(COUNT)]
        options = [{"lr": 0.1}, {"use_muon": False, "adaptive_clip": 0.01}, {"use_muon": False, "clip_value": 0.1}]
        return params, mpt.Muon([{"params": params[k::3], **each} for k, each in enumerate(options)])

    (params, opt), (twins, ordinary) = mixed(), mixed()
    for _ in range(2):
        with opt.in_backward():
            loss_of(params).backward()
        loss_of(twins).backward()
        ordinary.step()
        ordinary.zero_grad()
    assert_same_bits(snapshot(opt), snapshot(ordinary))
    assert_equal(opt.grad_norms, ordinary.grad_norms)


def test_a_bucket_may_come_to_span_devices(monkeypatch, few_buckets):
    """`cpu` and `cpu:0` are different keys, so the engine treats them as two devices."""

    def on_two(entries, *rest):
        plan = Plan([entries[0], entries[1]._replace(device=torch.device("cpu", 0)), *entries[2:]], *rest)
        plan.entries = entries
        return plan

    monkeypatch.setattr("mpt.optim.parameters.Plan", on_two)
    _, opt = start(shapes=few_buckets)
    step_during(opt, factors={1: NAN, 4: INF})
    assert steps_taken(opt) == [k not in (1, 4) for k in range(8)]
    assert opt.nonfinite_parameters() == [1, 4]


# What waits


def most_bytes_alive(opt, order):
    """Of gradients, as each next one is finished."""
    params, grads, found = parameters_of(opt), [], []

    def note(param):
        found.append(sum(grad().nbytes for grad in grads if grad() is not None))
        grads.append(weakref.ref(param.grad))

    with contextlib.ExitStack() as stack:
        for k in order:
            stack.enter_context(params[k].register_post_accumulate_grad_hook(note))
        step_during(opt, order)
    assert not any(grad() is not None for grad in grads)
    return max(found)


def test_at_most_a_32nd_of_the_gradients_bytes_wait():
    rng = random.Random(0)
    params, opt = start(shapes=[(rng.choice([0, 1, 5, 20, 40]),) for _ in range(200)] + [(500,)], dtype=BF16)
    for p in params[::2]:
        p.grad_dtype = FP32
    for step in range(6):
        for k, p in enumerate(params):
            p.requires_grad_(step < 3 or k % 3 == 0)
        order = [k for k in rng.sample(range(len(params)), len(params)) if params[k].requires_grad]
        limit = sum(params[k].numel() * params[k].grad_dtype.itemsize for k in order) / 32
        assert limit / 2 < most_bytes_alive(opt, order) <= limit


def test_nothing_waits_for_large_gradients_alone():
    params, opt = start(shapes=[(1,), (1,), (1000,)])
    seen = []
    params[2].register_post_accumulate_grad_hook(lambda _: seen.append(steps_taken(opt)))
    step_during(opt)
    assert seen == [[1, 1, 0]]


def test_another_order_and_unused_parameters_need_no_new_binding():
    (_, opt), (_, ordinary), rng = start(), start(), random.Random(0)
    step_during(opt)
    step_after(ordinary)
    for count in (COUNT, 50, 1, 90, COUNT):
        order = rng.sample(range(COUNT), count)
        with mock.patch.object(BoundParameters, "bind", side_effect=AssertionError):
            step_during(opt, order)
        step_after(ordinary, order)
        assert_same_bits(snapshot(opt), snapshot(ordinary))
        assert_equal(opt.grad_norms, ordinary.grad_norms)
    with counted_launches() as stages:
        step_during(opt, range(1, COUNT))  # One gap does not shift the later buckets.
    assert stages["update"] == BUCKETS


def test_parameters_that_come_late_get_buckets_too():
    (params, opt), (twins, ordinary) = start(), start()
    for frozen in (range(0, COUNT, 2), range(10), ()):
        for k in range(COUNT):
            params[k].requires_grad = twins[k].requires_grad = k not in frozen
        step_during(opt)
        step_after(ordinary)
        assert_same_bits(snapshot(opt), snapshot(ordinary))
    assert sorted(index for subset in opt._stepper._bound for index in subset) == list(range(COUNT))


def test_gradients_from_before_the_block_are_applied_in_buckets():
    (params, opt), (twins, ordinary) = start(), start()
    loss_of(params).backward()
    loss_of(twins).backward()
    with counted_launches() as stages:
        step_during(opt, range(8))
    step_after(ordinary, range(8))
    assert stages["update"] == BUCKETS
    assert_same_bits(snapshot(opt), snapshot(ordinary))


# The end of a backward pass, and errors


@pytest.mark.parametrize("reentrant", [False, True])
def test_nothing_waits_once_backward_has_returned(reentrant):
    params, opt = start()
    inner = checkpoint(lambda x: x * loss_of(params, [1, 2]), params[3].sum(), use_reentrant=reentrant)
    with opt.in_backward():
        (inner + params[0].sum()).backward()
        assert steps_taken(opt)[:5] == [1, 1, 1, 1, 0]
        assert all(p.grad is None for p in params)


def test_a_gradient_that_is_finished_again_while_it_waits_is_applied_without_its_second_part():
    (params, opt), (twins, ordinary) = start(), start()
    loss = checkpoint(lambda x: x + params[0].sum(), params[1].sum(), use_reentrant=True) + loss_of(params, [0])
    seen = []
    params[0].register_hook(lambda _: seen.append(steps_taken(opt)[0]))
    with pytest.raises(RuntimeError, match="parameter 0 was finished twice"), opt.in_backward():
        loss.backward()
    step_after(ordinary, [0])
    assert seen == [0, 0]
    assert_equal(params[0], twins[0])
    assert_equal(params[0].grad, torch.ones(2, 3))


def fail_at(param):
    return param.register_hook(lambda _: 1 / 0)


def test_after_an_exception_a_parameter_is_updated_or_has_its_gradient():
    (params, opt), (_, ordinary) = start(), start()
    with fail_at(params[6]), pytest.raises(ZeroDivisionError):
        step_during(opt)
    assert steps_taken(opt)[:7] == [1, 1, 1, 1, 0, 0, 0]
    assert [k for k, p in enumerate(params) if p.grad is not None] == [4, 5]
    step_during(opt, range(6, COUNT))
    step_after(ordinary)
    assert_same_bits(snapshot(opt), snapshot(ordinary))


def test_an_exception_that_is_caught_within_the_block_loses_nothing():
    params, opt = start()
    with opt.in_backward():
        with fail_at(params[2]), pytest.raises(ZeroDivisionError):
            loss_of(params).backward()
        with pytest.raises(RuntimeError, match="in_backward"), opt._swapped(dict):
            pass
        loss_of(params, [2]).backward()
        assert steps_taken(opt)[:4] == [1, 1, 1, 0]


def test_a_gradient_that_is_refused_leaves_its_bucket_unchanged():
    params, opt = start()
    rows = torch.nn.functional.embedding(torch.tensor([0]), params[1], sparse=True)
    with pytest.raises(TypeError, match="parameter 1 is sparse"), opt.in_backward():
        (rows.sum() + loss_of(params, [0])).backward()
    assert not opt.state
    assert [p.grad is not None for p in params[:3]] == [True, True, False]


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_an_interrupt_leaves_each_parameter_old_or_new(few_buckets, earlier_steps):
    def build():
        params, opt = start(shapes=few_buckets)
        for _ in range(earlier_steps):
            step_during(opt)

        def call():
            opt.zero_grad()
            step_during(opt, [0, 4, 5, 1, 2, 6, 7])

        def observe():
            return list(zip((p.tolist() for p in params), steps_taken(opt), strict=True))

        return Scene(call, observe, by_parameter=True)

    def in_the_buckets(visits):
        return [
            (line, visit)
            for line, visit in last_visits(visits)
            if line[0].endswith(("backward.py", "buckets.py", "stepper.py"))
        ]

    check_interrupts(build, in_the_buckets)


def test_an_update_waits_for_its_gradients_streams_and_for_the_last_update(monkeypatch):
    first, second, third, current = streams = [mock.Mock(device="gpu") for _ in range(4)]
    grads = [mock.Mock(is_cuda=True) for _ in streams]
    order = buckets.StreamOrder()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: third)
    order.before_update([(grads[2], third)])
    third.wait_stream.assert_not_called()

    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: current)
    order.before_update([(grads[0], first), (grads[1], second), (grads[3], current)])
    assert {call.args[0] for call in current.wait_stream.mock_calls} == {first, second, third}
    for k in (0, 1, 3):
        grads[k].record_stream.assert_called_once_with(current)

    order.before_update([(torch.ones(1), first), (torch.ones(1), first)])  # offloaded to the host
    first.synchronize.assert_called_once_with()
