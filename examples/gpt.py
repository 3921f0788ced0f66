"""A small GPT over bytes, and text to train it on. Plain PyTorch: nothing here knows about mpt."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY = 256


@dataclass(frozen=True)
class Config:
    layers: int = 2
    width: int = 256
    heads: int = 8
    context: int = 32


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.attention_norm = nn.LayerNorm(config.width)
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=False)
        self.projection = nn.Linear(config.width, config.width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(config.width),
            nn.Linear(config.width, 4 * config.width, bias=False),
            nn.GELU(),
            nn.Linear(4 * config.width, config.width, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # Each is (batch, head, position, feature).
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(VOCABULARY, config.width)
        self.position_embedding = nn.Embedding(config.context, config.width)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, VOCABULARY, bias=False)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each byte of `windows` from those before it, in nats."""
        inputs, targets = windows[:, :-1], windows[:, 1:]
        x = self.token_embedding(inputs) + self.position_embedding.weight[: inputs.shape[1]]
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


class Text:
    """A file's bytes, by default Python's language reference. The last tenth is held out."""

    def __init__(self, path: Path | None, context: int) -> None:
        raw = path.read_bytes() if path else "\n".join(topics.values()).encode()
        self.window = context + 1
        if len(raw) < 10 * self.window:
            raise ValueError(f"{path} has {len(raw)} bytes; training needs at least {10 * self.window}")
        data = torch.frombuffer(bytearray(raw), dtype=torch.uint8)
        split = len(data) - len(data) // 10
        self.training, self.held_out = data[:split], data[split:]

    def training_batch(self, size: int, generator: torch.Generator) -> Tensor:
        windows = self.training.unfold(0, self.window, 1)
        return windows[torch.randint(len(windows), (size,), generator=generator)].long()

    def held_out_batch(self, size: int) -> Tensor:
        """Up to `size` windows, spread evenly and the same on every call."""
        windows = self.held_out.unfold(0, self.window, self.window)
        return windows[:: max(1, len(windows) // size)][:size].long()
