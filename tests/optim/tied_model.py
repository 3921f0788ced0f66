"""A model with all that a checkpoint can trip over, and its optimizer."""

import torch
from torch import nn

import mpt
from tests.helpers import (
    BF16,
    bits,
    parameters_of,
    set_random_grads,
    snapshot,
)


class Model(nn.Module):
    """Has a tied weight, a frozen one, one that is not contiguous, and buffers of two dtypes."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(8, 4), nn.Linear(4, 8)
        self.head.weight = self.embedding.weight
        self.frozen = nn.Parameter(torch.randn(3), requires_grad=False)
        self.transposed = nn.Parameter(torch.randn(3, 5).t())
        self.register_buffer("table", torch.randn(4))
        self.register_buffer("count", torch.randint(1000, ()))


def make(dtype=BF16, master="auto", name="AdamW", **options):
    model = mpt.cast_model(Model(), dtype)
    return model, getattr(mpt, name)(model.named_parameters(), master=master, **options)


def train(opt, *seeds):
    for seed in seeds:
        trainable = [p for p in parameters_of(opt) if p.requires_grad]
        set_random_grads(trainable, seed)
        opt.step()


def trained(*args, **options):
    """Half of the tied weight's masters lie exactly between two bf16 values."""
    model, opt = make(*args, **options)
    train(opt, 1)
    values = opt.master_weights(model.head.weight)
    bits(values)[:4] = bits(values)[:4] & ~0xFFFF | 0x8000
    opt.set_master_weights(model.head.weight, values)
    return model, opt


def everything(model, opt):
    return snapshot(opt) | {name: buffer.clone() for name, buffer in model.named_buffers()}
