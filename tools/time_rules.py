"""Times compiled rules on the CPU beside the other ways to run them: `python -m tools.time_rules`.

Weights and gradients are bf16, and every step clips. The contenders of one table are timed in turn.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import mpt
from mpt.bench import agreement, cases, recipes, timing, workloads
from mpt.bench.optimizers import ADAMW
from mpt.bench.workloads import MAX_GRAD_NORM, Problem
from mpt.kernels.eager import pieces

# Between two contenders' masters after two steps, as a share of how far the steps moved them. torch's norms drift.
TOLERANCE = 0.1


class TextbookAdamW(mpt.Optimizer):
    hyperparameters: ClassVar = ADAMW
    moments, squares = ("exp_avg",), ("exp_avg_sq",)

    @staticmethod
    def rule(w: Any, g: Any, state: Any, hp: Any, step: Any) -> Any:
        b1, b2 = hp.betas
        state.exp_avg = b1 * state.exp_avg + (1 - b1) * g
        state.exp_avg_sq = b2 * state.exp_avg_sq + (1 - b2) * g * g
        m_hat, v_hat = state.exp_avg / (1 - b1**step), state.exp_avg_sq / (1 - b2**step)
        return w - hp.lr * (m_hat / (v_hat.sqrt() + hp.eps) + hp.weight_decay * w)


class Fields:
    """A namespace that `torch.compile` can trace."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)


class Step:
    """Has the betas' powers ready, as tensors. Compiled code would work them out again for every vector."""

    def __init__(self, count: int, betas: Iterable[float]) -> None:
        self.powers = {beta: torch.tensor(beta**count) for beta in betas}

    def __rpow__(self, beta: float) -> Tensor:
        return self.powers[beta]


class Unfused(torch.optim.Optimizer):
    """Calls a rule on one tensor after another, perhaps under `torch.compile`."""

    def __init__(self, params: list[Tensor], kind: type[mpt.Optimizer], compiled: bool) -> None:
        super().__init__(params, {})
        hp, names = Fields(kind.hyperparameters), (*kind.moments, *kind.squares)

        def update(w: Tensor, g: Tensor, moments: dict[str, Tensor], step: Any) -> None:
            state = Fields(moments)
            w.copy_(kind.rule(w, g, state, hp, step))
            for name in names:
                if compiled:  # which fuses the copy, and so allocates nothing
                    moments[name].copy_(getattr(state, name))
                else:
                    moments[name] = getattr(state, name)

        if compiled:
            torch.compiler.reset()  # each rule is a recompilation, and torch allows only a few
        # Sizes are dynamic, so a few compilations serve every call. The size that one is compiled for decides whether
        # it uses threads, so the largest tensor goes first.
        self.update: Callable[..., None] = torch.compile(update, fullgraph=True) if compiled else update
        self.params = sorted(params, key=Tensor.numel, reverse=True)
        self.moments = [{name: torch.zeros(p.numel()) for name in names} for p in self.params]
        self.compiled, self.count, self.betas = compiled, 0, kind.hyperparameters.get("betas", ())

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.count += 1
        step = Step(self.count, self.betas) if self.compiled else self.count
        params: list[Any] = self.params
        for p, moments in zip(params, self.moments, strict=True):
            w, g = p.view(-1).detach(), p.grad.view(-1).detach()
            for tensor in (w, g, *moments.values()) if self.compiled else ():
                torch._dynamo.mark_dynamic(tensor, 0)
            self.update(w, g, moments, step)


class Ours(recipes.Mpt):
    """Any of mpt's optimizers. It clips unless `max_grad_norm` is None."""

    def __init__(self, problem: Problem, make: Callable[..., Any], **options: Any) -> None:
        recipes.Recipe.__init__(self, problem, problem.weights())
        self.optimizer = make(self.weights, **{"max_grad_norm": MAX_GRAD_NORM, **options})


def stock(problem: Problem, make: Callable[..., torch.optim.Optimizer]) -> recipes.Recipe:
    """The stock recipe around any optimizer."""
    kind = recipes.variant(recipes.Stock, make_optimizer=lambda self: make(self.masters))
    return kind(problem, problem.weights())


def timm_in_fp32(problem: Problem, foreach: bool) -> recipes.Recipe:
    """Its weights and gradients have the values of the bf16 ones, and it copies neither."""
    weights = [nn.Parameter(weight.detach().float()) for weight in problem.weights()]
    recipe = recipes.BY_OPTIMIZER["lamb"]["stock"](replace(problem, dtype_name="fp32"), weights)
    recipe.optimizer.param_groups[0]["foreach"] = foreach
    return recipe


