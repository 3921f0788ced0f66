"""What a user of `torch.optim.Muon` runs on a whole model."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mpt.engine.newton_schulz import _product_dtype


class Fp32Products(TorchFunctionMode):
    """Computes matrix products in fp32 and rounds them, as mpt's Muon does on a CPU without bf16 products."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("matmul", "__matmul__", "addmm"):
            return func(*(arg.float() for arg in args), **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


class MuonWithAdamW(torch.optim.Optimizer):
    """Takes the groups of `mpt.Muon`: torch's Muon steps the first, and fused AdamW a second."""

    def __init__(self, groups: Sequence[dict[str, Any]], **options: Any) -> None:
        self.muon = torch.optim.Muon(groups[:1], **options)
        self.adamw = torch.optim.AdamW(groups[1:], fused=True) if groups[1:] else None
        parts = list(filter(None, (self.muon, self.adamw)))
        super().__init__([group for part in parts for group in part.param_groups], {})
        for part in parts:
            part.state = self.state
        # Emulated bf16 products are tens of times slower, and would be all that the comparison shows.
        self.emulates_bf16 = _product_dtype(groups[0]["params"][0].device) != torch.bfloat16

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with Fp32Products() if self.emulates_bf16 else nullcontext():
            self.muon.step()
        if self.adamw:
            self.adamw.step()
