"""A deep network without batch norm diverges at a high learning rate, and trains with adaptive clipping."""

from __future__ import annotations

import argparse

import torch
from torch import Tensor, nn

import mpt

INPUTS, WIDTH, DEPTH = 4, 64, 6
BATCH_SIZE, STEPS = 128, 400
LEARNING_RATE = 0.5
CLIP_RATIO = 0.01


def batch(size: int) -> tuple[Tensor, Tensor]:
    """A smooth function of random points, with a variance near 1: predicting its mean gives a loss near 1."""
    x = torch.randn(size, INPUTS)
    return x, torch.sin(2 * x[:, :1]) + torch.tanh(2 * x[:, 1:2] * x[:, 2:3])


def network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in [INPUTS] + [WIDTH] * (DEPTH - 1):
        linear = nn.Linear(inputs, WIDTH)
        nn.init.kaiming_normal_(linear.weight)
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(WIDTH, 1))


def train(adaptive_clip: float | None, seed: int) -> float:
    """The loss on new data after training, or the first loss that is not finite."""
    torch.manual_seed(seed)
    model = network()
    optimizer = mpt.SGD(model.parameters(), lr=LEARNING_RATE, momentum=0.9, adaptive_clip=adaptive_clip)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step in range(STEPS):
        x, y = batch(BATCH_SIZE)
        loss = nn.functional.mse_loss(model(x), y)
        if not loss.isfinite():
            print(f"  step {step:3}: loss {loss.item()}, diverged")
            return loss.item()
        if step % 100 == 0:
            print(f"  step {step:3}: loss {loss.item():.3f}")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    x, y = batch(4096)
    with torch.no_grad():
        held_out = nn.functional.mse_loss(model(x), y).item()
    print(f"  held out: loss {held_out:.3f}")
    return held_out


def main(arguments: list[str] | None = None) -> dict[float | None, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args(arguments).seed
    losses = {}
    for adaptive_clip in (None, CLIP_RATIO):
        print(f"lr={LEARNING_RATE}, {adaptive_clip=}")
        losses[adaptive_clip] = train(adaptive_clip, seed)
    return losses


if __name__ == "__main__":
    main()
