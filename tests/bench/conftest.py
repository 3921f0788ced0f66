import pytest

from mpt.bench import bandwidth, cases


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """No test here needs a true time, so none waits for threads to rest or streams a gigabyte."""
    monkeypatch.setattr(bandwidth, "BUFFER_BYTES", 10**6)
    monkeypatch.setattr(cases, "_SETTLE_SECONDS", 0)
