import os
from contextlib import closing

import pytest

from tests.support.real.driver import Driver


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.slow)
    item.add_marker(pytest.mark.timeout(3600))


@pytest.fixture(scope="package")
def hosts():
    assert os.getuid() == 0, "the lab needs root, to build its image"
    with closing(Driver()) as lab:
        yield lab


@pytest.fixture(scope="package", params=["plain", "plugin"])
def slurm(hosts, request):
    hosts.set_up_slurm(plugin=request.param == "plugin")
    return hosts


@pytest.fixture
def lab(slurm):
    """A Slurm site, with and without the plugin. A test fails if it leaves anything."""
    yield slurm
    found = slurm.leftovers()
    slurm.as_root("scancel -u alice")
    assert found == []
