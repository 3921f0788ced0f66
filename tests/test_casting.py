"""`cast_model` changes dtypes and nothing else, and loses no bit when it is given an optimizer."""

import copy
import re

import pytest
import torch
from torch import nn

import mpt
from tests.helpers import BF16, FP16, FP32, assert_equal, through_a_file, train


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LayerNorm(4))
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("table", torch.rand(4), persistent=False)

    def forward(self):
        tokens = torch.arange(7, device=self.table.device)
        return self.head(self.body(self.embedding(tokens))).float().square().mean()


def names_in(model, dtype):
    return {name for name, p in model.named_parameters() if p.dtype == dtype}


def assert_same_state(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_parameters_keep_identity_and_ties_and_the_model_runs(device, dtype):
    model = Net()
    parameters, before = list(model.parameters()), copy.deepcopy(model)
    assert mpt.cast_model(model, dtype, device=device) is model
    assert all(p is q for p, q in zip(model.parameters(), parameters, strict=True))
    assert model.head.weight is model.embedding.weight
    assert names_in(model, FP32) == {"body.1.weight", "body.1.bias"}
    assert torch.equal(model.head.weight, before.head.weight.to(device, dtype))
    model().backward()
    assert all(p.grad.dtype == p.dtype for p in parameters)


def test_the_default_is_fp32_on_the_cpu_and_16_bits_on_a_gpu(device):
    model = mpt.cast_model(Net().double(), device=device)
    if device.type == "cpu":
        assert model.head.weight.dtype == FP32
    else:
        assert model.head.weight.dtype == (BF16 if torch.cuda.is_bf16_supported(including_emulation=False) else FP16)


def test_layout_and_frozenness_survive():
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last).requires_grad_(False)
    mpt.cast_model(model, BF16, grad_dtype=FP32)
    assert model.weight.is_contiguous(memory_format=torch.channels_last)
    assert not model.weight.requires_grad


def test_integer_complex_and_8_bit_parameters_are_left_alone():
    dtypes = [torch.int8, torch.complex64, torch.float8_e4m3fn]
    model = nn.ParameterList(nn.Parameter(torch.ones(2).to(dtype), requires_grad=False) for dtype in dtypes)
    assert [p.dtype for p in mpt.cast_model(model, BF16)] == dtypes


def test_a_model_on_the_meta_device_can_be_cast():
    assert mpt.cast_model(nn.Linear(2, 2, device="meta"), FP16).weight.dtype == FP16


def test_a_recurrent_layer_runs_after_the_cast(device):
    model = mpt.cast_model(nn.GRU(3, 3), BF16, device=device)
    assert model(torch.ones(2, 3, dtype=BF16, device=device))[0].dtype == BF16


@pytest.mark.parametrize(
    ("keep_fp32", "modules"),
    [
        (None, []),
        ((), []),
        (nn.LayerNorm, ["body.2"]),
        ("body", ["body.0", "body.1", "body.2"]),
        (["*.0", nn.BatchNorm1d], ["body.0", "body.1"]),
        ("head", ["embedding"]),
    ],
)
def test_keep_fp32_takes_classes_and_globs_and_covers_children_and_ties(keep_fp32, modules):
    model = mpt.cast_model(Net(), BF16, keep_fp32=keep_fp32)
    assert names_in(model, FP32) == {name for name, _ in model.named_parameters() if name.rpartition(".")[0] in modules}


def test_the_class_that_the_message_suggests_runs_without_autocast(device):
    with pytest.raises(TypeError) as caught:
        mpt.cast_model(Net(), BF16, keep_fp32=True)
    kind = getattr(nn, re.search(r"\[nn\.(\w+)", str(caught.value))[1])
    assert issubclass(kind, nn.modules.batchnorm._BatchNorm)  # A CPU would let LayerNorm pass too.
    model = mpt.cast_model(kind(2), BF16, keep_fp32=kind, device=device)
    assert model(torch.ones(2, 2, 2, 2, dtype=BF16, device=device)).dtype == BF16


