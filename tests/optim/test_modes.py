"""bf16 moments and training without masters, with the rest of the step and with checkpoints."""

import itertools

import pytest
import torch

import mpt
from tests.helpers import (
    BF16,
    FP16,
    FP32,
    INF,
    assert_equal,
    assert_same_bits,
    assert_ulps,
    cases,
    clones,
    host_logic,
    parameter,
    parameters_of,
    random_parameters,
    set_grad,
    set_random_grads,
    snapshot,
    through_a_file,
    train,
)

pytestmark = host_logic

MODES = {
    f"{master}-{name}": {"master": master, "state_dtype": dtype}
    for master in ("split", "fp32", "none")
    for name, dtype in (("fp32", FP32), ("bf16", BF16))
}
LEANEST = MODES["none-bf16"]
EXTRAS = {"split": {"remainder"}, "fp32": {"master"}, "none": set()}
SHAPES = ((40, 30), (50,))

each_lean_mode = cases("mode", {name: MODES[name] for name in ("split-bf16", "none-bf16")})
each_change = cases(("old", "new"), {f"{a} to {b}": (MODES[a], MODES[b]) for a, b in itertools.permutations(MODES, 2)})


def start(device, kind=mpt.AdamW, **options):
    torch.manual_seed(0)
    return kind(random_parameters(device, BF16, SHAPES), lr=0.01, **options)


def skip_a_step(opt):
    for p in parameters_of(opt):
        set_grad(p, INF)
    opt.step()
    assert opt.step_skipped


@cases(("mode", "expected"), {"split": (MODES["split-bf16"], 10), "none": (LEANEST, 8)})
def test_resident_bytes(device, mode, expected):
    params = random_parameters(device, BF16, [(256, 256)] * 3)
    opt = mpt.AdamW(params, max_grad_norm=1.0, **mode)
    train(opt, 0)
    storages = [t.untyped_storage() for p in params for t in (p, p.grad, *opt.state[p].values())]
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    assert held / sum(p.numel() for p in params) == pytest.approx(expected, abs=0.01)


@cases(
    "clips",
    {
        "norm": {"max_grad_norm": 0.1},
        "value": {"clip_value": 0.1, "adaptive_clip": 1e6},
        "adaptive": {"clip_value": 1e6, "adaptive_clip": 0.01},
        "all": {"clip_value": 0.1, "adaptive_clip": 0.08, "max_grad_norm": 0.1},
    },
)
def test_with_clips_a_step_stores_a_neighbour_of_what_the_default_mode_does(device, clips):
    exact, opt = (start(device, eps=0.1, **clips, **mode) for mode in ({}, LEANEST))
    for each in (exact, opt):
        train(each, 0)
    assert_equal(opt.grad_norm, exact.grad_norm)
    for p, twin in zip(parameters_of(opt), parameters_of(exact), strict=True):
        assert_ulps(p, exact.master_weights(twin), 1, dtype=BF16)
        for key in ("exp_avg", "exp_avg_sq"):
            assert_ulps(opt.state[p][key], exact.state[twin][key], 1, dtype=BF16)


@each_lean_mode
def test_updates_far_below_an_ulp_add_up(device, mode):
    p = parameter(torch.ones(4096), device, BF16, grad=1.0)
    opt = mpt.AdamW([p], lr=1e-4, weight_decay=0, **mode)
    for _ in range(500):
        opt.step()
    # Without a master an element's deviation is sqrt(0.05 * ULP) = 0.014, and so the mean's is 0.0002.
    assert opt.master_weights(p).mean().item() == pytest.approx(0.95, abs=0.001)


def test_the_noise_does_not_depend_on_which_other_parameters_have_gradients(device):
    both, one = (start(device, **LEANEST) for _ in range(2))
    for opt in (both, one):
        set_random_grads(parameters_of(opt), 0)
    parameters_of(one)[0].grad = None
    for opt in (both, one):
        opt.step()
    assert_equal(parameters_of(one)[1], parameters_of(both)[1])


@each_change
def test_a_checkpoint_converts_as_changing_the_group_does_and_keeps_what_fits(device, old, new):
    opt = start(device, **old)
    train(opt, 0, 1)
    before, masters = snapshot(opt), [opt.master_weights(p) for p in parameters_of(opt)]
    loaded = mpt.AdamW(clones(parameters_of(opt)), **new)
    loaded.load_state_dict(through_a_file(opt.state_dict()))
    opt.param_groups[0].update(new)

    for each in (opt, loaded):
        skip_a_step(each)
        for index, p in enumerate(parameters_of(each)):
            state = each.state[p]
            assert state.keys() == {"step", "exp_avg", "exp_avg_sq", *EXTRAS[new["master"]]}
            assert state["step"] == 2
            for key in ("exp_avg", "exp_avg_sq"):
                assert_equal(state[key], before[f"{key} of parameter {index}"].to(new["state_dtype"]))
            kept = before[f"weight of parameter {index}"].float() if new["master"] == "none" else masters[index]
            assert_equal(each.master_weights(p), kept)
        train(each, 2)
    assert_same_bits(snapshot(loaded), snapshot(opt))


def test_a_torch_checkpoint_loads_into_bf16_moments(device):
    theirs = torch.optim.AdamW(random_parameters(device, FP32, SHAPES))
    train(theirs, 0)
    opt = start(device, **LEANEST)
    opt.load_state_dict(theirs.state_dict())
    assert LEANEST.items() <= opt.param_groups[0].items()
    for p, twin in zip(parameters_of(opt), parameters_of(theirs), strict=True):
        assert_equal(opt.state[p]["exp_avg_sq"], theirs.state[twin]["exp_avg_sq"].bfloat16())


def test_each_group_has_its_own_mode(device):
    params = random_parameters(device, BF16, [(100,)] * len(MODES))
    opt = mpt.AdamW([{"params": [p], **mode} for p, mode in zip(params, MODES.values(), strict=True)])
    uniform = [mpt.AdamW(clones(params), **mode) for mode in MODES.values()]
    for each in (opt, *uniform):
        train(each, 0, 1)
    for index, each in enumerate(uniform):
        expected = {key: value for key, value in snapshot(each).items() if key.endswith(f" {index}")}
        assert_same_bits({key: snapshot(opt)[key] for key in expected}, expected)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_setting_a_master_where_there_is_none_rounds_to_nearest(device, dtype):
    p, value = parameter(torch.zeros(100), device, dtype), torch.randn(100)
    opt = mpt.AdamW([p], **LEANEST)
    opt.set_master_weights(p, value)
    assert_equal(p, value.to(dtype))
    assert_equal(opt.master_weights(p), value.to(dtype).float())


@pytest.mark.parametrize(
    ("key", "value"),
    [*(("state_dtype", bad) for bad in (FP16, torch.float64, "float16", "int4", None)), ("master", None)],
)
def test_bad_values_are_refused_before_anything_is_written(device, key, value):
    for kind in (mpt.SGD, mpt.Adam, mpt.AdamW, mpt.Lion):
        with pytest.raises(ValueError, match=f"Invalid {key}"):
            start(device, kind, **{key: value})
    opt = start(device, **LEANEST)
    train(opt, 0)
    before = snapshot(opt)
    opt.param_groups[0][key] = value
    with pytest.raises(ValueError, match=f"Invalid {key}"):
        opt.step()
    assert_same_bits(snapshot(opt), before)
