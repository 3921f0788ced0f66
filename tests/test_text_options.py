"""Options as a YAML file or a command line gives them: each is taken for what it says, or refused by name."""

import warnings
from typing import ClassVar

import pytest
import torch
import torch.distributed as dist

import mpt
from tests.helpers import BF16, FP16, FP32, assert_same_bits, cases, random_parameters, snapshot, train

NAMES = {"bf16": BF16, "bfloat16": BF16, "torch.float32": FP32, "fp32": FP32, "FP16": FP16, "half": FP16}


@pytest.mark.parametrize(("name", "dtype"), NAMES.items())
def test_a_name_stands_for_its_dtype_outside_the_optimizers(name, dtype):
    assert mpt.cast_model(torch.nn.Linear(2, 2).double(), name).weight.dtype == dtype
    assert mpt.cast_model(torch.nn.Linear(2, 2), BF16, grad_dtype=name).weight.grad_dtype == dtype
    assert mpt.PrecisionConfig(name, name) == mpt.PrecisionConfig(dtype, dtype)
    assert mpt.MixedPrecisionConfig(name) == mpt.MixedPrecisionConfig(dtype)
    assert mpt.select_dtype("cpu", override=name) == dtype
    assert mpt.FlatBuffer({"a": torch.ones(1, dtype=torch.float64)}, name).flat.dtype == dtype


@cases("in_group", {"constructor": False, "group": True})
@cases(
    ("text", "meant"),
    {
        "int8": ("{state_dtype: int8, betas: [0.8, 0.9]}", {"state_dtype": torch.int8, "betas": (0.8, 0.9)}),
        "lean": ("{state_dtype: torch.bfloat16, master: None}", {"state_dtype": BF16, "master": "none"}),
    },
)
def test_yaml_trains_and_resumes_on_the_bits_of_what_it_means(text, meant, in_group):
    def trained(options):
        torch.manual_seed(0)
        params = random_parameters("cpu", BF16, [(64, 64)])
        opt = mpt.AdamW([{"params": params, **options}]) if in_group else mpt.AdamW(params, **options)
        train(opt, 0)
        opt.load_state_dict(opt.state_dict())
        train(opt, 1)
        return snapshot(opt)

    assert_same_bits(trained(pytest.importorskip("yaml").safe_load(text)), trained(meant))


class Descent(mpt.Optimizer):
    hyperparameters: ClassVar = {"lr": 0.1, "signed": False, "gains": (1.0, 1.0)}

    @staticmethod
    def rule(w, g, state, hp, step):
        return w - hp.lr * hp.gains[0] * (g.sign() if hp.signed else g)


REFUSED = [
    (mpt.AdamW, "lr", "1e-4", r"1\.0e-4"),
    (mpt.AdamW, "betas", [0.9, "999e-3"], r"1\.0e-4"),
    (mpt.AdamW, "betas", "(0.9, 0.99)", "pass a pair"),
    (mpt.AdamW, "clip_value", "1e-2", r"1\.0e-4"),
    (mpt.AdamW, "master", None, "the string 'none'"),
    (mpt.AdamW, "state_dtype", "fp8", "its name"),
    (mpt.AdamW, "amsgrad", "False", "count as true"),
    (mpt.AdamW, "maximize", "false", "count as true"),
    (mpt.AdamW, "replicated", "no", "count as true"),
    (mpt.SGD, "nesterov", "False", "count as true"),
    (mpt.Muon, "use_muon", "False", "count as true"),
    (Descent, "lr", "1e-4", r"1\.0e-4"),
    (Descent, "gains", ["1e-1", 1], r"1\.0e-4"),
    (Descent, "signed", "False", "count as true"),
]


@pytest.mark.parametrize(("kind", "key", "value", "remedy"), REFUSED)
def test_text_that_would_be_misread_is_refused_by_name(kind, key, value, remedy):
    with pytest.raises((TypeError, ValueError), match=f"{key}.*{remedy}"):
        kind([{"params": [torch.nn.Parameter(torch.ones(2, 2))], key: value}])


def test_the_text_false_is_refused_outside_the_optimizers():
    with pytest.raises(TypeError, match="buffers"):
        mpt.cast_model(torch.nn.Linear(2, 2), BF16, buffers="False")
    with pytest.raises(TypeError, match="allow_override"):
        mpt.PrecisionConfig(allow_override="False")
    with pytest.raises(TypeError, match="count as true"):
        mpt.LossScaler(enabled="False")
    with pytest.raises(TypeError, match="count as true"):
        mpt.SGD([torch.nn.Parameter(torch.ones(1))], skip_nonfinite="False")
    with pytest.raises(TypeError, match="dynamic"):
        mpt.MixedPrecisionConfig(dynamic="False")
    with pytest.raises(TypeError, match="dynamic"):
        mpt.LossScaler(dynamic="False")
    with pytest.raises(TypeError, match="replicated"):
        mpt.MasterOptimizer(torch.optim.SGD, [{"params": torch.nn.Parameter(torch.ones(1)), "replicated": "False"}])


def test_wider_gradients_get_a_warning_only_in_a_distributed_run():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mpt.cast_model(torch.nn.Linear(2, 2), BF16, grad_dtype=FP32)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            mpt.cast_model(torch.nn.Linear(2, 2), FP32, grad_dtype=FP32)
            with pytest.warns(UserWarning, match=r"grad_dtype.*accumulate\(\)"):
                mpt.cast_model(torch.nn.Linear(2, 2), BF16, grad_dtype=FP32)
        finally:
            dist.destroy_process_group()
