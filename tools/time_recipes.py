"""Times whole recipes on the CPU beside what they replace: `python -m tools.time_recipes`.

Weights and gradients are bf16, and every step clips. The contenders of one table are checked against each other and
timed in turn, and each time is also given as a multiple of the first.
"""

import argparse
import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import mpt
from mpt.bench import recipes, workloads
from mpt.bench.stock_muon import Fp32Products
from mpt.bench.workloads import MAX_GRAD_NORM, Problem, Workload
from tools.time_rules import Ours, contest, stock

# The hidden matrices of a GPT of width 128 with 4 layers. Where bf16 products are emulated, torch needs seconds for it.
MATRICES = Workload("matrices", ((384, 128), (128, 128), (512, 128), (128, 512)) * 4)


class MuonWithFp32Products(torch.optim.Muon):
    """torch's Muon without the cost of emulated bf16 products."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        with Fp32Products():
            super().step()


class IdleSGD(torch.optim.SGD):
    """Takes the two steps by which contenders are compared, and then none. That leaves the work around it."""

    def __init__(self, params: Any) -> None:
        super().__init__(params, lr=1.0)
        self.steps_left = 2

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if self.steps_left:
            self.steps_left -= 1
            super().step()


class Context(recipes.Mpt):
    """Its `weights` only carry the gradients."""

    def __init__(self, problem: Problem) -> None:
        recipes.Recipe.__init__(self, problem, problem.weights())
        self.named = {str(index): weight for index, weight in enumerate(self.weights)}
        self.context = mpt.MixedPrecisionContext(mpt.MixedPrecisionConfig.for_bf16(), optimizer=mpt.AdamW)
        self.context.initialize(self.named)

    def step(self) -> None:
        grads = {name: weight.grad for name, weight in self.named.items()}
        self.context.step(grads, mpt.AdamW.hyperparameters["lr"], max_grad_norm=MAX_GRAD_NORM)

    def master(self, index: int) -> Tensor:
        return self.context.get_master_weights(str(index))


TABLES: dict[str, Callable[[Problem], dict[str, recipes.Recipe]]] = {
    "muon": lambda problem: {
        "mpt": Ours(problem, mpt.Muon),
        "stock": stock(problem, torch.optim.Muon),
        "stock, fp32 mm": stock(problem, MuonWithFp32Products),
    },
    "around-inner": lambda problem: {
        "mpt": Ours(problem, partial(mpt.MasterOptimizer, IdleSGD)),
        "stock": stock(problem, IdleSGD),
    },
    "ema": lambda problem: {"without": Ours(problem, mpt.AdamW), "with": Ours(problem, mpt.AdamW, ema_decay=0.9999)},
    "context": lambda problem: {"AdamW": Ours(problem, mpt.AdamW, master="fp32"), "context": Context(problem)},
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(TABLES), choices=list(TABLES))
    parser.add_argument("--workload", default="gpt2-small", help="of all tables but Muon's (default: gpt2-small)")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args(argv)
    for name in arguments.only:
        workload = MATRICES if name == "muon" else workloads.find(arguments.workload)
        contest(name, TABLES[name](Problem(workload, "bf16", torch.device("cpu"))), arguments.repeats)
        gc.collect()  # optimizers are in reference cycles, and the memory is needed


if __name__ == "__main__":
    main()
