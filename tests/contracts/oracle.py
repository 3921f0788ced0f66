"""A row's optimizer in plain torch and float64, and how far each format may be from it."""

import math
from collections import defaultdict

import torch

from tests.contracts.plain import globals_of, with_slots
from tests.contracts.table import EMA_DECAY, RULES, STATES
from tests.helpers import BF16, FP32, ULPS_PER_STEP, assert_equal, parameter, parameters_of, round_like, ulp
from tests.rules import MUON_TOLERANCE, in_plain_torch


def code_step(values, is_square, square):
    """The most that two neighbouring 8-bit codes can be apart, at each of these values.

    The logarithmic code spreads 120 steps over the binades of a block, or 248 without a sign. A step is rounded up to a
    power of two, and is at least 1/128 of a binade. The relative code has 127 steps up to the block's largest ratio to
    the root of `square`. That root is rounded to a power of two and the step up, each by less than a factor of 2.
    """
    sizes = values.abs()
    binades = (sizes.max() / sizes[sizes > 0].min()).log2().item() + 1
    step = max(1 / 128, 2 * binades / (248 if is_square else 120)) * sizes
    if is_square or square is None:
        return step
    return torch.maximum(step, 4 / 127 * (sizes / square.sqrt()).max() * square.sqrt())


class Oracle:
    """Rounding to a narrow format is stochastic, so it may take either neighbour of the exact value. The oracle checks
    that it took one of them, and then goes on from that one. In fp32 it goes its own way throughout."""

    def __init__(self, row, groups, max_grad_norm):
        self.row, self.max_grad_norm = row, max_grad_norm
        self.kind, options = RULES[row.rule]
        plain = with_slots(self.kind) if self.kind.slots else in_plain_torch(self.kind)
        self.opt = plain([self.in_float64(group) for group in groups], **options)
        self.steps, self.largest = 0, defaultdict(float)
        self.averages = {}
        self.before = {}  # the weights that the last step moved, until it has been checked

    @staticmethod
    def in_float64(group):
        return {**group, "params": [parameter(p.detach().contiguous(), "cpu", torch.float64) for p in group["params"]]}

    def step(self, grads):
        """Returns the norm before the clip."""
        norm = math.sqrt(sum(grad.double().square().sum().item() for grad in grads if grad is not None))
        clip = self.max_grad_norm / norm if norm > (self.max_grad_norm or math.inf) else 1.0
        for p, grad in zip(parameters_of(self.opt), grads, strict=True):
            p.grad = None if grad is None else grad.cpu().double().contiguous() * clip
        self.before = {p: p.detach().clone() for p in parameters_of(self.opt) if p.grad is not None}
        self._note_magnitudes()
        self.opt.step()
        self._note_magnitudes()
        self.steps += 1
        return norm

    def _note_magnitudes(self):
        """Sums cancel, so an error counts in ULPs of the largest value that its kind of tensor has held."""
        for p in parameters_of(self.opt):
            for key, value in {"weight": p.detach(), **self.opt.state.get(p, {})}.items():
                self.largest[key] = max(self.largest[key], value.abs().max().item())

    def _assert_near(self, found, expected, kind, storage_error, what):
        arithmetic = ULPS_PER_STEP * self.steps * ulp(expected.abs().clamp(min=self.largest[kind]))
        assert found.shape == expected.shape, what
        excess = (found.double() - expected).abs() / (arithmetic + storage_error)
        assert (excess <= 1).all(), f"{what} is off by {excess.max():.3g} times what its format allows"

    def check(self, entries, masters=None):
        """Takes what `Run.values(decoded=True)` gives, and each parameter's `master` if that is not the row's."""
        params = parameters_of(self.opt)
        for index, (p, entry) in enumerate(zip(params, entries, strict=True)):
            master = masters[index] if masters else self.row.master
            storage_error = self._check_weight(p, entry, master, f"parameter {index}")
            self._check_average(p, entry, storage_error, f"the average of parameter {index}")
            self._check_moments(p, entry, f"parameter {index}")
        if self.row.rule == "Prodigy" and self.before:
            self._check_globals(entries[0])
        self.before = {}

    def _check_globals(self, entry):
        """Prodigy's d is `d_coef` times a mean of differences of weights, so it has their error, and not a relative
        one. The oracle goes on from the values that it finds."""
        exact = globals_of(self.kind, self.opt.param_groups[0])
        units = dict.fromkeys(("d", "d_max", "d_hat"), self.opt.defaults["d_coef"]) | {"d_numerator": exact["d_denom"]}
        for key, value in exact.items():
            self.largest[key] = units.get(key, 0.0) * self.largest["weight"]
            self._assert_near(entry[key], value, key, 0.0, key)
            for group in self.opt.param_groups:
                group[key] = entry[key].item()

    def _check_weight(self, p, entry, master, what):
        weight, value, exact = entry["weight"], entry["fp32 value"], p.detach()
        assert value.dtype == FP32
        assert_equal(weight, round_like(value, weight.dtype, weight.dtype == BF16 and master in ("auto", "split")))
        has_master = master != "none" or weight.dtype == FP32
        error = ulp(exact, weight.dtype) if p in self.before and not has_master else torch.zeros_like(exact)
        is_orthogonalised = p in self.before and self.row.rule == "Muon" and p.ndim == 2
        if is_orthogonalised:
            beyond_rounding = ((value - exact).abs() - error).clamp(min=0)
            assert beyond_rounding.norm() <= MUON_TOLERANCE * (exact - self.before[p]).norm(), what
        else:
            self._assert_near(value, exact, "weight", error, what)
        if is_orthogonalised or not has_master:
            exact.copy_(value)
        return error

    def _check_average(self, p, entry, storage_error, what):
        if not self.row.average:
            assert "ema" not in entry
            return
        if p in self.before:
            self.averages[p] = self.averages.get(p, self.before[p]).lerp(p.detach(), 1 - EMA_DECAY)
        if p in self.averages:
            self._assert_near(entry["ema"], self.averages[p], "weight", (1 - EMA_DECAY) * storage_error, what)
            if storage_error.any():
                self.averages[p] = entry["ema"].double()

    def _check_moments(self, p, entry, what):
        state = self.opt.state.get(p, {})
        squares = [key for key in state if key in self.kind.squares or key == "exp_avg_sq"]
        errors = {}
        for key, exact in state.items():
            if key == "step":
                assert entry[key].item() == exact.item(), f"the count of {what}"
            elif key in self.kind.slots:  # which `state_dtype` does not narrow
                self._assert_near(entry[key], exact, key, 0.0, f"{key} of {what}")
            elif self.row.state == "fp32" or p not in self.before:
                errors[key] = 0.0
            elif self.row.state == "bf16":
                errors[key] = ulp(exact, BF16)
            else:
                errors[key] = code_step(exact, key in squares, state[squares[0]] if squares else None)
        for key, error in errors.items():
            self._assert_near(entry[key], state[key], key, error, f"{key} of {what}")
            if self.row.state != "int8" and not self.opt.defaults.get("amsgrad"):  # whose squares may be wider
                assert entry[key].dtype == STATES[self.row.state]
            if self.row.state != "fp32":
                state[key].copy_(entry[key])
