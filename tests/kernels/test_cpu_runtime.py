"""The CPU back end among threads and forks, and its disk cache."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mpt.kernels.cpu import jit, threads
from mpt.kernels.primitives import Specializer
from tests import scenario
from tests.processes import ROOT, forked_python, python

STEP = """
import torch, mpt
p = torch.nn.Parameter(torch.ones(4))
p.grad = torch.ones(4)
mpt.SGD([p], lr=0.25, skip_nonfinite=False).step()
print(p[0].item())
"""
# One small kernel and no optimizer, whose constructor imports much: for tests that have to compile afresh.
ADD = """
import torch, mpt
total = torch.ones(4)
mpt.accumulate_([total], [torch.full((4,), -0.25)])
print(total[0].item())
"""


def threaded_run(_=None):
    return scenario.train(sizes=(400_000, 77), recipes=scenario.RECIPES[:1], measure=True)


@pytest.fixture
def install(tmp_path):
    """A copy of the package, which a process started in this folder imports."""
    shutil.copytree(ROOT / "mpt", tmp_path / "mpt", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def test_the_cpu_back_end_needs_no_triton():
    assert python("import sys; sys.modules['triton'] = None" + STEP) == "0.75"


@pytest.mark.parametrize("openmp", [True, False])
def test_threads_step_their_own_optimizers_at_once(openmp, monkeypatch):
    alone = threaded_run()
    if not openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(threaded_run, range(9))) == {alone}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_steps_beside_and_inside_forked_data_loader_workers():
    code = """
import torch, mpt
torch.set_num_threads(2)
p = torch.nn.Parameter(torch.zeros(500_000))
p.grad = torch.ones_like(p)
opt = mpt.SGD([p], lr=1)
opt.step()

class Stepping(torch.utils.data.Dataset):
    def __len__(self):
        return 6
    def __getitem__(self, index):
        torch.set_num_threads(2)  # OpenMP's threads did not survive the fork
        opt.step()
        torch.set_num_threads(1)
        return p[-1].item()

seen = []
for value in torch.utils.data.DataLoader(Stepping(), None, num_workers=2, multiprocessing_context="fork", timeout=60):
    opt.step()
    seen.append(int(value))
print(seen, p.unique().tolist())
"""
    assert python(code) == "[-2, -2, -3, -3, -4, -4] [-7.0]"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_first_step_in_a_forked_child_does_not_wait_for_its_parents_threads():
    code = """
import os, signal, sys, torch, torch._dynamo
torch.set_num_threads(2)
p = torch.nn.Parameter(torch.zeros(500_000))
p.grad = torch.ones_like(p)  # starts OpenMP's threads

def step_in_a_child():
    if (child := os.fork()) == 0:
        signal.alarm(60)
        import mpt
        mpt.SGD([p], lr=1).step()
        print(*set(p.tolist()), flush=True)
        os._exit(0)
    print(os.waitpid(child, 0)[1], flush=True)

if sys.platform == "linux":  # only Linux tells a process that it was forked before mpt was imported
    step_in_a_child()
import mpt
step_in_a_child()
"""
    assert python(code).split() == ["-1.0", "0"] * (2 if sys.platform == "linux" else 1)


@pytest.mark.thorough
def test_numba_without_its_compiler_is_refused_by_name():
    with pytest.raises(AssertionError, match=r"RuntimeError: NUMBA_DISABLE_JIT is set.*unset it"):
        forked_python(ADD, NUMBA_DISABLE_JIT=1)


@pytest.mark.slow
def test_cache_is_used_survives_damage_and_follows_the_helpers(install):
    def run():
        lines = python(ADD, install, NUMBA_CACHE_DIR=install / "cache", NUMBA_DEBUG_CACHE=1).splitlines()
        return lines[-1], sum("data loaded" in line for line in lines)

    assert run() == ("0.75", 0)
    assert run() == ("0.75", 1)
    for path in (install / "cache").rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert run() == ("0.75", 0)

    tile = install / "mpt/kernels/tile.py"
    tile.write_text(tile.read_text().replace("g = widen(grad, GRAD_DTYPE)", "g = widen(grad, GRAD_DTYPE) * -1.0"))
    assert run()[0] == "1.25"


@pytest.mark.thorough
def test_an_edited_rule_does_not_find_the_kernels_of_its_namesake(tmp_path):
    code = """
import torch, mpt
class Mine(mpt.Optimizer):
    hyperparameters = {"lr": 0.25}
    rule = staticmethod(lambda w, g, state, hp, step: w - hp.lr * g)
p = torch.nn.Parameter(torch.ones(4))
p.grad = torch.ones(4)
Mine([p], skip_nonfinite=False).step()
print(p[0].item())
"""
    assert forked_python(code, NUMBA_CACHE_DIR=tmp_path) == "0.75"
    assert forked_python(code.replace("w - hp", "w + hp"), NUMBA_CACHE_DIR=tmp_path) == "1.25"


def test_variants_share_a_helper_only_if_the_constants_that_it_reads_are_the_same():
    variants = [
        {"CHUNK": 0},
        {"CHUNK": 0, "UNREAD": 1},
        {"CHUNK": 8},
        {"CHUNK": 0.0},
        {"CHUNK": -0.0},
        {"CHUNK": False},
    ]
    copies = [Specializer(constants)(jit.extent) for constants in variants]
    keys = list(map(jit._helper_key, copies))
    assert keys[0] == keys[1]
    assert len(set(keys)) == len(variants) - 1


@pytest.mark.thorough
def test_runs_with_nowhere_to_cache(install):
    # Files in the folders' places stop root too, which permissions do not.
    (install / "mpt/kernels/cpu/__pycache__").touch()
    (home := install / "home").touch()
    assert python(ADD, install, HOME=home, XDG_CACHE_HOME=home, NUMBA_CACHE_DIR=None) == "0.75"
    assert not list(install.rglob("*.nbi"))


def test_uses_as_many_threads_as_torch(monkeypatch):
    asked = []
    team = threads._team()
    if team is None:
        pytest.skip("this torch has no OpenMP runtime to share")
    monkeypatch.setattr(threads, "_team", lambda: lambda *args: (asked.append(args[2]), team(*args)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    threaded_run()
    assert set(asked) == {3}


@pytest.mark.slow
def test_kernels_that_different_processes_cached_keep_their_own_helpers(tmp_path):
    code = "import torch, mpt; print(*(round(mpt.global_norm(torch.ones(8), order).item()) for order in {}))"
    assert python(code.format([1]), NUMBA_CACHE_DIR=tmp_path) == "8"
    assert python(code.format([3, 1]), NUMBA_CACHE_DIR=tmp_path) == "2 8"
