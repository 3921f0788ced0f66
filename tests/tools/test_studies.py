"""The scripts that measure accuracy: `step_error` and `compare_modes`."""

from functools import partial

import pytest
import torch

from tools import compare_modes, step_error

pytestmark = pytest.mark.backends("cpu")


def test_the_error_and_size_of_a_known_step(monkeypatch):
    monkeypatch.setattr(step_error, "STEPS", 5)
    contenders = {"same": torch.optim.Adam, "reversed": partial(torch.optim.Adam, maximize=True)}
    contenders["longer"] = lambda params, lr: torch.optim.Adam(params, lr=1.25 * lr)
    found = step_error.measure(step_error.STREAMS["1 in 32 is 1000x"], contenders, seed=0)
    assert found == {"same": (0, 1), "reversed": (2, 1), "longer": pytest.approx((0.25, 1.25))}


@pytest.mark.parametrize(
    ("reference", "mode"),
    [
        ("fp32", "no master, 8-bit moments"),
        pytest.param("Adafactor, fp32", "Adafactor, no master", marks=pytest.mark.thorough),
    ],
)
def test_only_the_chosen_modes_run_beside_fp32(capsys, reference, mode):
    compare_modes.main(["--seeds", "0", "--steps", "2", "--modes", mode])
    runs = [line for line in capsys.readouterr().out.splitlines() if line.startswith("seed 0")]
    modes, losses = zip(*(line.removeprefix("seed 0").strip().rsplit(maxsplit=1) for line in runs), strict=True)
    assert modes == (reference, mode)
    assert float(losses[1]) == pytest.approx(float(losses[0]), abs=0.02)


def test_each_mode_is_judged_by_its_own_reference():
    losses = {"fp32": [3.0, 3.2], "plain bf16": [2.1, 2.1], "Adafactor, fp32": [2.0, 2.2]}
    lines = list(compare_modes.report(losses | {"Adafactor, no master": [2.1, 2.1]}))
    assert [line.split()[-1] for line in lines[1:]] == ["yes", "no", "yes", "yes"]
