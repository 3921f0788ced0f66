import pytest

pytest.register_assert_rewrite("tests.contracts.checks", "tests.contracts.oracle")
