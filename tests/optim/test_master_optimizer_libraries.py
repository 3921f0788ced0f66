"""Every optimizer of torch, timm and pytorch_optimizer has the same masters in `MasterOptimizer` as weights in fp32."""

import copy
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_optimizer
import timm.optim
import torch

import mpt
from tests.helpers import BF16, FP32

pytestmark = pytest.mark.thorough


def on_sgd(kind):
    return lambda params: kind(torch.optim.SGD(params, lr=0.1, momentum=0.9))


def with_groups(kind):
    return lambda params: kind([{"params": [p], "use_muon": p.ndim > 1} for p in params])


CONSTANT_RHO = SimpleNamespace(step=lambda: 0.05)
# Ways to build an optimizer; it gets the first that runs in fp32.
BUILDERS = {
    "plain": lambda kind: kind,
    "lr": lambda kind: lambda params: kind(params, lr=0.01),
    "base": lambda kind: lambda params: kind(params, base_optimizer=torch.optim.SGD, lr=0.01),
    "wrapper": on_sgd,
    "groups": with_groups,
    "iterations": lambda kind: lambda params: kind(params, num_iterations=20),
    "data": lambda kind: lambda params: kind(params, num_data=20),
    "matrices": lambda kind: lambda params: kind([p for p in params if p.ndim == 2]),
    "history": lambda kind: lambda params: kind(params, keep_num=2),
    "module-first": lambda kind: lambda params: kind(torch.nn.Identity(), params, torch.optim.SGD, lr=0.01),
    "rho": lambda kind: lambda params: kind(params, torch.optim.SGD(params), torch.nn.Identity(), CONSTANT_RHO),
    "model": lambda kind: kind,
    "second-order": lambda kind: kind,
    "sparse": lambda kind: kind,
}
REFUSED = {
    "pytorch_optimizer.SafeFP16Optimizer": "lacks an optimizer's `state`",
    "torch.SparseAdam": "is sparse",
    "timm.Adahessian": "differentiates the gradients",
    "pytorch_optimizer.AdaHessian": "differentiates the gradients",
    "pytorch_optimizer.SophiaH": "differentiates the gradients",
}
LEFT_OUT = {
    "pytorch_optimizer.DeMo": "needs a process group",
    "pytorch_optimizer.DistributedMuon": "needs a process group",
    "pytorch_optimizer.LOMO": "has no step",
    "pytorch_optimizer.AdaLOMO": "has no step",
}
OPTIMIZERS = {
    f"{library.__name__.partition('.')[0]}.{kind.__name__}": kind
    for library in (torch.optim, timm.optim, pytorch_optimizer)
    for kind in vars(library).values()
    if isinstance(kind, type)
    and issubclass(kind, torch.optim.Optimizer)
    and kind is not torch.optim.Optimizer
    and kind.__module__.startswith(library.__name__)
}


def run(build, way, dtype):
    """Six steps, and a resume after three. Both dtypes compute in bf16, so their gradients are the same."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    start = [torch.randn(shape).bfloat16() for shape in ((8, 4), (4, 8), (8,))]
    start[0][0] /= 4096  # SaRA trains only small weights
    model = torch.nn.ParameterList(value.to(dtype) for value in start)

    def make():
        given = model if way == "model" else list(model)
        return build(given) if dtype == FP32 else mpt.MasterOptimizer(build, given)

    @torch.enable_grad()
    def closure():
        model.zero_grad()
        loss = sum((p.bfloat16().float() - 0.3).square().sum() for p in model) / 8
        loss.backward(create_graph=way == "second-order")
        for p in model if way == "sparse" else ():
            p.grad = p.grad.to_sparse()
        return (None, loss) if way == "rho" else loss

    opt = make()
    for step in range(6):
        if step == 3:
            saved = copy.deepcopy(opt.state_dict())
            masters = None if dtype == FP32 else opt.master_state_dict(model)
            opt = make()
            opt.load_state_dict(saved)
            assert masters is None or all(map(torch.equal, masters.values(), opt.master_state_dict(model).values()))
        if hasattr(opt, "train"):
            opt.train()
        closure()
        opt.step(closure) if step % 2 or build.kind.__name__.endswith(("SAM", "LBFGS", "AliG")) else opt.step()
    if hasattr(opt, "eval"):
        opt.eval()
    masters = model.state_dict() if dtype == FP32 else opt.master_state_dict(model)
    assert any(not torch.equal(master, value.float()) for master, value in zip(masters.values(), start, strict=True))
    return {key: value.float() for key, value in masters.items()}, model.state_dict()


def first_that_runs(name):
    ways = ["second-order"] if "differentiates" in REFUSED.get(name, "") else BUILDERS
    errors = []
    for way in ways:

        def build(params, way=way):
            return BUILDERS[way](build.kind)(params)

        build.kind = OPTIMIZERS[name]
        try:
            return build, way, run(build, way, FP32)[0]
        except Exception as error:
            errors.append(f"{way}: {error!r}")
    pytest.fail(f"{name} does not run alone in this loop: {errors}")


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name not in LEFT_OUT])
def test_it_has_the_masters_of_a_run_in_fp32(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        build, way, expected = first_that_runs(name)
        if name in REFUSED:
            with pytest.raises((TypeError, RuntimeError), match=REFUSED[name]):
                run(build, way, BF16)
            return
        masters, weights = run(build, way, BF16)
    torch.testing.assert_close(masters, expected, rtol=0, atol=0)
    torch.testing.assert_close(weights, {key: value.bfloat16() for key, value in expected.items()}, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [pytorch_optimizer.LOMO, pytorch_optimizer.AdaLOMO])
def test_one_that_updates_from_gradient_hooks_is_refused(kind):
    with pytest.raises(TypeError, match="updates from gradient hooks"):
        mpt.MasterOptimizer(kind, torch.nn.Linear(2, 2).bfloat16())