def test_a_kept_layer_norm_runs_under_autocast(device):
    model = mpt.cast_model(Net(), BF16, keep_fp32=[nn.BatchNorm1d, nn.LayerNorm], device=device)
    with torch.autocast(device.type, BF16):
        assert model().isfinite()


def test_a_glob_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="'norm' matches no module"):
        mpt.cast_model(Net(), BF16, keep_fp32="norm")


def test_a_kept_module_that_was_16_bit_becomes_fp32_with_its_statistics():
    model = mpt.cast_model(Net().bfloat16(), BF16)
    assert model.body[1].weight.dtype == model.body[1].running_var.dtype == FP32
    assert model().isfinite()


def test_buffers_are_cast_on_request_and_stay_shared_and_out_of_checkpoints():
    model = Net()
    model.body.register_buffer("table", model.table)
    assert mpt.cast_model(model, BF16).table.dtype == FP32
    mpt.cast_model(model, BF16, buffers=True)
    assert model.table.dtype == BF16
    assert model.body.table is model.table
    assert "table" not in model.state_dict()
    assert model.body[1].running_mean.dtype == FP32
    assert model.body[1].num_batches_tracked.dtype == torch.int64


@pytest.mark.parametrize(("grad_dtype", "expected"), [(None, BF16), (FP32, FP32)])
def test_existing_gradients_are_cast_and_go_on_accumulating(grad_dtype, expected):
    model = nn.Linear(3, 1, bias=False)
    loss = model.weight.sum()  # Keeps the fp32 graph alive across the cast.
    loss.backward()
    mpt.cast_model(model, BF16, grad_dtype=grad_dtype)
    model.weight.sum().backward()
    torch.testing.assert_close(model.weight.grad, torch.full((1, 3), 2.0, dtype=expected))


def test_fp32_gradients_add_512_ones_exactly():
    model = mpt.cast_model(nn.Linear(1, 1), BF16, grad_dtype=FP32)
    for _ in range(512):
        model.bias.sum().backward()
    assert model.bias.grad.item() == 512


def test_gradients_follow_later_casts_unless_their_dtype_was_set_apart():
    assert mpt.cast_model(nn.Linear(1, 1), BF16, grad_dtype=BF16).float().weight.grad_dtype == FP32
    model = mpt.cast_model(nn.Linear(1, 1), BF16, grad_dtype=FP32)
    assert mpt.cast_model(model, FP16).weight.grad_dtype == FP32


@pytest.mark.parametrize("dtypes", [[BF16], [FP16], [BF16, FP16], [FP16, BF16, FP32]], ids=str)
def test_an_optimizer_keeps_every_bit_through_any_casts(device, dtypes):
    model = Net()
    before = [p.detach().to(device, copy=True) for p in model.parameters()]
    optimizer = mpt.AdamW(model.parameters())
    for dtype in dtypes:
        mpt.cast_model(model, dtype, device=device, optimizer=optimizer)
        assert model.head.weight.dtype == dtype
        for p, value in zip(model.parameters(), before, strict=True):
            assert torch.equal(optimizer.master_weights(p), value)


def test_a_cast_in_the_middle_of_training_keeps_the_moments(device):
    models = [nn.Linear(5, 3, device=device)]
    models.append(copy.deepcopy(models[0]))
    optimizers = [mpt.AdamW(model.parameters(), lr=0.01) for model in models]
    for index, value in enumerate([1.0, -0.5, 0.25]):
        if index == 1:
            mpt.cast_model(models[0], BF16, optimizer=optimizers[0])
        for model, optimizer in zip(models, optimizers, strict=True):
            for p in model.parameters():
                p.grad = torch.full_like(p, value)
            optimizer.step()
    assert torch.equal(optimizers[0].master_weights(models[0].weight), models[1].weight)


