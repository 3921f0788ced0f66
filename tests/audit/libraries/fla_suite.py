"""A pytest suite for the audit: five operators of fla-core, forward and backward, called as on a GPU."""

import pytest
import torch
from fla.modules import FusedCrossEntropyLoss, RMSNorm
from fla.ops.delta_rule import chunk_delta_rule
from fla.ops.gla import chunk_gla, fused_recurrent_gla


def leaf(*shape):
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)


def attend(operator, *extra_shape):
    q, k, v = (leaf(1, 256, 2, 64) for _ in range(3))
    return operator(q, k, v, leaf(1, 256, 2, *extra_shape).sigmoid())[0]


OPERATORS = {
    "rms_norm": lambda: RMSNorm(1024).to("cuda", torch.bfloat16)(leaf(64, 1024)),
    "cross_entropy": lambda: FusedCrossEntropyLoss()(leaf(64, 4096), torch.randint(4096, (64,), device="cuda")),
    "fused_recurrent_gla": lambda: attend(fused_recurrent_gla, 64),
    "chunk_gla": lambda: attend(chunk_gla, 64),
    "chunk_delta_rule": lambda: attend(chunk_delta_rule),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operator(name):
    out = OPERATORS[name]()
    out.backward(torch.randn_like(out))
    assert out.is_cuda
