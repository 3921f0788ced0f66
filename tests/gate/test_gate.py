"""`mpt gate`: its verdicts, its statistics, and the files that it reads or refuses."""

import contextlib
import io
import json
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from mpt import cli
from mpt.audit import report as audit_report
from mpt.bench import results
from mpt.gate import bench_json, comparison, evidence, files, pytest_json
from mpt.gate.findings import Outcome
from mpt.gate.runs import Sample, pooled
from mpt.reporting.errors import UsageError

DATA = Path(__file__).parents[1] / "data"
BENCH, AUDIT = DATA / "bench-v1.json", DATA / "audit-v1.json"
UPDATE = "update_adam_bf16_bf16_split"


def times(scale=1.0, count=21, noise=0.02, seed=0):
    return (scale * np.random.default_rng(seed).lognormal(0, noise, count)).tolist()


def bench(own, stock=None, device="A", torch="2.11"):
    document = json.loads(BENCH.read_text())
    document["environment"]["device"]["name"], document["environment"]["versions"]["torch"] = device, torch
    row = {"case": "step", "workload": "w", "dtype": "bf16", "metric": "seconds"}
    document["results"] = [row | {"recipe": "mpt", "samples": own, "gated": True, "reference": None}]
    if stock:
        document["results"][0]["reference"] = ["step", "stock"]
        document["results"].append(row | {"recipe": "stock", "samples": stock, "gated": False, "reference": None})
    return document


def pytest_benchmark(own, reference=None, raw=True):
    def row(name, values, **extra):
        stats = dict(zip(("q1", "median", "q3"), np.percentile(values, [25, 50, 75]), strict=True), rounds=len(values))
        stats |= {"data": values} if raw else {}
        return {"name": name, "fullname": f"t.py::{name}", "stats": stats, "extra_info": extra}

    rows = [row("test_a[x|y]", own, reference="test_b"), row("test_b", reference)] if reference else [row("a", own)]
    return {"machine_info": {"cpu": {"brand_raw": "A"}}, "benchmarks": rows}


@pytest.fixture
def gate(tmp_path, capsys):
    def run(base, new, *options):
        paths = [tmp_path / "base.json", tmp_path / "new.json"]
        for path, content in zip(paths, (base, new), strict=True):
            path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return cli.main(["gate", *map(str, paths), *options]), "".join(capsys.readouterr())

    return run


def summary_only(*samples):
    return pytest_benchmark(*samples, raw=False)


@pytest.mark.parametrize("kind", [bench, pytest_benchmark, summary_only])
def test_a_slowdown_fails_beyond_the_threshold_and_a_slower_runner_does_not(gate, kind):
    for scale, options, status in ((1.05, (), 0), (1.2, (), 1), (1.2, ("--threshold", "25%"), 0), (0.5, (), 0)):
        assert gate(kind(times()), kind(times(scale, seed=1)), *options)[0] == status
    base = kind(times(), times(3, seed=1))
    assert gate(base, kind(times(2, seed=2), times(6, seed=3)))[0] == 0
    assert gate(base, kind(times(0.6, seed=2), times(1.5, seed=3)))[0] == 1  # hidden by a faster runner


def test_slow_spells_cancel_round_by_round(gate):
    pace = np.array(times(noise=1.0))
    base, new = (bench((pace * times(scale, seed=1)).tolist(), pace.tolist()) for scale in (1, 1.2))
    assert gate(base, new)[0] == 1


def test_what_the_samples_cannot_decide_is_said(gate):
    for kind in (bench, summary_only):
        status, output = gate(kind(times(count=2)), kind(times(5, count=2)))
        assert (status, "too few samples" in output) == (2, True)
    status, output = gate(bench(times(noise=0.5)), bench(times(1.15, noise=0.5)))
    assert (status, "too noisy" in output) == (0, True)


@pytest.mark.parametrize("count", [5, 9, 40])
def test_ten_cases_at_the_threshold_rarely_raise_an_alarm(count):
    generator, alarms = np.random.default_rng(0), np.zeros(2)
    for _ in range(100):
        pairs = [(generator.lognormal(0, 0.1, (2, count)) * [[1], [1.1]]).tolist() for _ in range(10)]
        ranks = [evidence.by_ranks(base, new, 0.1) for base, new in pairs]
        quartiles = [evidence.by_quartiles([Sample.of(new)], [Sample.of(base)], 0.1) for base, new in pairs]
        alarms += [bool(evidence.supported(dict(enumerate(e.p_slower for e in each)))) for each in (ranks, quartiles)]
    assert alarms.max() <= 10  # 5 are allowed for, give or take 2.2


