"""`mpt.Muon`. The oracle is torch's on fp32 weights: on bf16 ones without Nesterov, it spoils its own momentum."""

import pickle
from types import SimpleNamespace

import pytest
import torch

import mpt
from mpt.engine import matrices
from tests.helpers import (
    BF16,
    FP16,
    FP32,
    NAN,
    assert_equal,
    assert_same_bits,
    assert_ulps,
    cases,
    clones,
    host_logic,
    parameter,
    parameters_of,
    random_parameters,
    round_like,
    set_grad,
    set_random_grads,
    snapshot,
    through_a_file,
    train,
    true_norm,
)
from tests.optim.test_orthogonalize import SCHEDULE, in_float64
from tests.rules import MUON_TOLERANCE, MUON_VARIANTS, assert_steps_as_on_plain_tensors

SHAPES = ((12, 20), (33, 9), (12, 20), (1, 7))


def in_fp32(params):
    return [parameter(p, p.device) for p in params]


def assert_same_updates(ours, theirs, steps=3, twin_of=lambda tensor: tensor):
    """Step by step, as a share of the update. `twin_of` turns one of our tensors into one of torch's matrices."""
    pairs = list(zip(parameters_of(ours), parameters_of(theirs), strict=True))
    for _ in range(steps):
        set_random_grads(parameters_of(ours))
        factor = min(1.0, (ours.max_grad_norm or float("inf")) / true_norm(parameters_of(ours)))
        before = [twin_of(ours.master_weights(p)) for p, _ in pairs]
        for (p, twin), start in zip(pairs, before, strict=True):
            twin.data.copy_(start)
            set_grad(twin, twin_of(p.grad).double() * (-factor if ours.defaults["maximize"] else factor))
        ours.step()
        theirs.step()
        for (p, twin), start in zip(pairs, before, strict=True):
            assert (twin_of(ours.master_weights(p)) - twin).norm() < MUON_TOLERANCE * (twin - start).norm()
            expected = theirs.state[twin]["momentum_buffer"]
            assert_ulps(twin_of(ours.state[p]["momentum_buffer"]), expected, 16, floor=expected.abs().max().item())
            assert_equal(p, round_like(ours.master_weights(p), p.dtype, split=p.dtype == BF16))


def mixed(params, **options):
    """Matrices, and the last parameter under AdamW."""
    return mpt.Muon([{"params": params[:-1]}, {"params": params[-1:], "use_muon": False}], lr=0.02, **options)


def mixed_parameters(device):
    return random_parameters(device, BF16, (*SHAPES[:3], (9,)))


# The mathematics


