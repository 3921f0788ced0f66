"""The timed cases of `mpt bench` as a pytest-benchmark suite: `pytest perf`."""

import pytest
import torch

from mpt.bench import agreement, cases, recipes, timing, workloads

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PROBLEMS = [("gpt2-small", "bf16"), ("gpt2-small", "fp16"), ("gpt2-small", "fp32"), ("2000x64", "bf16")]


@pytest.fixture(scope="module", params=PROBLEMS, ids="-".join)
def contest(request):
    """One problem's gradients and recipes, which have been checked to agree."""
    workload, dtype = request.param
    problem = workloads.Problem(workloads.find(workload), dtype, DEVICE)
    gradients = cases.Gradients(problem)
    contenders = {name: recipes.build(name, problem) for name in recipes.RECIPES}
    agreement.check(list(contenders.values()), gradients)
    return gradients, contenders


@pytest.mark.parametrize("recipe", recipes.RECIPES)
@pytest.mark.parametrize("case", cases.TIMED_CASES)
def test_step(benchmark, contest, case, recipe):
    gradients, contenders = contest
    problem = gradients.problem
    trial = cases.trial(case, contenders[recipe], gradients)

    def prepare():
        trial.prepare()
        timing.synchronize(DEVICE)

    def run():
        trial.run()
        timing.synchronize(DEVICE)

    benchmark.group = f"{problem.workload.name} {problem.dtype_name}"
    benchmark.extra_info["device"] = str(DEVICE)
    benchmark.pedantic(run, setup=prepare, rounds=9, warmup_rounds=1)
