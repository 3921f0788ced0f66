"""Times what `mpt bench` leaves out, on a GPU if there is one: `python -m tools.time_modes`.

The tables are AdamW in every format of master and moments, for each dtype of the weights; the host's time for a step;
`in_backward()`; `accumulate()`; Muon; Adafactor, schedule-free AdamW and Prodigy; and what DTensors and `in_backward()`
cost the host on many tiny layers. The contenders of one table are timed in turn, and optimizers are first checked
against each other.
"""

import argparse
import gc
import math
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import mpt
from mpt.bench import agreement, bandwidth, cases, planning, recipes, timing, workloads
from mpt.bench.optimizers import is_hidden_matrix
from mpt.bench.results import Result, write_json
from mpt.bench.workloads import Problem, Workload
from mpt.reporting.environment import environment
from tools.time_rules import Ours, check_agreement, stock, warm_up

TINY = Workload("tiny", ((48, 16), (48,), (16, 64), (16,)))
TINY_LAYERS = Workload("tiny-layers", ((8, 8),) * 291)  # as many tensors as an 8B Llama has
# For each dtype of the weights: the masters that it can have.
MASTERS = {"bf16": ("split", "fp32", "none"), "fp16": ("fp32", "none"), "fp32": ("auto",)}
MOMENTS = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.int8}

Trials = Mapping[tuple[str, str], timing.Trial]  # by case and recipe


def timed(problem: Problem, trials: Trials, repeats: int, clock: torch.device | None = None) -> list[Result]:
    """By the clock of the problem's device, unless another is given."""
    samples = timing.interleave(trials, clock or problem.device, repeats, problem.workload.name)
    return [Result.of(problem, *key, "seconds", times, trials[key].bytes_moved) for key, times in samples.items()]


def formats(dtype: str, problem: Problem, repeats: int) -> list[Result]:
    problem = replace(problem, dtype_name=dtype)
    contenders = {}
    for master in MASTERS[dtype]:
        for moments, state_dtype in MOMENTS.items():
            name = f"mpt-master-{master}-moments-{moments}"
            kind = recipes.configured(name, [dtype], master=master, state_dtype=state_dtype)
            contenders[name] = kind(problem, problem.weights())
    trials = {
        ("formats", name): replace(trial, bytes_moved=contenders[name].total_moved(problem))
        for name, trial in warm_up(contenders).items()
    }
    check_agreement(dtype, contenders)
    return timed(problem, trials | (bandwidth.row(problem.device) if bandwidth.applies(problem) else {}), repeats)


def host(problem: Problem, repeats: int) -> list[Result]:
    """How long the call of a step takes to return. On a CPU that is the whole step."""

    def with_empty_queue(trial: timing.Trial) -> timing.Trial:
        def prepare() -> None:
            trial.prepare()
            timing.synchronize(problem.device)

        return timing.Trial(prepare, trial.run)

    gradients = cases.Gradients(problem)
    contenders = {name: recipes.build(name, problem) for name in ("mpt", "stock")}
    warm_up(contenders)
    check_agreement("host", contenders)
    trials = {
        (f"host-{case}", name): with_empty_queue(cases.trial(case, recipe, gradients))
        for case in ("step", "moving-grads")
        for name, recipe in contenders.items()
    }
    return timed(problem, trials, repeats, clock=torch.device("cpu"))


def in_backward(problem: Problem, repeats: int) -> list[Result]:
    """Each time includes a forward and a backward pass of a few tokens, which are also timed alone."""
    passes = cases.Gradients(problem).from_backward
    # `in_backward()` cannot clip by the global norm.
    after, during = (Ours(problem, mpt.AdamW, max_grad_norm=None, **problem.options) for _ in range(2))

    def step_after() -> None:
        passes(after)
        after.step()

    def step_during() -> None:
        with during.optimizer.in_backward():
            passes(during)

    step_after()
    step_during()
    check_agreement("in_backward", {"step": after, "in_backward": during})
    runs = {"backward-alone": lambda: passes(after), "mpt-step": step_after, "mpt-in-backward": step_during}
    trials = {("backward", name): timing.Trial(after.optimizer.zero_grad, run) for name, run in runs.items()}
    return timed(problem, trials, repeats)


def accumulate(problem: Problem, repeats: int) -> list[Result]:
    """A micro-batch that is not the first, beside the bandwidth. Its gradients are kept, so no freeing is timed."""
    recipe, grads = Ours(problem, mpt.AdamW), problem.gradients()
    sums = [grad.float() for grad in grads]

    def hand_over() -> None:
        for weight, grad in zip(recipe.weights, grads, strict=True):
            weight.grad = grad
        cases.settle(problem.device)

    moved = (2 + 4 + 4) * problem.workload.parameters
    runs = {"mpt": recipe.optimizer.accumulate, "torch": lambda: torch._foreach_add_(sums, grads)}
    trials = {("accumulate", name): timing.Trial(hand_over, run, moved) for name, run in runs.items()}
    trials["accumulate", "mpt"].once()
    return timed(problem, trials | (bandwidth.row(problem.device) if bandwidth.applies(problem) else {}), repeats)


