"""The recipes of docs/huggingface.md, and a tiny model to run them on."""

import re
from types import SimpleNamespace

import pytest
import torch

import mpt
from tests.helpers import BF16, FP16, FP32, INF, cases, true_norm
from tests.processes import ROOT

transformers = pytest.importorskip("transformers", minversion="5.3")
accelerate = pytest.importorskip("accelerate")

PAGE = (ROOT / "docs" / "huggingface.md").read_text(encoding="utf-8")
TRAINER, SWAP, ACCELERATE, LOOP = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)

SWAPPABLE = {"bf16-weights": (BF16, "no"), "bf16-autocast": (FP32, "bf16"), "fp16-autocast": (FP32, "fp16")}
each_precision = cases(("dtype", "autocast"), {**SWAPPABLE, "fp16-weights": (FP16, "fp16")})
each_swappable_precision = cases(("dtype", "autocast"), SWAPPABLE)

STEPS = 6  # of two micro-batches of two rows
ROWS = torch.randint(8, (4 * STEPS, 32), generator=torch.Generator().manual_seed(0))
DATASET = [{"input_ids": row, "labels": row} for row in ROWS]


def forget_accelerate():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def tiny_model(dtype, seed=0, dropout=0.0):
    """Runs in different dtypes are comparable only without dropout: on CUDA its mask depends on the dtype."""
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=16,
        n_positions=32,
        n_embd=16,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
        resid_pdrop=dropout,
        attn_implementation="eager",  # On a GPU, the fused attention's backward pass need not repeat its bits.
    )
    return mpt.cast_model(transformers.GPT2LMHeadModel(config), dtype)


def run(code, **names):
    exec(code, names)
    return SimpleNamespace(**names)


def spoil(model, *backward_passes):
    """Makes a gradient infinite in these backward passes, counted from 0."""
    count = iter(range(1000))
    model.transformer.ln_f.bias.register_hook(lambda grad: grad + INF if next(count) in backward_passes else grad)


class Witness:
    """Records what each call of an mpt optimizer's step found, and what it did."""

    def __init__(self, fused, accelerator):
        self.accelerator, self.norms, self.moved, self.moments = accelerator, [], [], []
        fused.register_step_pre_hook(self.before)
        fused.register_step_post_hook(self.after)

    def before(self, fused, *_):
        self.params = [p for group in fused.param_groups for p in group["params"]]
        self.masters = [fused.master_weights(p) for p in self.params]
        scaler = self.accelerator.scaler
        self.norms.append(true_norm(self.params) / (scaler.get_scale() if scaler else 1))

    def after(self, fused, *_):
        self.moved.append(not all(map(torch.equal, self.masters, map(fused.master_weights, self.params))))
        self.moments.append(mpt.global_norm([fused.state[p]["exp_avg"] for p in self.params]).item())

    def check(self, logs, limit):
        """For a run in which the third step overflowed."""
        assert [entry["grad_norm"] for entry in logs] == pytest.approx(self.norms, rel=1e-6)
        assert self.norms[2] == INF
        assert [entry["skipped_steps"] for entry in logs] == [0, 0, 1, 1, 1, 1]
        assert self.moved == [True, True, False, True, True, True]
        # The gradients came to the step unclipped, and the first moment got a tenth of the clipped ones.
        assert self.norms[0] > 1.05 * limit
        assert self.moments[0] == pytest.approx(0.1 * limit, rel=1e-5)
        if scaler := self.accelerator.scaler:
            assert (scaler.get_scale(), scaler.skipped_updates) == (2.0**15, 1)