def test_other_devices_and_versions_are_named(gate):
    status, output = gate(bench(times(), times()), bench(times(), times(), device="B", torch="2.12"))
    assert status == 0
    assert "the device differs: A in the base, B now" in output
    assert "torch differs: 2.11 in the base, 2.12 now" in output
    status, output = gate(bench(times()), bench(times(2), device="B"))
    assert (status, "not judged" in output) == (2, True)


def test_a_vanished_case_or_reference_fails_and_a_new_one_does_not(gate):
    whole = bench(times(), times())
    for rows in (whole["results"][:1], whole["results"][1:]):
        status, output = gate(whole, whole | {"results": rows})
        assert (status, "vanished" in output) == (1, True)
    assert gate(whole, whole | {"results": [*whole["results"], whole["results"][0] | {"case": "other"}]})[0] == 0


@pytest.mark.parametrize(("growth", "status"), [(1000, 0), (10**6, 1)])
def test_memory_is_gated_without_statistics(gate, growth, status):
    new = json.loads(BENCH.read_text())
    next(row for row in new["results"] if row["metric"] == "temporary_bytes")["samples"][0] += growth
    assert gate(BENCH.read_bytes(), new)[0] == status


def test_audits_fail_on_any_growth_unless_it_is_allowed(gate):
    base, new = (json.loads(AUDIT.read_text()) for _ in range(2))
    kernels = new["targets"]["sm_90"]["kernels"]
    kernels[UPDATE]["registers"] += 1
    kernels[UPDATE]["paths"]["aligned"]["instructions_per_element"] += 0.25
    new["versions"]["triton"] = "9.9"
    status, output = gate(base, new)
    assert (status, "2 worse" in output, "triton differs" in output) == (1, True, True)
    assert gate(new, base)[0] == gate(base, new, "--threshold", "5")[0] == 0
    del kernels[UPDATE]
    assert gate(base, new, "--threshold", "5")[0] == 1


def test_markdown_is_written_for_a_failure_too(gate, tmp_path):
    base, new = (pytest_benchmark(times(scale), times()) for scale in (1, 1.5))
    assert gate(base, new, "--markdown", str(tmp_path / "gate.md"))[0] == 1
    text = (tmp_path / "gate.md").read_text()
    assert text.startswith("### mpt gate. Failed: 1 worse")
    assert r"| t.py::test\_a\[x\|y\] |" in text
    assert "| +50.0% | FAIL |" in text


@pytest.mark.parametrize("path", [BENCH, AUDIT], ids=["bench", "audit"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_of_version_1_open_for_good_however_they_were_saved(gate, path, encoding):
    assert gate(path.read_bytes(), path.read_text().replace("\n", "\r\n").encode(encoding))[0] == 0


def test_the_gate_reads_the_versions_that_mpt_writes():
    assert max(results.VERSION, audit_report.VERSION) <= files._NEWEST_VERSION


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "is empty"),
        (b'{"format": "mpt-bench", "vers', "is truncated"),
        (b"\x89PNG\r\n", "is not JSON"),
        ([1], "another kind"),
        ({"benchmarks": [], "context": {}}, "another kind"),
        ({"benchmarks": [], "machine_info": {}}, "no results"),
        ({"format": "mpt-bench", "version": 2}, "newer mpt"),
        ({"format": "mpt-bench", "version": 1}, "'results' is missing"),
        ({"format": "mpt-bench", "version": 1, "results": 3}, "wrong type"),
        (bench([]), "no samples"),
        (bench([float("nan")]), "finite number"),
        (bench([-1.0]), "negative"),
        (bench([1e308]), "no clock gives a time of 1e+308"),
        (bench([1e-308]), "no clock gives a time of 1e-308"),
        (pytest_benchmark(times()), "two of one kind"),
    ],
)
def test_a_bad_file_gets_status_2_and_its_cause(gate, content, cause):
    status, output = gate(bench(times()), content)
    assert (status, "new.json" in output, cause in output) == (2, True, True)


