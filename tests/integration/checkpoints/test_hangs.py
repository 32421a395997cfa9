"""A QEMU that hangs in the middle of a save."""

import re

import pytest

from tests.support.guests import offline
from tests.support.user import eventually, processes

pytestmark = pytest.mark.slow

# Stops vm1's QEMU before or after the command that ~/hang names, and shortens the deadlines.
_HOOK = """
import os, pathlib, signal, sys
if "vclust.node" in sys.orig_argv:
    from vclust.node.vm import power
    from vclust.node.vm.saving import watchdog
    from vclust.vm.qemu.process import QemuProcess

    watchdog._ANSWER_SECONDS = power._ANSWER_SECONDS = 10
    watchdog._LOOK_SECONDS = 0.05

    def hang_at(moment, pid):
        order = pathlib.Path.home() / "hang"
        is_vm1 = order.exists() and b"-vm1" in pathlib.Path(f"/proc/{pid}/cmdline").read_bytes()
        if is_vm1 and order.read_text() == moment:
            order.unlink()
            os.kill(pid, signal.SIGSTOP)

    async def execute(self, command, real=QemuProcess.execute, **arguments):
        hang_at(f"before {command}", self.pid)
        answer = await real(self, command, **arguments)
        hang_at(f"after {command}", self.pid)
        return answer

    QemuProcess.execute = execute
"""


def hang(user, definition, moment, save, before=":"):
    """Return the stopped QEMU, once the save has given up on it and vm0 has gone on."""
    offline(user).write("hook/sitecustomize.py", _HOOK)
    job = user.sh(f"PYTHONPATH=~/hook vclust alloc -d {definition}").out.strip()
    user.sh(before)
    user.write("hang", moment)
    assert re.search(r"vm1: QEMU has not answered for \d+ s", user.sh(f"vclust {save}", 125).err)
    user.sh("vclust run -w vm0 -- true")
    (qemu,) = processes(f"vclust-{job}-vm1")
    return qemu


@pytest.mark.parametrize(
    ("moment", "save"),
    [
        ("before blockdev-snapshot", "ckpt --continue ck"),
        ("after block-commit", "ckpt --continue ck"),
        ("before stop", "snapshot take first"),
    ],
)
def test_a_save_gives_up_and_the_vm_goes_on_whole_when_its_qemu_does(vms, moment, save):
    write = "vclust run -- sh -c 'echo {0} >>/d/file; sync'"
    qemu = hang(vms, "--disk 64M:/d tiny:2", moment, save, write.format("before"))
    qemu.resume()
    eventually(lambda: not vms.sh("vclust vm monitor vm1 'info status'", None).returncode)
    vms.sh(f"{write.format('after')}; vclust ckpt ck")
    read = "vclust run -w vm1 -- sh -c 'echo 3 >/proc/sys/vm/drop_caches; cat /d/file'"
    assert vms.sh(f"vclust alloc -r ck -- {read}").out == "before\nafter\n"


def test_a_paused_vm_that_hangs_can_be_killed_and_started(vms):
    hang(vms, "tiny:2", "before cont", "ckpt ck", "vclust vm pause vm1")
    vms.sh("vclust vm kill vm1 && vclust ckpt --continue ck")
    vms.sh("vclust vm start vm1 && vclust ckpt ck")


def test_saving_a_disk_gives_up_too(bare):
    hang(bare, "tiny,quick", "before blockdev-add", "save vm1 --dest mine").resume()
    eventually(lambda: not bare.sh("vclust save vm1 --dest mine", None).returncode)
    bare.sh("vclust cancel --all")
