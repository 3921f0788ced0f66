"""What the audit sees of gpu_code.py, a test suite that believes it has a GPU."""

import pytest

from tests.audit.scripts import AUDITS_SCRIPTS, HERE, audit_suite, kernels_of, launches_in, work_of

pytestmark = AUDITS_SCRIPTS


@pytest.fixture(scope="module")
def document(tmp_path_factory):
    return audit_suite(HERE / "gpu_code.py", tmp_path_factory.mktemp("suite"), "sm_100", "-x")


def events(document, kind):
    return {test: [each["what"] for each in work[kind]] for test, work in work_of(document).items() if work[kind]}


def test_the_code_chooses_for_the_target(document):
    assert kernels_of(document)["double_kernel"]["warps"] == 8
    assert work_of(document)["test_grid_from_the_kernels_registers"]["kernels"]["double_kernel"]["grids"] == [
        [148, 1, 1]
    ]


@pytest.mark.parametrize(
    ("test", "launches"),
    [
        ("test_backward_after_a_comparison[function]", 2),
        ("test_backward_after_a_comparison[custom_op]", 2),
        ("test_checkpoint", 3),
        ("test_timing", 1),
        ("test_training[torch]", 2),
    ],
)
def test_every_launch_is_counted(document, test, launches):
    assert launches_in(work_of(document)[test]) == {"double_kernel": launches}


def test_mpts_optimizer_takes_its_gpu_path(document):
    assert {name.split("_")[1] for name in launches_in(work_of(document)["test_training[mpt]"])} >= {
        "measure",
        "update",
    }


def test_integers_are_computed_for_the_grid(document):
    launches = work_of(document)["test_grid_from_lengths"]["kernels"]["double_kernel"]
    assert launches == {"count": 1, "bytes": 2 * 3072 * 4, "grids": [[3, 1, 1]]}


def test_it_says_what_stopped_early(document):
    stops = {test: work["stop"] for test, work in work_of(document).items() if work["stop"]}
    assert {test: stop["what"].split(":")[0] for test, stop in stops.items()} == {
        "test_failed_comparison": "AssertionError",
        "test_skipped": "Skipped",
    }
    assert stops["test_failed_comparison"]["place"]["statement"] == "assert double(x).sum() != 0"


def test_it_says_where_a_gpu_may_go_another_way(document):
    assert events(document, "blind_spots") == {
        "test_branch_on_a_result": ["reads a value that was not computed"],
        "test_compiled": ["calls torch.compile's function eagerly"],
        "test_raw_addresses": ["launches a kernel on raw addresses, whose bytes are not counted"],
        "test_training[mpt]": ["launches a kernel on raw addresses, whose bytes are not counted"],
        "test_thread": ["launches from a thread, whose torch operators are not counted"],
    }


def test_it_says_where_the_host_waits(document):
    waits = events(document, "waits")
    assert (waits["test_timing"], waits["test_grid_from_lengths"]) == (["synchronize"], ["upload", "item"])
    assert waits["test_failed_comparison"] == ["item"]  # and not pytest's printing
    assert (waits["test_masks_and_indices"], waits["test_printing"]) == (["index_put_", "upload"], ["print"])
    assert "test_checkpoint" not in waits
