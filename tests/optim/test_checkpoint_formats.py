"""The files that earlier versions wrote. Never write them again: a new format gets new files beside them."""

from pathlib import Path

import torch

import mpt
from tests.helpers import (
    BF16,
    FP16,
    ULPS_PER_STEP,
    assert_equal,
    assert_same_bits,
    assert_ulps,
    cases,
    parameter,
    set_grad,
)

DATA = Path(__file__).parents[1] / "data"


@cases(
    ("file", "dtype", "weights", "key", "stored"),
    {
        "split": ("split", BF16, [1.0078125, -2.0], "remainder", torch.tensor([-32768, 1], dtype=torch.int16)),
        "full": ("full", FP16, [1.00390625, -2.0], "master", torch.tensor([1 + 2**-8, -2 - 2**-22])),
    },
)
def test_an_optimizer_of_format_1_loads(file, dtype, weights, key, stored):
    checkpoint = torch.load(DATA / f"optimizer-{file}-format-1.pt", weights_only=True)
    assert checkpoint["param_groups"][0]["mpt_format"] == 1
    p = parameter(weights, "cpu", dtype)
    opt = mpt.AdamW([p])
    opt.load_state_dict(checkpoint)
    assert_equal(opt.master_weights(p), [1 + 2**-8, -2 - 2**-22])
    state = {"step": torch.tensor(1.0), "exp_avg": torch.tensor([1.0, -2.0]), "exp_avg_sq": torch.tensor([1.0, 4.0])}
    assert_same_bits(opt.state[p], state | {key: stored})
    set_grad(p, [2.0, -4.0])  # as in the first step, so each master moves by lr, 0.25
    opt.step()
    assert_ulps(opt.master_weights(p), [0.75 + 2**-8, -1.75 - 2**-22], ULPS_PER_STEP)
