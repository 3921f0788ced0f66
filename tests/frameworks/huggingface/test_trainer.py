"""The Trainer's recipes of docs/huggingface.md, run as printed there against the real Trainer."""

from functools import partial

import pytest
import torch

import mpt
from tests.frameworks.huggingface.common import (
    DATASET,
    STEPS,
    SWAP,
    SWAPPABLE,
    TRAINER,
    Witness,
    accelerate,
    each_precision,
    each_swappable_precision,
    forget_accelerate,
    run,
    spoil,
    tiny_model,
    transformers,
)
from tests.helpers import BF16, FP16, FP32, assert_same_bits, cases, host_logic, snapshot

pytestmark = host_logic


@pytest.fixture
def make_trainer(tmp_path, device):
    def make(code, dtype, autocast, seed=0, dropout=0.0, adapt=lambda model: model, **options):
        forget_accelerate()
        defaults = {
            "max_steps": STEPS,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "learning_rate": 2e-3,
            "weight_decay": 0.1,
            "max_grad_norm": 0.25,
            "logging_steps": 1,
            "save_strategy": "no",
        }
        args = transformers.TrainingArguments(
            tmp_path,
            bf16=autocast == "bf16",
            fp16=autocast == "fp16",
            use_cpu=device.type == "cpu",
            report_to="none",
            disable_tqdm=True,
            **defaults | options,
        )
        return run(code, model=adapt(tiny_model(dtype, seed, dropout)), args=args, dataset=DATASET).trainer

    return make


def logged(trainer, key=None):
    return [entry[key] if key else entry for entry in trainer.state.log_history if "loss" in entry]


STOCK = "from transformers import Trainer; trainer = Trainer(model, args, train_dataset=dataset)"

# What users of the first release copied into their programs.
PASTED = """
import mpt
from transformers import Trainer

class FusedTrainer(Trainer):
    def get_optimizer_cls_and_kwargs(self, args, model=None):
        betas = args.adam_beta1, args.adam_beta2
        return mpt.AdamW, {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}

    def _clip_grad_norm(self, model):
        self.optimizer.optimizer.max_grad_norm = self.args.max_grad_norm

    def _get_grad_norm(self, model, grad_norm=None):
        return None

    def log(self, logs, start_time=None):
        if "loss" in logs:
            fused = self.optimizer.optimizer
            logs.update(grad_norm=fused.grad_norm.item(), skipped_steps=fused.skipped_steps)
        super().log(logs, start_time)

trainer = FusedTrainer(model, args, train_dataset=dataset)
if trainer.accelerator.scaler:
    trainer.accelerator.scaler = mpt.LossScaler()
"""


@each_precision
def test_the_trainer_recipe_clips_in_the_step_and_logs_norm_and_skip(make_trainer, monkeypatch, dtype, autocast):
    trainer = make_trainer(TRAINER, dtype, autocast)
    monkeypatch.delattr(accelerate.Accelerator, "clip_grad_norm_")  # no pass of the Trainer's own is left
    witness = Witness(trainer.create_optimizer(), trainer.accelerator)
    seen = set()
    trainer.model.lm_head.register_forward_hook(lambda _, __, logits: seen.add(logits.dtype))
    spoil(trainer.model, 4)
    trainer.train()
    witness.check(logged(trainer), 0.25)
    assert seen == {FP16 if autocast == "fp16" else BF16}


def test_the_trainer_recipe_does_not_clip_at_zero_and_trains_twice(make_trainer):
    trainer = make_trainer(TRAINER, BF16, "no", max_grad_norm=0, max_steps=1)
    witness = Witness(trainer.create_optimizer(), trainer.accelerator)
    trainer.train()
    assert witness.moments[0] == pytest.approx(0.1 * logged(trainer, "grad_norm")[0], rel=1e-5)
    trainer.train()
    assert logged(trainer, "grad_norm") == pytest.approx(witness.norms[1:], rel=1e-6)


@cases("code", {"swap": SWAP, "recipe": TRAINER})
@each_swappable_precision
def test_the_trainer_follows_its_stock_optimizer_on_fp32_weights(make_trainer, code, dtype, autocast):
    stock = make_trainer(STOCK, FP32, "bf16" if dtype == BF16 else autocast)
    stock.train()
    ours = make_trainer(code, dtype, autocast)
    ours.train()
    assert type(ours.optimizer.optimizer) is mpt.AdamW
    tolerance = 1e-2 if dtype == BF16 else 1e-3
    assert logged(ours, "loss") == pytest.approx(logged(stock, "loss"), rel=tolerance / 10)
    assert logged(ours, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=2 * tolerance)
    assert logged(ours, "learning_rate") == logged(stock, "learning_rate")


