"""`mpt.benchmark`. Where a time is asserted, the clock is the test's own."""

import json
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch

import mpt
from mpt.bench import bandwidth, callables, timing
from mpt.cli import main
from mpt.kernels import clock
from mpt.reporting import environment
from tests.processes import ROOT

pytestmark = pytest.mark.backends("cpu")
EXAMPLE = ROOT / "examples" / "own_kernel" / "bench.py"


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(callables, "_CPU_EVICTION_BYTES", 4096)
    monkeypatch.setattr(callables, "cache_bytes", lambda _: 1000)
    monkeypatch.setattr(timing, "gc", SimpleNamespace(isenabled=bool, collect=int, disable=int))


@pytest.fixture
def taking(monkeypatch):
    """Makes functions that take so many milliseconds. Each reading of the clock adds one, so every time is one more."""
    now = [0.0]

    def spend(milliseconds):
        now[0] += milliseconds / 1e3
        return now[0]

    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: spend(1)))
    return lambda milliseconds: lambda: spend(milliseconds - 1)


def lines(result):
    return [" ".join(line.split()) for line in str(result).splitlines()]


def rows(path):
    return {(row["workload"], row["recipe"]): row for row in json.loads(path.read_text())["results"]}


def test_only_the_benchmarks_own_name_is_loaded_on_demand():
    assert not hasattr(mpt, "benchmarks")


def test_the_table_has_times_rates_shares_and_ratios_without_the_setup(taking):
    functions, moved = {"mine": taking(2), "torch": taking(8)}, {"mine": 3e6, "torch": 4 * 10**6}
    result = mpt.benchmark(functions, reference="torch", bytes_moved=moved, setup=taking(50), repeats=3, name="gate")
    assert lines(result)[0].startswith("gate on cpu (")
    assert lines(result)[2:] == [
        "function median ms spread MB moved GB/s share vs torch",
        "mine 2.000 0.0% 3.0 1.5 75% 0.25x",
        "torch 8.000 0.0% 4.0 0.5 25% 1.00x",
        "bandwidth (multiply) 1.000 0.0% 2.0 2.0 100%",
    ]
    assert result.samples == {"mine": pytest.approx([0.002] * 3), "torch": pytest.approx([0.008] * 3)}


def test_data_that_may_stay_in_the_cache_gets_no_share_but_the_reason(taking, tmp_path, monkeypatch):
    monkeypatch.setattr(callables, "cache_bytes", lambda _: 10**6)
    functions = {"small": taking(2), "large": taking(4), "uncounted": taking(2)}
    result = mpt.benchmark(functions, bytes_moved={"small": 4e6 - 1, "large": 4e6}, repeats=1)
    assert [line.split()[-1] for line in lines(result)[3:7]] == ["cache", "50%", "-", "100%"]
    assert "may stay in the 1 MiB cache" in lines(result)[8]
    assert lines(result)[9] == "For a share, use larger tensors: a call must move 4 MB or more."
    result.save(tmp_path / "run.json")
    written = rows(tmp_path / "run.json")
    assert [row["may_stay_in_cache"] for row in written.values()] == [True, False, None, None]
    small = written["benchmark", "small"]
    assert (small["cache_bytes"], small["gated"], small["reference"]) == (10**6, True, ["bandwidth", "multiply"])


@pytest.mark.parametrize(("cores", "threads", "mib"), [(4, 1, 96), (4, 8, 96 + 16), (0, 1, 32)])
def test_a_cpus_cache_is_the_last_level_that_its_threads_can_fill(tmp_path, monkeypatch, cores, threads, mib):
    for core in range(cores):
        shared = ("0-1", "16384K") if core < 2 else ("2-3", "98304K")
        for index, values in enumerate([(2, core, "1024K"), (3, *shared), (4, "0-3")]):  # the last has no size
            (folder := tmp_path / f"cpu{core}/cache/index{index}").mkdir(parents=True)
            for name, value in zip(("level", "shared_cpu_list", "size"), values, strict=False):
                (folder / name).write_text(f"{value}\n")
    monkeypatch.setattr(environment, "_CPUS", tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert environment.cache_bytes(torch.device("cpu")) == mib << 20


def test_functions_take_turns_after_their_setup_under_a_progress_bar(monkeypatch):
    log, bars = [], []
    monkeypatch.setattr(timing, "tqdm", lambda rounds, label, **_: bars.append(label) or rounds)
    functions = {key: lambda key=key: log.append(key) for key in "ab"}
    mpt.benchmark(functions, setup=lambda: log.append("-"), repeats=2, name="turns")
    assert "".join(log) == "-a-b" + "-a-b-b-a" + "-a-b-b-a"
    assert bars == ["turns"]


def test_a_clock_too_coarse_to_see_a_call_still_gives_a_table_and_a_file(monkeypatch, tmp_path):
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: 0.0))
    result = mpt.benchmark({"a": int, "b": int}, reference="b", bytes_moved=8)
    assert lines(result)[3].startswith("a 0.000")
    result.save(tmp_path / "run.json")
    assert rows(tmp_path / "run.json")["benchmark", "a"]["median"] == 0


