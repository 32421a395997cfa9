"""`./bootstrap lab` itself."""

import subprocess
from pathlib import Path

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
