"""Compute nodes that lack the programs of the login node run those that `doctor --fix` fetched."""

import subprocess
import sys

import pytest

from tests.support.lab.cluster import USERS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HIDDEN = "/usr/bin/qemu-system-x86_64 /usr/bin/etcd"
FETCH = """
import sys, pathlib, msgspec
from vclust.config.settings import load_settings
from vclust.model.report import Reporter
from vclust.programs import catalogue, fetching
place = pathlib.Path(sys.argv[1])
settings = msgspec.structs.replace(load_settings(), local_dir=place / "local", program_dir=place)
fetching.fetch(settings, [it for it in catalogue.PROGRAMS if it.is_on_nodes], Reporter())
"""


@pytest.fixture(scope="module")
def fetched(tmp_path_factory):
    """Made outside the lab, which has no network."""
    subprocess.run([sys.executable, "-c", FETCH, place := tmp_path_factory.mktemp("p")], check=True)
    return place / "x86_64"


@pytest.mark.parametrize("name", ["plain", pytest.param("grid", marks=pytest.mark.grid)])
def test_nodes_without_qemu_and_etcd_run_vms(request, fetched, name):
    lab = request.getfixturevalue(name)
    place = lab.home / ".local/share/vclust/programs"
    start = "vclust alloc --detach tiny:2"
    for node in lab.nodes:
        lab.as_root(f"for it in {HIDDEN}; do mount --bind /dev/null $it; done", node)
    try:
        assert "vclust doctor --fix" in lab.sh(start, 125).stderr
        lab.sh("mkdir -p .local/share/vclust/programs")
        subprocess.run(["cp", "-a", fetched, place], check=True)
        subprocess.run(["chown", "-hR", str(USERS["alice"]), place], check=True)
        assert "no program is missing" in lab.sh("vclust doctor --fix", None).stdout
        lab.sh(f"{start} && vclust run -w vm0 -- ping -c1 -W20 vm1 && vclust cancel")
    finally:
        for node in lab.nodes:
            lab.as_root(f"umount -l {HIDDEN}", node)
        lab.sh("rm -rf .local/share/vclust/programs")
