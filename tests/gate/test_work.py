"""How the gate judges counts of atomics and early stops. tests/audit/test_changes.py does so on real audits."""

import pytest

from mpt.gate import work
from mpt.gate.audit_json import WorkRecord
from mpt.gate.findings import FAILING
from tests.helpers import cases


def record(launches=2, calls=0, elements=0, in_loops=0, stop="", message=""):
    parts = {"launches": {"kernel": launches}, "bytes": {}, "waits": {}}
    return WorkRecord(parts, {"calls": calls, "elements": elements, "in_loops": in_loops}, stop, message, False)


def failures(before, after, name="suite.py::test", warnings=None):
    findings = work.compare({"suite.py::test": before}, {name: after}, 0, [] if warnings is None else warnings)
    return [each.kind or "stop" for each in findings if each.outcome in FAILING]


@cases(
    ("before", "after", "fails"),
    {
        "half the block": ((32, 4096, 0), (64, 4096, 0), False),
        "half the block, in a loop": ((32, 4096, 32), (64, 4096, 64), False),
        "twice the block": ((32, 4096, 0), (32, 8192, 0), False),
        "a loop for programs": ((256, 4096, 0), (32, 512, 32), False),
        "programs for a loop": ((32, 512, 32), (256, 4096, 0), False),
        "twice the statements, in a loop": ((32, 4096, 32), (64, 8192, 64), True),
        "a lost reduction": ((32, 32, 0), (32, 4096, 0), True),
    },
)
def test_atomics(before, after, fails):
    assert failures(record(2, *before), record(2, *after)) == ["atomics"] * fails


@cases(
    ("before", "after", "expected"),
    {
        "new": (record(), record(stop="assert a"), ["stop"]),
        "sooner": (record(stop="assert b"), record(1, stop="assert a"), ["stop"]),
        "later": (record(1, stop="assert a"), record(stop="assert b"), []),
        "gone": (record(1, stop="assert a"), record(), []),
        "with other values": (record(stop="assert a", message=": 1"), record(stop="assert a", message=": 2"), []),
        "after more work": (record(stop="assert a"), record(3, stop="assert a"), ["launches"]),
    },
)
def test_early_stops(before, after, expected):
    assert failures(before, after) == expected


@pytest.mark.parametrize(("name", "expected"), [("suite.py", "stop"), ("suite.py::other", "vanished")])
def test_a_file_that_cannot_be_imported_is_not_taken_for_removed_tests(name, expected):
    warnings = []
    assert failures(record(), record(0, stop="import gone"), name, warnings) == [expected]
    assert f"may have missed work in {name}" in warnings[0]
