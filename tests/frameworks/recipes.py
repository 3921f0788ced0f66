"""Runs the recipes in the docs, on a small model with one batch that overflows."""

import math
import re
from pathlib import Path

import pytest
import torch

import mpt

DOCS = Path(__file__).parents[2] / "docs"
BAD = 2  # the batch that overflows


def run_recipe(page, marker, names):
    """Executes the page's one Python block that contains `marker`, in the namespace `names`."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    (block,) = [block for block in blocks if marker in block]
    names.update(torch=torch, mpt=mpt, math=math)
    exec(compile(block, page, "exec"), names)
    return names


class Net(torch.nn.Module):
    """Returns its loss. Its gradient norm is above 1, and fits fp16 at the default scale."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.hidden, self.head = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)

    def forward(self, batch):
        output = self.head(self.hidden(batch.to(self.hidden.weight.dtype)).tanh())
        return 2 * (output.float() - 2).square().mean()


def batches(overflow=True):
    data = torch.randn(6, 4, 32, generator=torch.Generator().manual_seed(1))
    if overflow:
        data[BAD, 0, 0] = math.inf
    return list(data)


def plain_run(weights, autocast, data, clip=1.0):
    """What every recipe must come to: the optimizer, and each step's norm as measured in float64."""
    net = Net().to(weights)
    opt, norms = mpt.AdamW(net.parameters(), max_grad_norm=clip), []
    scaler = mpt.LossScaler(enabled=autocast == torch.float16)
    for batch in data:
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = net(batch)
        scaler.scale(loss).backward()
        norms.append(torch.cat([p.grad.flatten() for p in net.parameters()]).double().norm() / scaler.get_scale())
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    return opt, [norm.item() for norm in norms]


def assert_log(log, norms):
    """`log` has each step's (norm, skipped)."""
    assert [bool(skipped) for _, skipped in log] == [step == BAD for step in range(len(norms))]
    for step, ((norm, _), expected) in enumerate(zip(log, norms, strict=True)):
        if step == BAD:
            assert not math.isfinite(norm)
        else:
            assert expected > 1
            assert float(norm) == pytest.approx(expected, rel=1e-6)
