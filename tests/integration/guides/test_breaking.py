"""The guides to checkpoints, faults, tests and kernels."""

import re
import shutil

import pytest

from tests.integration.kernels.debuggers import gdb_lines
from tests.support import kernels
from tests.support.accounts import CHECKOUT
from tests.support.reader import CTRL_C, reading


@pytest.mark.guide("checkpoints")
def test_checkpoints(owner, request):
    with reading(owner, request) as reader:
        reader.follow()
    assert reader.lines("cat note") == ["kept"]
    assert [job["state"] for job in owner.json("vclust ps --ended --json")] == ["completed"] * 2


@pytest.mark.guide("faults")
def test_faults(owner, request):
    with reading(owner, request) as reader:
        reader.follow(1)
        reader.type(["vclust run -w vm0 -- sh -c 'ping -c1 vm1 && ping -c1 vm2'"])
        reader.follow(dialogues={"net capture": [("Ctrl-C", CTRL_C)]})
    assert "0 packets received" in reader.text("-W1 vm1")
    for fault in ("partition", "delay", "loss", "rate"):
        assert fault in reader.text("net show")
    assert (owner.home / "traffic.pcap").stat().st_size >= 24


@pytest.mark.guide("testing", "Faults")
def test_faults_from_python(owner, request):
    """The example's `fail` and `wait_until_succeeds` are its assertions."""
    with reading(owner, request) as reader:
        reader.follow()
    events = owner.sh(f"vclust logs {owner.json('vclust ps --ended --json')[0]['id']}").out
    assert "loss" in events and "paused" in events


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.guide("testing", "")
def test_the_example_breaks_a_real_etcd(owner, request):
    example = shutil.copytree(CHECKOUT / "examples/etcd", owner.home / "examples/etcd")
    owner.env["PYTEST_ADDOPTS"] = "-p no:cacheprovider"
    with reading(owner, request, seconds=580) as reader:
        reader.follow(1)
        for name in ("compose.yaml", "test_etcd.py"):
            assert reader.take() == (example / name).read_text()
    assert "4 passed" in reader.text("pytest")


@pytest.mark.guide("kernels")
def test_kernels(first_use, owner, request):
    """The packaged kernel has no symbols. test_built_kernel.py has gdb name the frames."""
    kernels.lay_out_tree(owner, first_use, "linux")
    with reading(owner, request) as reader:
        reader.follow()
    line = gdb_lines(reader.text("--gdb"))["vm0"]
    assert re.match(r"gdb \S+/vmlinux -ex 'target remote ", line)
    assert "RIP=" in reader.text("info registers")
    assert "its kernel panicked" in reader.text("sysrq-trigger")
    assert re.search(r"#0 +0xffffffff", reader.text("gdb -batch"))
