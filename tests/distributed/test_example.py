"""examples/fsdp2_resume.py ends on the same bits whether or not it was stopped."""

import runpy
import subprocess
import sys

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.distributed.pool import TIMEOUT
from tests.processes import ROOT

EXAMPLE = ROOT / "examples" / "fsdp2_resume.py"


def train(directory, steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE.parent)
        runpy.run_path(str(EXAMPLE))["train"](directory, steps, 2, torch.device("cpu"))


def saved(path):
    dcp_to_torch_save(path, path / "whole")
    state = torch.load(path / "whole")
    return state["model"], state["optimizer"]["state"]


def test_stopping_changes_no_bit(pools, tmp_path):
    pools[2].run(train, directory=tmp_path / "unbroken", steps=3)
    pools[2].run(train, directory=tmp_path / "stopped", steps=1)
    (tmp_path / "stopped" / "step-00000002").mkdir()  # a save that was cut short
    pools[2].run(train, directory=tmp_path / "stopped", steps=3)
    stopped, unbroken = (saved(tmp_path / run / "step-00000003") for run in ("stopped", "unbroken"))
    torch.testing.assert_close(stopped, unbroken, rtol=0, atol=0)


@pytest.mark.slow
def test_resumes_under_torchrun_on_another_number_of_ranks(tmp_path):
    for size, steps in ((2, 2), (1, 4)):
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={size}"]
        command = [sys.executable, *launcher, EXAMPLE, tmp_path, f"--steps={steps}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        assert done.returncode == 0, done.stderr
        assert f"step {steps}:" in done.stdout
    assert "Resumed from" in done.stdout
