"""Tuning on a first step leaves no trace in the weights."""

import pytest

from tests.processes import python

pytestmark = pytest.mark.backends("cuda")


FIRST_STEP = """
import torch, triton.testing, mpt

timings, do_bench = [], triton.testing.do_bench
triton.testing.do_bench = lambda *args, **kwargs: timings.append(None) or do_bench(*args, **kwargs)

def first_step(size):
    p = torch.nn.Parameter(torch.ones(size, dtype=torch.bfloat16, device="cuda"))
    p.grad = torch.full_like(p, 2.0)
    opt = mpt.AdamW([p], lr=0.125, weight_decay=0.0)
    opt.step()
    assert opt.state[p]["step"].item() == 1
    assert abs(opt.grad_norm.item() / (2 * size**0.5) - 1) < 1e-6
    return {"weight": p.detach(), "gradient": p.grad, **opt.state[p]}

tuned = first_step(2**26)
assert timings, "nothing was tuned"
assert (tuned["weight"] == 0.875).all() and (tuned["gradient"] == 2).all()
for key, value in first_step(1).items():
    assert (tuned[key] == value).all(), key
"""


def test_the_first_step_of_a_process_tunes_and_is_exactly_one_update(tmp_path):
    python(FIRST_STEP, XDG_CACHE_HOME=tmp_path, MPT_AUTOTUNE=None)
