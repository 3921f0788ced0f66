"""What the ranks share: meshes, a model in each kind of parallelism, and comparisons across ranks."""

import contextlib
import functools
import gc
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import parameters_of

# With so large an epsilon, Adam's step depends on the gradient's size, so that a wrong clip shows in the weights.
OPTIONS = {"lr": 0.05, "eps": 0.01, "max_grad_norm": 0.05}

also_on_triton = pytest.mark.backends("cpu", "interpreter")


def on_ranks(*sizes):
    return pytest.mark.parametrize("ranks", sizes)


@functools.cache
def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


@functools.cache
def grid():
    return init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))


def spread(values, mesh, *placements):
    return distribute_tensor(torch.as_tensor(values).clone(), mesh, placements, src_data_rank=None)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def with_grad(grad):
    param = nn.Parameter(torch.ones_like(grad))
    param.grad = grad
    return param


@contextlib.contextmanager
def rank_zero_first():
    """For work without collectives: one rank compiles its kernels, and the others find them cached."""
    if dist.is_initialized() and dist.get_rank() > 0:
        dist.barrier()
    yield
    if dist.is_initialized() and dist.get_rank() == 0:
        dist.barrier()


@contextlib.contextmanager
def frozen_heap(frozen=True):
    """`gc.freeze()`, which training scripts call to shorten collections, hides all objects so far from `gc`."""
    if frozen:
        gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def assert_ranks_agree(*tensors):
    own = torch.cat([tensor.detach().flatten().view(torch.uint8) for tensor in tensors])
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, own)
    assert all(torch.equal(own, other) for other in everyone)


def assert_close(actual, expected):
    """To a few roundings in fp32."""
    torch.testing.assert_close(whole(actual), whole(expected), rtol=2e-6, atol=2e-7, equal_nan=True)


def gathered(opt):
    """A whole copy of every weight, master, moment and count."""
    found = {}
    for index, p in enumerate(parameters_of(opt)):
        state = {key: value for key, value in opt.state[p].items() if key != "remainder"}
        for key, value in {**state, "weight": p, "master": opt.master_weights(p)}.items():
            found[f"{key} of parameter {index}"] = whole(value).clone()
    return found


class Collectives(TorchDispatchMode):
    """Counts the collectives that pass torch's dispatcher, by name and by the ranks of their group."""

    def __init__(self):
        super().__init__()
        self.calls, self.largest = Counter(), 0
        self.operators = []  # the names of all, collectives or not, but for the profiler's marks

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # comes back as what the DTensor does
        if func.namespace != "profiler":
            self.operators.append(func.__name__)
        if func.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
            call = (func.__name__.split(".")[0], *dist.get_process_group_ranks(group))
            self.calls[call] += 1
            self.largest = max(self.largest, args[0][0].numel())
        elif "c10d" in func.namespace:
            self.calls[func.__name__] += 1
        return func(*args, **(kwargs or {}))


class Net(nn.Module):
    """On 2 and on 4 ranks, `down` has uneven shards and `head` has empty ones."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down, self.head = nn.LayerNorm(6), nn.Linear(6, 8), nn.Linear(8, 5), nn.Linear(5, 1)

    def forward(self, x):
        x = self.norm(x.to(self.norm.weight.dtype))
        return (self.head(self.down(self.up(x).tanh())).float() - 1).square().mean()


def net(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return Net().to(dtype)


def batch(seed, part=0, parts=1):
    return torch.randn(8, 4, 6, generator=torch.Generator().manual_seed(seed)).chunk(parts)[part]


def _tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def parallelize(model, kind):
    """Returns the function from a seed to this rank's share of that batch."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if kind in ("fsdp", "hsdp"):
        fully_shard(model, mesh=line() if kind == "fsdp" else grid())
        return lambda seed: batch(seed, rank, size)
    if kind == "fsdp-over-tp":
        fully_shard(_tensor_parallel(model, grid()["tp"]), mesh=grid()["dp"])
        return lambda seed: batch(seed, rank // 2, size // 2)
    if kind == "tp":  # `norm` and `head` stay plain tensors
        _tensor_parallel(model, line())
        return batch
    assert kind == "sequence"
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, line(), plan)
    return lambda seed: batch(seed).chunk(size, 1)[rank]


def fit(model, opt, data, seeds):
    for seed in seeds:
        model(data(seed)).backward()
        opt.step()
        opt.zero_grad()
