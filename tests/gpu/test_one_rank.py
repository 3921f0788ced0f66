"""Collectives and FSDP2 on one rank: over NCCL on a GPU, and over gloo on a CPU, so that they run anywhere."""

import socket
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import mpt
from mpt.engine.distributed import shards
from mpt.engine.distributed.shards import ShardSpec
from tests.frameworks.recipes import BAD, Net, batches, run_recipe
from tests.gpu.helpers import Loop, capture, keep_busy, waits_are_errors
from tests.helpers import BF16, FP16, NAN, assert_equal, cases, parameter, set_grad

pytestmark = pytest.mark.backends("cpu", "cuda")


@pytest.fixture
def join(device, monkeypatch):
    """Starts the default group, with these back ends if `device` is a GPU."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # loopback

    def start(on_gpu="nccl"):
        dist.init_process_group(
            on_gpu if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )
        return dist.group.WORLD

    yield start
    dist.destroy_process_group()


@cases(
    "options", {"plain": {}, "scaler": {"dtype": FP16, "scaler": mpt.LossScaler}, "adaptive": {"adaptive_clip": 0.1}}
)
def test_a_shard_group_of_one_changes_no_bit(device, join, options):
    expected, loop = Loop(device, **options), Loop(device, shard_group=join(), **options)
    for each in (expected, loop):
        each.batches[2][1][7] = NAN
        for grads in each.batches[:4]:
            each.feed(grads)
    loop.assert_same_as(expected)
    assert (loop.opt.skipped_steps, loop.opt.nonfinite_parameters()) == (1, [1])


@pytest.mark.backends("cuda")
def test_a_shard_group_over_nccl_does_not_wait(device, join):
    loop = Loop(device, shard_group=join())
    loop.feed(loop.batches[0])
    with waits_are_errors():
        loop.feed_the_rest()
    assert_equal(loop.opt.state[loop.params[0]]["step"], len(loop.batches))


@pytest.mark.backends("cuda")
@cases("options", {"plain": {}, "scaler": {"dtype": FP16, "scaler": mpt.LossScaler}})
def test_a_step_with_a_shard_group_over_nccl_is_captured_and_replayed(device, join, options):
    expected, loop = Loop(device, **options), Loop(device, shard_group=join(), **options)
    first, *rest = loop.batches[:6]
    rest[2][1][7] = NAN
    for grads in (first, *rest):
        expected.feed(grads)

    loop.feed(first)  # which also starts NCCL's communicator, as a capture cannot
    replay = capture(lambda: loop.feed(first))
    try:
        for grads in rest:
            for target, grad in zip(first, grads, strict=True):
                target.copy_(grad)
            replay()
        loop.assert_same_as(expected)
        assert loop.opt.skipped_steps == 1
    finally:
        del replay  # NCCL cannot destroy a group while a graph holds one of its collectives


def test_cpu_parameters_are_summed_over_a_group_that_has_only_nccl(join):
    p = parameter([1.0, 1.0], "cpu", grad=[3.0, 4.0])
    opt = mpt.SGD([p], lr=1.0, max_grad_norm=2.5, shard_group=join())
    opt.step()
    assert (opt.grad_norm.item(), p.tolist()) == (5, [-0.5, -1])


@pytest.fixture(params=["resident", "offloaded"])
def sharded(request, device, join, monkeypatch):
    """A function from a seed to a model under FSDP2 and its optimizer, and the device where their shards belong."""

    def resident(seed):
        model = fully_shard(mpt.cast_model(Net(seed), BF16))
        return model, mpt.AdamW(model.parameters(), lr=3e-4, max_grad_norm=1.0)

    def offloaded(seed):
        names = run_recipe("distributed.md", "CPUOffloadPolicy", {"model": Net(seed)})
        return names["model"], names["opt"]

    if request.param == "resident":
        join()
        return resident, device
    join("cpu:gloo,cuda:nccl")
    if device.type == "cpu":  # Pinning needs a GPU.
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: True)
    return offloaded, torch.device("cpu")


def test_fsdp2_steps_its_shards_where_they_are_and_computes_with_the_result(device, sharded):
    build, home = sharded
    model, opt = build(0)
    plain = mpt.cast_model(Net(0), BF16, device=home)
    expected = mpt.AdamW(plain.parameters(), lr=3e-4, max_grad_norm=1.0)
    pairs = list(zip(model.parameters(), plain.parameters(), strict=True))
    used = []
    model.head.register_forward_hook(lambda head, *_: used.append(head.weight.detach().clone()))
    for step, batch in enumerate(batches()):
        model(batch.to(device)).backward()
        assert used[-1].device == device
        assert_equal(used[-1], plain.head.weight)
        opt.step()  # directly, so that it would show if the gradients were still on their way to the host
        for shard, p in pairs:
            set_grad(p, shard.grad.full_tensor())
        expected.step()
        opt.zero_grad()
        assert_equal(opt.grad_norm, expected.grad_norm)
        assert opt.step_skipped.item() == (step == BAD)
    assert not torch.equal(used[0], used[-1])
    for shard, p in pairs:
        assert {tensor.device for tensor in (shard, opt.state[shard]["exp_avg"])} == {home}
        assert_equal(opt.master_weights(shard).full_tensor(), expected.master_weights(p))


def fit(model, opt, data, device):
    for batch in data:
        model(batch.to(device)).backward()
        opt.step()
        opt.zero_grad()
    return [opt.master_weights(p).full_tensor() for p in model.parameters()]


def test_the_all_reduce_of_a_mesh_works_in_place_and_changes_no_bit(device, sharded, monkeypatch):
    build, _ = sharded
    expected = fit(*build(0), batches(), device)

    # mpt leaves out a mesh dimension that has one rank, and with it the collective.
    monkeypatch.setattr(ShardSpec, "groups", lambda spec: [spec.mesh.get_group()])
    reduced, all_reduce = [], dist.all_reduce
    monkeypatch.setattr(dist, "all_reduce", lambda sums, **options: reduced.append(sums) or all_reduce(sums, **options))
    model, opt = build(0)
    for actual, wanted in zip(fit(model, opt, batches(), device), expected, strict=True):
        assert_equal(actual, wanted)
    assert (len(reduced), opt.skipped_steps) == (len(batches()), 1)
    assert len({sums.data_ptr() for sums in reduced}) == 1  # copies would differ, since the list keeps them alive


def test_writes_to_offloaded_shards_do_not_overtake_their_uploads(device, sharded, monkeypatch):
    """On a GPU the uploads are held up behind other work. Without one, the mesh claims to be a GPU's, and this checks
    that the host waits before each write."""
    build, home = sharded
    model, opt = build(0)
    opt.param_groups[0]["ema_decay"] = 0.9
    fit(model, opt, batches()[:2], device)
    weight, batch, held = model.head.weight, batches()[0].to(device), []
    live, average = weight.full_tensor().clone(), opt.state[weight]["ema"].full_tensor().to(BF16)
    used = []
    model.head.register_forward_hook(lambda head, *_: used.append(head.weight.detach().clone()))

    def forward():
        if device.type == "cuda":
            keep_busy()
        model(batch)

    if device.type == "cpu":
        claims_a_gpu = property(lambda mesh: "cuda" if sys._getframe(1).f_globals is vars(shards) else "cpu")
        monkeypatch.setattr(type(weight.device_mesh), "device_type", claims_a_gpu)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: held.append(weight.to_local().clone()))
    with torch.no_grad():
        forward()
        with opt.ema_weights():
            forward()
        forward()
        model.reshard()
        opt.set_master_weights(weight, torch.zeros(weight.shape))
    expected = (live, average, live)
    for seen in (used, held) if device.type == "cpu" else (used,):
        for actual, wanted in zip(seen, expected, strict=True):
            assert_equal(actual, wanted)
    assert not torch.equal(live, average)
    assert weight.to_local().device == home


def test_fsdp2_resumes_on_the_same_bits(device, sharded):
    build, _ = sharded
    unbroken, resumed = build(0), build(9)
    fit(*unbroken, batches()[:3], device)
    weights, state = get_state_dict(*unbroken)
    set_state_dict(*resumed, model_state_dict=weights, optim_state_dict=state)
    rest = batches()[3:]
    for actual, wanted in zip(fit(*resumed, rest, device), fit(*unbroken, rest, device), strict=True):
        assert_equal(actual, wanted)