@cases(
    ("code", "dtype", "autocast"),
    {
        **{f"swap-{name}": (SWAP, *precision) for name, precision in SWAPPABLE.items()},
        **{f"recipe-{name}": (TRAINER, *precision) for name, precision in SWAPPABLE.items()},
        "recipe-fp16-weights": (TRAINER, FP16, "fp16"),
    },
)
def test_a_resumed_trainer_ends_on_the_same_bits(make_trainer, tmp_path, code, dtype, autocast):
    unbroken = make_trainer(code, dtype, autocast, dropout=0.1, save_strategy="steps", save_steps=3)
    spoil(unbroken.model, 2)
    unbroken.train()
    resumed = make_trainer(code, dtype, autocast, seed=1, dropout=0.1, save_steps=3)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_same_bits(snapshot(resumed.optimizer), snapshot(unbroken.optimizer))
    assert logged(resumed, "grad_norm")[3:] == logged(unbroken, "grad_norm")[3:]
    if autocast == "fp16":
        assert resumed.accelerator.scaler.state_dict() == unbroken.accelerator.scaler.state_dict()


def test_the_plain_swap_refuses_fp16_weights(make_trainer):
    with pytest.raises(ValueError, match="unscale FP16 gradients"):
        make_trainer(SWAP, FP16, "fp16").train()


@cases(("dtype", "autocast"), {"bf16": (BF16, "no"), "fp16": (FP16, "fp16")})
def test_the_pasted_class_gives_the_mixins_bits(make_trainer, dtype, autocast):
    def train(code):
        trainer = make_trainer(code, dtype, autocast, max_steps=3, adam_beta1=0.8, adam_epsilon=1e-4)
        spoil(trainer.model, 2)
        trainer.train()
        return snapshot(trainer.optimizer), logged(trainer)

    (pasted, pasted_logs), (mixin, mixin_logs) = train(PASTED), train(TRAINER)
    assert_same_bits(mixin, pasted)
    assert mixin_logs == pasted_logs


@cases("code", {"swap": SWAP, "recipe": TRAINER})
def test_the_arguments_reach_the_optimizer(make_trainer, code):
    fused = make_trainer(code, BF16, "no", adam_beta1=0.8, adam_beta2=0.9, adam_epsilon=1e-4).create_optimizer()
    found = [(group["lr"], group["betas"], group["eps"], group["weight_decay"]) for group in fused.param_groups]
    assert found == [(2e-3, (0.8, 0.9), 1e-4, decay) for decay in (0.1, 0.0)]


def given(optimizer):
    code = TRAINER.replace("=dataset", f"=dataset, optimizers=({optimizer}, None)")
    return f"import torch; model.to(args.device)\n{code}"


@cases(
    "optimizer",
    {"lamb": "mpt.Lamb(model.parameters())", "wrapped": "mpt.MasterOptimizer(torch.optim.Adam, model.parameters())"},
)
def test_the_mixin_clips_scales_and_logs_with_another_of_mpts_optimizers(make_trainer, optimizer):
    trainer = make_trainer(given(optimizer), FP16, "fp16")
    fused = trainer.create_optimizer()
    witness = Witness(fused, trainer.accelerator)
    spoil(trainer.model, 4)
    trainer.train()
    assert type(fused) is not mpt.AdamW
    witness.check(logged(trainer), 0.25)


@pytest.mark.parametrize("limit", [0, 1])
def test_the_mixin_refuses_an_optimizer_that_would_not_clip_before_its_first_step(make_trainer, limit):
    trainer = make_trainer(given("torch.optim.AdamW(model.parameters())"), FP32, "no", max_grad_norm=limit)
    with pytest.raises(TypeError, match=r"AdamW is not one of mpt's.*MasterOptimizer"):
        trainer.train()
    assert not trainer.optimizer.state


def test_the_mixin_logs_no_norm_where_none_was_measured(make_trainer):
    trainer = make_trainer(
        given("mpt.AdamW(model.parameters(), skip_nonfinite=False)"), BF16, "no", max_grad_norm=0, max_steps=1
    )
    trainer.log({"loss": 0.0})  # as a subclass may, before the first step
    trainer.train()
    assert logged(trainer)[-1].keys() >= {"loss", "skipped_steps"}
    assert not any("grad_norm" in entry for entry in logged(trainer))