def warm_up(contenders: Mapping[str, recipes.Recipe]) -> dict[str, timing.Trial]:
    """Gives all the same two steps, and returns what times their further ones."""
    gradients, trials = cases.Gradients(next(iter(contenders.values())).problem), {}
    for name, recipe in contenders.items():
        for weight in recipe.weights:
            weight.grad = torch.empty_like(weight)
        agreement.advance(recipe, gradients)
        trials[name] = cases.trial("step", recipe, gradients)
    return trials


def check_agreement(title: str, contenders: Mapping[str, recipes.Recipe]) -> None:
    """Exits unless all have moved their weights as the first has."""
    first = next(iter(contenders.values()))
    for index, start in enumerate(first.problem.weights()):
        ours = first.master(index)
        limit = TOLERANCE * distance(ours, start.detach())
        for name, recipe in contenders.items():
            if not distance(ours, recipe.master(index)) <= limit:  # a NaN disagrees too
                sys.exit(f"{title}: {name} disagrees in tensor {index}")


def contest(title: str, contenders: dict[str, recipes.Recipe], repeats: int) -> None:
    """Checks that all agree with the first, and prints their times over its."""
    trials = warm_up(contenders)
    check_agreement(title, contenders)
    samples = timing.interleave(trials, next(iter(contenders.values())).problem.device, repeats, title)
    medians = {name: statistics.median(times) for name, times in samples.items()}
    for name, median in medians.items():
        spread = f"{min(samples[name]) * 1e3:.1f} to {max(samples[name]) * 1e3:.1f}"
        ratio = median / next(iter(medians.values()))
        print(f"{title:<15}{name:<15}{median * 1e3:>9.1f} ms {ratio:>6.2f}x   ({spread})", flush=True)


def distance(a: Tensor, b: Tensor) -> float:
    return sum((x.float() - y.float()).abs().sum().item() for x, y in pieces(a, b))


def first_step(workload: str, name: str) -> None:
    """In a process of its own. Constructing is timed apart, because any torch optimizer imports much then."""
    problem = Problem(workloads.find(workload), "bf16", torch.device("cpu"))
    weights, made = problem.weights(), []
    for weight, grad in zip(weights, problem.gradients(), strict=True):
        weight.grad = grad
    construct = timing.seconds(lambda: made.append(RULES[name](weights, max_grad_norm=MAX_GRAD_NORM)), problem.device)
    print(f"construct {construct:.2f} s, first step {timing.seconds(made[0].step, problem.device):.2f} s")


def cold_starts(workload: str) -> None:
    """The first process finds no kernel at all. The others find those that all rules share."""
    with tempfile.TemporaryDirectory() as cache:
        for name, cached in (("CautiousAdamW", "nothing"), ("AdEMAMix", "other rules"), ("StableAdamW", "other rules")):
            print(f"{name}, with {cached} cached: ", end="", flush=True)
            code = f"from tools.time_rules import first_step; first_step({workload!r}, {name!r})"
            subprocess.run([sys.executable, "-c", code], env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True)


RULES: dict[str, type[mpt.Optimizer]] = {
    name: getattr(import_module("examples.custom_rules"), name)
    for name in ("CautiousAdamW", "AdEMAMix", "StableAdamW", "LARS")
}
PARTS = ("AdamW", "Lamb", *RULES, "cold")


def contenders_of(part: str, problem: Problem) -> dict[str, recipes.Recipe]:
    if part == "AdamW":
        return {"built-in": recipes.build("mpt", problem), "textbook": Ours(problem, TextbookAdamW)}
    if part == "Lamb":
        problem = replace(problem, optimizer="lamb")
        return {
            "mpt": recipes.build("mpt", problem),
            "timm, loop": timm_in_fp32(problem, False),
            "timm, foreach": timm_in_fp32(problem, True),
        }
    kind = RULES[part]
    return {
        "mpt": Ours(problem, kind),
        "eager": stock(problem, partial(Unfused, kind=kind, compiled=False)),
        "torch.compile": stock(problem, partial(Unfused, kind=kind, compiled=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--workload", default="gpt2-small")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    problem = Problem(workloads.find(arguments.workload), "bf16", torch.device("cpu"))
    for part in arguments.only:
        if part == "cold":
            cold_starts(arguments.workload)
        else:
            contest(part, contenders_of(part, problem), arguments.repeats)
            gc.collect()  # optimizers are in reference cycles, and the memory is needed


if __name__ == "__main__":
    main()
