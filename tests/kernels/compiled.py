"""Reaches the compiled rule behind an optimizer."""

import torch


def rule_of(kind, shape=(2, 2), **options):
    optimizer = kind([param := torch.nn.Parameter(torch.ones(shape))], **options)
    return optimizer._read_group(optimizer.param_groups[0])[0].of(param).rule