def damaged(value, where=""):
    """Copies of a document in which one field has another type, each with the name of that field."""
    for other in (7, "7", None, [7], {"7": 7}):
        if where and not isinstance(value, type(other)) and not (other == 7 and isinstance(value, float)):
            yield where.removeprefix("."), other
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from ((name, value | {key: each}) for name, each in damaged(inner, f"{where}.{key}"))
    elif isinstance(value, list) and value:
        yield from ((name, [each, *value[1:]]) for name, each in damaged(value[0], f"{where}[0]"))


@pytest.mark.parametrize("kind", [bench, pytest_benchmark, summary_only])
def test_a_field_of_the_wrong_type_is_refused_or_changes_no_verdict(tmp_path, kind):
    base, new = (json.loads(json.dumps(kind(times(scale), times()))) for scale in (1, 2))
    paths = tmp_path / "base.json", tmp_path / "new.json"
    paths[0].write_text(json.dumps(base))
    for field, document in damaged(new):
        paths[1].write_text(json.dumps(document))
        with contextlib.suppress(UsageError):
            assert comparison.compare(*paths).count(Outcome.WORSE) == 1, field


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        (pytest_benchmark, {"fullname": 7}, "benchmarks[0].fullname has the wrong type: 7 is not a string"),
        (pytest_benchmark, {"name": 7}, "benchmarks[0].name has the wrong type: 7 is not a string"),
        (pytest_benchmark, {"extra_info": {"gated": "false"}}, "gated has the wrong type: 'false' is not true or"),
        (bench, {"gated": "false"}, "results[0].gated has the wrong type"),
        (bench, {"samples": [1.0, "2"]}, "results[0].samples[1] has the wrong type: '2' is not a number"),
    ],
)
def test_a_field_of_the_wrong_type_gets_status_2_and_is_named(gate, kind, fields, cause):
    document = kind(times())
    document["results" if kind is bench else "benchmarks"][0] |= fields
    status, output = gate(document, document)
    assert (status, cause in output) == (2, True), output


@pytest.mark.parametrize(("threshold", "cause"), [("0.1", "write 10% or 0.1%"), ("nan", "not a percentage")])
def test_a_doubtful_threshold_is_refused(gate, threshold, cause):
    status, output = gate({}, {}, "--threshold", threshold)
    assert (status, cause in output) == (2, True)


def test_a_memory_row_does_not_pass_a_file_whose_timings_are_undecided(gate):
    base, new = bench(times(count=2)), bench(times(10.0, count=2))
    for document in (base, new):
        row = {"case": "memory", "metric": "resident_bytes", "samples": [1e6]}
        document["results"].append(document["results"][0] | row)
    assert gate(base, new)[0] == 2


def suite(*rows):
    """Each row is a test's id, its samples and its further fields."""
    return {
        "machine_info": {},
        "benchmarks": [
            {"name": name.rpartition("::")[2], "fullname": name, "stats": {"data": data}, **fields}
            for name, data, fields in rows
        ],
    }


def read_against(reference, **params):
    return {"extra_info": {"reference": reference}, "params": params}


def test_cases_that_vanish_on_purpose_can_be_allowed(gate):
    base = suite(*((f"t.py::{name}", times(), {}) for name in ("test_a[1]", "test_a[2]", "test_b")))
    new = suite(("t.py::test_b", times(), {}))
    status, output = gate(base, new, "--allow-missing", "t.py::test_a[1]", "--allow-missing", "*test_c")
    assert (status, "1 vanished, 1 allowed to vanish" in output) == (1, True)
    assert "--allow-missing *test_c matches no vanished case" in output
    assert gate(base, new, "--allow-missing", "*test_a[?]")[0] == 0
    assert gate(base, suite(("t.py::test_b", times(2), {})), "--allow-missing", "*")[0] == 1
    assert gate(new, suite(("t.py::test_renamed", times(), {})), "--allow-missing", "*test_b")[0] == 0


def test_a_kernel_that_vanishes_on_purpose_can_be_allowed(gate):
    base, new = (json.loads(AUDIT.read_text()) for _ in range(2))
    del new["targets"]["sm_90"]["kernels"][UPDATE]
    assert gate(base, new, "--allow-missing", f"*{UPDATE}*")[0] == 0


