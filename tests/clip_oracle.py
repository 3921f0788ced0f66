"""The clips in float64, and the shapes and layouts on which the gradient functions are tried."""

import torch

from tests.helpers import INF, cases

# The norm (fp32 sums within a block), the factor's rounding and the product's.
CLIP_ULPS = 6

# Around a vector, each tile shape of the unit-wise GPU kernel, a chunk and two chunks.
UNIT_LENGTHS = (1, 4, 16, 17, 31, 32, 33, 128, 129, 2048, 2049, 8191, 8192, 8193, 16384, 16385)


def misaligned(t):
    return t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t)


def sliced(t):
    return t.new_zeros((*t.shape[:-1], 2 * t.shape[-1]))[..., ::2].copy_(t)


# Each gives a copy of a 4-D tensor.
LAYOUTS = {
    "contiguous": torch.clone,
    "misaligned": misaligned,
    "channels-last": lambda t: t.clone(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "sliced": sliced,
}
each_layout = cases("layout", LAYOUTS)


def double(t):
    return t.detach().to("cpu", torch.float64, copy=True)


def norm_of(tensors, order=2.0):
    sizes = torch.cat([double(t).flatten() for t in tensors]).abs()
    peak = sizes.max()
    return (peak if order == INF else peak * torch.linalg.vector_norm(sizes / peak, order)).item()


def clipped_globally(grads, max_norm, order=2.0):
    factor = min(1.0, max_norm / norm_of(grads, order))
    return [double(g) * factor for g in grads]


def clipped_adaptively(grad, weight, ratio, eps=1e-3, unitwise=True):
    units = len(grad) if unitwise and grad.ndim > 1 else 1
    g, w = double(grad).reshape(units, -1), double(weight).reshape(units, -1)
    norm, allowed = g.norm(dim=1, keepdim=True), ratio * w.norm(dim=1, keepdim=True).clamp(min=eps)
    return torch.where((norm > allowed) & norm.isfinite(), g * allowed / norm, g).view(grad.shape)


def uneven(shape, device):
    """Random values whose units differ in size, so that some need clipping and a neighbour's factor would show."""
    sizes = 10 ** (3 * torch.rand(shape[:1] + (1,) * (len(shape) - 1)) - 2.5)
    return (torch.randn(shape) * sizes).to(device)
