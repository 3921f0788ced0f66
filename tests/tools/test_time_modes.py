"""The script that times formats, the host, `in_backward` and Muon for the GPU check."""

import socket
import sys

import pytest

import mpt
from mpt.bench import cases
from tools import gpu_check, time_modes

pytestmark = pytest.mark.backends("cpu")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "_SETTLE_SECONDS", 0)

    def run(*tables):
        path = tmp_path / "modes.json"
        status = time_modes.main(
            ["--workload=tiny", "--device=cpu", "--repeats=1", f"--json={path}", "--only", *tables]
        )
        return status, gpu_check.read_timings(path.read_text())

    return run


def test_every_format_is_timed_with_its_own_bytes(run, capsys):
    status, record = run("bf16", "fp16", "fp32")
    moved = {
        (row["dtype"], row["recipe"]): row["bytes_moved"] / row["parameters"] for row in record["bench"]["results"]
    }
    assert (status, len(moved)) == (0, 18)
    assert moved["bf16", "mpt-master-split-moments-fp32"] == 28
    assert moved["bf16", "mpt-master-none-moments-bf16"] == 16
    assert moved["fp32", "mpt-master-auto-moments-fp32"] == 32
    assert capsys.readouterr().out == ""  # a rehearsal keeps the output


def test_the_host_in_backward_accumulate_and_muon_are_timed_beside_their_peers(run):
    status, record = run("host", "in-backward", "accumulate", "muon")
    assert status == 0
    assert [timing["name"] for timing in record["timings"] if timing["seconds"] > 0] == [
        *(f"host-{case} bf16 {recipe}" for case in ("step", "moving-grads") for recipe in ("mpt", "stock")),
        *(f"backward bf16 {recipe}" for recipe in ("backward-alone", "mpt-step", "mpt-in-backward")),
        *(f"accumulate bf16 {recipe}" for recipe in ("mpt", "torch")),
        *(f"muon bf16 {recipe}" for recipe in ("mpt", "stock")),
    ]


def test_optimizers_are_timed_beside_the_namesakes_that_are_installed(run, monkeypatch, capsys):
    for package in ("schedulefree", "prodigyopt"):
        monkeypatch.setitem(sys.modules, package, None)
    status, record = run("adafactor", "schedule-free", "prodigy")
    assert status == 0
    assert [timing["name"] for timing in record["timings"] if timing["bytes_per_second"] > 0] == [
        *(f"adafactor bf16 {recipe}" for recipe in ("mpt", "stock")),
        *(f"{optimizer} bf16 mpt" for optimizer in ("schedule-free", "prodigy")),
    ]
    assert "prodigy: stock was left out: prodigyopt is not installed" in capsys.readouterr().err


def test_tiny_layers_are_timed_in_pairs(run, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # loopback
    status, record = run("tiny-layers")
    assert status == 0
    assert [timing["name"] for timing in record["timings"]] == [
        *(f"tiny-training fp32 {recipe}" for recipe in ("mpt-step", "mpt-in-backward")),
        *(f"tiny-step fp32 {recipe}" for recipe in ("plain", "dtensors")),
    ]


def test_a_table_that_disagrees_is_not_timed_and_the_next_still_is(run, monkeypatch, capsys):
    monkeypatch.setattr(mpt.Muon, "step", lambda self: None)
    status, record = run("muon", "in-backward")
    assert status == 1
    assert {row["case"] for row in record["bench"]["results"]} == {"backward"}
    assert "muon: stock disagrees" in capsys.readouterr().err
