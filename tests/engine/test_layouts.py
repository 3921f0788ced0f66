"""Every size and every layout that torch accepts is right, and nothing beside a tensor is touched."""

import itertools

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import mpt
from tests.helpers import (
    BF16,
    FORMATS,
    FP16,
    FP32,
    NAN,
    Twins,
    assert_equal,
    attach_grad,
    cases,
    each_format,
    formats,
    parameter,
    random_parameters,
    set_random_grads,
)

EDGES = [2**exponent for exponent in range(4, 15)]
# Elements on either side of a tensor. A multiple of 64 keeps the allocator's alignment.
GUARD = 64
# A weight's guards are finite, so that an update shows; a gradient's are NaN, so that a read shows.
WEIGHT_GUARD = 123.0


class Guarded:
    """Random values in the given layout, inside a buffer whose other elements all hold `guard`.

    `order` lists the dimensions from outermost to innermost, `steps` slices each, `offset` misaligns.
    """

    def __init__(self, shape, device, dtype, guard, *, order=None, steps=None, offset=0):
        steps = steps or [1] * len(shape)
        strides, span = [0] * len(shape), 1
        for dim in reversed(order or range(len(shape))):
            strides[dim] = span * steps[dim]
            span *= max(shape[dim], 1) * steps[dim]
        self.guard = guard
        self.buffer = torch.full((offset + span + 2 * GUARD,), guard, device=device, dtype=dtype)
        self.tensor = self.buffer.as_strided(shape, strides, GUARD + offset).copy_(torch.randn(shape))

    def check(self):
        rest = self.buffer.clone()
        rest.as_strided(self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset()).fill_(self.guard)
        assert_equal(rest, self.guard)


def check_layouts(device, shapes, weights, grads, dtype, master, steps=2):
    """Trains tensors with these shapes and layouts together, against the oracle."""
    guarded = [Guarded(s, device, dtype, WEIGHT_GUARD, **w) for s, w in zip(shapes, weights, strict=True)]
    params = [torch.nn.Parameter(weight.tensor) for weight in guarded]
    twins = Twins("AdamW", params, lr=0.1, master=master, max_grad_norm=1.0)
    for _ in range(steps):
        for p, layout in zip(params, grads, strict=True):
            attach_grad(p, Guarded(p.shape, device, dtype, NAN, **layout).tensor)
        twins.step()
    twins.check()
    for p, weight in zip(params, guarded, strict=True):
        assert (p.data_ptr(), p.stride()) == (weight.tensor.data_ptr(), weight.tensor.stride())
        weight.check()


def check_sizes(device, sizes, dtype, master, steps=2):
    plain = [{}] * len(sizes)
    check_layouts(device, [(size,) for size in sizes], plain, plain, dtype, master, steps)


def around(edges):
    return [edge + offset for edge in edges for offset in (-1, 0, 1)]


@each_format
def test_sizes_around_the_small_block_edges(device, dtype, master):
    check_sizes(device, [1, 2, 3, *around(edge for edge in EDGES if edge <= 1024)], dtype, master)


@formats("bf16-split")
def test_sizes_around_the_large_block_edges(device, dtype, master):
    check_sizes(device, around(edge for edge in EDGES if edge > 1024), dtype, master)


@pytest.mark.backends("cpu", "cuda")
@each_format
def test_sizes_at_which_work_is_shared_out(device, dtype, master):
    check_sizes(device, [*around(EDGES), *around([2**15, 2**16, 2**17]), 7, 300_001], dtype, master)


@formats("fp32", "bf16-split", "fp16-full")
def test_misaligned_weights_and_gradients(device, dtype, master):
    offsets = [(1, 0), (0, 1), (3, 5), (2, 2), (4, 4)]
    weights, grads = ([{"offset": pair[side]} for pair in offsets] for side in (0, 1))
    check_layouts(device, [(1024 + 37,)] * len(offsets), weights, grads, dtype, master)


def test_a_misaligned_gradient_longer_than_any_block(device):
    check_layouts(device, [(EDGES[-1] + 5,)], [{}], [{"offset": 1}], BF16, "split", steps=1)


LAYOUTS = {
    "contiguous": {},
    "channels-last": {"order": (0, 2, 3, 1)},
    "transposed": {"order": (3, 2, 1, 0)},
    "sliced": {"steps": (1, 2, 1, 3), "offset": 1},
}


@each_format
def test_any_weight_layout_with_any_gradient_layout(device, dtype, master):
    weights, grads = zip(*itertools.product(LAYOUTS.values(), repeat=2), strict=True)
    check_layouts(device, [(2, 3, 4, 5)] * len(weights), weights, grads, dtype, master)


@formats("fp32", "bf16-split")
def test_scalars_and_empty_tensors_among_others(device, dtype, master):
    shapes = [(0,), (), (3, 0, 2), (1, 1, 1), (5,), (0,)]
    check_layouts(device, shapes, [{}] * len(shapes), [{}] * len(shapes), dtype, master)


def test_nothing_but_empty_tensors(device):
    p = parameter(torch.zeros(0, 3), device, BF16, grad=0.0)
    opt = mpt.AdamW([p], max_grad_norm=1.0)
    opt.step()
    assert not opt.step_skipped
    assert opt.state[p]["exp_avg"].shape == opt.master_weights(p).shape == (0, 3)


