"""Rules with rows, columns, shapes, totals and globals compute what their functions do on plain tensors."""

from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch

import mpt
from mpt.kernels import launches
from mpt.kernels.slots import Extent
from tests.helpers import BF16, INF, assert_equal, cases, parameter, parameters_of, set_random_grads, snapshot
from tests.kernels.random_wide_rules import random_wide_rule
from tests.kernels.test_compiler import compiled_back_ends, seeds
from tests.rules import optimizer_class


class InFloat64:
    """Runs a rule on plain tensors, and again for each total, with the earlier ones known."""

    def __init__(self, opt, monkeypatch):
        self.opt, self.steps, self.known, self.seen = opt, 0, [], []
        self.weights = [opt.master_weights(p).cpu().double() for p in parameters_of(opt)]
        kinds = dict.fromkeys((*opt.moments, *opt.squares), "element") | opt.slots
        self.states = [{name: self.start(kind, w) for name, kind in kinds.items()} for w in self.weights]
        self.monkeypatch = monkeypatch

    @staticmethod
    def start(kind, w):
        return w if kind == "weight" else w.new_zeros(Extent[kind.upper()].shape(w.shape))

    def total(self, x):
        self.seen.append(x)
        return self.known[len(self.seen) - 1] if len(self.seen) <= len(self.known) else torch.as_tensor(x)

    def step(self, grads):
        self.steps, self.known, hp = self.steps + 1, [], SimpleNamespace(**self.opt.param_groups[0])
        with self.monkeypatch.context() as patch:
            patch.setattr(mpt, "total", self.total)
            while True:
                states, weights, operands = [SimpleNamespace(**old) for old in self.states], [], []
                for w, g, state in zip(self.weights, grads, states, strict=True):
                    self.seen = []
                    weights.append(self.opt.rule(w, g.cpu().double(), state, hp, self.steps))
                    operands += self.seen[len(self.known) :][:1]
                if not operands:
                    break
                self.known.append(torch.as_tensor(sum(operands), dtype=torch.float64))
        self.weights, self.states = weights, list(map(vars, states))

    def train_and_check(self, steps=2, tolerance=2e-6):
        params = parameters_of(self.opt)
        for _ in range(steps):
            set_random_grads(params)
            self.step([p.grad for p in params])
            self.opt.step()
        for p, w, state in zip(params, self.weights, self.states, strict=True):
            found = {**self.opt.param_groups[0], **self.opt.state[p], "w": self.opt.master_weights(p)}
            for key, expected in {**state, "w": w}.items():
                if key in found or (expected.any() and self.opt.slots.get(key) != "weight"):  # or it is not touched
                    assert found[key].shape == expected.shape, key
                    assert (found[key].cpu() - expected).abs().max() <= tolerance * expected.abs().max(), (key, p.shape)


def permuted(shape, order):
    """With its dimensions in this order in memory, the slowest first."""
    return torch.empty_permuted(shape, order).normal_()


def one_of_each_walk(device, dtype=torch.float32):
    values = [torch.randn(5, 70), permuted((3, 9, 3, 3), (0, 2, 3, 1)), torch.randn(4, 2, 1, 1)]
    return [torch.nn.Parameter(each.to(device, dtype)) for each in values]


@seeds(quick=("cpu", "cuda"), slow=("cpu", "emulator", "cuda"))
def test_a_random_rule_agrees_with_its_function_in_float64(device, seed, monkeypatch):
    cls = random_wide_rule(seed, length=8 if seed else 3)
    InFloat64(cls(one_of_each_walk(device)), monkeypatch).train_and_check()


class Lines(mpt.Optimizer):
    """Every element's step depends on its own row and column, by a factor that differs for each."""

    hyperparameters: ClassVar = {"lr": 0.1}
    slots: ClassVar = {"rows": "row", "columns": "column"}

    @staticmethod
    def rule(w, g, state, hp, step):
        new = w - hp.lr * (state.rows + 3 * state.columns)
        state.rows, state.columns = g.sum(-1, keepdim=True), (g * w).sum(-2, keepdim=True)
        return new


# Shape, and order in memory. Bands have 128 or 256 lines of 256 or 4,096 elements, and short lines are gathered.
LAYOUTS = [
    ((8, 256), (0, 1)),
    ((301, 33), (0, 1)),
    ((3, 4200), (0, 1)),
    ((2, 9000), (0, 1)),
    ((70, 260), (1, 0)),
    ((3, 132, 64), (0, 1, 2)),
    ((40, 3, 36), (1, 0, 2)),
    ((36, 3, 40), (2, 0, 1)),
    ((700, 16), (0, 1)),
    ((20, 50, 3, 3), (0, 1, 2, 3)),
    ((5, 300, 3, 2), (0, 2, 3, 1)),
    ((50, 1), (0, 1)),
    ((1, 50), (0, 1)),
    ((4, 1, 7), (0, 1, 2)),
]


