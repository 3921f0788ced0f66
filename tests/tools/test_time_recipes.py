"""The script that times whole recipes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tools import time_recipes


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.dtypes.append(args[0].dtype)
        return func(*args, **(kwargs or {}))


def test_the_faster_baseline_is_still_torchs_muon():
    start, moves = torch.randn(12, 20), []
    for kind in (torch.optim.Muon, time_recipes.MuonWithFp32Products):
        p = torch.nn.Parameter(torch.zeros_like(start))
        p.grad = start.clone()
        with Products() as products:
            kind([p]).step()
        moves.append(p.detach())
    assert products.dtypes == [torch.float32] * 15
    assert (moves[0] - moves[1]).norm() < 0.04 * moves[0].norm()


@pytest.mark.slow
def test_the_contenders_of_each_table_agree_and_are_timed(capsys):
    time_recipes.main(["--workload", "4x1000", "--repeats", "1"])
    titles = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert titles == ["muon"] * 3 + ["around-inner"] * 2 + ["ema"] * 2 + ["context"] * 2
