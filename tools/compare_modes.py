"""Trains the demo's model in each storage mode, and compares the validation losses with those of fp32 training."""

from __future__ import annotations

import argparse
import math
import statistics
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import mpt

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from gpt import GPT, Config, Text

BATCH_SIZE = 8
MAX_GRAD_NORM = 1.0
# The matrices start with a deviation of 0.02, where a bf16 ULP is 1.2e-4: most updates are below half of one.
LEARNING_RATE = 5e-5

REFERENCE = "fp32"
MODES: dict[str, tuple[torch.dtype, Callable[..., torch.optim.Optimizer]]] = {
    REFERENCE: (torch.float32, partial(torch.optim.AdamW, fused=True)),
    "plain bf16": (torch.bfloat16, partial(torch.optim.AdamW, fused=True)),
    "split master": (torch.bfloat16, mpt.AdamW),
    "split master, bf16 moments": (torch.bfloat16, partial(mpt.AdamW, state_dtype=torch.bfloat16)),
    "no master, bf16 moments": (torch.bfloat16, partial(mpt.AdamW, master="none", state_dtype=torch.bfloat16)),
}


def loss_of(model: nn.Module, windows: Tensor) -> Tensor:
    """Computes in fp32 from the stored weights, so that only the storage differs between modes."""
    return torch.func.functional_call(model, {name: p.float() for name, p in model.named_parameters()}, windows)


def train(mode: str, seed: int, text: Text, steps: int) -> float:
    """The final validation loss. One seed gives every mode the same initial weights and batches."""
    dtype, make_optimizer = MODES[mode]
    torch.manual_seed(seed)
    batches = torch.Generator().manual_seed(seed)
    model = GPT(Config()).bfloat16().to(dtype)
    optimizer = make_optimizer(model.parameters(), lr=LEARNING_RATE)
    if isinstance(optimizer, mpt.AdamW):
        optimizer.max_grad_norm = MAX_GRAD_NORM
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda index: min(1.0, 10 * (index + 1) / steps) * (1 + math.cos(math.pi * index / steps)) / 2
    )
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, text.training_batch(BATCH_SIZE, batches)).backward()
        if not isinstance(optimizer, mpt.AdamW):
            nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return loss_of(model, text.held_out_batch(256)).item()


def report(losses: dict[str, list[float]]) -> Iterable[str]:
    """A mode is within the spread if its mean lies between the best and the worst seed of fp32."""
    reference = losses[REFERENCE]
    yield f"{'':<26}  {'mean':>6}  {'largest gap to fp32 on a seed':>29}  within the spread of fp32"
    for mode, values in losses.items():
        mean = statistics.fmean(values)
        gap = max((ours - theirs for ours, theirs in zip(values, reference, strict=True)), key=abs)
        within = "yes" if min(reference) <= mean <= max(reference) else "no"
        yield f"{mode:<26}  {mean:>6.4f}  {gap:>+29.4f}  {within if len(values) > 1 else 'needs more seeds'}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="default: 0 1 2")
    parser.add_argument("--steps", type=int, default=200, help="of each run (default: 200)")
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")

    text = Text(None, Config().context)
    losses: dict[str, list[float]] = {mode: [] for mode in MODES}
    for seed in arguments.seeds:
        for mode, values in losses.items():
            values.append(train(mode, seed, text, arguments.steps))
            print(f"seed {seed}  {mode:<26}  {values[-1]:.4f}", flush=True)
    print("", *report(losses), sep="\n")


if __name__ == "__main__":
    main()
