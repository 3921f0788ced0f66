"""`mpt gate --against`: whose code runs, how the sides take turns, and what is left behind."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
import venv

import numpy as np
import pytest

from mpt import cli
from mpt.gate import against
from tests.gate.repository import Repository
from tests.gate.test_gate import AUDIT
from tests.processes import ROOT

# Reports `work.COST` as its time, so that a verdict tells whose code each side has imported.
BENCH = """
import json, sys
import work
row = {"name": "a", "fullname": "a", "stats": {"data": [work.COST + k / 1000 for k in range(9)]}}
json.dump({"machine_info": {}, "benchmarks": [row]}, open(sys.argv[1], "w"))
"""
COMMAND = (sys.executable, "benchmarks/run.py", "{json}")
IMPORTS_A_LIBRARY = "import library\nfrom work.cost import COST"
# How setuptools installs an editable package that a line in a .pth file cannot expose.
FINDER = """
import importlib.util, sys

class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {path!r}) if name == "work" else None

sys.meta_path.append(Finder)
"""


def slow_down(repository, folder=".", **files):
    """Commits a package, and doubles its cost in the working tree."""
    package = {f"{folder}/work/__init__.py": "from work.cost import COST", f"{folder}/work/cost.py": "COST = 1"}
    repository.commit({"benchmarks/run.py": BENCH, **package, **files})
    repository.write({f"{folder}/work/cost.py": "COST = 2"})


def is_caught(result):
    status, output = result
    assert status == 1, output
    return "1.004 s  2.004 s" in output and "Warning" not in output


@pytest.mark.parametrize("ignored", [True, False], ids=["ignored", "untracked"])
@pytest.mark.parametrize(
    ("folder", "install"),
    [(".", "finder"), ("src", "pth"), ("a", "pth"), ("a", "finder"), *((at, "copy") for at in ("src", "python", "."))],
)
def test_each_side_imports_its_own_code_however_it_is_installed(repository, folder, install, ignored):
    slow_down(repository, folder, **{".gitignore": ".venv" * ignored, f"{folder}/work/__init__.py": IMPORTS_A_LIBRARY})
    venv.create(".venv", symlinks=True)
    (site,) = repository.path.glob(".venv/lib/*/site-packages")
    source = repository.path / folder
    installed = {
        "pth": {"work.pth": str(source)},
        "finder": {"work.pth": "import finder", "finder.py": FINDER.format(path=f"{source}/work/__init__.py")},
        "copy": {"work/__init__.py": "COST = 2"},
    }[install]
    repository.write({site / name: text for name, text in {**installed, "library.py": ""}.items()})
    assert is_caught(repository.gate(".venv/bin/python", *COMMAND[1:]))


def test_paths_in_the_command_lead_to_each_sides_files(repository, monkeypatch):
    repository.commit({"a/work.py": "COST = 1", "a/run.py": BENCH, ".gitattributes": "a export-ignore"})
    repository.write({"a/work.py": "COST = 2", "a/fresh.py": BENCH})
    assert is_caught(repository.gate(sys.executable, repository.path / "a/run.py", "{json}"))
    monkeypatch.chdir("a")
    assert is_caught(repository.gate("sh", "-c", f"'{sys.executable}' -- run.py {{json}}"))
    status, output = repository.gate(sys.executable, "--", "fresh.py", "{json}")
    assert (status, "fresh.py is not in the revision" in output) == (1, True)


def test_a_module_that_the_revision_lacks_is_not_taken_from_the_working_tree(repository):
    repository.commit({"README": ""})
    repository.write({"benchmarks/run.py": BENCH, "benchmarks/work.py": "COST = 1"})
    status, output = repository.gate(*COMMAND)
    assert (status, "work is in the working tree, but not in the revision" in output) == (2, True)


def test_generated_modules_and_the_installations_sitecustomize_still_load(repository, tmp_path, monkeypatch):
    start = "import builtins, work._version\nbuiltins.CUSTOMIZED\nfrom work.cost import COST"
    slow_down(repository, **{".gitignore": "_version.py", "./work/_version.py": "", "./work/__init__.py": start})
    repository.write({tmp_path / "site" / "sitecustomize.py": "import builtins\nbuiltins.CUSTOMIZED = True"})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert is_caught(repository.gate(*COMMAND))


# Each would fall back on other code in the revision, as packages with an optional extension do.
LOADS = {
    "import": "import work._C",
    "by location": "util.module_from_spec(util.spec_from_file_location('_C', 'work/_C.so'))",
    "ctypes": "ctypes.CDLL('work/_C.so')",
    "through a link": "ctypes.CDLL('./link')",
    "in a forked worker": "os.wait() if os.fork() else (ctypes.CDLL('work/_C.so'), os._exit(0))",
    "as another library would": "import _ctypes; _ctypes.dlopen('work/_C.so')",
}


def with_extension(repository, load):
    start = f"""
