"""`accumulate()`: micro-batches' gradients add up in fp32."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import mpt
from mpt.kernels import launches
from tests.helpers import BF16, FP16, FP32, INF, assert_equal, cases, parameter, set_grad
from tests.interrupts import interrupt, last_visits, visits_of


class Probe(nn.Module):
    """Its input is the gradients that it is to have. From zero, a step of SGD with lr 1 leaves minus their sum."""

    def __init__(self, dtype=BF16, device="cpu"):
        super().__init__()
        for name, shape in {"matrix": (9, 12), "row": (1, 7), "rare": (5,), "unused": (3,)}.items():
            self.register_parameter(name, parameter(torch.zeros(shape), device, dtype))

    def forward(self, grads):
        return sum((getattr(self, name).float() * grad).sum() for name, grad in grads.items())


def micro_batch(number, dtype=BF16, rare=False, device="cpu"):
    generator = torch.Generator().manual_seed(number)
    shapes = {"matrix": (9, 12), "row": (1, 7)} | ({"rare": (5,)} if rare else {})
    return {
        name: (1 + torch.randn(shape, generator=generator)).to(device, dtype).float() for name, shape in shapes.items()
    }


def assert_sums(opt, model, batches, divisor=1, whole=torch.Tensor.cpu):
    for name, p in model.named_parameters():
        expected = sum((grads[name].cpu().double() for grads in batches if name in grads), torch.zeros(p.shape))
        assert (whole(opt.master_weights(p)) + expected / divisor).norm() <= 1e-6 * expected.norm(), name
    assert model.unused not in opt.state or opt.state[model.unused].get("step", 0) == 0


OPTIMIZERS = {
    "fused": lambda params: mpt.SGD(params, lr=1),
    "wrapped": lambda params: mpt.MasterOptimizer(torch.optim.SGD, params, lr=1),
}


@cases("make", OPTIMIZERS)
def test_256_micro_batches_add_up_as_in_float64(make):
    model = Probe()
    opt, batches = make(model.parameters()), [micro_batch(k, rare=k % 50 == 7) for k in range(256)]
    for grads in batches[:-1]:
        model(grads).backward()
        opt.accumulate()
        assert all(p.grad is None for p in model.parameters())
    model(batches[-1]).backward()
    opt.step()
    assert_sums(opt, model, batches)
    opt.step()  # which finds nothing left
    assert_sums(opt, model, batches)


def test_a_step_on_the_sums_is_one_on_such_gradients(device):
    ours, theirs = (parameter(torch.ones(3, 2, 2, 2).to(memory_format=torch.channels_last), device, BF16) for _ in "ab")
    opt, twin = (mpt.AdamW([p], max_grad_norm=1.0) for p in (ours, theirs))
    for _ in range(2):
        grads = torch.randn(3, *ours.shape).bfloat16().float()
        for grad in grads:
            set_grad(ours, grad)
            opt.accumulate()
        set_grad(theirs, grads[0] + grads[1] + grads[2], FP32)
        opt.step(), twin.step()
    assert_equal(opt.master_weights(ours), twin.master_weights(theirs))


def test_it_is_one_launch():
    model, seen = Probe(), []
    opt = mpt.SGD(model.parameters())
    for number in range(2):
        model(micro_batch(number)).backward()
        with launches.observed(seen.append):
            opt.accumulate()
    assert len(seen) == 2


@cases("make", OPTIMIZERS)
@pytest.mark.parametrize("unscale_first", [False, True])
def test_with_a_loss_scaler_and_a_skipped_step(unscale_first, make):
    model, scaler = Probe(FP16), mpt.LossScaler(init_scale=64.0)
    opt, batches = make(model.parameters()), [micro_batch(k, FP16) for k in range(4)]
    for overflow in (INF, 1):
        for number, grads in enumerate(batches):
            scaler.scale(model(grads) * (overflow if number == 1 else 1)).backward()
            if number < 3:
                opt.accumulate()
        if unscale_first:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
    assert (opt.skipped_steps, scaler.get_scale()) == (1, 32)
    assert_sums(opt, model, batches)


def accumulated(**options):
    model = Probe()
    opt = mpt.SGD([model.matrix, model.row], lr=1, **options)
    model(micro_batch(0)).backward()
    opt.accumulate()
    return model, opt


def test_zero_grad_drops_the_sums_and_a_copy_has_none():
    _, opt = accumulated()
    (twin := copy.deepcopy(opt)).step()
    opt.zero_grad()
    opt.step()
    assert (len(opt.state), len(twin.state)) == (0, 0)


def test_the_sums_outlast_a_distributed_checkpoints_priming_step():
    model, opt = accumulated()
    get_optimizer_state_dict(model, opt)
    opt.step()
    assert_equal(opt.master_weights(model.matrix), -micro_batch(0)["matrix"])


def test_the_sums_outlast_a_new_group():
    model, opt = accumulated()
    opt.add_param_group({"params": [model.rare, model.unused]})
    model(batch := micro_batch(1, rare=True)).backward()
    opt.step()
    assert_sums(opt, model, [micro_batch(0), batch])


def test_a_step_follows_accumulation_after_a_block_in_backward():
    model = Probe()
    opt = mpt.SGD(model.parameters(), lr=1)
    with opt.in_backward():
        model(micro_batch(0)).backward()
    model(micro_batch(1)).backward()
    opt.accumulate()
    opt.step()
    assert_sums(opt, model, [micro_batch(0), micro_batch(1)])


def test_after_an_interrupt_at_any_line_each_gradient_counts_once():
    def start():
        model, opt = accumulated()
        model(micro_batch(1)).backward()
        return model, opt

    start()[1].accumulate()  # so that the next call is like all later ones
    for line, visit in last_visits(visits_of(start()[1].accumulate)):
        model, opt = start()
        interrupt(opt.accumulate, line, visit)
        opt.step()
        assert_equal(opt.master_weights(model.matrix), -micro_batch(0)["matrix"] - micro_batch(1)["matrix"])


def torchs_scaler(model, opt):
    (scaler := torch.amp.GradScaler("cpu")).scale(torch.ones(()))
    scaler.step(opt)


def after_unscaling(model, opt):
    mpt.LossScaler(init_scale=1.0).unscale_(opt)
    model(micro_batch(1)).backward()
    opt.step()


def in_a_graph(call):
    with mock.patch("mpt.engine.transfer.is_capturing", return_value=True):
        call()


@cases(
    ("misuse", "remedy"),
    {
        "GradScaler": (torchs_scaler, "use mpt.LossScaler"),
        "in_backward": (lambda model, opt: opt.in_backward().__enter__(), "ordinary step"),
        "captured": (lambda model, opt: in_a_graph(opt.accumulate), "add up in .grad"),
        "captured-step": (lambda model, opt: in_a_graph(opt.step), "add up in .grad"),
        "late": (after_unscaling, "before unscale_"),
    },
)
def test_what_would_miss_the_sums_is_refused_and_they_stay(misuse, remedy):
    model, opt = accumulated()
    with pytest.raises(RuntimeError, match=remedy):
        misuse(model, opt)
    model.zero_grad()
    opt.step()
    assert_equal(opt.master_weights(model.matrix), -micro_batch(0)["matrix"])
