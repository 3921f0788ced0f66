"""What a step launches, as Triton's real JIT compiles it for sm_90."""

import pytest
import torch

import mpt
from tests import scenario

standin = pytest.importorskip("mpt.kernels.gpu.standin")


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.setenv("MPT_AUTOTUNE", "0")
    with standin.standing_in(driver := standin.StandInDriver()):
        yield driver.launches


def names(launches):
    return [launch.kernel.name for launch in launches]


def with_gradients(count, dtype=torch.bfloat16):
    params = [torch.nn.Parameter(torch.ones(1 + 37 * k, dtype=dtype)) for k in range(count)]
    for p in params:
        p.grad = torch.ones_like(p)
    return params


def test_three_launches_however_many_tensors_and_groups(launches):
    groups = [
        {"params": [p], "lr": 0.1 * k, "maximize": k % 2 == 0, "weight_decay": 0.1 * (k % 3)}
        for k, p in enumerate(with_gradients(300))
    ]
    mpt.Adam(groups, max_grad_norm=1.0).step()
    assert names(launches) == ["mpt_measure_bf16", "mpt_decide_adam", "mpt_update_adam_bf16_bf16_split"]


def test_nothing_is_measured_if_nothing_needs_it(launches):
    mpt.AdamW(with_gradients(3), skip_nonfinite=False).step()
    mpt.AdamW(with_gradients(3), max_grad_norm=1.0).step(grad_norm=torch.tensor(2.0))
    assert names(launches) == ["mpt_decide_adam", "mpt_update_adam_bf16_bf16_split"] * 2


def test_each_further_rule_adds_its_own_preparation_and_update(launches):
    plain, *others = with_gradients(3)
    mpt.SGD([{"params": [plain]}, {"params": others, "momentum": 0.9}]).step()
    updates = [f"mpt_update_{rule}_bf16_bf16_split" for rule in ("sgd", "sgd_momentum")]
    assert names(launches)[:3] == ["mpt_measure_bf16", "mpt_decide_sgd", "mpt_prepare_sgd_momentum"]
    assert sorted(names(launches)[3:]) == updates


def test_a_rules_reductions_add_three_launches_however_many_tensors(launches):
    mpt.Lamb(with_gradients(300)).step()
    passes = [f"mpt_{stage}_lamb_bf16_bf16_split" for stage in ("reduce_0", "update")]
    assert names(launches) == [
        "mpt_measure_bf16",
        "mpt_decide_lamb",
        passes[0],
        "mpt_sum_segments",
        "mpt_prepare_lamb",
        passes[1],
    ]


@pytest.mark.thorough
def test_every_kernel_compiles_for_sm_90_and_variants_stay_apart(launches):
    scenario.train(measure=True)
    scaler, opt = mpt.LossScaler(), mpt.AdamW(with_gradients(2))
    scaler.unscale_(opt)
    scaler.update()
    # Not by name: kernels of the same code share the one under which Triton has first cached it.
    kernels = {launch.kernel.hash: launch.kernel for launch in launches}.values()
    assert {kernel.name.split("_")[1] for kernel in kernels} == {"measure", "decide", "update"}
    assert len(kernels) == 19
    for kernel in kernels:
        assert ".target sm_90" in kernel.asm["ptx"]
        assert kernel.asm["cubin"]
        for inexact in (".ftz", ".approx", "div.full", "fma."):
            assert inexact not in kernel.asm["ptx"], kernel.name