def test_a_channels_last_weight_with_a_contiguous_gradient(device):
    p = torch.nn.Parameter(torch.zeros(1, 2, 2, 2, device=device).to(memory_format=torch.channels_last))
    p.grad = torch.arange(1.0, 9.0, device=device).view(1, 2, 2, 2)
    mpt.SGD([p], lr=1.0).step()
    assert_equal(p, -p.grad)
    assert p.is_contiguous(memory_format=torch.channels_last)


@cases(
    "view",
    {
        "transposed": torch.t,
        "expanded-row": lambda square: square[:1].expand(6, 6),
        "expanded-scalar": lambda square: square[0, 0].expand(6, 6),
        "lazily-negated": torch._neg_view,
    },
)
def test_a_gradient_may_change_its_layout_at_one_address(device, view):
    (p,) = random_parameters(device, shapes=[(6, 6)])
    twins = Twins("AdamW", [p], lr=0.1)
    square = torch.randn(6, 6, device=device)
    for grad in (square, view(square), square):
        p.grad = grad
        twins.step()
    twins.check()


def test_gradients_may_move_within_a_bucket(device):
    params = random_parameters(device, BF16, shapes=[(1030,), (7,)])
    twins = Twins("AdamW", params, lr=0.1)
    bucket = torch.empty(1100, device=device, dtype=BF16)
    for starts in [(0, 1032), (7, 0), (8, 1)]:
        bucket.normal_()
        for p, start in zip(params, starts, strict=True):
            p.grad = bucket[start : start + len(p)]
        twins.step()
    twins.check()


def test_a_gradient_may_change_its_dtype(device):
    (p,) = random_parameters(device, BF16, shapes=[(9,)])
    twins = Twins("AdamW", [p], lr=0.1)
    memory = torch.empty(9, device=device)
    for dtype in (BF16, FP16, FP32):
        attach_grad(p, memory.view(dtype)[:9].normal_())
        twins.step()
    twins.check()


@cases(
    "split",
    {
        "adjacent": lambda matrix: [matrix[:1], matrix[1:]],
        "interleaved": lambda matrix: [matrix[:, :2], matrix[:, 2:]],
    },
)
def test_parameters_may_be_disjoint_views_of_one_tensor(device, split):
    matrix = torch.randn(3, 5).to(device, BF16)
    twins = Twins("AdamW", [torch.nn.Parameter(view) for view in split(matrix)], lr=0.1)
    twins.train(2)
    twins.check()


def test_parameters_may_share_one_gradient_tensor(device):
    first, second = random_parameters(device, shapes=[(9,), (9,)])
    twins = Twins("AdamW", [first, second], lr=0.1, max_grad_norm=1.0)
    set_random_grads([first])
    second.grad = first.grad
    twins.step()
    twins.check()


@st.composite
def layouts(draw, rank):
    return {
        "order": draw(st.permutations(range(rank))),
        "steps": draw(st.lists(st.sampled_from([1, 1, 1, 2]), min_size=rank, max_size=rank)),
        "offset": draw(st.sampled_from([0, 0, 1, 3])),
    }


SHAPES = st.one_of(
    st.lists(st.integers(0, 5), max_size=4),
    st.lists(st.integers(1, 50), min_size=2, max_size=2),
    st.lists(st.integers(1, 2100), min_size=1, max_size=1),
)


def test_random_models_match_torch(device, backend):
    fast = backend in ("cpu", "cuda")

    @settings(
        max_examples=120 if fast else 6,
        phases=[Phase.generate, Phase.shrink] if fast else [Phase.generate],
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(st.data())
    def check(data):
        torch.manual_seed(0)
        guarded, groups = [], []
        for shape in data.draw(st.lists(SHAPES, min_size=1, max_size=4), label="shapes"):
            dtype, master = data.draw(st.sampled_from(list(FORMATS.values())), label="format")
            guarded.append(Guarded(shape, device, dtype, WEIGHT_GUARD, **data.draw(layouts(len(shape)))))
            groups.append({"params": [torch.nn.Parameter(guarded[-1].tensor)], "master": master})
        twins = Twins("AdamW", groups, lr=0.1, max_grad_norm=data.draw(st.sampled_from([None, 1.0]), label="clip"))
        for _ in range(3):
            for p, _ in twins.pairs():
                p.grad = None
                if dtype := data.draw(st.sampled_from([p.dtype, FP32, BF16, FP16, None]), label="gradient"):
                    attach_grad(p, Guarded(p.shape, device, dtype, NAN, **data.draw(layouts(p.dim()))).tensor)
            twins.step()
        twins.check()
        for weight in guarded:
            weight.check()

    check()


@pytest.mark.slow
@pytest.mark.backends("cpu", "cuda")
def test_more_elements_than_an_int32_counts(device):
    """Holds 12 GiB: weight, gradient and remainder."""
    size = 2**31 + 8
    p = torch.nn.Parameter(torch.ones(size, device=device, dtype=BF16))
    p.grad = torch.zeros_like(p)
    p.grad[-1] = 1
    opt = mpt.SGD([p], lr=0.5)
    opt.step()
    assert_equal(opt.grad_norm, 1.0)
    assert_equal(p[-1], 0.5)
    assert all((chunk == 1).all() for chunk in p.detach()[:-1].split(2**26))


def test_a_copy_has_its_own_gradients_layout_whatever_came_before():
    grad = torch.ones(2, 3, 4, 5)
    for each in (grad, grad.to(memory_format=torch.channels_last), grad):
        assert mpt.clip_by_value(each).stride() == each.stride()
