"""Runs that any optimizer can repeat, for test_foreign.py and the script that made its checkpoints."""

import torch

from tests.helpers import parameters_of

SAVED_AT = 4


def noise(shape, seed):
    """Exact in bf16, and the same with every version of torch."""
    index = torch.arange(torch.Size(shape).numel()) + 1000 * seed + 1
    return ((index**3 * 7919 % 10007 % 254 - 126.5) / 128).reshape(shape)


def starts(shapes):
    return [torch.nn.Parameter(noise(shape, 50 + index)) for index, shape in enumerate(shapes)]


def run(opt, steps, place=lambda grad, param: grad.to(param)):
    for step in steps:
        for index, param in enumerate(parameters_of(opt)):
            param.grad = place(noise(param.shape, 5 * step + index), param)
        opt.step()


def weights_of(opt):
    read = getattr(opt, "master_weights", lambda param: param)
    return torch.cat([read(param).detach().cpu().flatten() for param in parameters_of(opt)])
