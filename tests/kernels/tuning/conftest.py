"""Triton is imported within the fixtures, so that without it the tests are skipped."""

import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("MPT_AUTOTUNE", "1")
    monkeypatch.setattr("mpt.kernels.gpu.tuning._chosen", {})
    monkeypatch.setattr("mpt.kernels.gpu.tuning._BUDGET_SECONDS", 1e6)
    return tmp_path / "mpt"


@pytest.fixture
def driver():
    from mpt.kernels.gpu import standin

    with standin.standing_in(recording := standin.StandInDriver()):
        yield recording


@pytest.fixture
def clock(driver, monkeypatch):
    from tests.kernels.tuning.common import Clock

    return Clock(driver, monkeypatch)
