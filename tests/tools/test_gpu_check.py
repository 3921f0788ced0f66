"""`make gpu-check` ends in time and leaves a true report, whatever its stages do."""

import json
import os
import select

import pytest

from tools import gpu_check, time_modes
from tools.gpu_check import FILE, Stage


def script(name, code, *arguments, seconds=60, **options):
    return Stage(name, seconds, ["-c", code, *map(str, arguments)], **options)


@pytest.fixture
def check(tmp_path):
    def run(*stages):
        status = gpu_check.run(stages, tmp_path / "report.json", tmp_path)
        report = json.loads((tmp_path / "report.json").read_text())
        return status, report, [stage["status"] for stage in report["stages"]]

    return run


def test_a_failing_stage_does_not_stop_the_next(check, capsys):
    status, report, statuses = check(script("bad", "raise SystemExit('the cause')"), script("good", "pass"))
    assert (status, report["status"], statuses) == (1, "failed", ["failed", "passed"])
    assert "the cause" in report["stages"][0]["output"]
    assert "the cause" in capsys.readouterr().out


def test_an_unfit_machine_ends_the_run_with_status_2(check):
    status, report, statuses = check(script("machine", "1 / 0", required=True), script("tests", "pass"))
    assert (status, report["status"], statuses) == (2, "cannot run", ["failed", "not run"])


def test_a_late_stage_is_killed_with_its_children(check, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    code = "import os, sys, time; os.fork(); os.write(os.open(sys.argv[1], os.O_WRONLY), b'x'); time.sleep(60)"
    status, _, statuses = check(script("hangs", code, pipe, seconds=1.5), script("next", "pass"))
    assert (status, statuses) == (1, ["timed out", "passed"])
    assert os.read(reader, 8) == b"xx"
    assert select.select([reader], [], [], 10)[0]
    assert os.read(reader, 8) == b""  # no writer is left
    os.close(reader)


def test_time_that_one_stage_leaves_goes_to_the_next(check):
    status, report, _ = check(script("quick", "pass"), script("slow", "import time; time.sleep(0.1)", seconds=0))
    assert (status, report["status"]) == (0, "passed")


def test_the_report_is_whole_while_a_stage_runs(check, tmp_path):
    code = "import sys, time\nwhile (text := open(sys.argv[1]).read()).count('running') < 2: time.sleep(0.01)\n"
    stages = script("a", "pass"), script("b", code + "print(text)", tmp_path / "report.json"), script("c", "pass")
    partial = json.loads(check(*stages)[1]["stages"][1]["output"])
    assert partial["status"] == "running"
    assert [stage["status"] for stage in partial["stages"]] == ["passed", "running", "not run"]


def test_an_interruption_is_recorded(check):
    interruptions = [KeyboardInterrupt]

    def read(_):
        if interruptions:
            raise interruptions.pop()
        return {}

    status, report, statuses = check(script("a", "import time; time.sleep(60)", read=read), script("b", "pass"))
    assert (status, report["status"], statuses) == (1, "interrupted", ["interrupted", "not run"])


def test_outcomes_survive_the_death_of_a_pytest_without_plugins(check, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "find_spec", lambda _: None)
    (tests := tmp_path / "tests").mkdir()
    (tests / "test_broken.py").write_text("import no_such_module")
    (tests / "test_some.py").write_text(
        "import os\ndef test_good(): pass\ndef test_bad(): assert 0, 'the cause'\ndef test_dies(): os._exit(9)\n"
    )
    arguments = gpu_check.arguments_for_pytest(f"--rootdir={tests}", str(tests), parallel=True)
    stage = Stage("tests", 60, arguments, gpu_check.read_outcomes, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    (record,) = check(stage)[1]["stages"]
    assert (record["status"], record["tests"]) == ("failed", {"passed": 1, "failed": 2})
    assert [failure["test"] for failure in record["failures"]] == ["test_broken.py", "test_some.py::test_bad"]
    assert "the cause" in record["failures"][1]["message"]


def test_a_half_written_outcome_is_left_out():
    assert gpu_check.read_outcomes('["a", "passed", ""]\n["b", "fai')["tests"] == {"passed": 1}


def bench_file(stock_seconds, copy_bytes):
    rows = [("step", "mpt", 1.0, 28), ("step", "stock", stock_seconds, 52), ("bandwidth", "copy", 1.0, copy_bytes)]
    keys = ("case", "recipe", "median", "bytes_moved")
    return json.dumps({"results": [dict(zip(keys, row, strict=True), dtype="bf16") for row in rows if row[-1]]})


def writing(text, read):
    return script("bench", "import sys; open(sys.argv[1], 'w').write(sys.argv[2])", FILE, text, read=read)


@pytest.mark.parametrize(
    ("stock_seconds", "copy_bytes", "met"),
    [(1.7, 31, [True, True]), (1.69, 31, [True, False]), (2.0, 32, [False, True]), (2.0, None, [False, True])],
)
def test_a_missed_target_fails_the_check(check, stock_seconds, copy_bytes, met):
    status, report, _ = check(writing(bench_file(stock_seconds, copy_bytes), gpu_check.read_bench))
    assert [verdict["met"] for verdict in report["stages"][0]["verdicts"].values()] == met
    assert status == (0 if all(met) else 1)


def test_unreadable_results_fail_their_stage(check):
    assert check(writing("{", gpu_check.read_bench))[2] == ["failed"]


def test_the_plan_fits_in_ten_minutes_and_a_rehearsal_has_all_its_stages(tmp_path):
    real, rehearsed = gpu_check.plan(False, tmp_path), gpu_check.plan(True, tmp_path)
    assert sum(stage.seconds for stage in real) <= 10 * 60 - 15
    assert [stage.name for stage in rehearsed] == [stage.name for stage in real]


def test_the_plan_times_every_table_of_the_modes(tmp_path):
    commands = [stage.arguments for stage in gpu_check.plan(False, tmp_path) if "tools.time_modes" in stage.arguments]
    tables = [table for command in commands for table in command[command.index("--only") + 1 :]]
    assert sorted(tables) == sorted(time_modes.TABLES)


def test_timings_are_kept_and_shown(check, capsys):
    status, report, _ = check(writing(bench_file(2.0, 31e9), gpu_check.read_timings))
    assert status == 0
    assert report["stages"][0]["timings"][1] == {"name": "step bf16 stock", "seconds": 2.0, "bytes_per_second": 26.0}
    assert "bandwidth bf16 copy: 1000.000 ms, 31 GB/s" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["bench gpt2-medium", "host and recipes", "formats"])
def test_a_rehearsal_is_marked_and_keeps_no_figure(tmp_path, monkeypatch, capsys, name):
    (read,) = (stage.read for stage in gpu_check.plan(True, tmp_path) if stage.name == name)
    stage = writing(bench_file(1.2345, 31), read)
    monkeypatch.setattr(gpu_check, "plan", lambda *_: [stage])
    monkeypatch.setenv("OUT", str(tmp_path))
    assert gpu_check.main(["--rehearse"]) == 0
    text = (tmp_path / "gpu-check-rehearsal.json").read_text()
    assert json.loads(text)["rehearsal"] is True
    assert "1.2345" not in text
    shown = capsys.readouterr().out.splitlines()[1:-1]
    assert shown
    assert all(": not measured" in line for line in shown)


def test_a_report_that_cannot_be_written_is_status_2_at_once(tmp_path, capsys):
    assert gpu_check.main(["--json", str(tmp_path)]) == 2
    assert str(tmp_path) in capsys.readouterr().err
