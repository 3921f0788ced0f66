"""`in_backward()` gives the bits of an ordinary step, or refuses."""

import contextlib
import sys
import warnings

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

import mpt
from tests.helpers import BF16, FP32, assert_equal, assert_same_bits, snapshot


def start(kind=mpt.AdamW, device="cpu", dtype=FP32, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Tanh(), torch.nn.Linear(6, 6)).to(device, dtype)
    return model, kind(model.named_parameters(), **options)


def plain(model):
    return model(torch.ones_like(model[0].weight).tril()).square().sum()


def tied(model):
    return model(model(torch.eye(6))).square().sum()


def checkpointed(reentrant):
    return lambda model: checkpoint(model, torch.eye(6, requires_grad=True), use_reentrant=reentrant).square().sum()


def compare(loss, earlier=None, **options):
    (model, opt), (twin, ordinary) = start(**options), start(**options)
    for step in range(4):
        for each in (model, twin) if earlier else ():
            earlier(each).backward()
        loss(twin).backward()
        ordinary.step()
        ordinary.zero_grad()
        if step == 2:  # the two kinds of step and checkpoints may be mixed
            loss(model).backward()
            opt.step()
            opt.zero_grad()
            opt.load_state_dict(opt.state_dict())
        else:
            with opt.in_backward():
                loss(model).backward()
        assert all(p.grad is None for p in model.parameters())
        assert_same_bits(snapshot(opt), snapshot(ordinary))
        torch.testing.assert_close(opt.grad_norm, ordinary.grad_norm)


def test_the_leanest_mode_has_the_bits_of_an_ordinary_step(device):
    compare(plain, device=device, dtype=BF16, master="none", state_dtype=torch.int8)


@pytest.mark.parametrize("options", [{"dtype": BF16, "adaptive_clip": 0.01}, {"kind": mpt.Lamb}])
def test_clips_and_reductions_have_them_too(options):
    compare(plain, **options)


@pytest.mark.parametrize("loss", [tied, checkpointed(False), checkpointed(True)])
def test_tied_weights_and_activation_checkpointing(loss):
    compare(loss)


def test_earlier_micro_batches_count_even_where_the_last_does_not_reach():
    compare(lambda model: model[0].weight.sum(), earlier=plain)


def test_a_gradient_that_finishes_twice_is_not_applied_twice():
    model, opt = start()
    with opt.in_backward():
        plain(model).backward()
        with pytest.raises(RuntimeError, match="twice"):
            plain(model).backward()
        opt.zero_grad()
    assert [int(own["step"]) for own in opt.state.values()] == [1] * 4


def test_a_nonfinite_gradient_skips_its_own_parameter():
    model, opt = start()
    before = [p.clone() for p in model.parameters()]
    with opt.in_backward():
        (plain(model) + model[2].bias.sum() * torch.inf).backward()
    assert list(map(torch.equal, model.parameters(), before)) == [False, False, False, True]
    assert (bool(opt.step_skipped), opt.skipped_steps, opt.nonfinite_parameters()) == (True, 1, ["2.bias"])
    with opt.in_backward():
        plain(model).backward()
    assert (bool(opt.step_skipped), opt.skipped_steps) == (False, 1)


def test_a_scheduler_works_without_a_warning():
    model, opt = start()
    scheduler = torch.optim.lr_scheduler.StepLR(opt, 1, gamma=0.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            before = model[0].weight.clone()
            with opt.in_backward():
                plain(model).backward()
            scheduler.step()
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize("cause", ["max_grad_norm", "LossScaler", "GradScaler"])
def test_what_needs_all_gradients_is_refused_before_anything_is_written(cause):
    model, opt = start(max_grad_norm=1.0 if cause == "max_grad_norm" else None)
    scaler = mpt.LossScaler() if cause == "LossScaler" else torch.amp.GradScaler("cpu", enabled=cause == "GradScaler")
    before = [p.clone() for p in model.parameters()]
    with pytest.raises(RuntimeError, match="adaptive_clip"), opt.in_backward():
        scaler.scale(plain(model)).backward()
    assert all(map(torch.equal, model.parameters(), before))
    assert not opt.state


def test_an_exception_leaves_no_hooks():
    model, opt = start()
    scale = torch.amp.GradScaler.scale
    with pytest.raises(KeyError), opt.in_backward():
        raise KeyError
    plain(model).backward()
    assert not opt.state
    assert all(p.grad is not None for p in model.parameters())
    assert torch.amp.GradScaler.scale is scale


def test_the_work_is_linear_in_the_number_of_tensors():
    def lines_run(count):
        params = [torch.nn.Parameter(torch.ones(2)) for _ in range(count)]
        opt, events = mpt.AdamW(params), []

        def note(frame, event, arg):
            events.append(event)
            return note

        previous = sys.gettrace()
        for tracer in (previous, note):  # the first step binds
            loss = torch.stack(params).sum()
            sys.settrace(tracer)
            try:
                with opt.in_backward():
                    loss.backward()
            finally:
                sys.settrace(previous)
        return len(events)

    assert 20 * 100 < lines_run(160) <= 8 * lines_run(20)


# To those around it, a block is a step


@pytest.mark.parametrize("overflows", [False, True])
def test_a_step_that_follows_and_finds_no_gradients_keeps_the_blocks_results(overflows):
    model, opt = start()
    with opt.in_backward():
        (plain(model) + model[2].bias.sum() * (torch.inf if overflows else 1.0)).backward()
    before, norm = snapshot(opt), opt.grad_norm.clone()
    assert norm > 0
    opt.step()  # as a trainer does
    assert_same_bits(snapshot(opt), before)
    assert_equal(opt.grad_norm, norm)
    assert (bool(opt.step_skipped), opt.skipped_steps) == (overflows, overflows)


@pytest.mark.parametrize("scope", ["optimizer", "global"])
def test_step_hooks_run_once_around_a_block(scope):
    (model, opt), seen = start(), []

    def hook(name):
        return lambda optimizer, args, kwargs: seen.append(
            (name, int(optimizer.state.get(model[0].bias, {}).get("step", 0)))
        )

    with contextlib.ExitStack() as stack:
        is_global = scope == "global"
        stack.enter_context(
            (register_optimizer_step_pre_hook if is_global else opt.register_step_pre_hook)(hook("pre"))
        )
        stack.enter_context(
            (register_optimizer_step_post_hook if is_global else opt.register_step_post_hook)(hook("post"))
        )
        with opt.in_backward():
            plain(model).backward()
        assert seen == [("pre", 0), ("post", 1)]
        opt.step()
        assert len(seen) == 2
        with opt.in_backward():
            plain(model).backward()
        plain(model).backward()
        opt.step()  # which has gradients, and so is a step of its own
    assert seen[2:] == [("pre", 1), ("post", 2), ("pre", 2), ("post", 3)]


def test_a_block_in_the_closure_of_a_step_is_one_step_to_the_hooks():
    (model, opt), ran = start(), []
    opt.register_step_post_hook(lambda *_: ran.append(opt.grad_norm.item()))

    def closure():
        with opt.in_backward():
            plain(model).backward()

    opt.step(closure)
    assert len(ran) == 1
    assert ran[0] > 0
