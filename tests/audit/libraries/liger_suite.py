"""A pytest suite for the audit: fifteen operators of Liger-Kernel, forward and backward, called as on a GPU."""

import pytest
import torch
from liger_kernel.transformers import functional as liger

ROWS, WIDTH = 64, 1024


def leaf(*shape):
    return torch.randn(*shape or (ROWS, WIDTH), dtype=torch.bfloat16, device="cuda", requires_grad=True)


def labels():
    return torch.randint(WIDTH, (ROWS,), device="cuda")


def probabilities():
    return leaf().detach().softmax(-1)


OPERATORS = {
    "rms_norm": lambda: liger.liger_rms_norm(leaf(), leaf(WIDTH), 1e-6),
    "layer_norm": lambda: liger.liger_layer_norm(leaf(), leaf(WIDTH), leaf(WIDTH), 1e-6),
    "group_norm": lambda: liger.liger_group_norm(leaf(4, 16, WIDTH), leaf(16), leaf(16), 16, 4, 1e-6),
    "dyt": lambda: liger.liger_dyt(leaf(), leaf(1), leaf(WIDTH), leaf(WIDTH)),
    "swiglu": lambda: liger.liger_swiglu(leaf(), leaf()),
    "geglu": lambda: liger.liger_geglu(leaf(), leaf()),
    "softmax": lambda: liger.liger_softmax(leaf()),
    "sparsemax": lambda: liger.liger_sparsemax(leaf()),
    "rope": lambda: sum(liger.liger_rope(leaf(1, 4, 32, 64), leaf(1, 4, 32, 64), leaf(1, 32, 64), leaf(1, 32, 64))),
    "cross_entropy": lambda: liger.liger_cross_entropy(leaf(), labels()),
    "linear_cross_entropy": lambda: liger.liger_fused_linear_cross_entropy(leaf(ROWS, 256), leaf(WIDTH, 256), labels()),
    "kl_div": lambda: liger.liger_kl_div(leaf().log_softmax(-1), probabilities()),
    "jsd": lambda: liger.liger_jsd(leaf().log_softmax(-1), probabilities().log()),
    "linear_jsd": lambda: liger.liger_fused_linear_jsd(*(leaf(n, 256) for n in (ROWS, WIDTH, ROWS, WIDTH))),
    "tvd": lambda: liger.liger_tvd(leaf().softmax(-1), probabilities()),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operator(name):
    out = OPERATORS[name]()
    out.backward(torch.randn_like(out))
    assert out.is_cuda
