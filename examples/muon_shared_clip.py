"""`torch.optim.Muon` for a GPT's hidden matrices and `mpt.AdamW` for the rest, with one clip and one skip.

Muon keeps no masters, so the weights stay in fp32 and autocast makes the activations bf16.
"""

from __future__ import annotations

import argparse

import torch
from gpt import GPT, Config, Text

import mpt

CONFIG = Config(layers=2, width=32, heads=2, context=16)
BATCH_SIZE = 8


def make_optimizers(model: GPT, max_grad_norm: float = 1.0) -> tuple[torch.optim.Muon, mpt.AdamW]:
    matrices = {name: p for name, p in model.named_parameters() if name.startswith("blocks.") and p.ndim == 2}
    others = [(name, p) for name, p in model.named_parameters() if name not in matrices]
    return torch.optim.Muon(matrices.values(), lr=0.02), mpt.AdamW(others, lr=0.01, max_grad_norm=max_grad_norm)


def shared_step(model: GPT, muon: torch.optim.Muon, adamw: mpt.AdamW) -> None:
    """Clips by the norm of all gradients. If that is not finite, neither optimizer moves."""
    norm = mpt.global_norm(p.grad for p in model.parameters())
    adamw.step(grad_norm=norm)
    if adamw.step_skipped:  # waits for the device: only the host can hold Muon back
        return
    if adamw.max_grad_norm is not None:
        factor = (adamw.max_grad_norm / norm).clamp(max=1.0)
        for group in muon.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p.grad.mul_(factor)
    muon.step()


def train(steps: int, device: torch.device) -> list[float]:
    generator = torch.manual_seed(0)
    model, text = GPT(CONFIG).to(device), Text(None, CONFIG.context)
    muon, adamw = make_optimizers(model)
    losses = []
    for step in range(steps):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(text.training_batch(BATCH_SIZE, generator).to(device))
        loss.backward()
        shared_step(model, muon, adamw)
        model.zero_grad()
        losses.append(loss.item())
        if step % 10 == 0 or step == steps - 1:
            print(f"step {step:4}  loss {losses[-1]:.3f}  norm {adamw.grad_norm:.3f}  skipped {adamw.skipped_steps}")
    return losses


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args(argv)
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    return train(arguments.steps, torch.device("cuda" if torch.cuda.is_available() else "cpu"))


if __name__ == "__main__":
    main()
