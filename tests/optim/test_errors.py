"""Bad input gets an error that names the parameter and a remedy, before anything is written."""

import pytest
import torch

import mpt
from tests.helpers import (
    BF16,
    FP16,
    NAN,
    assert_equal,
    assert_same_bits,
    attach_grad,
    cases,
    clones,
    host_logic,
    parameter,
    parameters_of,
    random_parameters,
    set_random_grads,
    snapshot,
    through_a_file,
    train,
)


def with_grad(data, grad=None):
    p = torch.nn.Parameter(data, requires_grad=data.is_floating_point() or data.is_complex())
    if grad is None:
        p.grad = torch.ones_like(data)
    else:
        attach_grad(p, grad)
    return p


def of_dtype(dtype):
    return lambda ones: with_grad(ones.to(dtype))


SUPPORTED_DTYPES = r"float32|fp32|\.float\(\)|cast_model"

# Each makes a bad parameter from a matrix of ones: (maker, error, a pattern for the remedy).
BAD_PARAMETERS = {
    "sparse-gradient": (lambda ones: with_grad(ones, ones.to_sparse()), TypeError, "dense|sparse=False"),
    "sparse-weight": (lambda ones: with_grad(ones.to_sparse(), ones.to_sparse()), TypeError, "dense"),
    "float64": (of_dtype(torch.float64), TypeError, SUPPORTED_DTYPES),
    "float64-gradient": (lambda ones: with_grad(ones, ones.double()), TypeError, SUPPORTED_DTYPES),
    "complex": (of_dtype(torch.complex64), TypeError, SUPPORTED_DTYPES + "|view_as_real"),
    "integer": (of_dtype(torch.int32), TypeError, SUPPORTED_DTYPES),
    "fp8": (of_dtype(torch.float8_e4m3fn), TypeError, SUPPORTED_DTYPES),
    "meta": (lambda ones: with_grad(ones.to("meta")), ValueError, "(?i)cpu|cuda|move|to_empty"),
    "expanded-weight": (lambda ones: with_grad(ones[:1].expand(2, 2)), ValueError, "clone|contiguous"),
}


@cases(("make", "error", "remedy"), BAD_PARAMETERS)
def test_a_bad_parameter_is_named_and_nothing_is_written(device, make, error, remedy):
    first, last = parameter([1.0], device, BF16, grad=1.0), parameter([1.0], device, grad=1.0)
    bad = make(torch.ones(2, 2, device=device))
    opt = mpt.AdamW([("first", first), ("fc.weight", bad), ("last", last)], lr=0.5)
    with pytest.raises(error, match=r"parameter 'fc\.weight'") as caught:
        opt.step()
    assert caught.match(remedy)
    assert (first.item(), last.item()) == (1.0, 1.0)
    assert not opt.state


@host_logic
@cases("make", {name: case[0] for name, case in BAD_PARAMETERS.items()})
def test_a_bad_parameter_without_a_gradient_is_left_alone(device, make):
    p, bad = parameter([1.0], device, grad=1.0), make(torch.ones(2, 2, device=device))
    bad.grad = None
    mpt.SGD([bad, p], lr=0.5).step()
    assert_equal(p, 0.5)


def sparse_gradient(p):
    p.grad = p.grad.to_sparse()


def float64_gradient(p):
    attach_grad(p, p.grad.double())


def shrunken_gradient(p):
    p.grad.data = p.grad.data[:1]


@host_logic
@cases(
    ("spoil", "error"),
    {
        "sparse": (sparse_gradient, TypeError),
        "float64": (float64_gradient, TypeError),
        "wrong-shape": (shrunken_gradient, ValueError),
    },
)
def test_a_run_continues_unharmed_after_a_bad_gradient(device, spoil, error):
    params = random_parameters(device, BF16, shapes=[(3,), (4,), (5,), (6,)])
    clean, opt = (mpt.AdamW([{"params": ps[:2]}, {"params": ps[2:]}]) for ps in (clones(params), params))
    train(clean, 1, 2)
    train(opt, 1)
    before = snapshot(opt)
    spoil(params[3])
    with pytest.raises(error, match=r"parameter 3\b"):
        opt.step()
    assert_same_bits(snapshot(opt), before)
    train(opt, 2)
    assert_same_bits(snapshot(opt), snapshot(clean))


