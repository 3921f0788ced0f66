"""A step inside `torch.compile`."""

import pytest
import torch

from tests.gpu.helpers import Loop
from tests.helpers import (
    assert_equal,
)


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
