"""A pytest suite for the audit, written for a GPU. Each test is one way in which such code meets torch or Triton."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

import mpt

DEVICE = triton.runtime.driver.active.get_active_torch_device()
WARPS = {9: 4, 10: 8}[torch.cuda.get_device_capability()[0]]
N = 4096


@triton.jit
def double_kernel(x_ptr, out_ptr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets) * 2)


@triton.jit
def clear_kernel(addresses_ptr):
    tl.store(tl.load(addresses_ptr).to(tl.pointer_type(tl.float32)), 0.0)


def double(x):
    assert (x.is_cuda, x.device, x.is_contiguous()) == (True, DEVICE, True)
    out = torch.empty_like(x)
    with torch.cuda.device(x.device):
        double_kernel[(x.numel() // 1024,)](x, out, 1024, num_warps=WARPS)
    return out


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return double(x)

    @staticmethod
    def backward(ctx, grad):
        return double(grad.contiguous())


@torch.library.custom_op("audited::double", mutates_args=(), device_types="cuda")
def double_op(x: torch.Tensor) -> torch.Tensor:
    return double(x)


double_op.register_autograd(lambda ctx, grad: double_op(grad.contiguous()))


@pytest.fixture
def x():
    return torch.randn(N, device="cuda", requires_grad=True)


@pytest.mark.parametrize("function", [Double.apply, double_op], ids=["function", "custom_op"])
def test_backward_after_a_comparison(x, function):
    out = function(x)
    torch.testing.assert_close(out, x * 2)
    assert torch.allclose(out, x * 2)
    out.sum().backward()
    assert x.grad.is_cuda


def test_checkpoint(x):
    checkpoint(lambda x: Double.apply(x).sin(), x, use_reentrant=False).sum().backward()


def test_autocast(x):
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.nn.Linear(64, 64).cuda()(x.view(64, 64)).dtype == torch.bfloat16
    double(x)


def test_grid_from_the_kernels_registers(x):
    kernel = double_kernel.warmup(x, x, 1024, num_warps=WARPS, grid=(1,))
    kernel._init_handles()
    limits = triton.runtime.driver.active.utils.get_device_properties(DEVICE.index)
    assert 0 < kernel.n_regs * WARPS * limits["warpSize"] < limits["max_num_regs"]
    kernel[(limits["multiprocessor_count"], 1, 1)](x, x, 1024)


def test_timing(x):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.stream(torch.cuda.Stream()):
        start.record()
        assert triton.testing.do_bench(lambda: double(x)) > 0
        end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0


def test_grid_from_lengths(x):
    lengths = torch.tensor([1024, 2048]).cuda()
    double(x[: lengths.sum().item()])


def test_branch_on_a_result(x):
    if double(x).max() > 0:
        double(x)


def test_gradients_go_back_to_the_host():
    leaf = torch.randn(N, requires_grad=True)
    Double.apply(leaf.cuda()).sum().backward()
    assert not leaf.grad.is_cuda


def test_new_tensors(x):
    double(x.new_tensor([1.0] * N))
    double(torch.empty(2**36, device="cuda"))  # more than the host has
    out = torch.empty(0, device="cuda")
    assert torch.add(double(x), 1, out=out).shape == (N,)


def test_masks_and_indices(x):
    x, mask = x.detach(), torch.arange(N, device="cuda") < 2
    x[mask] = 0  # which does not wait
    x[mask] = torch.ones(2, device="cuda")
    double(x)[[0, 2]]


def test_printing(x):
    print(f"{double(x)[0]:.1f}")


def test_raw_addresses(x):
    clear_kernel[(1,)](torch.tensor([x.data_ptr()], device="cuda"))


def test_thread(x):
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: double_kernel[(4,)](x, x, 1024, num_warps=WARPS)).result()


def test_compiled(x):
    torch.compile(lambda x: double(x.sin()))(x)


def test_failed_comparison(x):
    assert double(x).sum() != 0
    double(x)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_skipped(x):
    double(x)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, mpt.AdamW], ids=["torch", "mpt"])
def test_training(optimizer):
    model = torch.nn.Linear(64, 64).to("cuda", torch.bfloat16)
    opt = optimizer(model.parameters())
    Double.apply(model(torch.randn(64, 64).bfloat16().to(DEVICE)).float()).sum().backward()
    opt.step()