@cases(
    "options",
    {
        "defaults": {},
        "plain momentum": dict(lr=0.02, nesterov=False, momentum=0.8, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        "other iteration": dict(lr=0.02, ns_coefficients=(2, -1.5, 0.5), ns_steps=2, eps=10.0, adjust_lr_fn="original"),
    },
)
def test_bf16_weights_follow_torch_on_fp32_weights(device, options):
    params = random_parameters(device, BF16, SHAPES)
    assert_same_updates(mpt.Muon(params, **options), torch.optim.Muon(in_fp32(params), **options))


@pytest.mark.slow
@cases("dtype", {"fp32": FP32, "fp16": FP16})
def test_other_weights_follow_torch(device, dtype):
    params = random_parameters(device, dtype, SHAPES)
    assert_same_updates(mpt.Muon(params, lr=0.02), torch.optim.Muon(in_fp32(params), lr=0.02))


@host_logic
def test_clip_maximize_and_a_tensor_rate(device):
    params = random_parameters(device, BF16, SHAPES)
    ours = mpt.Muon(params, torch.tensor(0.02), adjust_lr_fn="spectral_unclamped", max_grad_norm=1.0, maximize=True)
    # torch 2.11 lacks this adjustment. It is the default one, sqrt(max(1, rows / columns)), without the floor.
    gains = [min(1, p.shape[0] / p.shape[1]) ** 0.5 for p in params]
    twins = zip(in_fp32(params), gains, strict=True)
    groups = [{"params": [twin], "lr": 0.02 * gain, "weight_decay": 0.1 / gain} for twin, gain in twins]
    assert_same_updates(ours, torch.optim.Muon(groups))


@host_logic
def test_batches_take_turns_in_the_scratch_and_layouts_may_differ(device, monkeypatch):
    monkeypatch.setattr(matrices, "BATCH_ELEMENTS", 2 * 12 * 20)
    params = random_parameters(device, BF16, [(12, 20)] * 5 + [(30, 40)])
    params.append(torch.nn.Parameter(torch.randn(20, 12).to(device, BF16).T))
    assert_same_updates(mpt.Muon(params, lr=0.02), torch.optim.Muon(in_fp32(params), lr=0.02))


@host_logic
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_flatten_joins_all_dimensions_but_the_first(device, layout):
    p = torch.nn.Parameter(torch.randn(30, 2, 3, 3).to(device, BF16, memory_format=layout))
    ours = mpt.Muon([{"params": [p], "matrices": "flatten"}], lr=0.02)
    assert_same_updates(ours, torch.optim.Muon(in_fp32([p.flatten(1)]), lr=0.02), twin_of=lambda t: t.flatten(1))


@host_logic
@pytest.mark.parametrize("index", [0, 5])
def test_each_matrix_of_a_batch_is_on_its_own(device, monkeypatch, index):
    monkeypatch.setattr(matrices, "BATCH_ELEMENTS", 4 * 20 * 12)
    (p,) = random_parameters(device, BF16, [(2, 3, 20, 12)])
    ours = mpt.Muon([{"params": [p], "matrices": "batch"}], lr=0.02)
    theirs = torch.optim.Muon(random_parameters(device, FP32, [(20, 12)]), lr=0.02)
    assert_same_updates(ours, theirs, twin_of=lambda tensor: tensor.flatten(0, 1)[index])


def test_the_rule_runs_in_plain_torch():
    (twin,) = random_parameters("cpu", FP32, [(20, 12)])
    set_random_grads([twin])
    start, theirs = twin.detach().clone(), torch.optim.Muon([twin], lr=0.02)
    state = SimpleNamespace(momentum_buffer=torch.zeros(20, 12))
    found = mpt.Muon.rule(start, twin.grad, state, SimpleNamespace(**theirs.defaults), 1)
    theirs.step()
    assert (found - twin).norm() < MUON_TOLERANCE * (twin - start).norm()


def test_a_torch_without_onednn_is_not_asked_about_it(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    params = random_parameters("cpu", BF16, SHAPES)
    assert_same_updates(mpt.Muon(params), torch.optim.Muon(in_fp32(params)), steps=1)


@host_logic
def test_zero_missing_and_empty_gradients(device):
    zero, missing, _ = params = random_parameters(device, BF16, [(12, 20), (12, 20), (3, 0)])
    opt = mpt.Muon(params, lr=0.02, weight_decay=0, momentum=0)
    train(opt, 0)
    before = [opt.master_weights(p) for p in params]
    zero.grad.zero_()
    missing.grad = None
    opt.step()
    for p, expected in zip(params, before, strict=True):
        assert_equal(opt.master_weights(p), expected)


@host_logic
def test_in_backward_and_autocast_change_no_bit(device):
    params = random_parameters(device, BF16, SHAPES[:2])
    opt, other = mpt.Muon(params, lr=0.02), mpt.Muon(clones(params), lr=0.02)
    for _ in range(2):
        sum(p.square().sum() for p in params).backward()
        with torch.autocast(device.type, FP16):
            opt.step()
        opt.zero_grad()
        with other.in_backward():
            sum(p.square().sum() for p in parameters_of(other)).backward()
    assert_same_bits(snapshot(other), snapshot(opt))


@pytest.mark.backends("cpu", "interpreter", "cuda")
@pytest.mark.parametrize("kind", MUON_VARIANTS)
def test_a_rule_built_on_muons_does_what_it_does_on_plain_tensors(device, kind):
    assert_steps_as_on_plain_tensors(kind(random_parameters(device, FP32, SHAPES), lr=0.1))


# Coefficients for each step


@host_logic
def test_each_step_may_have_its_own_coefficients(device):
    (p,) = random_parameters(device, FP32, [(12, 20)])
    set_random_grads([p])
    expected = p.detach().cpu() - in_float64(p.grad.cpu(), SCHEDULE)
    mpt.Muon([p], lr=1, weight_decay=0, momentum=0, ns_coefficients=SCHEDULE).step()
    assert (p.cpu() - expected).norm() < MUON_TOLERANCE * in_float64(p.grad.cpu(), SCHEDULE).norm()


def test_the_number_of_triples_is_the_default_of_ns_steps():
    a, b = random_parameters("cpu", BF16, SHAPES[:2])
    groups = [{"params": [a]}, {"params": [b], "ns_coefficients": torch.tensor(SCHEDULE[:2])}]
    opt = mpt.Muon(groups, 0.02, 0.1, 0.95, True, SCHEDULE)
    assert [group["ns_steps"] for group in opt.param_groups] == [3, 2]
    with pytest.raises(ValueError, match=r"Invalid ns_steps: 5, beside 3 triples.*ns_steps=3"):
        mpt.Muon([a], ns_coefficients=SCHEDULE, ns_steps=5)


# Fused weights


@host_logic
@cases(
    ("shape", "options", "rows", "exact"),
    {
        "rows": ((48, 40), {"split_sizes": (32, 8, 8)}, (32, 8, 8), 3),
        "proportions": ((48, 6), {"split_sizes": [4, 1, 1]}, (32, 8, 8), 1),
        "batch": ((2, 24, 6), {"split_sizes": (2, 2, 1, 1), "matrices": "batch"}, (8, 8, 4, 4), 2),
        "flatten": ((24, 1, 2, 3), {"split_sizes": (2, 1), "matrices": "flatten"}, (16, 8), 1),
        "adjusted": ((24, 10), {"split_sizes": (2, 1), "adjust_lr_fn": "match_rms_adamw"}, (16, 8), 1),
    },
)
def test_the_parts_of_a_fused_weight_step_as_separate_parameters(device, shape, options, rows, exact):
    """The first `exact` parts have the largest gain. The others are rounded to bf16 once more."""
    dim = -2 if options.get("matrices") == "batch" else 0
    fused, neighbour = (parameter(torch.zeros(shape), device, grad=torch.randn(shape)) for _ in range(2))
    parts = [parameter(torch.zeros(g.shape), device, grad=g.contiguous()) for g in fused.grad.split(rows, dim)]
    whole = {**options, "split_sizes": None}
    groups = [{"params": [neighbour, fused], **options}, {"params": parts, **whole}]
    mpt.Muon(groups, lr=0.02).step()
    for k, (found, expected) in enumerate(zip(fused.split(rows, dim), parts, strict=True)):
        assert expected.any()
        torch.testing.assert_close(found, expected, rtol=0 if k < exact else 2.0**-8, atol=0)


@host_logic
def test_groups_of_one_shape_keep_their_own_splits_in_backward_too(device):
    params = random_parameters(device, BF16, [(24, 6)] * 3)
    splits = [(2, 1), (1, 1, 1), None]
    alone = [mpt.Muon([p], lr=0.02, split_sizes=split) for p, split in zip(clones(params), splits, strict=True)]
    opt = mpt.Muon([{"params": [p], "split_sizes": split} for p, split in zip(params, splits, strict=True)], lr=0.02)
    with opt.in_backward():
        sum(p.square().sum() for p in params).backward()
    for p, other in zip(params, alone, strict=True):
        (twin,) = parameters_of(other)
        twin.square().sum().backward()
        other.step()
        assert_equal(opt.master_weights(p), other.master_weights(twin))


# AdamW groups


def test_a_group_without_muon_is_adamw_under_the_same_clip(device):
    params = mixed_parameters(device)
    opt, adamw = mixed(params, max_grad_norm=1.0), mpt.AdamW(clones(params[-1:]), 0.02, weight_decay=0.1)
    adamw.max_grad_norm = 1.0
    (twin,) = parameters_of(adamw)
    for seed in range(2):
        train(opt, seed)
        assert_ulps(opt.grad_norm, true_norm(params), 4)
        twin.grad = params[-1].grad.clone()
        adamw.step(grad_norm=opt.grad_norm)
    assert opt.state[params[-1]].keys() == adamw.state[twin].keys()
    assert_ulps(opt.master_weights(params[-1]), adamw.master_weights(twin), 2)
    assert_ulps(opt.state[params[-1]]["exp_avg"], adamw.state[twin]["exp_avg"], 8, floor=0.01)


def test_an_adamw_group_has_adamws_defaults_unless_it_sets_them():
    a, b = random_parameters("cpu", BF16, [(3,), (3,)])
    groups = [{"params": [a], "use_muon": False}, {"params": [b], "use_muon": False, "betas": (0.5, 0.6), "eps": 0.1}]
    found = [(group["betas"], group["eps"]) for group in mpt.Muon(groups, eps=1e-3).param_groups]
    assert found == [((0.9, 0.999), 1e-8), ((0.5, 0.6), 0.1)]


@cases(
    "schedule",
    {
        "OneCycleLR": lambda opt: torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10),
        "CyclicLR": lambda opt: torch.optim.lr_scheduler.CyclicLR(opt, 0.01, 0.1, step_size_up=2),
    },
)
def test_a_scheduler_cycles_the_first_beta_of_an_adamw_group(schedule):
    params = mixed_parameters("cpu")
    opt, adamw = mixed(params), mpt.AdamW(twins := clones(params[-1:]), weight_decay=0.1)
    schedulers = [schedule(opt), schedule(adamw)]
    for seed in range(4):
        train(opt, seed)
        twins[0].grad = params[-1].grad.clone()
        adamw.step()
        for scheduler in schedulers:
            scheduler.step()
    assert_same_bits(opt.state[params[-1]], adamw.state[twins[0]])


@pytest.mark.parametrize("source", ["group", "checkpoint"])
def test_without_such_a_scheduler_an_adamw_group_ignores_its_momentum(source):
    params = mixed_parameters("cpu")
    opt, expected = mixed(params), mixed(clones(params))
    saved = through_a_file(opt.state_dict())
    (opt.param_groups if source == "group" else saved["param_groups"])[1]["momentum"] = 0.5
    if source == "checkpoint":
        opt.load_state_dict(saved)
    for each in (opt, expected):
        train(each, 0, 1)
    assert_same_bits(snapshot(opt), snapshot(expected))


# Checkpoints


@host_logic
@cases("dtype", {"from fp32": FP32, "from bf16": BF16})
def test_it_goes_on_from_torchs_checkpoint(device, dtype):
    options = {"lr": 0.03, "momentum": 0.8, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}
    source = torch.optim.Muon(random_parameters(device, dtype, SHAPES), **options)
    train(source, 0, 1)
    params = [parameter(p, device, BF16) for p in parameters_of(source)]
    ours, theirs = mpt.Muon(params), torch.optim.Muon(in_fp32(params))
    for opt in (ours, theirs):
        opt.load_state_dict(through_a_file(source.state_dict()))
    assert_same_updates(ours, theirs)


@host_logic
def test_torch_goes_on_from_its_checkpoint(device):
    params = random_parameters(device, BF16, SHAPES)
    ours, theirs = mpt.Muon(params, lr=0.03, momentum=0.8), torch.optim.Muon(in_fp32(params))
    train(ours, 0)
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    assert_same_updates(ours, theirs)


@pytest.mark.parametrize("way", ["state_dict", "pickle"])
def test_a_checkpoint_brings_its_split_and_coefficients(way):
    opt = mpt.Muon(params := random_parameters("cpu", BF16, [(24, 6)]), ns_coefficients=SCHEDULE, split_sizes=(2, 1))
    train(opt, 0)
    if way == "pickle":
        resumed = pickle.loads(pickle.dumps(opt))
    else:
        resumed = mpt.Muon(clones(params))
        assert "split_sizes" not in resumed.state_dict()["param_groups"][0]  # released distributed checkpoints lack it
        resumed.load_state_dict(through_a_file(opt.state_dict()))
    for each in (opt, resumed):
        train(each, 1)
    assert_same_bits(snapshot(resumed), snapshot(opt))


@cases(("saver", "loader"), {"from SGD": (torch.optim.SGD, mpt.Muon), "into SGD": (mpt.Muon, mpt.SGD)})
def test_sgds_momentum_is_not_taken_for_muons(saver, loader):
    params = random_parameters("cpu", BF16, SHAPES)
    with pytest.raises(ValueError, match="another kind of optimizer"):
        loader(params, lr=0.1, momentum=0.9).load_state_dict(saver(params, lr=0.1, momentum=0.9).state_dict())


# Bad input


@cases(
    ("shape", "options", "message"),
    {
        "vector": ((3,), {}, "'w' has shape .*use_muon=False"),
        "three dimensions": ((2, 3, 4), {}, "'w' has shape .*matrices='batch'"),
        "matrices": ((2, 3), {"matrices": "rows"}, "Invalid matrices"),
        "steps": ((2, 3), {"ns_steps": 100}, "Invalid ns_steps"),
        "coefficients": ((2, 3), {"ns_coefficients": (1, 2)}, "Invalid ns_coefficients"),
        "nan coefficient": ((2, 3), {"ns_coefficients": (1, 2, NAN)}, "Invalid ns_coefficients"),
        "short triple": ((2, 3), {"ns_coefficients": [(1, 2, 3), (1, 2)]}, "Invalid ns_coefficients"),
        "too few triples": ((2, 3), {"ns_coefficients": SCHEDULE, "ns_steps": 4}, "Invalid ns_steps: 4, beside 3"),
        "split of other rows": ((10, 3), {"split_sizes": (4, 1, 1)}, "'w' has 10 rows.* add up to 6"),
        "split of the columns": ((2, 3), {"split_sizes": (2, 1)}, "'w' has 2 rows"),
        "empty part": ((2, 3), {"split_sizes": (2, 0)}, "Invalid split_sizes"),
        "no parts": ((2, 3), {"split_sizes": ()}, "Invalid split_sizes"),
        "fractions": ((2, 3), {"split_sizes": (0.5, 0.5)}, "Invalid split_sizes"),
        "one number": ((2, 3), {"split_sizes": 2}, "Invalid split_sizes"),
        "adjustment": ((2, 3), {"adjust_lr_fn": "rms"}, "Invalid adjust_lr_fn"),
        "eps": ((2, 3), {"eps": -1}, "Invalid eps"),
        "momentum": ((2, 3), {"momentum": -1}, "Invalid momentum"),
        "betas": ((3,), {"use_muon": False, "betas": (0.9, 1.5)}, "Invalid beta"),
    },
)
def test_a_bad_group_is_refused_and_not_added(shape, options, message):
    good, bad = random_parameters("cpu", BF16, [(2, 3), shape])
    opt = mpt.Muon([("good", good)])
    with pytest.raises(ValueError, match=message):
        opt.add_param_group({"params": [("w", bad)], **options})
    assert len(opt.param_groups) == 1