@pytest.mark.parametrize("zero_in", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize(("scale", "status"), [(1, 0), (2, 1)])
def test_a_median_of_0_is_undecided_and_the_others_are_judged(gate, zero_in, scale, status):
    coarse = [[0, 0, 0, 0, 1e-6] if side in zero_in else [1e-6] * 5 for side in (0, 1)]
    base, new = (suite(("a", coarse[k], {}), ("b", times(each), {})) for k, each in enumerate((1, scale)))
    result, output = gate(base, new)
    assert (result, "1 too fast for the clock" in output) == (status, True)


def test_a_median_of_0_alone_or_in_a_reference_passes_nothing_unseen(gate):
    assert gate(bench([0.0] * 9), bench([0.0] * 9))[0] == 2
    status, output = gate(bench(times(), [0.0] * 21), bench(times(2), [0.0] * 21))
    assert (status, "has a median of 0" in output) == (1, True)


@pytest.mark.parametrize(("scale", "status"), [(1.01, 0), (2, 1)])
@pytest.mark.parametrize(("name", "shown"), [("test_größe", rb"test_gr\xf6\xdfe"), ("test_\udc80", rb"test_\udc80")])
def test_a_name_that_the_terminal_cannot_encode_is_escaped(gate, monkeypatch, tmp_path, name, shown, scale, status):
    terminal = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(terminal, "ascii"))
    base, new = (suite((name, times(each), {})) for each in (1, scale))
    assert gate(base, new, "--markdown", str(tmp_path / "gate.md"))[0] == status
    assert shown in terminal.getvalue()


def test_a_reference_that_is_no_name_gets_status_2_and_its_cause(gate):
    listed = suite(("a", times(), read_against(["b", "c"])), ("b", times(), {}))
    status, output = gate(listed, listed)
    assert (status, "the reference of a is ['b', 'c']; it must be the name of one test" in output) == (2, True)
    for reference in ([], ["stock"], "ab", [["step"], "stock"]):
        document = bench(times(), times())
        document["results"][0]["reference"] = reference
        status, output = gate(document, document)
        assert (status, "is not a case and a recipe" in output) == (2, True)


@pytest.mark.parametrize(
    ("wanted", "ids"),
    [
        ("test_b", "t.py::test_b[{n}-x]"),
        ("test_b", "t.py::test_b[x-{n}]"),
        ("test_b", "u.py::test_b[{n}-x]"),
        ("u.py::test_b", "u.py::test_b[{n}-x]"),
    ],
)
def test_a_parametrized_test_pairs_with_the_reference_of_the_same_parameters(gate, wanted, ids):
    def run(paces):
        own = [(f"t.py::test_a[{n}-x]", times(pace), read_against(wanted, n=n, k="x")) for n, pace in paces.items()]
        peers = [(ids.format(n=n), times(pace), {"params": {"k": "x", "n": n}}) for n, pace in paces.items()]
        return suite(*own, *peers)

    assert pytest_json.parse(run({1: 1, 2: 1})).cases["t.py::test_a[2-x]"].reference == ids.format(n=2)
    status, output = gate(run({1: 1, 2: 1}), run({1: 2, 2: 3}))
    assert (status, "Warning" in output) == (0, False)


def test_the_time_is_linear_in_the_number_of_cases(gate):
    def seconds(count):
        data = times(count=5)
        own = [(f"t.py::test_a[{k}]", data, read_against(f"test_b[{k}]")) for k in range(count // 2)]
        document = suite(*own, *((f"u.py::test_b[{k}]", data, {}) for k in range(count // 2)))
        began = time.process_time()
        assert gate(document, document)[0] == 0
        return time.process_time() - began

    assert seconds(8000) < 3 * 16 * seconds(500)


def test_pooling_keeps_the_samples_in_order():
    runs = [bench_json.parse(bench(own, stock)) for own, stock in (([2, 1], [5, 4]), ([3], [6]))]
    assert [case.sample.values for case in pooled(runs).cases.values()] == [(2, 1, 3), (5, 4, 6)]


def test_options_may_stand_between_the_files_and_dashes_before_them():
    assert cli.main(["gate", str(AUDIT), "--threshold", "5", str(AUDIT)]) == 0
    assert cli.main(["gate", "--", str(AUDIT), str(AUDIT)]) == 0
