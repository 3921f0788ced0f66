"""A script for the audit: kernels of Liger-Kernel, forward and backward, through its own autograd functions."""

import torch
from liger_kernel.ops.cross_entropy import cross_entropy_forward
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction

x, y = (torch.zeros(16, 4096, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
weight, bias = (torch.ones(4096, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
for out in (
    LigerRMSNormFunction.apply(x, weight, 1e-6),
    LigerLayerNormFunction.apply(x, weight, bias, 1e-6),
    LigerSiLUMulFunction.apply(x, y),
    LigerGELUMulFunction.apply(x, y),
):
    out.backward(torch.ones_like(out))

logits = torch.zeros(16, 50257, dtype=torch.bfloat16, requires_grad=True)  # rows of an odd length are not aligned
cross_entropy_forward(logits, torch.zeros(16, dtype=torch.int64), None, -100, 0.0, 0.0, "mean", None, False)
