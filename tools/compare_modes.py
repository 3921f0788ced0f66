"""Trains a model in each storage mode, and compares the validation losses with those of fp32 training."""

from __future__ import annotations

import argparse
import contextlib
import copy
import gc
import math
import statistics
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import mpt

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from gpt import GPT, Config, Text

MAX_GRAD_NORM = 1.0
# The matrices start with a deviation of 0.02, where a bf16 ULP is 1.2e-4: most updates are below half of one.
LEARNING_RATE = 5e-5

# Relative to each tensor's weights, so a matrix moves by a few bf16 ULPs.
ADAFACTOR_LEARNING_RATE = 3e-2
REFERENCE, ADAFACTOR_REFERENCE = "fp32", "Adafactor, fp32"


class Mode(NamedTuple):
    dtype: torch.dtype
    make_optimizer: Callable[..., Any]
    reference: str = REFERENCE  # the mode that it is compared with
    lr: float = LEARNING_RATE
    clips: bool = True
    in_backward: bool = False


# Neither clips, because `in_backward()` cannot clip by the global norm.
_adafactor = partial(Mode, reference=ADAFACTOR_REFERENCE, lr=ADAFACTOR_LEARNING_RATE, clips=False)
MODES = {
    REFERENCE: Mode(torch.float32, partial(torch.optim.AdamW, fused=True)),
    "plain bf16": Mode(torch.bfloat16, partial(torch.optim.AdamW, fused=True)),
    "split master": Mode(torch.bfloat16, mpt.AdamW),
    "split master, bf16 moments": Mode(torch.bfloat16, partial(mpt.AdamW, state_dtype=torch.bfloat16)),
    "no master, bf16 moments": Mode(torch.bfloat16, partial(mpt.AdamW, master="none", state_dtype=torch.bfloat16)),
    "split master, 8-bit moments": Mode(torch.bfloat16, partial(mpt.AdamW, state_dtype=torch.int8)),
    "no master, 8-bit moments": Mode(torch.bfloat16, partial(mpt.AdamW, master="none", state_dtype=torch.int8)),
    ADAFACTOR_REFERENCE: _adafactor(torch.float32, torch.optim.Adafactor),
    "Adafactor, no master": _adafactor(torch.bfloat16, partial(mpt.Adafactor, master="none"), in_backward=True),
}
_WIDTH = max(map(len, MODES))


class Task(NamedTuple):
    """A model whose call returns the mean loss on windows of the text."""

    make_model: Callable[[], nn.Module]
    text: Text
    batch_size: int
    held_out_windows: int
    steps: int


class Pretrained(nn.Module):
    """A causal language model of transformers, called as `GPT` is. Dropout stays off."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = import_module("transformers").AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

    def forward(self, windows: Tensor) -> Tensor:
        logits = self.model(windows[:, :-1], use_cache=False).logits
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


class Tokens(Text):
    """The same text in the tokens of a pretrained model. Indentation is dropped, or it would be all that is learnt."""

    def __init__(self, name: str, context: int) -> None:
        tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(name)
        data = torch.tensor(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False)["input_ids"])
        split = len(data) - len(data) // 10
        self.window, self.training, self.held_out = context + 1, data[:split], data[split:]


def task_of(model: str | None) -> Task:
    context = Config().context
    if model is None:
        return Task(partial(GPT, Config()), Text(None, context), batch_size=8, held_out_windows=256, steps=200)
    make_model = partial(copy.deepcopy, Pretrained(model))
    return Task(make_model, Tokens(model, context), batch_size=2, held_out_windows=32, steps=20)


def loss_of(model: nn.Module, windows: Tensor) -> Tensor:
    """Computes in fp32 from the stored weights, so that only the storage differs between modes."""
    return torch.func.functional_call(model, {name: p.float() for name, p in model.named_parameters()}, windows)


@torch.no_grad()
def validation_loss(model: nn.Module, task: Task) -> float:
    return loss_of(model, task.text.held_out_batch(task.held_out_windows)).item()


def train(mode: Mode, seed: int, task: Task, steps: int) -> float:
    """The final validation loss. One seed gives every mode the same initial weights and batches."""
    gc.collect()  # Optimizers are in reference cycles, and the last run's memory is needed.
    torch.manual_seed(seed)
    batches = torch.Generator().manual_seed(seed)
    model = task.make_model().bfloat16().to(mode.dtype)
    optimizer = mode.make_optimizer(model.parameters(), lr=mode.lr)
    if mode.clips and isinstance(optimizer, mpt.Optimizer):
        optimizer.max_grad_norm = MAX_GRAD_NORM
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda index: min(1.0, 10 * (index + 1) / steps) * (1 + math.cos(math.pi * index / steps)) / 2
    )
    for _ in range(steps):
        optimizer.zero_grad()
        with optimizer.in_backward() if mode.in_backward else contextlib.nullcontext():
            loss_of(model, task.text.training_batch(task.batch_size, batches)).backward()
        if mode.clips and not isinstance(optimizer, mpt.Optimizer):
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        if not mode.in_backward:
            optimizer.step()
        schedule.step()
    return validation_loss(model, task)


def report(losses: dict[str, list[float]]) -> Iterable[str]:
    """A mode is within the spread if its mean lies between the best and the worst seed of its fp32 reference."""
    yield f"{'':<{_WIDTH}}  {'mean':>6}  {'largest gap to fp32 on a seed':>29}  within the spread of fp32"
    for mode, values in losses.items():
        reference = losses[MODES[mode].reference]
        mean = statistics.fmean(values)
        gap = max((ours - theirs for ours, theirs in zip(values, reference, strict=True)), key=abs)
        within = "yes" if min(reference) <= mean <= max(reference) else "no"
        yield f"{mode:<{_WIDTH}}  {mean:>6.4f}  {gap:>+29.4f}  {within if len(values) > 1 else 'needs more seeds'}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="default: 0 1 2")
    parser.add_argument("--steps", type=int, help="of each run (default: 200, or 20 with --model)")
    parser.add_argument(
        "--model",
        help="fine-tune this model from the Hugging Face Hub or a folder, such as distilbert/distilgpt2; it needs "
        "transformers (default: train the demo's GPT from scratch)",
    )
    parser.add_argument(
        "--modes",
        nargs="+",
        default=list(MODES),
        choices=list(MODES),
        metavar="MODE",
        help=f"what to run, each beside its optimizer in fp32: {', '.join(map(repr, MODES))} (default: all)",
    )
    arguments = parser.parse_args(argv)
    if arguments.steps is not None and arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")

    task = task_of(arguments.model)
    if arguments.model:
        print(f"before fine-tuning: {validation_loss(task.make_model(), task):.4f}", flush=True)
    losses: dict[str, list[float]] = {name: [] for mode in arguments.modes for name in (MODES[mode].reference, mode)}
    for seed in arguments.seeds:
        for mode, values in losses.items():
            values.append(train(MODES[mode], seed, task, arguments.steps or task.steps))
            print(f"seed {seed}  {mode:<{_WIDTH}}  {values[-1]:.4f}", flush=True)
    print("", *report(losses), sep="\n")


if __name__ == "__main__":
    main()
