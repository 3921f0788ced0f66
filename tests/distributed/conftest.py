"""A test that has a parameter `ranks` runs on that many processes. Its other arguments are pickled."""

import inspect

import pytest

from tests.distributed.pool import Pool


@pytest.fixture(scope="session", autouse=True)
def pools(tmp_path_factory):
    pools = {size: Pool(size, lambda: tmp_path_factory.mktemp("ranks")) for size in (2, 4)}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    given = pyfuncitem.funcargs
    if "ranks" not in given:
        return None
    arguments = {name: given[name] for name in inspect.signature(pyfuncitem.function).parameters}
    given["pools"][given["ranks"]].run(pyfuncitem.function, **arguments)
    return True
