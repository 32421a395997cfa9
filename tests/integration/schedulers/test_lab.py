"""`./bootstrap lab` itself."""

import subprocess
from pathlib import Path

import pytest

from tests.support.lab.software import CHECKOUT
from vclust.system.machine.topology import cgroup_of


def test_the_lab_passes_on_streams_and_status_and_removes_everything():
    def cgroups():
        return set(Path(*cgroup_of("self", "freezer")).glob("vclust-lab-*/only"))

    script = (
        "id -un; cat; touch /tmp/mark; srun -w only sh -c 'hostname; ls /tmp /etc/vclust'; exit 3"
    )
    argv = [
        CHECKOUT / "bootstrap",
        "lab",
        "--nodes",
        "only",
        "--no-plugin",
        "--",
        "sh",
        "-c",
        script,
    ]
    done = subprocess.run(argv, input="fed\n", capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.split()) == (3, ["alice", "fed", "host-only", "/tmp:"])
    assert not cgroups()
    assert not Path("/opt/lab").exists()


@pytest.mark.slow
def test_the_labs_root_has_the_copied_files_reaches_the_nodes_and_spares_the_machine(tmp_path):
    (tmp_path / "notes").write_text("copied\n")
    options = ["--nodes", "only", "--no-plugin", "--root", "--copy", tmp_path]
    script = f"id -un; cat {tmp_path.name}/notes; on only hostname; su - alice -c 'id -un'"
    script += "; pytest --help | grep -q vclust-backend"
    script += "; test ! -w /usr/lib; on only test ! -w /var/lib; touch /etc/mine /var/tmp/mine"
    argv = [CHECKOUT / "bootstrap", "lab", *options, "--", "sh", "-ec", script]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=600, check=True)
    assert done.stdout.split() == ["root", "copied", "host-only", "alice"]
