"""The example folder as an author's repository, gated by the steps of its own workflow file."""

import os
import subprocess
import sysconfig

import pytest
import yaml

from tests.processes import ROOT

EXAMPLE = ROOT / "examples" / "own_kernel"
FILES = {path.name: path.read_text() for path in EXAMPLE.glob("*.py")}
JOBS = yaml.safe_load((EXAMPLE / "gate.yml").read_text())["jobs"]
# AMD's compiler has no such option.
FEW_REGISTERS = '{"maxnreg": 24} if triton.runtime.driver.active.get_current_target().backend == "cuda" else {}'


@pytest.fixture
def run_job(repository, tmp_path):
    """Runs a job's last step as GitHub does. Returns its status, its output and its summary."""

    def run(job):
        summary = tmp_path / "summary.md"
        summary.write_text("")
        environment = os.environ | {
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT),
            "GITHUB_STEP_SUMMARY": str(summary),
            "RUNNER_TEMP": str(tmp_path),
        }
        command = ["bash", "-e", "-c", JOBS[job]["steps"][-1]["run"]]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr, summary.read_text()

    return run


@pytest.mark.thorough
def test_without_a_gpu_the_timing_job_fails_and_says_why(repository, run_job):
    repository.commit(FILES)
    repository.commit({"README": ""})
    status, output, _ = run_job("time")
    assert (status, "in HEAD^" in output, "needs a GPU" in output) == (2, True, True), output


@pytest.mark.slow
def test_the_pull_request_that_adds_the_kernel_passes(repository, run_job):
    repository.commit({"README": ""})
    repository.commit(FILES)
    status, output, _ = run_job("audit")
    assert (status, "swiglu_kernel" in output) == (0, True), output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "status", "finding"),
    [
        ("BLOCK = 2048\n", "# Every line moves.\n\nBLOCK = 2048\n", 0, "Passed"),
        ("b_ptr + offsets", "b_ptr + offsets + 1", 1, "bits"),
        ("num_warps=4", f"num_warps=1, **{FEW_REGISTERS}", 1, "spill"),
    ],
    ids=["moved lines", "narrowed load", "spill"],
)
def test_the_audit_job_judges_a_pull_request(repository, run_job, old, new, status, finding):
    repository.commit(FILES)
    repository.commit({"kernel.py": FILES["kernel.py"].replace(old, new)})
    before = repository.snapshot()
    result, output, summary = run_job("audit")
    assert result == status, output
    assert any(finding in line and ("FAIL" in line or not status) for line in summary.splitlines()), summary
    assert repository.snapshot() == before
