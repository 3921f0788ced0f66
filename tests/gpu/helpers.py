"""A training loop to run twice, and the means to hold up, watch and capture a GPU's work."""

import contextlib
import warnings

import torch
from torch.optim import lr_scheduler

import mpt
from tests.helpers import (
    BF16,
    FP16,
    FP32,
    assert_equal,
    assert_same_bits,
    cases,
    snapshot,
)

SIZES = (3, 1500, 20_000)
# Enough to pass several looks at the skip count, and too few to fill the driver's queue, which would block.
STEPS = 24
BUSY_CYCLES = 10**9  # half a second or more; the host queues STEPS steps in a small part of that


def draws(device, dtype, count, seed):
    """`count` lists of tensors, each like the parameters and at addresses of its own."""
    generator = torch.Generator().manual_seed(seed)
    return [[torch.randn(size, generator=generator).to(device, dtype) for size in SIZES] for _ in range(count)]


class Loop:
    """A training loop. Two that are made alike give the same bits."""

    def __init__(self, device, dtype=BF16, *, scaler=None, schedule=None, tensor_lr=False, muon=False, **options):
        self.params = [torch.nn.Parameter(values) for values in draws(device, dtype, 1, seed=0)[0]]
        self.batches = draws(device, dtype, STEPS + 1, seed=1)
        lr = torch.tensor(0.01, device=device) if tensor_lr else 0.01
        if muon:  # on matrices of one row
            self.params = [torch.nn.Parameter(p.detach()[None]) for p in self.params]
            self.batches = [[grad[None] for grad in grads] for grads in self.batches]
        self.opt = (mpt.Muon if muon else mpt.AdamW)(self.params, lr=lr, **{"max_grad_norm": 1.0, **options})
        self.scaler = scaler and scaler(device.type, init_scale=4.0, growth_interval=3)
        self.schedule = schedule and schedule(self.opt)
        self.one = torch.ones((), device=device)

    def step(self):
        if self.scaler:
            self.scaler.step(self.opt)
            self.scaler.update()
        else:
            self.opt.step()
        if self.schedule:
            self.schedule.step()

    def feed(self, grads):
        """A step on these very tensors as gradients."""
        if self.scaler:
            self.scaler.scale(self.one)
        for p, grad in zip(self.params, grads, strict=True):
            p.grad = grad
        self.step()

    def feed_the_rest(self):
        for grads in self.batches[1:]:
            self.feed(grads)

    def learn(self, batch):
        """A step on new gradients from autograd. They are `batch` times the scale, exactly."""
        self.opt.zero_grad()
        loss = sum((p.float() * x.float()).sum() for p, x in zip(self.params, batch, strict=True))
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        self.step()

    def assert_same_as(self, other):
        assert_same_bits(snapshot(self.opt), snapshot(other.opt))
        assert self.opt.skipped_steps == other.opt.skipped_steps
        if other.opt.grad_norm is not None:
            assert_equal(self.opt.grad_norm, other.opt.grad_norm)
        if self.scaler:
            assert self.scaler.state_dict() == other.scaler.state_dict()


def one_cycle(opt):
    """Changes the learning rate and a beta on every step."""
    return lr_scheduler.OneCycleLR(opt, max_lr=0.1, total_steps=4 * STEPS)


each_loop = cases(
    "options",
    {
        "plain": {},
        "one pass": {"dtype": FP32, "max_grad_norm": None, "skip_nonfinite": False},
        "8 bits and an average": {"state_dtype": torch.int8, "ema_decay": 0.5},
        "muon": {"muon": True},
        "scaler": {"dtype": FP16, "scaler": mpt.LossScaler},
        "scheduler": {"schedule": one_cycle},
        "scheduled tensor lr": {"tensor_lr": True, "schedule": lambda opt: lr_scheduler.ExponentialLR(opt, 0.9)},
    },
)


@contextlib.contextmanager
def waits_are_errors():
    """Covers torch's own waits, such as `.item()` and copies from pageable memory."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_busy():
    """Holds up the current stream. Returns an event that completes when it moves again."""
    torch.cuda._sleep(BUSY_CYCLES)
    return torch.cuda.current_stream().record_event()


@contextlib.contextmanager
def on_a_side_stream():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield
    torch.cuda.current_stream().wait_stream(side)


def capture(work):
    """Returns the function that replays `work`."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay
