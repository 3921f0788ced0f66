"""Each setting of the Trainer reaches mpt's optimizer, or gets a warning that names it."""

from functools import partial
from typing import ClassVar

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import mpt
from tests.frameworks.huggingface.common import DATASET, forget_accelerate, tiny_model, transformers
from tests.helpers import BF16, FP32, assert_same_bits, cases, host_logic, snapshot

pytestmark = [host_logic, pytest.mark.filterwarnings("error:mpt.TrainerMixin")]


class Fused(mpt.TrainerMixin, transformers.Trainer):
    pass


@pytest.fixture
def make(tmp_path, device):
    def make(given=None, *, built=None, trainer=Fused, dtype=FP32, **settings):
        forget_accelerate()
        defaults = {"max_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 7e-5, "save_strategy": "no"}
        quiet = {"use_cpu": device.type == "cpu", "report_to": "none", "disable_tqdm": True}
        args = transformers.TrainingArguments(tmp_path, **defaults | quiet | settings)
        model = tiny_model(dtype).to(args.device)
        optimizers = built and built(model.parameters()), None
        return trainer(model, args, train_dataset=DATASET, optimizer_cls_and_kwargs=given, optimizers=optimizers)

    return make


def assert_options(trainer, expected):
    for group in trainer.create_optimizer().param_groups:
        assert {key: group[key] for key in expected} == expected


class Wider(mpt.AdamW):
    hyperparameters: ClassVar = mpt.AdamW.hyperparameters | {"gain": 1.0}


class Fixed(mpt.AdamW):
    def __init__(self, params):
        super().__init__(params, lr=0.5)


class Wrapped(mpt.MasterOptimizer):
    def __init__(self, params, **options):
        super().__init__(torch.optim.RAdam, params, **options)


class Descent(mpt.Optimizer):
    hyperparameters: ClassVar = {"lr": 0.1}

    @staticmethod
    def rule(w, g, state, hp, step):
        return w - hp.lr * g


ADAMS = {"adam_beta1": 0.8, "adam_epsilon": 1e-4}
FROM_ARGS = {"lr": 7e-5, "betas": (0.8, 0.999), "eps": 1e-4}


@cases(
    ("given", "settings", "expected"),
    {
        "class": ((mpt.AdamW, {"state_dtype": torch.int8}), ADAMS, FROM_ARGS | {"state_dtype": torch.int8}),
        "own-options-hold": ((mpt.AdamW, {"lr": 0.1, "eps": 0.5}), ADAMS, FROM_ARGS | {"lr": 0.1, "eps": 0.5}),
        "wrapped": ((Wrapped, {}), {}, {"lr": 7e-5}),
        "lamb": ((mpt.Lamb, {}), ADAMS, FROM_ARGS),
        "lamb-keeps-its-defaults": ((mpt.Lamb, {}), {}, {"lr": 7e-5, "eps": 1e-6}),
        "subclass": ((Wider, {}), {"optim_args": "gain=2"}, {"lr": 7e-5, "gain": 2}),
        "constructor-without-options": ((Fixed, {}), {"learning_rate": 5e-5}, {"lr": 0.5}),
        "optim_args": (
            None,
            {"optim_args": "master=none, betas=(0.5, 0.6),amsgrad=false,eps=1e-5,ema_decay=0.9,clip_value=None"},
            {"master": "none", "betas": (0.5, 0.6), "amsgrad": False, "eps": 1e-5, "ema_decay": 0.9},
        ),
        "optim_args-over-optim": (
            None,
            {"optim": "adamw_8bit", "optim_args": "state_dtype=bf16"},
            {"state_dtype": "bf16"},
        ),
    },
)
def test_settings_reach_the_optimizer(make, given, settings, expected):
    trainer = make(given, **settings)
    assert_options(trainer, expected)
    assert trainer.optimizer_cls_and_kwargs is given


def test_settings_reach_the_optimizer_that_a_subclass_chooses(make):
    class Choosing(Fused):
        def get_optimizer_cls_and_kwargs(self, args, model=None):
            return mpt.Lion, {}

    assert_options(make(trainer=Choosing, optim_args="master=none"), {"lr": 7e-5, "master": "none"})


@cases(
    ("optim", "kind", "expected"),
    {
        "adamw": ("adamw_torch", mpt.AdamW, {"state_dtype": FP32}),
        "8-bit": ("adamw_8bit", mpt.AdamW, {"state_dtype": torch.int8}),
        "lion": ("lion_8bit", mpt.Lion, {"state_dtype": torch.int8, "betas": (0.9, 0.999)}),
        "rmsprop": ("rmsprop_bnb_32bit", mpt.RMSprop, {"state_dtype": FP32}),
        "sgd": ("sgd", mpt.SGD, {}),
        "adafactor": ("adafactor", mpt.Adafactor, {"scale_parameter": False}),
        "schedule-free": ("schedule_free_adamw", mpt.AdamWScheduleFree, {"warmup_steps": 3}),
    },
)
def test_optim_chooses_the_counterpart(make, optim, kind, expected):
    trainer = make(optim=optim, warmup_steps=3)
    assert type(trainer.create_optimizer()) is kind
    assert_options(trainer, {"lr": 7e-5, **expected})


@pytest.mark.thorough
@cases(
    ("optim", "optim_args"),
    {
        "adafactor": ("adafactor", None),
        "schedule-free": ("schedule_free_adamw", "r=0.5,weight_lr_power=1"),
        "sgd": ("sgd", "momentum=0.9,nesterov=true"),
        "rmsprop": ("rmsprop", "alpha=0.9,eps=1e-4"),
    },
)
def test_a_counterpart_moves_the_matrices_as_the_stock_trainer_does(make, optim, optim_args):
    """Not the biases: that of the attention's keys has only rounding errors for a gradient."""
    if optim.startswith("schedule_free"):
        pytest.importorskip("schedulefree")

    def moved(trainer):
        settings = {"learning_rate": 1e-2, "weight_decay": 0.1, "warmup_steps": 2, "max_steps": 5}
        trainer = make(trainer=trainer, optim=optim, optim_args=optim_args, **settings)
        before = torch.cat([p.detach().flatten() for p in trainer.model.parameters() if p.ndim == 2])
        trainer.train()
        return torch.cat([p.detach().flatten() for p in trainer.model.parameters() if p.ndim == 2]) - before

    expected = moved(transformers.Trainer)
    assert (moved(Fused) - expected).norm() < 1e-4 * expected.norm()


@cases(
    ("settings", "named"),
    {
        "no-counterpart": ({"optim": "adagrad"}, r"args\.optim='adagrad'"),
        "no-rate": ({"given": (Fixed, {})}, "learning_rate"),
        "no-decay": ({"given": (Descent, {}), "weight_decay": 0.1}, r"args\.weight_decay"),
        "paging": ({"optim": "paged_adamw_8bit"}, "paging"),
        "unknown-option": ({"optim_args": "rank=64"}, "rank in args"),
        "weight-decay": ({"optim_args": "weight_decay=0.3"}, "weight_decay"),
        "own-weight-decay": ({"given": (mpt.AdamW, {"weight_decay": 0.3})}, "weight_decay"),
        "betas": ({"optim": "sgd", "adam_beta1": 0.5}, "adam_beta1"),
        "another-eps": ({"optim": "adafactor", "adam_epsilon": 1e-3}, "adam_epsilon"),
        "set-twice": ({"given": (mpt.AdamW, {"master": "fp32"}), "optim_args": "master=none"}, "master in args"),
        "optim-and-class": ({"given": (mpt.AdamW, {}), "optim": "adamw_8bit"}, r"args\.optim="),
        "optim-and-optimizer": ({"built": mpt.AdamW, "optim": "adamw_8bit"}, r"args\.optim="),
        "optim_args-and-optimizer": ({"built": mpt.AdamW, "optim_args": "master=none"}, "optim_args"),
    },
)
def test_a_setting_that_cannot_be_honoured_is_named(make, settings, named):
    with pytest.warns(UserWarning, match=f"ignores .*{named}"):
        make(**settings).create_optimizer()


@pytest.mark.parametrize("text", ["int8", "betas=0.9,0.95", "master="])
def test_malformed_optim_args_are_refused(make, text):
    with pytest.raises(ValueError, match="Invalid optim_args"):
        make(optim_args=text).create_optimizer()


def distance_trained(trainer):
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters())
    trainer.train()
    return (torch.nn.utils.parameters_to_vector(trainer.model.parameters()) - before).norm().item()


