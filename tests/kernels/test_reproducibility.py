"""The same inputs give the same bits: on every back end, CPU, thread count and alignment."""

import pytest
import torch

import mpt
from tests import scenario
from tests.processes import forked_python, python

ON_NUMBA = {"MPT_BACKEND": None, "TRITON_INTERPRET": None}


@pytest.mark.backends("interpreter", "emulator", "cuda")
def test_triton_updates_match_the_cpu_back_end_bit_for_bit(device):
    assert scenario.train(device) == python("from tests import scenario; print(scenario.train())", **ON_NUMBA)


@pytest.mark.thorough
def test_a_cpu_without_vector_or_fp16_instructions_gives_the_same_bits(tmp_path):
    code = """
import torch, mpt
from tests import scenario
print(scenario.train(measure=True, recipes=scenario.RECIPES[:2]))

halves = torch.arange(-2**15, 2**15).short().view(torch.float16)
p = torch.nn.Parameter(torch.zeros(2**16))
p.grad_dtype = None
p.grad = halves
mpt.SGD([p], lr=1, skip_nonfinite=False).step()
torch.testing.assert_close(p.detach(), -halves.float(), rtol=0, atol=0, equal_nan=True)

ties = (halves[:-1].float() + halves[1:].float()) / 2
wanted = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), torch.tensor([65520.0, 65519.9, 1e9])])
q = torch.nn.Parameter(torch.zeros_like(wanted).half())
q.grad_dtype = None
q.grad = -wanted
mpt.SGD([q], lr=1, skip_nonfinite=False).step()
torch.testing.assert_close(q.detach(), wanted.half(), rtol=0, atol=0, equal_nan=True)
"""
    generic = forked_python(code, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=tmp_path)
    assert generic == scenario.train(measure=True, recipes=scenario.RECIPES[:2])


def test_thread_count_changes_no_bit():
    before, digests = torch.get_num_threads(), set()
    recipes = (scenario.RECIPES[0], scenario.RECIPES[-1])  # the last rounds stochastically
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            digests.add(scenario.train(sizes=(700_001, 5, 300_000), recipes=recipes, measure=True))
    finally:
        torch.set_num_threads(before)
    assert len(digests) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_alignment_changes_no_bit_of_the_norm(device, dtype):
    p = torch.nn.Parameter(torch.zeros(8192 + 77, dtype=dtype, device=device))
    opt = mpt.SGD([p], lr=0)
    for _ in range(3):
        grad, norms = torch.randn_like(p) * torch.rand_like(p) ** 8, set()
        for offset in (0, 1):
            p.grad = torch.cat([grad[:offset], grad])[offset:]
            opt.step()
            norms.add(opt.grad_norm.item())
        assert len(norms) == 1


@pytest.mark.parametrize("optimizer", [mpt.AdamW, mpt.Lamb])
def test_alignment_changes_no_bit_with_8_bit_moments(device, optimizer):
    def train(moved=None, by=0):
        def place(name, tensor):
            return torch.cat([tensor[:by], tensor])[by:] if moved and name.endswith(moved) else tensor

        p = torch.nn.Parameter(scenario.values(2048 + 77, 0, torch.bfloat16, device))
        opt = optimizer([p], lr=0.01, state_dtype=torch.int8)
        for step in (1, 2):
            p.grad = place("grad", scenario.values(p.numel(), step, p.dtype, device))
            opt.step()
            opt.state[p].update({name: place(name, tensor) for name, tensor in opt.state[p].items()})
        return [tensor.tolist() for tensor in (p, *opt.state[p].values())]

    aligned = train()
    for moved, by in (("grad", 1), ("grad", 4), ("codes", 1), ("codes", 4), ("headers", 1), ("remainder", 4)):
        assert train(moved, by) == aligned, (moved, by)
