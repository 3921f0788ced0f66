"""A scaler's checkpoints: its own, torch's, and those that earlier versions wrote."""

import copy
from pathlib import Path

import pytest
import torch

import mpt
from tests.helpers import (
    cases,
    host_logic,
    parameter,
    through_a_file,
)
from tests.test_scaler import OK, OVERFLOW, scales_after

DATA = Path(__file__).parent / "data"

SCALER = {
    "scale": 512.0,
    "growth_factor": 4.0,
    "backoff_factor": 0.25,
    "growth_interval": 3,
    "min_scale": 2.0,
    "max_scale": 4096.0,
    "hysteresis": 2,
    "dynamic": True,
    "_growth_tracker": 0,
    "overflow_streak": 1,
    "total_updates": 2,
    "skipped_updates": 1,
    "mpt_format": 1,
}


def test_a_spoiled_scaler_checkpoint_is_refused_whole():
    scaler = mpt.LossScaler()
    before = scaler.state_dict()
    truncated = [({k: v for k, v in SCALER.items() if k != key}, key) for key in SCALER if key != "mpt_format"]
    changed = [(SCALER | {"mpt_format": 99}, "upgrade mpt"), (SCALER | {"backoff_factor": 2.0}, "backoff_factor")]
    for checkpoint, culprit in truncated + changed:
        with pytest.raises(ValueError, match=culprit):
            scaler.load_state_dict(checkpoint)
        assert scaler.state_dict() == before


def test_a_scaler_of_format_1_loads():
    checkpoint = torch.load(DATA / "scaler-format-1.pt", weights_only=True)
    assert checkpoint == SCALER
    scaler = mpt.LossScaler()
    scaler.load_state_dict(checkpoint)
    scaler.step(mpt.SGD([parameter([0.0], "cpu", grad=torch.inf)]))  # the second overflow in a row
    scaler.update()
    assert (scaler.get_scale(), scaler.total_updates, scaler.skipped_updates) == (128.0, 3, 2)


def test_torchs_scaler_loads_ours():
    theirs = torch.amp.GradScaler("cpu")
    theirs.load_state_dict(mpt.LossScaler(init_scale=8.0, growth_interval=5).state_dict())
    assert (theirs.get_scale(), theirs.get_growth_interval()) == (8.0, 5)


def reloaded(scaler):
    fresh = mpt.LossScaler()
    fresh.load_state_dict(through_a_file(scaler.state_dict()))
    return fresh


@host_logic
@cases("duplicate", {"state-dict": reloaded, "deepcopy": copy.deepcopy})
@cases(
    ("before", "after", "scales"),
    {"mid-interval": ([OK], [OK], [48]), "mid-hysteresis": ([OVERFLOW], [OVERFLOW, OVERFLOW], [4, 3])},
)
def test_a_restored_scaler_continues_its_schedule(device, duplicate, before, after, scales):
    scaler = mpt.LossScaler(None, 16.0, 3.0, 0.25, 2, min_scale=3.0, hysteresis=2)
    scales_after(scaler, before, device)
    restored = duplicate(scaler)
    assert scales_after(restored, after, device) == scales
    assert (scaler.total_updates, restored.total_updates) == (len(before), len(before) + len(after))


def test_torchs_checkpoint_loads(device):
    theirs = torch.amp.GradScaler(device.type, 16.0, 3.0, 0.25, 2)
    scales_after(theirs, [OK], device, torch.optim.SGD)
    assert scales_after(reloaded(theirs), [OK, OVERFLOW], device) == [48, 12]