import contextlib, ctypes, os
from importlib import util
from work.cost import COST
if os.path.exists("work/_C.so"):
    with contextlib.suppress(ImportError):  # The file is a real library, but not this module.
        {load}
"""
    slow_down(repository, **{".gitignore": "*.so\nlink", "./work/__init__.py": start})
    shutil.copyfile(np.random._sfc64.__file__, "work/_C.so")
    os.symlink("work/_C.so", "link")


@pytest.mark.parametrize("how", LOADS)
def test_a_library_that_only_one_side_loads_is_refused(repository, how):
    if how == "as another library would" and sys.platform != "linux":
        pytest.skip("only Linux lists a process's libraries")
    with_extension(repository, LOADS[how])
    status, output = repository.gate(*COMMAND)
    assert (status, "work/_C.so is built in the working tree but not in HEAD" in output) == (2, True), output


def test_a_library_that_is_never_loaded_passes_where_the_hooks_can_tell(repository):
    with_extension(repository, "util.find_spec('work._C')")
    assert is_caught(repository.gate(*COMMAND))
    repository.commit({"benchmarks/work.py": "COST = 1"})
    assert repository.gate(*COMMAND)[0] == 0
    status, output = repository.gate(sys.executable, "-E", *COMMAND[1:])
    assert (status, "may load it unseen" in output) == (2, True)


def test_the_trees_files_do_not_hide_the_standard_library(repository):
    slow_down(repository, **{"json.py": "raise SystemExit(3)"})
    assert is_caught(repository.gate(*COMMAND))


def test_the_hooks_may_lie_in_the_working_tree_as_in_mpts_own_repository(repository, monkeypatch):
    slow_down(repository, **{"benchmarks/run.py": f"import mpt_gate_turns{BENCH}"})
    monkeypatch.setattr(against, "_HOOKS", shutil.copytree(against._HOOKS, repository.path / "hooks"))
    assert is_caught(repository.gate(*COMMAND))


def test_a_submodule_is_exported_as_the_revision_pins_it(repository, capsys):
    inner = Repository(repository.path / "work", capsys)
    inner.commit({"__init__.py": "COST = 1"})
    repository.commit({"benchmarks/run.py": BENCH})
    inner.commit({"__init__.py": "COST = 2"})
    assert is_caught(repository.gate(*COMMAND))


def test_a_command_that_ignores_the_hooks_gets_a_warning(repository):
    repository.commit({"benchmarks/run.py": BENCH, "benchmarks/work.py": "COST = 1"})
    status, output = repository.gate(sys.executable, "-E", *COMMAND[1:])
    assert (status, "the command ignores PYTHONPATH" in output) == (0, True)


def test_benchmarks_are_pooled_and_an_audit_runs_once(repository, tmp_path):
    one_sample = BENCH.replace("range(9)", "range(1)")
    slow_down(repository, **{"benchmarks/run.py": one_sample, "audit.json": AUDIT.read_text()})
    assert repository.gate(*COMMAND)[0] == 2
    assert repository.gate(*COMMAND, options=("--runs", "4"))[0] == 1
    script = f"cp audit.json {{json}}; echo >> {tmp_path}/runs"
    assert repository.gate("sh", "-c", script, options=())[0] == 0
    assert (tmp_path / "runs").read_text() == "\n\n"


SUITE = """
import os, time, pytest
from work import NAMES, SIDE

@pytest.mark.parametrize("name", NAMES)
def test_speed(benchmark, name):
    def work():
        for event in ("begins", "ends"):
            with open(os.environ["EVENTS"], "a") as events:
                print(SIDE, name, event, file=events)
            time.sleep(0.006)

    benchmark.pedantic(work, rounds=NAMES[name])
"""
SCRIPT = """
import os, sys, time, mpt
from work import SIDE

def work():
    with open(os.environ["EVENTS"], "a") as events:
        print(SIDE, file=events)
    time.sleep(0.011 if SIDE == "base" else 0.055)

functions = {"mine": work, "peer": lambda: time.sleep(0.011)}
mpt.benchmark(functions, reference="peer", repeats=9, device="cpu").save(sys.argv[1])
"""
# The revision's own mpt, with only what the hook relies on in every release. It spares that side the import of torch.
OLDER_MPT = {
    "mpt/bench/timing.py": """
import dataclasses, timeit

Trial = dataclasses.make_dataclass("Trial", ["prepare", "run"])

def interleave(trials, device, repeats, label):
    rounds = [[timeit.timeit(t.run, t.prepare, number=1) for t in trials.values()] for _ in range(repeats + 2)]
    return dict(zip(trials, zip(*rounds[2:])))
""",
    "mpt/__init__.py": """
import json, pathlib, types
from mpt.bench import timing

