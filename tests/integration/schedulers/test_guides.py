"""The guides that need a scheduler, or ports that nothing else on the machine can have."""

import pytest
from ClusterShell.NodeSet import NodeSet

from tests.support.containers import busybox_system, write_image
from tests.support.lab.fixtures import CONFIGURATION
from tests.support.reader import CTRL_C, LabUser, reading
from tests.support.user import eventually

# The names that the guide gives to a site's own.
ADD_NAMES = """
qconf -sp spread | sed 's/^pe_name.*/pe_name mpi/' >/tmp/object && qconf -Ap /tmp/object
qconf -sq main | sed 's/^qname.*/qname all.q/; s/^pe_list.*/pe_list mpi/' >/tmp/object
qconf -Aq /tmp/object
"""


@pytest.fixture
def alice(plain, request):
    plain.write(".config/vclust/config.yaml", f"{CONFIGURATION}nat: false\n")
    yield LabUser(plain, request.node.name)
    plain.write(".config/vclust/config.yaml", CONFIGURATION)
    plain.sh("rm -rf .config/vclust/templates.d/desk.yaml")


def import_busybox(alice, name):
    write_image(alice.home / "layout", busybox_system(), Env=["PATH=/bin"])
    alice.lab.sh(f"vclust image import {alice.directory}/layout {name}")


@pytest.mark.guide("slurm")
def test_slurm(alice, request):
    with reading(alice, request) as reader:
        reader.follow()
    assert "1 packets received" in reader.text("ping")
    (output,) = alice.home.glob("vclust-*.out")
    assert "Linux vm0" in output.read_text()
    assert {"vm0: vm0", "vm1: vm1"} <= set(reader.lines("cat sweep.out"))


@pytest.mark.guide("troubleshooting", "Checking a host")
def test_checking_nodes(alice, request):
    with reading(alice, request) as reader:
        reader.follow()
    (nodes,) = (it.split()[2] for it in reader.lines("doctor") if it.split()[:2] == ["ok", "etcd"])
    assert set(NodeSet(nodes)) == set(alice.lab.nodes)


@pytest.mark.guide("long-jobs")
def test_long_jobs(alice, plain, request):
    import_busybox(alice, "app")
    alice.write("solve.sh", "echo begun; until [ -e /go ]; do sleep 1; done; echo solved\n")
    with reading(alice, request) as reader:
        reader.follow(1)
        first = reader.lines("--ckpt")[-1]
        output = alice.home / f"vclust-{first}.out"
        eventually(lambda: output.exists() and "begun" in output.read_text(), 120)
        reader.type(["vclust ckpt ./ck"])
        plain.sh(f"vclust wait {first}", 75)
        reader.follow()
    second = reader.lines("-r ./ck")[-1]
    plain.sh(f"vclust run -j {second} -w vm0 -- touch /go; vclust wait {second}")
    plain.sh("vclust image delete app")
    lines = output.read_text().splitlines()
    assert [line for line in lines if not line.startswith("vclust:")] == ["begun", "solved"]


@pytest.mark.guide("compose")
def test_compose(alice, request):
    import_busybox(alice, "busybox")
    with reading(alice, request) as reader:
        reader.follow()
    alice.lab.sh("vclust image delete busybox")
    assert ["tests", "|", "hello"] in map(str.split, reader.lines("cat tests.out"))
    assert reader.lines("curl").count("hello") == 2  # the volume has the first job's line too
    assert "running (healthy)" in reader.text("service list")
    assert "response:200" in reader.text("vclust logs")
    assert "index.html" in reader.text("ls /srv")
    assert "shop_data" in reader.text("volume list")


@pytest.mark.guide("ports")
def test_ports(alice, request):
    with reading(alice, request) as reader:
        reader.follow(dialogues={"vm display": [("vnc://localhost:5900\r", CTRL_C)]})
    assert "hello" in reader.lines("curl")
    assert reader.lines("example.py")[-1] == r"b'hello\n'"


@pytest.mark.grid
@pytest.mark.guide("schedulers")
def test_grid_engine(grid, request):
    alice = LabUser(grid, request.node.name)
    grid.sh("rm .config/vclust/batch.yaml")
    grid.as_root(ADD_NAMES)
    eventually(lambda: not grid.as_root("qstat -f -qs u"), 60)
    with reading(alice, request) as reader:
        reader.follow()
    eventually(lambda: not grid.as_root(grid.LIST_BUSY))
    grid.as_root("qconf -dq all.q; qconf -dp mpi")
    assert {"vm0: vm0", "vm1: vm1"} <= set(reader.lines("qrsh -now"))
    (output,) = alice.home.glob("vclust-*.out")
    assert "Linux vm0" in output.read_text()
    job = grid.job(reader.lines("--detach")[-1])
    assert (job["backend"], job["state"]) == ("drmaa", "cancelled")
