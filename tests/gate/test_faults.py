"""With no GPU, the gate catches faults that are planted in the real kernels and engine.

The scenario and the faults are those of `test_audit.py`, so Triton's cache compiles each kernel once for both.
"""

import sys

import pytest

from mpt import cli
from mpt.engine.plan import Plan
from tests.audit.test_audit import UPDATE, audit, compile_updates_afresh

SCENARIO = "adamw-bf16-unchecked"
ARGUMENTS = ("--target", "sm_90", "--scenario", SCENARIO)


@pytest.fixture(scope="module")
def sound_audit(tmp_path_factory):
    return audit(tmp_path_factory.mktemp("sound"), *ARGUMENTS)[1]


def lose_the_alignment_hint(monkeypatch):
    compile_updates_afresh(monkeypatch)
    monkeypatch.setattr(sys.modules["mpt.kernels.gpu.update"], "VECTOR", 1)


def force_a_spill(monkeypatch):
    compile_updates_afresh(monkeypatch)
    monkeypatch.setattr(sys.modules["mpt.kernels.gpu.update"], "REGISTERS", 24)


def launch_once_more(monkeypatch):
    launches = Plan._launches
    monkeypatch.setattr(Plan, "_launches", lambda *arguments: [*(made := list(launches(*arguments))), made[-1]])


@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (lose_the_alignment_hint, f"{UPDATE}, aligned path: bits in an fp32 access"),
        (force_a_spill, f"{UPDATE}: spill bytes"),
        (launch_once_more, f"{SCENARIO}: launches"),
    ],
)
@pytest.mark.thorough
def test_a_planted_fault_fails_the_gate(sound_audit, tmp_path, monkeypatch, capsys, plant, finding):
    base, new = tmp_path / "base.json", tmp_path / "new.json"
    base.write_text(sound_audit)
    plant(monkeypatch)
    new.write_text(audit(tmp_path, *ARGUMENTS)[1])
    capsys.readouterr()
    assert cli.main(["gate", str(base), str(new)]) == 1
    assert any(finding in line and line.endswith("FAIL") for line in capsys.readouterr().out.splitlines())
