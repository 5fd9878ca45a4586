import pytest

from harness import isolation


@pytest.fixture(scope="session", autouse=True)
def _only_on_loopback():
    assert isolation.is_isolated(), "run these tests with `make test-routers`"