def test_the_mixin_must_stand_before_a_trainer():
    with pytest.raises(TypeError, match="put it first"):
        type("Late", (transformers.Seq2SeqTrainer, mpt.TrainerMixin), {})
    with pytest.raises(TypeError, match="needs a Trainer"):
        mpt.TrainerMixin()


@pytest.mark.parametrize("hook", ["_clip_grad_norm", "_get_grad_norm"])
def test_the_mixin_asks_for_5_3_where_the_trainer_lacks_a_hook(make_trainer, monkeypatch, hook):
    monkeypatch.delattr(transformers.Trainer, hook)  # 5.0 to 5.2 have neither
    with pytest.raises(RuntimeError, match=r"transformers>=5\.3"):
        make_trainer(TRAINER, BF16, "no")


def lora(**options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return lambda model: peft.get_peft_model(model, config, **options)


each_adapter_dtype = cases("widens", {"fp32-adapters": True, "bf16-adapters": False})


@each_adapter_dtype
def test_lora_follows_the_stock_trainer_and_trains_only_the_adapters(make_trainer, widens):
    stock = make_trainer(STOCK, BF16, "no", adapt=lora(), max_grad_norm=0.01)
    stock.train()
    ours = make_trainer(TRAINER, BF16, "no", adapt=lora(autocast_adapter_dtype=widens), max_grad_norm=0.01)
    before = {name: p.detach().clone() for name, p in ours.model.named_parameters()}
    ours.train()
    assert min(logged(ours, "grad_norm")) > 0.01
    assert logged(ours, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=0.02)
    for name, p in ours.model.named_parameters():
        assert torch.equal(p, before[name]) == ("lora_" not in name), name
        assert p.dtype == (FP32 if widens and "lora_" in name else BF16)
        if "lora_" in name:
            expected = stock.model.get_parameter(name)
            error = ours.optimizer.optimizer.master_weights(p) - expected
            assert error.norm() < 0.1 * (expected - before[name]).norm(), name


@each_adapter_dtype
def test_resumed_lora_ends_on_the_same_bits(make_trainer, tmp_path, widens):
    options = {"dropout": 0.1, "adapt": lora(autocast_adapter_dtype=widens), "save_steps": 3}
    unbroken = make_trainer(TRAINER, BF16, "no", save_strategy="steps", **options)
    unbroken.train()
    resumed = make_trainer(TRAINER, BF16, "no", **options)  # the checkpoint has no base model
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_same_bits(snapshot(resumed.optimizer), snapshot(unbroken.optimizer))


def schedule_free(trainer_class, package="mpt"):
    return f"""
import mpt, transformers, {package}
class Fused(mpt.TrainerMixin, transformers.Trainer): ...
optimizer = {package}.AdamWScheduleFree, {{"lr": 0.02, "warmup_steps": 2}}
trainer = {trainer_class}(model, args, train_dataset=dataset, eval_dataset=dataset, optimizer_cls_and_kwargs=optimizer)
"""


each_trainer = cases("trainer_class", {"plain": "transformers.Trainer", "mixin": "Fused"})
EVALUATING = {"lr_scheduler_type": "constant", "eval_strategy": "steps", "eval_steps": 2}


def evaluation_losses(trainer):
    return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]


@each_trainer
def test_schedule_free_has_the_packages_evaluation_loss(make_trainer, trainer_class):
    pytest.importorskip("schedulefree")

    def losses(code):
        (trainer := make_trainer(code, FP32, "no", **EVALUATING)).train()
        return evaluation_losses(trainer)

    expected = losses(schedule_free("transformers.Trainer", "schedulefree"))
    assert len(expected) == 3
    assert losses(schedule_free(trainer_class)) == pytest.approx(expected, rel=1e-6)


@each_trainer
@cases("step", {"saved-training": 3, "saved-evaluating": 4})
def test_schedule_free_resumes_on_the_same_bits(make_trainer, tmp_path, trainer_class, step):
    make = partial(make_trainer, schedule_free(trainer_class), BF16, "no", **EVALUATING, save_steps=step)
    (unbroken := make(save_strategy="steps")).train()
    (resumed := make(seed=1)).train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
    assert evaluation_losses(resumed) == evaluation_losses(unbroken)
    for trainer in (resumed, unbroken):
        trainer.optimizer.train()
    assert_same_bits(snapshot(resumed.optimizer), snapshot(unbroken.optimizer))
