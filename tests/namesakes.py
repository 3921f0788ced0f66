"""Adafactor, schedule-free AdamW and Prodigy, each beside the optimizer that it is named after."""

import pytest
import torch

import mpt
from tests.distributed.helpers import whole
from tests.helpers import BF16, cases, parameter, parameters_of
from tests.rules import cut_like

NAMESAKES = {
    mpt.Adafactor: torch.optim.Adafactor,
    mpt.AdamWScheduleFree: pytest.importorskip("schedulefree").AdamWScheduleFree,
    mpt.Prodigy: pytest.importorskip("prodigyopt").Prodigy,
}
each_kind = cases("kind", {kind.__name__: kind for kind in NAMESAKES})

# Both sides round every step to fp32, and their sums have other orders. As a share of how far the weights have moved:
TOLERANCE = 2e-5


def random_tensors(shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).bfloat16().float() for shape in shapes]


class Pair:
    """`ours` on bf16 weights and `theirs` on fp32 ones. Both get the gradients of a noisy quadratic at theirs."""

    def __init__(self, kind, starts=None, *, groups=lambda params: params, place=None, device="cpu", **options):
        self.starts = random_tensors([(9, 12), (37,)]) if starts is None else starts
        self.kind, self.groups, self.options, self.steps = kind, groups, options, 0
        self.params = [parameter(each, device, BF16) for each in self.starts]
        self.params = [torch.nn.Parameter(place(p.detach())) for p in self.params] if place else self.params
        self.twins = [parameter(each, "cpu") for each in self.starts]
        self.ours, self.theirs = kind(groups(self.params), **options), NAMESAKES[kind](groups(self.twins), **options)
        getattr(self.theirs, "train", list)()

    @property
    def both(self):
        return self.ours, self.theirs

    def set(self, **options):
        for opt in self.both:
            for group in opt.param_groups:
                group.update(options)

    def set_grads(self, edit=lambda grad: grad):
        shapes, self.steps = [each.shape for each in self.starts], self.steps + 1
        targets, noises = random_tensors(shapes, 1), random_tensors(shapes, 1 + self.steps)
        for p, twin, target, noise in zip(self.params, self.twins, targets, noises, strict=True):
            grad = torch.empty_like(twin, dtype=BF16).copy_(edit(twin.detach() - target + 0.3 * noise))
            twin.grad, p.grad = grad.float(), cut_like(grad.to(p.device), p)

    def train(self, steps, edit=lambda grad: grad):
        for _ in range(steps):
            self.set_grads(edit)
            self.ours.step()
            self.theirs.step()
        return self

    def take_over(self, checkpoint=None):
        """A new optimizer of mpt's goes on from the namesake's weights and checkpoint."""
        self.ours = self.kind(self.groups(self.params))
        for p, twin in zip(self.params, self.twins, strict=True):
            self.ours.set_master_weights(p, twin.detach().to(p.device))
        self.ours.load_state_dict(checkpoint or self.theirs.state_dict())

    def check(self):
        known = set(parameters_of(self.ours))
        found = [whole(self.ours.master_weights(p) if p in known else p).cpu() for p in self.params]
        moved = max((twin - start).abs().max() for twin, start in zip(self.twins, self.starts, strict=True))
        error = max((ours - twin).abs().max() for ours, twin in zip(found, self.twins, strict=True))
        assert all(each.isfinite().all() for each in found)
        assert error < TOLERANCE * moved
        for key in ("d", "d_max", "d_hat", "d_numerator", "d_denom", "k") if self.kind is mpt.Prodigy else ():
            for group in self.ours.param_groups:
                assert float(group[key]) == pytest.approx(self.theirs.param_groups[0][key], rel=TOLERANCE), key
        return self
