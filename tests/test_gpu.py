"""What only a real GPU can show: waits, streams, races, CUDA graphs, tuning and several devices."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch.optim import lr_scheduler

import mpt
from tests.helpers import (
    BF16,
    FP16,
    FP32,
    INF,
    NAN,
    Twins,
    assert_equal,
    assert_same_bits,
    assert_ulps,
    cases,
    parameter,
    parameters_of,
    set_grad,
    snapshot,
)
from tests.processes import python

pytestmark = pytest.mark.backends("cuda")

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

    def __init__(self, device, dtype=BF16, *, scaler=None, schedule=None, tensor_lr=False, **options):
        self.params = [torch.nn.Parameter(values) for values in draws(device, dtype, 1, seed=0)[0]]
        self.batches = draws(device, dtype, STEPS + 1, seed=1)
        lr = torch.tensor(0.01, device=device) if tensor_lr else 0.01
        self.opt = mpt.AdamW(self.params, lr=lr, **{"max_grad_norm": 1.0, **options})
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


# Waiting


def test_a_wait_would_be_noticed(device):
    one = torch.ones((), device=device)
    with waits_are_errors(), pytest.raises(RuntimeError, match="synchronizing"):
        one.item()


@each_loop
def test_steps_on_moving_gradients_do_not_wait(device, options):
    loop = Loop(device, **options)
    loop.feed(loop.batches[0])
    with waits_are_errors():
        loop.feed_the_rest()
    assert_equal(loop.opt.state[loop.params[0]]["step"], STEPS + 1)


def test_torchs_scaler_does_not_wait_for_an_fp16_step(device):
    loop = Loop(device, FP16, scaler=torch.amp.GradScaler)
    loop.feed(loop.batches[0])
    with waits_are_errors():
        loop.feed_the_rest()
    assert_equal(loop.opt.state[loop.params[0]]["step"], STEPS + 1)


def test_unscaling_giving_a_norm_and_reading_results_do_not_wait(device):
    loop = Loop(device, scaler=mpt.LossScaler)
    loop.feed(loop.batches[0])
    with waits_are_errors():
        loop.scaler.unscale_(loop.opt)
        loop.step()
        loop.opt.step(grad_norm=loop.opt.grad_norm)
        skipped, master = loop.opt.step_skipped, loop.opt.master_weights(loop.params[0])
    assert not skipped
    assert master.isfinite().all()


def add_a_group(loop):
    loop.opt.add_param_group({"params": [parameter([1.0], loop.one.device, BF16, grad=1.0)]})


def move_a_weight(loop):
    loop.params[1].data = loop.params[1].data.clone()


def drop_a_gradient(loop):
    loop.batches[1][0] = None


def restride_a_gradient(loop):
    loop.batches[1][1] = loop.batches[1][1].repeat(2)[::2]


@cases(
    "change",
    {
        "new group": add_a_group,
        "new storage": move_a_weight,
        "state cleared": lambda loop: loop.opt.state.clear(),
        "checkpoint": lambda loop: loop.opt.load_state_dict(copy.deepcopy(loop.opt.state_dict())),
        "missing gradient": drop_a_gradient,
        "strided gradient": restride_a_gradient,
    },
)
def test_rebinding_does_not_wait(device, change):
    loop = Loop(device)
    loop.feed(loop.batches[0])
    change(loop)
    with waits_are_errors():
        loop.feed_the_rest()
    assert loop.opt.skipped_steps == 0


def test_the_skip_warning_comes_late_once_and_without_a_wait(device):
    healthy, culprit = parameter([1.0], device, grad=1.0), parameter([1.0], device, grad=NAN)
    opt = mpt.SGD([("embed", healthy), ("fc.weight", culprit)])
    opt.step()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        keep_busy()
        for steps in (40, *[1] * STEPS):
            with waits_are_errors():
                for _ in range(steps):
                    opt.step()
            torch.cuda.synchronize()
    (warning,) = (str(warning.message) for warning in caught if warning.category is RuntimeWarning)
    assert "fc.weight" in warning
    assert "embed" not in warning
    assert opt.skipped_steps == 41 + STEPS


# Streams and races


@each_loop
def test_a_host_far_ahead_of_the_gpu_neither_races_nor_waits(device, options):
    """All uploads are queued before the first one runs. This also sees waits outside torch, in the driver."""
    patient = Loop(device, **options)
    for grads in patient.batches:
        patient.feed(grads)
        torch.cuda.synchronize()

    for _ in range(2):  # The first time, torch's allocators may have to grow, for which the driver may wait.
        hasty = Loop(device, **options)
        hasty.feed(hasty.batches[0])
        free = keep_busy()
        hasty.feed_the_rest()
        waited = free.query()
        hasty.assert_same_as(patient)
    assert not waited


@cases("options", {"plain": {}, "scaler": {"dtype": FP16, "scaler": mpt.LossScaler}})
def test_a_step_runs_in_the_current_stream(device, options):
    """In any other stream it would run before its gradients are written."""
    expected, loop = Loop(device, **options), Loop(device, **options)
    for grads in expected.batches[:3]:
        expected.feed(grads)

    late = [[torch.full_like(p, NAN) for p in loop.params] for _ in range(2)]
    with on_a_side_stream():
        loop.feed(loop.batches[0])
        keep_busy()
        for grads, values in zip(late, loop.batches[1:], strict=False):
            for grad, value in zip(grads, values, strict=True):
                grad.copy_(value)
            loop.feed(grads)
    loop.assert_same_as(expected)


# CUDA graphs


def test_a_tensor_lr_stays_live_in_a_graph(device):
    p, lr = parameter([1.0], device, grad=1.0), torch.zeros((), device=device)
    opt = mpt.SGD([p], lr=lr)
    opt.step()
    replay = capture(opt.step)
    for value in (0.1, 0.01):
        lr.fill_(value)
        replay()
    assert_ulps(p, 0.89, 2)


@pytest.mark.parametrize("eager_steps", [(), (2, 5, 6)], ids=["replays only", "eager steps between"])
@cases("options", {"plain": {}, "scaler": {"dtype": FP16, "scaler": mpt.LossScaler}})
def test_a_replayed_iteration_equals_an_eager_one(device, options, eager_steps):
    """The gradients are allocated inside the capture. One batch overflows."""
    expected, loop = Loop(device, **options), Loop(device, **options)
    batches = loop.batches[:10]
    batches[3][1][7:8].fill_(INF)
    for batch in batches:
        expected.learn(batch)

    with on_a_side_stream():  # as torch asks of the backward pass before a capture
        loop.learn(batches[0])
    inputs = [torch.zeros_like(x) for x in batches[0]]
    replay = capture(lambda: loop.learn(inputs))
    for index, batch in enumerate(batches[1:], 1):
        if index in eager_steps:
            loop.learn(batch)
        else:
            for target, x in zip(inputs, batch, strict=True):
                target.copy_(x)
            replay()
    loop.assert_same_as(expected)
    assert loop.opt.skipped_steps == 1


def test_graphs_and_eager_steps_each_keep_their_own_gradients_and_numbers(device):
    p = parameter([0.0], device, grad=0.0)
    opt = mpt.SGD([p], lr=1.0)
    opt.step()
    grads, replays = [torch.full_like(p, value) for value in (1.0, 4.0, 16.0)], []
    for grad, lr in zip(grads, (1.0, 2.0), strict=False):
        p.grad, opt.param_groups[0]["lr"] = grad, lr
        replays.append(capture(opt.step))
    p.grad, opt.param_groups[0]["lr"] = grads[2], 4.0
    for _ in range(2):
        for step in (replays[0], opt.step, replays[1], opt.step):
            step()
    assert_equal(p, -2 * (1 + 64 + 8 + 64))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("steps_before", [0, 1], ids=["first step", "new storage"])
def test_binding_during_a_capture_is_an_error_that_changes_nothing(device, steps_before):
    p = parameter([4.0], device, grad=1.0)
    opt = mpt.SGD([p], lr=1.0)
    for _ in range(steps_before):
        opt.step()
    p.data = p.data.clone()
    with pytest.raises(RuntimeError, match="eager step"):
        capture(opt.step)
    opt.step()
    assert_equal(p, 3 - steps_before)


# Tuning

FIRST_STEP = """
import torch, triton.testing, mpt