def test_frozen_parameters_get_no_state(device):
    model = nn.Linear(2, 2, device=device)
    model.bias.requires_grad_(False)
    optimizer = mpt.AdamW(model.parameters())
    mpt.cast_model(model, BF16, optimizer=optimizer)
    assert model.bias.dtype == BF16
    assert model.bias not in optimizer.state


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda _: {"precision": torch.float64}, ValueError, "precision must be"),
        (lambda _: {"precision": "bf17"}, ValueError, "torch.bfloat16"),
        (lambda _: {"precision": 16}, TypeError, "precision must be"),
        (lambda _: {"grad_dtype": torch.int32}, ValueError, "grad_dtype must be"),
        (lambda _: {"device": "abacus"}, ValueError, "mpt info"),
        (lambda _: {"device": "cuda:99"}, ValueError, "mpt info"),
        (lambda _: {"device": "meta"}, ValueError, "move the model first"),
        (lambda m: {"keep_fp32": m.body}, TypeError, "classes and name globs"),
        (lambda _: {"keep_fp32": [int]}, TypeError, "classes and name globs"),
        (lambda _: {"keep_fp32": True}, TypeError, "classes and name globs"),
        (lambda m: {"optimizer": torch.optim.SGD(m.parameters())}, TypeError, "mpt optimizer"),
        (lambda _: {"optimizer": mpt.SGD(Net().parameters())}, ValueError, "none of this model's"),
        (lambda m: {"optimizer": mpt.SGD(m.parameters(), master="split")}, ValueError, "embedding.weight"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    model = Net()
    before = copy.deepcopy(model)
    with pytest.raises(error, match=message):
        mpt.cast_model(model, **{"precision": FP16} | arguments(model))
    assert_same_state(model, before)


def test_a_weight_too_large_for_fp16_is_named_and_nothing_changes():
    model = Net()
    model.body[2].bias.data[0] = 1e5
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"'body\.2\.bias'.*bfloat16"):
        mpt.cast_model(model, FP16)
    assert_same_state(model, before)


def test_a_lazy_module_is_refused():
    with pytest.raises(ValueError, match=r"'weight'.*forward pass"):
        mpt.cast_model(nn.LazyLinear(2), BF16)


def test_parameters_in_place_of_a_model_are_refused():
    with pytest.raises(TypeError, match="the model itself"):
        mpt.cast_model(Net().parameters(), BF16)


def test_cast_model_keeps_the_fp32_weights_if_the_state_cannot_be_made(monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    model = torch.nn.Linear(4, 4)
    opt, before = mpt.AdamW(model.parameters()), model.weight.detach().clone()
    monkeypatch.setattr("mpt.optim.state.tensors.allocate", out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        mpt.cast_model(model, BF16, optimizer=opt)
    assert_equal(model.weight, before)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_checkpoints_may_be_loaded_before_the_cast(dtype):
    model = mpt.cast_model(torch.nn.Linear(4, 4), dtype)
    train(opt := mpt.AdamW(model.parameters()), 1, 2)
    resumed = torch.nn.Linear(4, 4)
    resumed.load_state_dict(model.state_dict())
    (resumed_opt := mpt.AdamW(resumed.parameters())).load_state_dict(through_a_file(opt.state_dict()))
    mpt.cast_model(resumed, dtype, optimizer=resumed_opt)
    assert_equal(resumed_opt.master_weights(resumed.weight), opt.master_weights(model.weight))


@pytest.mark.parametrize(("dtype", "master"), [(BF16, "split"), (BF16, "fp32"), (FP16, "fp32")])
@pytest.mark.parametrize("frozen", [True, False])
def test_a_run_resumes_from_a_checkpoint_saved_just_after_a_cast_to_fp32(dtype, master, frozen):
    model = mpt.cast_model(nn.Linear(4, 4), dtype)
    train(opt := mpt.AdamW(model.parameters(), master=master), 1, 2)
    opt.zero_grad()
    model.weight.requires_grad_(not frozen)
    mpt.cast_model(model, FP32, optimizer=opt)
    (other := nn.Linear(4, 4)).load_state_dict(model.state_dict())
    (resumed := mpt.AdamW(other.parameters(), master=master)).load_state_dict(through_a_file(opt.state_dict()))
    model.weight.requires_grad_()
    for each in (opt, resumed):
        train(each, 3)
    assert_same_state(other, model)
