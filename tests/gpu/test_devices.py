"""One optimizer on several devices."""

import pytest
import torch

from tests.gpu.helpers import SIZES
from tests.helpers import (
    BF16,
    NAN,
    Twins,
    assert_same_bits,
    parameter,
    parameters_of,
    set_grad,
    snapshot,
)

pytestmark = pytest.mark.backends("cuda")


@pytest.mark.parametrize(
    "places",
    [("cpu", "cuda:0"), ("cuda:0", "cpu"), ("cuda:1",), ("cuda:0", "cuda:1"), ("cuda:1", "cpu", "cuda:0")],
    ids=" ".join,
)
def test_parameters_on_several_devices_share_one_clip_and_one_skip(places):
    if "cuda:1" in places and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    params = [parameter(torch.randn(size), place, BF16) for size in SIZES[:2] for place in places]
    twins = Twins("AdamW", params, lr=0.01, max_grad_norm=1.0)
    twins.train(3)
    twins.check()

    before = snapshot(twins.ours)
    for index, p in enumerate(parameters_of(twins.ours)):
        set_grad(p, NAN)
        twins.ours.step()
        assert twins.ours.nonfinite_parameters() == [index]
        set_grad(p, 1.0)
    assert_same_bits(snapshot(twins.ours), before)
    assert twins.ours.skipped_steps == len(params)
    assert torch.cuda.current_device() == 0
