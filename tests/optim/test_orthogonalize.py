"""`mpt.orthogonalize`, on plain tensors and in rules."""

from types import SimpleNamespace

import pytest
import torch

import mpt
from tests.helpers import BF16, FP32, assert_equal, cases, parameter
from tests.rules import MUON_TOLERANCE, assert_near, optimizer_class

MUONS = (3.4445, -4.7750, 2.0315)
SCHEDULE = [(4.0, -6.5, 3.0), (2.5, -2.0, 0.5), (1.5, -0.5, 0.0)]


def in_float64(x, schedule):
    """Each step is a polynomial of the singular values."""
    u, s, vh = torch.linalg.svd(x.double(), full_matrices=False)
    s = s / s.norm(dim=-1, keepdim=True)
    for a, b, c in schedule:
        s = a * s + b * s**3 + c * s**5
    return u * s.unsqueeze(-2) @ vh


@pytest.mark.parametrize("shape", [(12, 20), (33, 9), (2, 3, 20, 6)], ids=str)
@cases(
    ("options", "schedule"),
    {
        "defaults": ({}, [MUONS] * 5),
        "steps": ({"coefficients": SCHEDULE[1], "steps": 2}, [SCHEDULE[1]] * 2),
        "for each step": ({"coefficients": SCHEDULE}, SCHEDULE),
        "a tensor, and its steps": ({"coefficients": torch.tensor(SCHEDULE), "steps": 3}, SCHEDULE),
    },
)
def test_it_applies_the_polynomials_to_the_singular_values_of_each_matrix(shape, options, schedule):
    x = torch.randn(shape)
    found, expected = mpt.orthogonalize(x, **options), in_float64(x, schedule)
    assert found.dtype == FP32
    assert (found - expected).norm() < MUON_TOLERANCE * expected.norm()


def test_eps_is_the_least_norm_and_the_input_is_left_alone():
    x = torch.ones(2, 2, dtype=BF16)
    assert_equal(mpt.orthogonalize(x, steps=0, eps=8), x / 8)
    assert_equal(mpt.orthogonalize(x, steps=0), x / 2)
    assert_equal(x, 1.0)
    assert_equal(mpt.orthogonalize(0 * x), 0.0)


@cases(
    ("x", "options", "error", "message"),
    {
        "vector": (torch.ones(3), {}, ValueError, "at least 2 dimensions"),
        "integers": (torch.ones(2, 2).long(), {}, TypeError, "tensor of floats"),
        "steps": (torch.ones(2, 2), {"coefficients": SCHEDULE, "steps": 5}, ValueError, "Invalid steps: 5, beside 3"),
        "coefficients": (torch.ones(2, 2), {"coefficients": []}, ValueError, "Invalid coefficients"),
        "eps": (torch.ones(2, 2), {"eps": -1}, ValueError, "Invalid eps"),
    },
)
def test_bad_arguments_are_refused(x, options, error, message):
    with pytest.raises(error, match=message):
        mpt.orthogonalize(x, **options)


# In rules


def stepped(rule, device, shapes):
    """The gradients, and the weights after one step from zero."""
    grads = [torch.randn(shape) for shape in shapes]
    params = [parameter(torch.zeros_like(g), device, grad=g) for g in grads]
    optimizer_class(rule)(params).step()
    return grads, [p.detach().cpu() for p in params]


def twice(w, g, state, hp, step):
    rough = mpt.orthogonalize(g, steps=2)
    return w + rough + 2 * mpt.orthogonalize(g + rough, SCHEDULE) + 4 * mpt.orthogonalize(g, eps=100.0)


def by_rows(w, g, state, hp, step):
    update = mpt.orthogonalize(g)
    return w + update / update.abs().sum(-1, keepdim=True)


@pytest.mark.backends("cpu", "emulator", "cuda")
@pytest.mark.parametrize("rule", [twice, by_rows])
def test_a_rule_does_what_it_does_on_plain_tensors(device, rule):
    for g, found in zip(*stepped(rule, device, [(12, 20), (33, 9), (2, 3, 7, 5)]), strict=True):
        assert_near(found, rule(0, g.to(device), SimpleNamespace(), SimpleNamespace(), 1))


@pytest.mark.backends("cpu", "emulator", "cuda")
def test_a_total_spans_the_results_for_matrices_of_two_shapes(device):
    def rule(w, g, state, hp, step):
        update = mpt.orthogonalize(g)
        return w + update / mpt.total((update * g).sum())

    grads, weights = stepped(rule, device, [(12, 20), (33, 9), (12, 20)])
    updates = [mpt.orthogonalize(g.to(device)).cpu().double() for g in grads]
    total = sum((update * g).sum() for update, g in zip(updates, grads, strict=True))
    for found, update in zip(weights, updates, strict=True):
        assert_near(found, update / total)


@cases(
    ("rule", "message"),
    {
        "steps": (lambda w, g, state, hp, step: w - mpt.orthogonalize(g, steps=hp.x), "constant for steps"),
        "eps": (lambda w, g, state, hp, step: w - mpt.orthogonalize(g, eps=1 / step), "constant for eps"),
        "triple": (lambda w, g, state, hp, step: w - mpt.orthogonalize(g, [(1, hp.x, 0)]), "constant for coeff"),
        "one number": (lambda w, g, state, hp, step: w - mpt.orthogonalize(g.sum()), "a value for each element"),
        "vector": (lambda w, g, state, hp, step: w - mpt.orthogonalize(g), "if w.ndim >= 2"),
    },
)
def test_a_mistake_in_a_rule_is_named_with_its_line_and_remedy(rule, message):
    with pytest.raises(TypeError, match=f"(?s){message}.*test_orthogonalize.py.*w - mpt.orthogonalize"):
        optimizer_class(rule, x=5)([parameter([1.0, 2.0], "cpu")])