@host_logic
@pytest.mark.parametrize("size", [2, 8])
def test_a_parameter_resized_under_its_state_is_refused(device, size):
    (p,) = random_parameters(device, shapes=[(4,)])
    opt = mpt.AdamW([p])
    train(opt, 1)
    p.data = torch.ones(size, device=device)
    set_random_grads([p])
    before = snapshot(opt)
    with pytest.raises(ValueError, match=r"parameter 0\b"):
        opt.step()
    assert_same_bits(snapshot(opt), before)


@host_logic
def test_a_state_tensor_of_the_wrong_shape_is_refused(device):
    params = random_parameters(device)
    opt = mpt.AdamW(params)
    train(opt, 1)
    opt.state[params[1]]["exp_avg"] = torch.zeros(1, device=device)
    before = snapshot(opt)
    with pytest.raises(ValueError, match=r"parameter 1\b") as caught:
        opt.step()
    assert caught.match("exp_avg")
    assert_same_bits(snapshot(opt), before)


@cases("second", {"identical": slice(0, 6), "partial": slice(5, 9), "contained": slice(2, 3)})
def test_distinct_parameters_that_overlap_are_refused(device, second):
    memory = torch.ones(9, device=device)
    opt = mpt.SGD([("encoder", with_grad(memory[:6])), ("decoder", with_grad(memory[second]))], lr=0.5)
    with pytest.raises(ValueError, match="'encoder'") as caught:
        opt.step()
    assert caught.match("'decoder'")
    assert_equal(memory, 1.0)


def test_an_fp16_weight_cannot_have_a_split_master(device):
    fine, narrow = parameter([1.0], device, BF16, grad=1.0), parameter([1.0], device, FP16, grad=1.0)
    with pytest.raises(ValueError, match=r"parameter 1\b") as caught:
        mpt.SGD([fine, narrow], lr=0.5, master="split").step()
    assert caught.match("fp32|auto")
    assert (fine.item(), narrow.item()) == (1.0, 1.0)


# (optimizer, options, a pattern for the option at fault)
BAD_GROUP_OPTIONS = {
    "negative-lr": ("SGD", dict(lr=-0.1), "lr|learning rate"),
    "nan-lr": ("AdamW", dict(lr=NAN), "lr|learning rate"),
    "lr-of-two-elements": ("AdamW", dict(lr=torch.ones(2)), "lr|learning rate"),
    "negative-momentum": ("SGD", dict(momentum=-0.1), "momentum"),
    "negative-sgd-decay": ("SGD", dict(weight_decay=-0.1), "weight_decay"),
    "negative-adam-decay": ("Adam", dict(weight_decay=-0.1), "weight_decay"),
    "negative-eps": ("Adam", dict(eps=-1e-8), "eps"),
    "negative-beta1": ("Adam", dict(betas=(-0.1, 0.9)), "beta"),
    "beta2-of-one": ("AdamW", dict(betas=(0.9, 1.0)), "beta"),
    "unknown-master": ("AdamW", dict(master="half"), "(?s)master.*split"),
    "differentiable": ("AdamW", dict(differentiable=True), "differentiable"),
}
each_bad_option = cases(("name", "options", "culprit"), BAD_GROUP_OPTIONS)


@each_bad_option
def test_a_bad_option_is_refused_by_the_constructor(name, options, culprit):
    with pytest.raises(ValueError, match=culprit):
        getattr(mpt, name)(random_parameters("cpu"), **options)


@cases("options", {"without-momentum": {}, "with-dampening": dict(momentum=0.9, dampening=0.1)})
def test_nesterov_needs_undamped_momentum(options):
    with pytest.raises(ValueError, match="Nesterov"):
        mpt.SGD(random_parameters("cpu"), nesterov=True, **options)


@each_bad_option
def test_a_group_with_a_bad_option_is_not_added(name, options, culprit):
    opt = getattr(mpt, name)(random_parameters("cpu"))
    with pytest.raises(ValueError, match=culprit):
        opt.add_param_group({"params": random_parameters("cpu"), **options})
    assert len(opt.param_groups) == 1


@each_bad_option
def test_a_bad_option_set_between_steps_is_refused_before_any_group_moves(name, options, culprit):
    opt = getattr(mpt, name)([{"params": random_parameters("cpu")} for _ in range(2)])
    train(opt, 1)
    before = snapshot(opt)
    opt.param_groups[1].update(options)
    with pytest.raises(ValueError, match=culprit):
        opt.step()
    assert_same_bits(snapshot(opt), before)


