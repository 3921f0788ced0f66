"""Reaches the compiled rule behind an optimizer."""

import torch


def rule_of(kind, **options):
    optimizer = kind([torch.nn.Parameter(torch.ones(1, 1))], **options)
    return optimizer._read_group(optimizer.param_groups[0])[0].rule
