"""Runs the one suite on the back end that `--backend` names.

Triton's interpreter cannot share a process with its compiler, so each back end is a pytest run of its own.
"""

import contextlib
import gc
import importlib
import os

import pytest

# torch is imported only where it is needed, so that xdist's main process starts its workers without it.

ENVIRONMENTS = {
    "cpu": {},
    "interpreter": {"MPT_BACKEND": "triton", "TRITON_INTERPRET": "1"},
    "emulator": {"MPT_AUTOTUNE": "0"},
    "cuda": {},
}


def pytest_addoption(parser):
    parser.addoption("--backend", choices=list(ENVIRONMENTS), default="cpu")


def pytest_configure(config):
    backend = config.getoption("backend")
    for name in ("MPT_BACKEND", "TRITON_INTERPRET"):
        os.environ.pop(name, None)
    os.environ.update(ENVIRONMENTS[backend])
    if backend != "cuda":  # The examples, `mpt bench` and the frameworks would take a GPU that they can see.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not importlib.import_module("torch").cuda.is_available():
        raise pytest.UsageError("--backend=cuda needs a GPU that torch can see")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Importing the tests makes millions of objects that stay, and each full garbage collection would walk them all."""
    gc.disable()
    try:
        return (yield)
    finally:
        if session.items:
            from tests.emulator import tensors

            tensors.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def frozen():
    """The same for what earlier modules have imported or compiled since."""
    from tests.emulator import tensors

    tensors.freeze()


def pytest_collection_modifyitems(config, items):
    """A test that takes `device` runs on every back end, any other with "cpu".

    One that takes `emulator` runs only there. A `backends` mark overrides both.
    """
    backend = config.getoption("backend")

    def runs_here(item):
        if mark := item.get_closest_marker("backends"):
            return backend in mark.args
        if "emulator" in item.fixturenames:
            return backend == "emulator"
        return backend == "cpu" or "device" in item.fixturenames

    config.hook.pytest_deselected(items=[item for item in items if not runs_here(item)])
    items[:] = filter(runs_here, items)


@pytest.fixture(scope="session")
def backend(request):
    return request.config.getoption("backend")


@pytest.fixture(scope="session")
def device(backend):
    import torch

    return torch.device("cuda", 0) if backend == "cuda" else torch.device("cpu")


@pytest.fixture(scope="session")
def emulator():
    """The driver that runs the tests' launches."""
    from tests.emulator.driver import emulating  # imports Triton, which must first see the environment

    with emulating() as driver:
        yield driver


@pytest.fixture(autouse=True)
def emulated(request, backend):
    if backend == "emulator":
        from tests.emulator import tensors

        request.getfixturevalue("emulator")
        tensors.freeze()


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def cuda_clock(monkeypatch):
    """Stands in for what times a call in `torch.cuda`, and returns the log of its use. Events are 4 ms apart."""
    log = []

    class Event:
        def __init__(self, *, enable_timing):
            assert enable_timing

        def record(self):
            log.append("record")

        def synchronize(self):
            log.append("wait")

        def elapsed_time(self, end):
            return 4.0

    monkeypatch.setattr("torch.cuda.Event", Event)
    monkeypatch.setattr("torch.cuda.device", lambda device: log.append(str(device)) or contextlib.nullcontext())
    monkeypatch.setattr("torch.cuda.synchronize", lambda device: log.append("idle"))
    monkeypatch.setattr("torch.cuda._sleep", lambda cycles: log.append("head start"))
    return log