timings, do_bench = [], triton.testing.do_bench
triton.testing.do_bench = lambda *args, **kwargs: timings.append(None) or do_bench(*args, **kwargs)

def first_step(size):
    p = torch.nn.Parameter(torch.ones(size, dtype=torch.bfloat16, device="cuda"))
    p.grad = torch.full_like(p, 2.0)
    opt = mpt.AdamW([p], lr=0.125, weight_decay=0.0)
    opt.step()
    assert opt.state[p]["step"].item() == 1
    assert abs(opt.grad_norm.item() / (2 * size**0.5) - 1) < 1e-6
    return {"weight": p.detach(), "gradient": p.grad, **opt.state[p]}

tuned = first_step(2**26)
assert timings, "nothing was tuned"
assert (tuned["weight"] == 0.875).all() and (tuned["gradient"] == 2).all()
for key, value in first_step(1).items():
    assert (tuned[key] == value).all(), key
"""


def test_the_first_step_of_a_process_tunes_and_is_exactly_one_update(tmp_path):
    python(FIRST_STEP, XDG_CACHE_HOME=tmp_path, MPT_AUTOTUNE=None)


# The gradient functions


def all_kinds_of_call(grads, weights):
    """Short and long units, both kinds of norm, and a clip that decides on the device."""
    found = [mpt.norms(grads), mpt.global_norm(grads, 3), mpt.clip_adaptive_(grads, weights, 0.5)]
    return [*found, mpt.clip_by_global_norm_(grads, 1.0), mpt.unscale_(grads, 2.0), *grads]


def test_gradient_functions_do_not_wait(device):
    first, second, weights = draws(device, BF16, 3, seed=0)
    all_kinds_of_call(first, weights)
    with waits_are_errors():
        all_kinds_of_call(second, weights)


def test_gradient_functions_replay_in_a_graph(device):
    values, grads, weights = draws(device, BF16, 3, seed=0)
    expected, captured = all_kinds_of_call([value.clone() for value in values], weights), []
    replay = capture(lambda: captured.extend(all_kinds_of_call(grads, weights)))
    for _ in range(2):
        torch._foreach_copy_(grads, values)
        replay()
        for actual, wanted in zip(captured, expected, strict=True):
            assert_equal(actual, wanted)


def test_a_shard_group_over_nccl_does_not_wait(device, tmp_path):
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1, device_id=device)
    try:
        p = parameter([1.0, 1.0], device, grad=[3.0, 4.0])
        opt = mpt.SGD([p], lr=0.0, shard_group=torch.distributed.group.WORLD)
        opt.step()
        with waits_are_errors():
            opt.step()
        assert opt.grad_norm == 5
    finally:
        torch.distributed.destroy_process_group()


# Several devices


@pytest.mark.parametrize(
    "places",
    [("cpu", "cuda:0"), ("cuda:0", "cpu"), ("cuda:1",), ("cuda:0", "cuda:1"), ("cuda:1", "cpu", "cuda:0")],
    ids=" ".join,
)
def test_parameters_on_several_devices_share_one_clip_and_one_skip(places):
    if "cuda:1" in places and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    params = [parameter(torch.randn(size), place, BF16) for size in SIZES[:2] for place in places]
    twins = Twins("AdamW", params, lr=0.01, max_grad_norm=1.0)
    twins.train(3)
    twins.check()

    before = snapshot(twins.ours)
    for index, p in enumerate(parameters_of(twins.ours)):
        set_grad(p, NAN)
        twins.ours.step()
        assert twins.ours.nonfinite_parameters() == [index]
        set_grad(p, 1.0)
    assert_same_bits(snapshot(twins.ours), before)
    assert twins.ours.skipped_steps == len(params)
    assert torch.cuda.current_device() == 0


# torch.compile


@pytest.mark.backends("cpu", "cuda")
def test_a_step_inside_compiled_code_equals_an_eager_one(device):
    def iteration(loop, batch):
        for p, x in zip(loop.params, batch, strict=True):
            p.grad = x * 2
        loop.opt.step()
        return loop.params[0] * 2

    # On the CPU, Inductor would need a C++ compiler and many seconds.
    compiled = torch.compile(iteration, backend="inductor" if device.type == "cuda" else "aot_eager")
    expected, loop = Loop(device), Loop(device)
    with torch.no_grad():
        for batch in loop.batches[:3]:
            assert_equal(compiled(loop, batch), iteration(expected, batch))
    loop.assert_same_as(expected)
