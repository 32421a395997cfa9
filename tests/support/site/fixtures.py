import os
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from .lab import PATCHED, TLS, Lab, install

# Tokens that expire this soon make every test a test of their renewal.
JWT = "jwt,pub-key=jwt.pub,priv-key=jwt.key,sign-method=ES256,ttl=3s"


@pytest.fixture(scope="session")
def installation():
    assert os.getuid() == 0, "the tests of a site need root, to make their namespaces"
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="vclust-installed-") as directory:
        install(Path(directory))
        yield Path(directory)


@pytest.fixture(scope="package")
def site(installation):
    with closing(Lab(installation, 3, JWT)) as lab:
        lab.sh("root", f"vclust admin init --etcd-servers {lab.servers} {TLS} {PATCHED}")
        yield lab


@pytest.fixture
def lab(site):
    """Fails a test that leaves a process, cgroup, marker, directory or key behind."""
    yield site
    found = site.leftovers()
    for process in site.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    site.end_started()
    if found:
        site.sh("root", "vclust-setup init; rm -rf /tmp/vclust-*/clusters", None)
    assert not found, f"left behind: {found}"


@pytest.fixture
def bare(installation):
    """One etcd member, and nothing set up."""
    with closing(Lab(installation, 1)) as lab:
        yield lab