def test_rows_and_columns_in_every_layout(device, monkeypatch):
    params = [torch.nn.Parameter(permuted(*layout).to(device)) for layout in LAYOUTS]
    InFloat64(Lines(params), monkeypatch).train_and_check()


@compiled_back_ends
def test_the_sums_do_not_depend_on_alignment_or_neighbours(device):
    w, g = torch.randn(2, 132, 512, device=device)
    found = []
    for weight_offset, grad_offset, others in ((0, 0, 0), (0, 1, 3), (1, 0, 1)):
        shifted = [
            torch.cat([x.new_zeros(k), x.flatten()])[k:].view_as(x) for x, k in ((w, weight_offset), (g, grad_offset))
        ]
        params = [
            *(parameter(torch.ones(3, 40), device, grad=1.0) for _ in range(others)),
            torch.nn.Parameter(shifted[0]),
        ]
        params[-1].grad = shifted[1]
        (opt := Lines(params)).step()
        found.append(torch.cat([opt.state[params[-1]][key].flatten() for key in Lines.slots]))
    assert_equal(found[1], found[0])
    assert_equal(found[2], found[0])


def test_tensors_without_elements_have_sums_of_zero():
    params = [parameter(torch.ones(shape), "cpu", grad=1.0) for shape in ((0, 40), (40, 0), (3, 0), (0, 3, 3))]
    opt = Lines(params)
    opt.step()
    for p in params:
        opt.state[p]["rows"].fill_(7), opt.state[p]["columns"].fill_(7)
    opt.step()
    for p in params:
        assert_equal(opt.state[p]["rows"], p.grad.sum(-1, keepdim=True))
        assert_equal(opt.state[p]["columns"], p.grad.sum(-2, keepdim=True))


@compiled_back_ends
def test_adafactor_on_bf16_weights_with_every_clip(device, monkeypatch):
    params = [parameter(torch.randn(shape), device, BF16) for shape in ((8, 256), (6, 5, 3, 3), (9,))]
    opt = mpt.Adafactor(params, lr=0.1, clip_value=1.5, adaptive_clip=0.5, max_grad_norm=3.0)
    twin = InFloat64(opt, monkeypatch)
    for _ in range(2):
        set_random_grads(params)
        grads = mpt.clip_adaptive(
            [p.grad.float().clamp(-1.5, 1.5) for p in params], [p.detach().float() for p in params], 0.5
        )
        twin.step([g * 3.0 / torch.cat([g.flatten() for g in grads]).norm() for g in grads])
        opt.step()
    twin.train_and_check(steps=0)


class Counting(mpt.Optimizer):
    hyperparameters: ClassVar = {"lr": 1.0, "decay": 0.5}
    slots: ClassVar = {"count": "global", "share": "tensor"}

    @staticmethod
    def rule(w, g, state, hp, step):
        state.count = hp.decay * state.count + mpt.total(w.numel())
        state.share = state.share + g.sum() / mpt.total(g.sum() * state.count)
        return w - hp.lr * state.count + 0 * g


def test_totals_span_groups_and_leave_out_what_has_no_gradient(device):
    a, b, idle = (parameter(torch.zeros(size), device, grad=1.0) for size in (3, 5, 100))
    opt = Counting([{"params": [idle]}, {"params": [a], "decay": 0.0}, {"params": [b], "lr": 2.0}])
    opt.step()
    idle.grad = None
    opt.step()
    assert [group["count"].item() for group in opt.param_groups] == [0.5 * 108 + 8] * 3
    assert [p[0].item() for p in (idle, a, b)] == [-108, -170, -340]
    assert opt.state[a]["share"].dtype == torch.float64
    assert opt.state[a]["share"].item() == pytest.approx(3 / (108 * 108) + 3 / (8 * 62), rel=1e-15)


@cases("kind", {"lines": Lines, "scalars": Counting})
def test_a_skipped_step_changes_no_slot(device, kind):
    params = [parameter(torch.randn(5, 40), device, grad=1.0)]
    (opt := kind(params)).step()
    before, count = snapshot(opt), float(opt.param_groups[0].get("count", 0))
    params[0].grad[0, 0] = INF
    opt.step()
    torch.testing.assert_close(snapshot(opt), before, rtol=0, atol=0)
    assert float(opt.param_groups[0].get("count", 0)) == count


def test_a_parameter_gets_only_the_state_that_its_rule_touches():
    params = [parameter(torch.ones(shape), "cpu", grad=1.0) for shape in ((4, 40), (6,))]
    (opt := mpt.Adafactor(params)).step()
    assert [set(opt.state[p]) for p in params] == [{"step", "row_var", "col_var"}, {"step", "variance"}]


