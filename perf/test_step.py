"""The timed cases of `mpt bench` as a pytest-benchmark suite: `pytest perf`."""

import gc

import pytest
import torch

from mpt.bench import agreement, capacity, cases, phases, recipes, timing, toolkit, workloads

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PROBLEMS = [("gpt2-small", "bf16"), ("gpt2-small", "fp16"), ("gpt2-small", "fp32"), ("2000x64", "bf16")]
RECIPES = {name: recipe for name, recipe in recipes.RECIPES.items() if not recipe.on_request}
OURS = [name for name, recipe in RECIPES.items() if issubclass(recipe, recipes.Mpt)]
SWEEP = [(workload.name, "bf16") for workload in workloads.sweep(DEVICE)]
FUNCTIONS = [(name, recipe) for name, function in toolkit.FUNCTIONS.items() for recipe in function.calls]


def problem_of(workload, dtype, kinds, functions=False):
    gc.collect()
    problem = workloads.Problem(workloads.find(workload), dtype, DEVICE)
    if capacity.needed(problem, kinds, functions=functions) > capacity.available(DEVICE):
        pytest.skip(f"{workload} does not fit in the memory")
    return problem


def contest_of(workload, dtype):
    """One problem's gradients and recipes, which have been checked to agree."""
    kinds = [kind for kind in RECIPES.values() if dtype in kind.dtypes]
    problem = problem_of(workload, dtype, kinds)
    gradients = cases.Gradients(problem)
    contenders = {kind.name: recipes.build(kind.name, problem) for kind in kinds}
    agreement.check(list(contenders.values()), gradients)
    return gradients, contenders


@pytest.fixture(scope="module", params=PROBLEMS, ids="-".join)
def contest(request):
    return contest_of(*request.param)


@pytest.fixture(scope="module", params=SWEEP, ids="-".join)
def size(request):
    return contest_of(*request.param)


@pytest.fixture(scope="module", params=[("resnet50", "bf16")], ids="-".join)
def operands(request):
    return toolkit.Inputs(problem_of(*request.param, [], functions=True))


def time_trial(benchmark, problem, trial):
    def prepare():
        trial.prepare()
        timing.evict(DEVICE)
        timing.synchronize(DEVICE)

    def run():
        trial.run()
        timing.synchronize(DEVICE)

    benchmark.group = f"{problem.workload.name} {problem.dtype_name}"
    # For `mpt gate`: mpt's rows are gated, against the same test of the stock recipe where there is one.
    name = benchmark.name.partition("[")[0]
    ours = "mpt" in benchmark.params["recipe"]
    stock = benchmark.name.removesuffix(f"{benchmark.params['recipe']}]") + "stock]"
    benchmark.extra_info |= {"device": str(DEVICE), "gated": ours}
    if ours and name in ("test_step", "test_sweep"):
        benchmark.extra_info["reference"] = stock
    benchmark.pedantic(run, setup=prepare, rounds=9, warmup_rounds=1)


def time_recipe(benchmark, contest, make_trial, case, recipe):
    gradients, contenders = contest
    if recipe not in contenders:
        pytest.skip(f"{recipe} does not apply to {gradients.problem.dtype_name}")
    time_trial(benchmark, gradients.problem, make_trial(case, contenders[recipe], gradients))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("case", cases.TIMED_CASES)
def test_step(benchmark, contest, case, recipe):
    time_recipe(benchmark, contest, cases.trial, case, recipe)


@pytest.mark.parametrize("recipe", OURS)
@pytest.mark.parametrize("kernel", phases.KERNELS)
def test_kernel(benchmark, contest, kernel, recipe):
    time_recipe(benchmark, contest, phases.trial, kernel, recipe)


@pytest.mark.parametrize("recipe", RECIPES)
def test_sweep(benchmark, size, recipe):
    time_recipe(benchmark, size, cases.trial, cases.SWEEP, recipe)


@pytest.mark.parametrize(("name", "recipe"), FUNCTIONS)
def test_function(benchmark, operands, name, recipe):
    if recipe == "timm":
        pytest.importorskip("timm")
    trial = toolkit.trials(name, operands, [recipe]).get(recipe) or pytest.skip(f"{recipe} cannot do this here")
    time_trial(benchmark, operands.problem, trial)
