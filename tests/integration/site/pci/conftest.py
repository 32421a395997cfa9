import os
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.iommu.host import IommuHost


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.slow)
    item.add_marker(pytest.mark.timeout(2400))


@pytest.fixture(scope="module")
def iommu_host():
    assert os.getuid() == 0, "the guest reads this machine's files as root"
    with (
        tempfile.TemporaryDirectory(prefix="vclust-iommu-", dir="/var/tmp") as directory,
        closing(IommuHost(Path(directory))) as host,
    ):
        yield host


@pytest.fixture
def host(site_host):
    """Fails a test that leaves a device otherwise than it found it."""
    site_host.at_rest = site_host.state()
    yield site_host
    site_host.await_returns()
    assert site_host.state() == site_host.at_rest