def test_state_that_a_rule_only_reads_is_the_users_to_set(device):
    def rule(w, g, state, hp, step):
        return w - g * state.mask * state.boost * state.by_row

    p = parameter(torch.zeros(2, 3), device, grad=1.0)
    cls = type("Masked", (optimizer_class(rule, ["mask"]),), {"slots": {"boost": "tensor", "by_row": "row"}})
    (opt := cls([p], state_dtype=torch.int8)).step()
    mask = torch.rand(2, 3, device=device)
    opt.state[p].update(mask=mask.clone(), boost=2.0, by_row=torch.tensor([[1.0], [4.0]]))
    opt.step()
    assert_equal(p.detach(), -2 * mask * mask.new_tensor([[1], [4]]))
    assert_equal(opt.state[p]["mask"], mask)


def test_shapes_are_numbers_and_a_rule_may_suit_only_some():
    def rule(w, g, state, hp, step):
        outputs, inputs, height, width = w.shape
        return w - g * (outputs + 10 * inputs + 100 * height + 1000 * width + 0.5 * w.dim())

    cls, params = (
        optimizer_class(rule),
        [parameter(torch.zeros(s), "cpu", grad=1.0) for s in ((1, 2, 3, 4), (4, 3, 2, 2))],
    )
    (opt := cls(params)).step()
    assert [p.unique().item() for p in params] == [-4323, -2236]
    with pytest.raises(TypeError, match="not enough values"):
        opt.add_param_group({"params": [torch.nn.Parameter(torch.ones(3, 3))]})
    assert len(opt.param_groups) == 1


def test_totals_must_be_the_same_for_every_shape():
    def rule(w, g, state, hp, step):
        return w - mpt.total(g.sum()) * (mpt.total(w.sum()) if w.ndim == 1 else 1)

    params = [parameter(torch.ones(shape), "cpu", grad=1.0) for shape in ((2, 2), (2,))]
    with pytest.raises(TypeError, match="outside its `if`s"):
        optimizer_class(rule)(params).step()
    assert all(p.eq(1).all() for p in params)


def by_shape(w, g, state, hp, step):
    name = "a" if w.ndim == 1 else "b"
    setattr(state, name, getattr(state, name) + 1)
    return w - g * (state.a + state.b)


def by_group(w, g, state, hp, step):
    """The second group would read `a` before the first group's total is known."""
    total = mpt.total(g.sum())
    state.a = state.a + (total if hp.late else 1)
    return w - g * (state.a * w).sum() * total


@cases("rule", {"by-shape": by_shape, "by-group": by_group})
def test_globals_that_parameters_would_disagree_about_are_refused(rule):
    a, b = (parameter(torch.ones(shape), "cpu", grad=1.0) for shape in ((2, 2), (2,)))
    cls = type("Split", (optimizer_class(rule, late=True),), {"slots": {"a": "global", "b": "global"}})
    with pytest.raises(TypeError, match="outside its `if`s"):
        cls([a, b] if rule is by_shape else [{"params": [a]}, {"params": [b], "late": False}]).step()
    assert a.eq(1).all()


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_row_sum_of_state_that_holds_one_number_is_refused(is_kept):
    def rule(w, g, state, hp, step):
        rows = state.m.sum(-1, keepdim=True)
        state.m = g.sum()
        if is_kept:
            state.rows = rows
        return w - (state.m if is_kept else rows)

    cls = type("Filled", (optimizer_class(rule, ["m"]),), {"slots": {"rows": "row"}})
    with pytest.raises(TypeError, match="holds one number in every element"):
        cls([parameter(torch.ones(2, 3), "cpu", grad=1.0)]).step()


def test_a_parameter_without_elements_adds_zero_to_a_total_over_rows():
    def rule(w, g, state, hp, step):
        return w - mpt.total(g.sum(-1, keepdim=True).sum())

    full, empty = (parameter(torch.zeros(shape), "cpu", grad=1.0) for shape in ((2, 3), (2, 0)))
    optimizer_class(rule)([full, empty]).step()
    assert full.unique().tolist() == [-6]


@pytest.mark.parametrize("kind", [mpt.Adafactor, mpt.AdamWScheduleFree, mpt.Prodigy])
def test_the_number_of_launches_does_not_grow_with_the_tensors(kind):
    def count(copies):
        shapes = [shape for k in range(copies) for shape in ((300 + k, 40), (4 + k, 2, 3, 3), (5 + k,))]
        opt, seen = kind([parameter(torch.ones(shape), "cpu", grad=1.0) for shape in shapes]), []
        with launches.observed(seen.append):
            opt.step()
        return len(seen)

    assert 3 <= count(1) == count(20)
