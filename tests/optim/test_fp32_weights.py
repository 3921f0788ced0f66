"""`master_state_dict` and `load_master_state_dict`: the weights in fp32, out and in."""

import pytest
import torch

import mpt
from tests.frameworks.recipes import run_recipe
from tests.helpers import (
    BF16,
    FP32,
    assert_equal,
    assert_same_bits,
    cases,
    each_format,
    through_a_file,
)
from tests.optim.tied_model import Model, everything, make, train, trained


@each_format
def test_the_export_has_the_models_keys_and_copies_of_the_masters(dtype, master):
    model, opt = trained(dtype, master)
    before, state = everything(model, opt), opt.master_state_dict(model)
    assert list(state) == list(model.state_dict())
    Model().load_state_dict(state)
    for name, buffer in model.named_buffers():
        assert_equal(state[name], buffer)
    for name, p in model.named_parameters(remove_duplicate=False):
        assert_equal(state[name], opt.master_weights(p))
        state[name].zero_()
    assert_same_bits(everything(model, opt), before)


@each_format
@pytest.mark.parametrize("order", ["weights-first", "optimizer-first"])
def test_a_run_resumes_from_safetensors(tmp_path, order, dtype, master):
    (model, opt), (new_model, new_opt) = trained(dtype, master), make(dtype, master)
    path, saved = tmp_path / "model.safetensors", through_a_file(opt.state_dict())
    run_recipe("checkpoints.md", "save_file", dict(model=model, opt=opt, path=path))
    if order == "optimizer-first":
        new_opt.load_state_dict(saved)
    run_recipe("checkpoints.md", "load_file", dict(model=new_model, opt=new_opt, path=path))
    assert_same_bits(new_opt.master_state_dict(new_model), opt.master_state_dict(model))
    assert_same_bits(new_model.state_dict(), model.state_dict())
    assert new_model.head.weight is new_model.embedding.weight
    assert new_model.frozen not in new_opt.state
    if order == "weights-first":
        new_opt.load_state_dict(saved)
    train(opt, 2)
    train(new_opt, 2)
    assert_same_bits(everything(new_model, new_opt), everything(model, opt))


@cases(("saved", "loaded"), {"split-to-full": ("split", "fp32"), "full-to-split": ("fp32", "split")})
def test_fp32_weights_are_exact_after_a_checkpoint_with_another_master(saved, loaded):
    (model, opt), (new_model, new_opt) = trained(BF16, saved), make(BF16, loaded)
    new_opt.load_state_dict(opt.state_dict())
    new_opt.load_master_state_dict(new_model, opt.master_state_dict(model))
    train(opt, 2)
    train(new_opt, 2)
    assert_same_bits(new_opt.master_state_dict(new_model), opt.master_state_dict(model))


def test_parameters_outside_the_optimizer_pass_as_they_are():
    source, target = (mpt.cast_model(Model(), BF16) for _ in range(2))
    state = mpt.SGD([source.transposed]).master_state_dict(source)
    assert (state["transposed"].dtype, state["head.bias"].dtype) == (FP32, BF16)
    mpt.SGD([target.transposed]).load_master_state_dict(target, state)
    assert_same_bits(target.state_dict(), source.state_dict())


@cases(
    ("spoil", "error", "culprit"),
    {
        "missing": (lambda state: state.pop("head.bias"), ValueError, "head.bias"),
        "missing-buffer": (lambda state: state.pop("table"), ValueError, "table"),
        "unknown": (lambda state: state.update(extra=torch.ones(1)), ValueError, "extra"),
        "shape": (lambda state: state.update({"head.bias": torch.ones(1)}), ValueError, "head.bias"),
        "buffer-shape": (lambda state: state.update(table=torch.ones(5)), ValueError, "table"),
        "integers": (lambda state: state.update({"head.bias": torch.arange(8)}), TypeError, "head.bias"),
        "no-tensor": (lambda state: state.update({"head.bias": None}), TypeError, "head.bias"),
        "no-data": (lambda state: state.update({"head.bias": torch.ones(8, device="meta")}), ValueError, "head.bias"),
        "sparse": (lambda state: state.update(table=torch.ones(4).to_sparse()), ValueError, "table"),
    },
)
def test_fp32_weights_that_do_not_fit_are_refused_whole(spoil, error, culprit):
    model, opt = trained()
    before, state = everything(model, opt), Model().state_dict()
    spoil(state)
    with pytest.raises(error, match=culprit):
        opt.load_master_state_dict(model, state)
    assert_same_bits(everything(model, opt), before)


def test_another_model_is_refused():
    (_, opt), other = make(), Model()
    with pytest.raises(ValueError, match="none of this optimizer's parameters"):
        opt.master_state_dict(other)
    with pytest.raises(ValueError, match="none of this optimizer's parameters"):
        opt.load_master_state_dict(other, other.state_dict())
