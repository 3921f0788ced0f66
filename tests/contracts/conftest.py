import pytest

from tests.contracts.table import COSTLY, SAMPLE


def pytest_itemcollected(item):
    """Triton takes seconds to compile a row's kernel. `-m thorough` runs the rest of the table."""
    row = item.callspec.params.get("row") if hasattr(item, "callspec") else None
    if row in COSTLY or (item.config.getoption("backend") != "cpu" and row and row not in SAMPLE):
        item.add_marker(pytest.mark.thorough)
