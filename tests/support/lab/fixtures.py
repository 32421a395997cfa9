import os
from contextlib import closing, contextmanager, suppress

import psutil
import pytest

from .cluster import LOGIN
from .driver import Driver
from .grid import GridDriver
from .software import prepare

CONFIGURATION = "grace-period: 1\netcd-idle-time: 0.5\n"


@contextmanager
def started(*arguments, driver=Driver, **options):
    assert os.getuid() == 0, "the lab needs root, to make its namespaces"
    prepare()
    with closing(driver(*arguments, **options)) as lab:
        lab.sh("mkdir -p .config/vclust")
        lab.write(".config/vclust/config.yaml", CONFIGURATION)
        yield lab


@contextmanager
def checked(lab):
    """Fail if a job, process, device, marker, directory or key is left, or a node is not idle."""
    yield lab
    found = lab.leftovers()
    for process in (p for host in (LOGIN, *lab.nodes) for p in lab.processes(host)):
        with suppress(psutil.Error):
            process.kill()
    lab.end_started()
    if found:
        lab.as_root(f"{lab.END_JOBS}; rm -f /home/*/.local/state/vclust/*/*/*/member.pem")
        for host in lab.nodes:
            lab.as_root("rm -rf /tmp/vclust-*/nodes /tmp/vclust-*/clusters", host)
    assert not found, f"left behind: {found}"


@contextmanager
def lab_with(*profile, nodes="abc", plugin=False):
    """A lab of one test's own, with those settings."""
    with started(nodes, plugin, profile=profile) as lab, checked(lab):
        yield lab


@pytest.fixture(scope="package")
def production_lab():
    with started(plugin=False, profile=["production"]) as lab:
        yield lab


@pytest.fixture(scope="package")
def production_site_lab():
    with started(profile=["production"]) as lab:
        yield lab


@pytest.fixture
def production(production_lab):
    with checked(production_lab):
        yield production_lab


@pytest.fixture
def production_site(production_site_lab):
    with checked(production_site_lab):
        yield production_site_lab


@pytest.fixture(scope="package")
def site_lab():
    with started() as lab:
        yield lab


@pytest.fixture(scope="package")
def plain_lab():
    """Its nodes' names sort differently for Slurm and for ClusterShell."""
    with started(("r2n1", "r2n10", "r10n1"), plugin=False) as lab:
        yield lab


@pytest.fixture(scope="package")
def grid_lab():
    with started(("a", "b"), driver=GridDriver) as lab:
        yield lab


@pytest.fixture
def grid(grid_lab):
    grid_lab.configure()
    with checked(grid_lab):
        yield grid_lab


@pytest.fixture
def site(site_lab):
    with checked(site_lab):
        yield site_lab


@pytest.fixture
def plain(plain_lab):
    with checked(plain_lab):
        yield plain_lab


@pytest.fixture(params=["plain", "site"])
def either(request):
    return request.getfixturevalue(request.param)