def benchmark(functions, reference, repeats, device):
    samples = timing.interleave({k: timing.Trial(int, f) for k, f in functions.items()}, device, repeats, "benchmark")
    row = dict(workload="benchmark", dtype="-", case="call", metric="seconds", reference=["call", reference])
    rows = [dict(row, recipe=key, samples=each, gated=key != reference) for key, each in samples.items()]
    environment = dict(device=dict(device="", name="", backend=""), versions={})
    text = json.dumps(dict(format="mpt-bench", version=1, environment=environment, results=rows))
    return types.SimpleNamespace(save=lambda path: pathlib.Path(path).write_text(text))
""",
}


@pytest.mark.thorough
def test_pytest_suites_take_turns_and_leave_the_repository_as_it_was(repository, tmp_path, monkeypatch):
    monkeypatch.setenv("EVENTS", str(tmp_path / "events"))
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # pytest-benchmark would time nothing
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    repository.commit({"test_speed.py": SUITE, "src/work.py": "SIDE, NAMES = 'base', {'a': 3, 'b': 8}"})
    repository.write({"src/work.py": "SIDE, NAMES = 'new', {'a': 9, 'b': 8}", "staged": ""})
    repository.git("add", "staged")
    before = repository.snapshot()
    command = sys.executable, "-m", "pytest", "-p", "pytest_benchmark.plugin", "--benchmark-json={json}"
    status, output = repository.gate(*command, options=("--runs", "1", "--threshold", "500%"))
    assert status == 0, output
    assert repository.snapshot() == before
    events = [line.split() for line in (tmp_path / "events").read_text().splitlines()]
    assert [event for *_, event in events] == ["begins", "ends"] * 28  # never both at once
    sides = [side for side, name, event in events if (name, event) == ("b", "begins")]
    assert sides == ["base", "new"] * 8  # although one side needed longer for "a"


@pytest.mark.thorough
def test_mpt_benchmark_scripts_take_turns(repository, tmp_path, monkeypatch):
    monkeypatch.setenv("EVENTS", str(tmp_path / "events"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    repository.commit({"bench.py": SCRIPT, "work.py": "SIDE = 'base'", **OLDER_MPT})
    repository.git("rm", "-rq", "mpt")
    repository.write({"work.py": "SIDE = 'new'"})
    status, output = repository.gate(sys.executable, "bench.py", "{json}")
    assert (status, "Failed: 1 worse" in output) == (1, True), output
    assert len(list(itertools.groupby((tmp_path / "events").read_text().split()))) >= 2 * 9


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["true"], "must hold {json}"),
        (["no-such-program", "{json}"], "cannot run no-such-program in HEAD"),
        (["true", "{json}"], "wrote no file in HEAD"),
        (["touch", "{json}"], "{json} in HEAD is empty"),
        (["sh", "-c", "test -f fresh && echo broken && exit 3; : {json}"], "status 3 in the working tree:\n  broken"),
        ([], "takes a command after --"),
    ],
)
def test_a_command_that_fails_gets_status_2_and_its_cause(repository, command, cause):
    repository.commit({"README": ""})
    repository.write({"fresh": ""})
    status, output = repository.gate(*command)
    assert (status, cause in output) == (2, True), output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--against nowhere -- true {json}", "has no revision nowhere"),
        ("--against HEAD --runs 0 -- true {json}", "at least 1"),
        ("--against HEAD --markdown no/report.md -- true {json}", "does not exist"),
        ("--against HEAD a.json b.json", "no files"),
        ("a.json b.json --runs 2", "needs --against"),
        ("a.json", "two files are required"),
    ],
)
def test_a_wrong_call_gets_status_2_and_its_cause(repository, capsys, arguments, cause):
    repository.commit({"README": ""})
    assert cli.main(["gate", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err


def test_outside_a_repository_it_says_so(repository, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path / "scratch")
    status, output = repository.gate(*COMMAND)
    assert (status, "needs a git repository" in output) == (2, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_no_process_and_no_file(repository, tmp_path, number):
    """The command's child holds a pipe open, which therefore ends only when that child has."""
    repository.commit({"README": ""})
    before = repository.snapshot()
    os.mkfifo(tmp_path / "alive")
    pipe = os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK)
    script = (
        f"trap 'touch {tmp_path}/tidied; exit' INT; exec 3> {tmp_path}/alive; "
        f"sleep 100 & sleep 0.2; kill -{int(number)} $PPID; wait; : {{json}}"
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    began = time.monotonic()
    with open(pipe, "rb") as alive:
        assert repository.gate("sh", "-c", script)[0] == 130
        os.set_blocking(pipe, True)
        assert alive.read() == b""
    signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - began < 50
    assert (tmp_path / "tidied").exists()
    assert repository.snapshot() == before
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.slow
def test_the_trials_run():
    done = subprocess.run([sys.executable, "tools/gate_trials.py", "--count", "1"], cwd=ROOT, capture_output=True)
    assert (done.returncode, b"Slowdowns caught: 1 of 1" in done.stdout) == (0, True), done
