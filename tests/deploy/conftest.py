import pytest

from tests.deploy.browser import open_tab
from tests.deploy.observed import Site


@pytest.fixture
def site(socket, tmp_path):
    with Site(socket, tmp_path) as site:
        yield site


@pytest.fixture
def tab(tmp_path):
    with open_tab(tmp_path) as tab:
        yield tab
