"""What only a real GPU can show: waits, streams, races, CUDA graphs, tuning and several devices."""

import pytest

pytest.register_assert_rewrite("tests.gpu.helpers")