@pytest.mark.parametrize(("mine", "theirs", "status"), [(4, 8, 0), (8, 16, 0), (6, 8, 1)])
def test_the_gate_judges_several_results_in_one_file_against_their_reference(
    taking, tmp_path, capsys, mine, theirs, status
):
    for file, ours, peer in (("base.json", 4, 8), ("new.json", mine, theirs)):
        changed = {"mine": taking(ours), "torch": taking(peer)}
        mpt.benchmark(changed, reference="torch", name="first", bytes_moved=64).save(tmp_path / file)
        mpt.benchmark({"mine": taking(3)}, name="second", bytes_moved=64).save(tmp_path / file)
    assert {key: (row["gated"], row["reference"]) for key, row in rows(tmp_path / "new.json").items()} == {
        ("first", "mine"): (True, ["call", "torch"]),
        ("first", "torch"): (False, None),
        ("first", "multiply"): (False, None),
        ("second", "mine"): (True, ["bandwidth", "multiply"]),
        ("second", "multiply"): (False, None),
    }
    assert main(["gate", str(tmp_path / "base.json"), str(tmp_path / "new.json")]) == status
    assert ("1 worse, 1 ok" if status else "2 ok") in capsys.readouterr().out


def test_a_file_keeps_nothing_of_an_earlier_run_and_warns_of_a_name_used_twice(tmp_path, monkeypatch):
    path = tmp_path / "run.json"
    mpt.benchmark({"f": int}, name="old").save(path)
    monkeypatch.setattr(callables, "_written", {})  # as in a new process
    mpt.benchmark({"f": int}, name="new").save(str(path))
    with pytest.warns(UserWarning, match="replacing 'new'"):
        mpt.benchmark({"g": int}, name="new").save(path)
    assert list(rows(path)) == [("new", "g")]
    monkeypatch.setenv("MPT_GATE_SIDE", str(tmp_path))
    with pytest.raises(ValueError, match="so that both are gated"):
        mpt.benchmark({"h": int}, name="new").save(path)


def test_results_from_unlike_hardware_do_not_share_a_file(tmp_path, monkeypatch):
    mpt.benchmark({"f": int}, name="first").save(tmp_path / "run.json")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 999)
    with pytest.raises(ValueError, match="a file for each"):
        mpt.benchmark({"f": int}, name="second").save(tmp_path / "run.json")
    assert list(rows(tmp_path / "run.json")) == [("first", "f")]


