"""The `mpt` command: its output and its exit status."""

import json
import runpy
import sys

import pytest
import torch

import mpt
from mpt.cli import main
from mpt.kernels import backends
from mpt.reporting import environment


def test_python_dash_m_passes_on_the_exit_status(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["mpt", "bench", "nonsense"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("mpt", run_name="__main__")
    assert stop.value.code == 2
    assert "unknown case 'nonsense'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "text"),
    [(["--version"], mpt.__version__), (["--help"], "bench"), (["bench", "--help"], "after-backward")],
)
def test_help_and_version(capsys, arguments, text):
    assert main(arguments) == 0
    assert text in capsys.readouterr().out


def test_info_names_versions_and_the_back_end_with_its_reason(device, capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    name, reason = backends.choose(device)
    assert f"{name}: {reason}" in output
    assert mpt.__version__ in output
    assert torch.__version__ in output


def test_info_reports_what_is_missing_or_unsupported(monkeypatch, capsys):
    monkeypatch.setattr(environment, "_PACKAGES", ("no_such_compiler",))
    monkeypatch.setattr(environment, "_devices", lambda: [torch.device("meta")])
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert "not installed" in output
    assert "none: " in output


def test_the_environment_is_plain_data_with_only_relevant_variables(monkeypatch):
    monkeypatch.setenv("MPT_AUTOTUNE", "0")
    monkeypatch.setenv("UNRELATED", "1")
    variables = json.loads(json.dumps(environment.environment()))["variables"]
    assert variables["MPT_AUTOTUNE"] == "0"
    assert "UNRELATED" not in variables


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("train", "invalid choice"),
        ("bench nonsense", "choose from step"),
        ("bench --workload gpt9", "choose gpt2-small"),
        ("bench --workload 2x8 0x64", "unknown workload '0x64'"),
        ("bench --dtype fp64", "invalid choice"),
        ("bench --repeats 0", "at least 1"),
        ("bench --device abacus", "cannot use --device abacus"),
        ("bench --device meta", "cannot use --device meta"),
        ("bench --device cuda:99", "cannot use --device cuda:99"),
        ("bench --json .", "is a directory"),
        ("bench --json missing/out.json", "does not exist"),
    ],
)
def test_a_wrong_call_ends_with_status_2_before_any_work(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out


def test_a_workload_that_cannot_be_allocated_ends_with_status_2(capsys):
    assert main(["bench", "--workload", f"1x{2**55}"]) == 2
    assert "choose a smaller --workload" in capsys.readouterr().err
