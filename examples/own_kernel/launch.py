"""The script for `mpt audit launch.py`: one launch for each variant that matters. It needs no GPU."""

import torch
from kernel import swiglu

for dtype in (torch.bfloat16, torch.float32):
    a, b = torch.empty(2, 64, 1024, dtype=dtype, device="cuda")
    swiglu(a, b)