@pytest.mark.parametrize("limit", [0.0, -1.0, NAN])
def test_max_grad_norm_must_be_positive(limit):
    with pytest.raises(ValueError, match="max_grad_norm"):
        mpt.SGD(random_parameters("cpu"), max_grad_norm=limit)
    opt = mpt.SGD(random_parameters("cpu"), max_grad_norm=1.0)
    with pytest.raises(ValueError, match="max_grad_norm"):
        opt.max_grad_norm = limit
    assert opt.max_grad_norm == 1.0


def test_a_given_norm_must_be_one_number(device):
    p = parameter([1.0], device, grad=1.0)
    opt = mpt.SGD([p], lr=0.5)
    with pytest.raises(ValueError, match="grad_norm"):
        opt.step(grad_norm=torch.ones(2, device=device))
    assert_equal(p, 1.0)
    assert not opt.state


def test_masters_of_a_foreign_parameter_are_refused(device):
    opt = mpt.SGD(random_parameters(device, BF16))
    foreign = parameter([1.0], device, BF16)
    with pytest.raises(ValueError, match="optimizer"):
        opt.master_weights(foreign)
    with pytest.raises(ValueError, match="optimizer"):
        opt.set_master_weights(foreign, torch.zeros(1, device=device))
    assert_equal(foreign, 1.0)


def test_a_master_of_the_wrong_shape_is_refused(device):
    p = parameter(torch.ones(2, 3), device, BF16)
    opt = mpt.SGD([("fc.weight", p)])
    with pytest.raises(ValueError, match=r"parameter 'fc\.weight'"):
        opt.set_master_weights(p, torch.zeros(3, 2, device=device))
    assert_equal(p, 1.0)
    assert not opt.state


@cases(
    ("spoil", "culprit"),
    {
        "more-groups": (lambda saved: saved["param_groups"].append({"params": []}), "group"),
        "fewer-parameters": (lambda saved: saved["param_groups"][0]["params"].pop(), "group"),
        "wrong-shape": (lambda saved: saved["state"][1].update(exp_avg=torch.zeros(9)), r"parameter 1\b"),
        "missing-moment": (lambda saved: saved["state"][1].pop("exp_avg_sq"), r"parameter 1\b"),
    },
)
def test_a_mismatched_checkpoint_is_refused_whole(spoil, culprit):
    opt = mpt.AdamW(random_parameters("cpu", BF16), lr=0.1)
    train(opt, 1)
    checkpoint = through_a_file(opt.state_dict())
    spoil(checkpoint)
    opt.param_groups[0]["lr"] = 0.2
    train(opt, 2)
    before = snapshot(opt)
    with pytest.raises(ValueError, match=culprit):
        opt.load_state_dict(checkpoint)
    assert_same_bits(snapshot(opt), before)
    assert opt.param_groups[0]["lr"] == 0.2


@pytest.mark.backends("cuda")
def test_a_gradient_on_another_device_than_its_weight_is_refused(device):
    opt = mpt.SGD(random_parameters(device))
    train(opt, 1)
    p = parameters_of(opt)[1]
    p.grad.data = p.grad.data.cpu()
    with pytest.raises(ValueError, match=r"parameter 1\b"):
        opt.step()


@pytest.mark.parametrize("view", [lambda flat: flat[16:20], lambda flat: flat[:8:2]], ids=["offset", "strided"])
def test_a_gradient_whose_bucket_was_freed_is_an_error(view):
    p, flat = parameter([1.0] * 4, "cpu"), torch.ones(64)
    p.grad = view(flat)
    (opt := mpt.SGD([p], lr=0.5)).step()
    flat.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"gradient of parameter 0 .* freed"):
        opt.step()
    assert_equal(p, 0.5)


def test_a_refused_step_keeps_the_last_norm():
    p, q = parameter([0.0], "cpu", grad=5.0), parameter([0.0], "cpu", grad=1.0)
    (opt := mpt.Adam([p])).step()
    opt.add_param_group({"params": [q]})
    opt.state[q]["exp_avg"] = torch.ones(7)
    with pytest.raises(ValueError, match="exp_avg"):
        opt.step()
    assert opt.grad_norm == 5
