"""What the gate makes of the changes in changes.py, each audited for real."""

import functools

import pytest

from tests.audit.scripts import AUDITS_SCRIPTS, HERE, audit

pytestmark = [*AUDITS_SCRIPTS, pytest.mark.thorough]


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changes")
    return functools.cache(lambda version: audit(HERE / "changes.py", folder, "sm_90", "--", version))


@pytest.mark.parametrize(
    ("base", "new", "finding"),
    [
        ("scale", "twice", "launches, most of all in scale_kernel 1 2"),
        ("scale", "further pass", "launches, most of all in negate_kernel 1 2"),
        ("scale", "copy", "launches, most of all in torch.clone 1 2"),
        ("scale", "item", "waits, most of all in"),
        ("scale", "fp32", "bytes, most of all in scale_kernel 1,048,576 2,097,152"),
        ("two callers", "one loses alignment", "bits 128 16"),
        ("partial sums", "atomic for each program", "atomics 0 32"),
        ("atomic for each program", "atomic for each row", "atomics in loops 0 32"),
        ("atomic for each program", "a program for each row", "atomics 32 256"),
    ],
)
def test_more_work_fails_and_less_passes(audited, gate, base, new, finding):
    status, failures = gate(audited(base), audited(new), "--fail-on", "clear")
    assert (status, any(finding in line for line in failures)) == (1, True), failures
    assert gate(audited(base), audited(new))[0] == 1
    assert gate(audited(new), audited(base), "--fail-on", "clear") == (0, [])


@pytest.mark.parametrize("new", ["pruned config", "dropped config"])
def test_an_autotuners_list_may_change(audited, gate, new):
    assert gate(audited("scale"), audited(new)) == (0, [])


@pytest.mark.parametrize("new", ["doubled block", "int64", "stages"])
def test_a_change_of_tuning_is_no_clear_regression(audited, gate, new):
    base = audited("scale")
    assert gate(base, audited(new), "--fail-on", "clear") == gate(audited(new), base, "--fail-on", "clear") == (0, [])


def test_what_may_not_fail_is_still_reported(audited, gate):
    base, new = audited("scale"), audited("doubled block")
    failing = gate(base, new)[1]
    reported = gate(base, new, "--fail-on", "clear", lines_with="worse, but not in --fail-on")[1]
    assert [line.partition(" FAIL")[0] for line in failing] == [line.partition(" worse,")[0] for line in reported] != []