@pytest.mark.parametrize(("ours", "theirs"), [(0.01, 1.0), (1.0, 0.01), (0.01, 0)])
def test_the_smaller_clip_holds(make, ours, theirs):
    trainer = make(built=partial(mpt.SGD, lr=1, max_grad_norm=ours), max_grad_norm=theirs)
    assert distance_trained(trainer) == pytest.approx(0.01, rel=1e-3)


def test_the_trainers_clip_can_be_raised_up_to_the_optimizers(make):
    trainer = make(built=partial(mpt.SGD, lr=1, max_grad_norm=0.03), max_grad_norm=0.01)
    for limit, expected in ((0.01, 0.01), (0.02, 0.02), (1.0, 0.03)):
        trainer.args.max_grad_norm = limit
        assert distance_trained(trainer) == pytest.approx(expected, rel=1e-3)


SAVING = {"dtype": BF16, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}


@pytest.mark.parametrize("optim", ["adafactor", "adamw_8bit"])
def test_a_released_runs_checkpoint_goes_on_as_adamw(make, tmp_path, optim):
    """The releases built what the default builds today, whatever `optim` said."""
    (unbroken := make(**SAVING)).train()
    resumed = make(optim=optim, **SAVING)
    with pytest.warns(UserWarning, match=f"{optim}.*goes on as AdamW"):
        resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_same_bits(snapshot(resumed.optimizer), snapshot(unbroken.optimizer))
    with pytest.warns(UserWarning, match="goes on as AdamW"):
        make(optim=optim, **SAVING | {"max_steps": 3}).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("optim", [pytest.param("adafactor", marks=pytest.mark.thorough), "adamw_8bit"])
def test_a_counterparts_own_checkpoint_resumes_on_the_same_bits(make, tmp_path, optim):
    (unbroken := make(optim=optim, **SAVING)).train()
    (resumed := make(optim=optim, **SAVING)).train(str(tmp_path / "checkpoint-1"))
    assert_same_bits(snapshot(resumed.optimizer), snapshot(unbroken.optimizer))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@cases(
    ("kind", "expected"),
    {
        "fp32": (mpt.AdamW, True),
        "int8": (partial(mpt.AdamW, state_dtype="int8"), False),
        "torch": (torch.optim.AdamW, False),
    },
)
def test_a_released_run_is_recognised_in_the_layout_that_accelerate_saves_for_fsdp(tmp_path, kind, expected):
    model = torch.nn.Linear(2, 2)
    state = {"optimizer": get_optimizer_state_dict(model, kind(model.parameters()))}
    dcp.save(state, checkpoint_id=tmp_path / "optimizer_0")
    assert mpt.huggingface._holds_fp32_adamw(tmp_path) == expected
