import os

import pytest

from tests.support.lab.software import prepare


@pytest.fixture(scope="package", autouse=True)
def _software():
    assert os.getuid() == 0, "a campaign needs root, to make its namespaces"
    prepare()