def muon(problem: Problem, repeats: int) -> list[Result]:
    shapes = tuple(filter(is_hidden_matrix, problem.workload.shapes))
    problem = replace(problem, workload=Workload(f"{problem.workload.name}-matrices", shapes))
    contenders = {"mpt": Ours(problem, mpt.Muon), "stock": stock(problem, torch.optim.Muon)}
    trials = {("muon", name): trial for name, trial in warm_up(contenders).items()}
    check_agreement("muon", contenders)
    return timed(problem, trials, repeats)


def beside_stock(optimizer: str, problem: Problem, repeats: int) -> list[Result]:
    """The step of `mpt bench --optimizer`. mpt runs alone where its namesake is not installed."""
    problem = replace(problem, optimizer=optimizer)
    plan, gradients = planning.plan(problem, ["step"], ["stock"], math.inf), cases.Gradients(problem)
    for name, reason in plan.left_out.items():
        print(f"{optimizer}: {name} was left out: {reason}", file=sys.stderr)
    contenders = [kind(problem, problem.weights()) for kind in plan.groups[0]]
    agreement.check(contenders, gradients)
    trials = {(optimizer, recipe.name): cases.trial("step", recipe, gradients) for recipe in contenders}
    both = zip(timed(problem, trials, repeats), contenders, strict=True)
    return [replace(result, bytes_moved=recipe.total_moved(problem)) for result, recipe in both]


class TinyLayers:
    """A model whose time is all the host's."""

    def __init__(self, problem: Problem, sharded: bool = False) -> None:
        layers = [torch.nn.Linear(inputs, outputs, bias=False) for outputs, inputs in problem.workload.shapes]
        for layer in layers:
            torch.nn.init.eye_(layer.weight)
        self.model = torch.nn.Sequential(*layers).to(problem.device, problem.dtype)
        self.inputs = layers[0].weight.detach().clone()
        if sharded:
            fully_shard(self.model, mesh=init_device_mesh(problem.device.type, (1,)))
        self.optimizer = mpt.AdamW(self.model.parameters(), lr=1e-4)

    def backward(self) -> None:
        self.model(self.inputs).sum().backward()

    def train_with_step(self) -> None:
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train_in_backward(self) -> None:
        with self.optimizer.in_backward():
            self.backward()

    def weights(self) -> torch.Tensor:
        masters = self.optimizer.master_state_dict(self.model).values()
        return torch.stack([each.to_local() if isinstance(each, DTensor) else each for each in masters])


def tiny_layers(problem: Problem, repeats: int) -> list[Result]:
    """A step on FSDP2's DTensors, on one rank, should take at most twice as long as one on plain tensors; and training
    with `in_backward()` at most 1.5 times as long as with `step()`."""
    problem = replace(problem, workload=TINY_LAYERS, dtype_name="fp32")  # a CPU is slow to start a bf16 product
    backend = "gloo" if problem.device.type == "cpu" else "nccl"

    def in_turn(case: str, runs: Mapping[str, Callable[[], object]]) -> list[Result]:
        wait = partial(timing.synchronize, problem.device)
        trials = {(case, name): timing.Trial(wait, run) for name, run in runs.items()}
        return timed(problem, trials, repeats, clock=torch.device("cpu"))

    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        plain, sharded, during = TinyLayers(problem), TinyLayers(problem, sharded=True), TinyLayers(problem)
        for train in (plain.train_with_step, sharded.train_with_step, during.train_in_backward):
            train()
        for each in (sharded, during):
            torch.testing.assert_close(each.weights(), plain.weights(), rtol=0, atol=0)
        results = in_turn(
            "tiny-training", {"mpt-step": plain.train_with_step, "mpt-in-backward": during.train_in_backward}
        )
        plain.backward()
        sharded.backward()
        return results + in_turn("tiny-step", {"plain": plain.optimizer.step, "dtensors": sharded.optimizer.step})
    finally:
        dist.destroy_process_group()


TABLES: dict[str, Callable[[Problem, int], list[Result]]] = {
    **{dtype: partial(formats, dtype) for dtype in MASTERS},
    "host": host,
    "in-backward": in_backward,
    "accumulate": accumulate,
    "muon": muon,
    **{name: partial(beside_stock, name) for name in ("adafactor", "schedule-free", "prodigy")},
    "tiny-layers": tiny_layers,
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(TABLES), choices=list(TABLES))
    parser.add_argument("--workload", default="gpt2-small", choices=[*workloads.MODELS, TINY.name])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=11)
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write a file as `mpt bench` does, and print no times"
    )
    arguments = parser.parse_args(argv)
    device = torch.empty(0, device=arguments.device).device
    problem = Problem(workloads.MODELS.get(arguments.workload, TINY), "bf16", device)
    facts = environment(device)
    results: list[Result] = []
    failed = False
    for name in arguments.only:
        gc.collect()  # optimizers are in reference cycles, and the memory is needed
        try:
            table = TABLES[name](problem, arguments.repeats)
        except (Exception, SystemExit):  # The other tables are still worth having.
            traceback.print_exc()
            failed = True
            continue
        results += table
        if arguments.json:  # after each table, so that a run that is killed keeps the earlier ones
            write_json(arguments.json, facts, results)
        else:
            for row in table:
                print(f"{row.case:<19}{row.dtype:<6}{row.recipe:<32}{row.median * 1e3:>9.3f} ms", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
