"""`vm display`, with a viewer that runs as the job's owner."""

import json
import signal
from pathlib import Path

import pytest

from tests.support import current_qemu, guests, vnc
from tests.support.guests import offline, templates
from tests.support.user import wrap_qemu

bare = guests.bare
VIEWER = Path(vnc.__file__).read_text()
PRELUDE = f"""{VIEWER}
import logging, sys, time, vclust
logging.getLogger("vclust").addHandler(logging.StreamHandler(sys.stdout))
cluster = vclust.connect()

def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
"""
GREY, RED = 0xA8A8A8, 0xAA0000  # of the BIOS's text, and of Linux's console


def test_a_vm_with_a_disk_and_no_agent_shows_its_screen_and_takes_keys(bare):
    bare.detach("quick:2,host")
    process = bare.start("exec vclust vm display vm1 --port 0 --json")
    port = json.loads("".join(it.decode() for it in iter(process.stdout.readline, b"}\n")) + "}")
    assert (port["address"], port["vm"]) == ("localhost", "vm1")
    said = bare.python(f"""{PRELUDE}
first, second = Viewer({port["port"]}), Viewer({port["port"]})
print(first.name.rpartition("-")[2])
until(lambda: "up" in cluster.console_log(1))
until(lambda: first.colours() == {{0, {GREY}}})
first.type("xy")
until(lambda: "xy" in cluster.console_log(1))
first.socket.close()
second.type("z")
until(lambda: "xyz" in cluster.console_log(1))
cluster[1].kill()
second.await_end()
try:
    Viewer({port["port"]})
except EOFError:
    cluster[1].start()
until(lambda: {GREY} in Viewer({port["port"]}).colours())
""")
    assert said == "vm1)\n"
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=30)[1].decode().count("cannot show vm1: the VM is off") == 1
    assert "vm2 is a host rank" in bare.sh("vclust vm display vm2", 2).err
    asking = "COMP_WORDS='vclust vm display v' COMP_CWORD=3 _VCLUST_COMPLETE=bash_complete vclust"
    assert bare.lines(asking) == ["plain,vm0", "plain,vm1", "plain,vm2"]
    process = bare.start("exec vclust vm display")
    assert process.stdout.readline().startswith(b"vnc://localhost:")
    bare.sh("vclust cancel")
    assert b"has ended" in process.communicate(timeout=30)[1] and process.returncode == 0


def test_a_vm_without_a_screen_says_why(bare):
    templates(
        bare,
        """
        blind: {inherits: quick, custom-args: [-vga, none]}
        closed: {inherits: quick, remote-display: none}
        shown: {inherits: quick, remote-display: spice}
        """,
    )
    bare.detach("blind,closed,shown")
    assert "`remote-display: vnc`" in bare.sh("vclust vm display vm0", 2).err
    assert "`remote-display: none`" in bare.sh("vclust vm display vm1", 2).err
    assert "virtio-tablet-pci" in bare.sh("vclust vm monitor vm2 info qtree; vclust cancel").out
    wrap_qemu(
        bare, before='case " $* " in *" -vnc "*) echo "-vnc: invalid option" >&2; exit 1; esac'
    )
    assert "lacks VNC" in bare.sh("vclust alloc quick -- vclust vm display", 2).err
    assert "lacks VNC" in bare.sh("vclust alloc shown -- true", 125).err


@pytest.mark.slow
@pytest.mark.parametrize("is_current", [False, True])
def test_a_clone_of_tiny_has_a_screen_if_its_template_asks_also_after_a_restore(vms, is_current):
    vms.env |= current_qemu.environment() if is_current else {}
    templates(offline(vms), "shown: {inherits: tiny, remote-display: vnc}")
    vms.detach("shown,tiny")
    assert "tiny has no video card" in vms.sh("vclust vm display vm1", 2).err
    vms.python(rf"""{PRELUDE}
with cluster.display("vm0", port=0) as screen:
    viewer = Viewer(screen.port)
    until(viewer.colours)
    assert {RED} not in viewer.colours()
    cluster[0].succeed(r"printf '\033[41m\033[2J' >/dev/tty1")
    until(lambda: {RED} in viewer.colours())
    cluster.start_service("shell", "exec sh <>/dev/tty1 >&0 2>&0", "vm0")
    cluster[0].wait_until_succeeds("ls -l /proc/*/fd/2 | grep tty1")
    viewer.type("touch /typed\n")
    cluster[0].wait_until_succeeds("test -e /typed")
    cluster.checkpoint("saved")
    viewer.await_end()
with vclust.restore("saved") as cluster, cluster.display(port=0) as screen:
    viewer = Viewer(screen.port)
    until(lambda: {RED} in viewer.colours())
""")