def test_the_plot_has_a_panel_for_each_result(taking, tmp_path):
    pytest.importorskip("matplotlib")
    path = tmp_path / "run.svg"
    mpt.benchmark({"mine": taking(2)}, name="first", bytes_moved=3e6).plot(path)
    second = mpt.benchmark({r"$\odd$": taking(5)}, name="second", bytes_moved=8)
    second.plot(path)
    for text in ("first", "2 ms   1.5 GB/s", "memory: 2 GB/s", "second", "5 ms   0.0 GB/s (cache)"):
        assert text in path.read_text()
    with pytest.raises(ValueError, match="must end in"):
        second.plot(tmp_path / "run")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"functions": [int]}, "a dict from names"),
        ({"functions": {1: int}}, "a dict from names"),
        ({"functions": {}}, "is empty"),
        ({"functions": {"f": torch.ones(1)}}, "is a Tensor; pass `lambda"),
        ({"functions": {"f": lambda: torch.ones(1, device="meta")}}, "no clock for device 'meta'"),
        ({"reference": "g"}, "one of the names"),
        ({"reference": ["f"]}, "one of the names"),
        ({"bytes_moved": 0}, "positive number"),
        ({"bytes_moved": float("nan")}, "positive number"),
        ({"bytes_moved": "8"}, "positive number"),
        ({"bytes_moved": {"g": 8}}, "names 'g'"),
        ({"name": ""}, "name must be"),
        ({"setup": 3}, "setup must be"),
        ({"repeats": 0}, "at least 1"),
        ({"repeats": 2.5}, "an integer"),
        ({"device": "cuda"}, "sees no GPU"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mpt.benchmark(**{"functions": {"f": int}} | arguments)


@pytest.fixture
def gpu(cuda_clock, monkeypatch):
    """A stand-in for a machine with two GPUs."""
    log = cuda_clock

    class OnGpu(torch.Tensor):
        device = torch.device("cuda:1")

    card = SimpleNamespace(name="Stand-in", major=9, minor=0, total_memory=2**30, L2_cache_size=250_000)
    monkeypatch.setattr(callables, "cache_bytes", lambda on: environment.cache_bytes(on) if on.type == "cuda" else 1000)
    stand_ins = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "current_device": lambda: 0,
        "get_device_properties": lambda _: card,
    }
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(timing, "evict", lambda _: log.append("evict"))
    monkeypatch.setattr(bandwidth, "row", lambda _: {("bandwidth", "copy"): timing.Trial(int, int, 2 * 10**6)})
    return SimpleNamespace(log=log, tensor=OnGpu())


def test_a_gpu_is_timed_by_events_on_the_device_of_the_result(gpu, tmp_path):
    def kernel():
        gpu.log.append("kernel")
        return gpu.tensor

    result = mpt.benchmark({"mine": kernel}, setup=lambda: gpu.log.append("setup"), bytes_moved=10**6, repeats=1)
    assert "setup, evict, cuda:1, idle, head start, record, kernel, record, wait" in ", ".join(gpu.log)
    assert lines(result)[0] == "benchmark on cuda:1 (Stand-in, sm_90, 1 GiB)"
    assert lines(result)[3] == "mine 4.000 - 1.0 0.2 50%"
    result.save(tmp_path / "run.json")
    assert rows(tmp_path / "run.json")["benchmark", "mine"]["reference"] == ["bandwidth", "copy"]
    assert lines(mpt.benchmark({"mine": kernel}, bytes_moved=10**6 - 1, repeats=1))[3].endswith(" cache")


def test_work_is_never_timed_by_another_device_s_clock(gpu):
    on_cpu, on_gpu = (lambda: torch.ones(1)), (lambda: gpu.tensor)
    assert " on cpu " in str(mpt.benchmark({"f": on_cpu}))
    assert " on cpu " in str(mpt.benchmark({"a tuple": lambda: on_cpu().sort()}))
    assert " on cuda:0 " in str(mpt.benchmark({"in place": int}))
    assert " on cuda:0 " in str(mpt.benchmark({"copies to the host": on_cpu}, device="cuda"))
    for functions, device in (({"f": on_gpu}, "cpu"), ({"f": on_gpu}, "cuda:0"), ({"f": on_gpu, "g": on_cpu}, None)):
        with pytest.raises(ValueError, match="but the clock is that of"):
            mpt.benchmark(functions, device=device)


@pytest.fixture
def example_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "kernel", SimpleNamespace(swiglu=lambda a, b: a * a.sigmoid() * b))


def test_the_example_writes_no_file_without_a_gpu(example_without_triton, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bench.py", str(tmp_path / "run.json")])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "Nothing was timed" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_example_gates_its_kernel_against_torch(example_without_triton, tmp_path):
    compare = runpy.run_path(str(EXAMPLE))["compare"]
    compare.__globals__["SHAPE"] = (4, 8)
    compare(torch.float32, "cpu", str(tmp_path / "run.json"))
    row = rows(tmp_path / "run.json")["swiglu-float32", "triton"]
    assert (row["gated"], row["reference"], row["bytes_moved"]) == (True, ["call", "torch"], 3 * 4 * 32)
