"""Each contract for each row of the table. `tests/distributed/test_contracts.py` has them on shards."""

from functools import partial

import pytest

from tests.contracts import checks, routes
from tests.contracts.runs import start
from tests.contracts.table import TABLE, each_row
from tests.helpers import host_logic
from tests.interrupts import check_interrupts, step_of


@each_row
def test_it_follows_float64(device, row):
    checks.follows_float64(start(row, device))


@each_row
def test_a_skip_changes_nothing(device, row):
    checks.a_skip_changes_nothing(start(row, device))


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize(
    ("row", "route"),
    [
        # The routes differ only in what the host does.
        pytest.param(row, route, id=f"{row}-{route.__name__}", marks=() if route is routes.model_first else host_logic)
        for row in TABLE
        for route in routes.ROUTES
        if routes.applies(route, row)
    ],
)
def test_it_resumes_on_the_same_bits(device, row, route, tmp_path):
    checks.resumes_on_the_same_bits(start(row, device), route, tmp_path)


@each_row
def test_it_survives_an_interrupt(device, backend, row):
    """At a few lines spread over the step, other ones for each row. `tests/test_interrupts.py` tries every line."""
    count = 6 if backend in ("cpu", "cuda") else 2

    def spread(visits):
        lines, stride = list(visits.items()), len(visits) // count
        return [lines[0], *lines[stride * TABLE.index(row) // len(TABLE) + 1 :: stride][: count - 1]]

    check_interrupts(partial(step_of, row, device), spread)
