"""VMs whose root is this host's own, through 9p and through virtiofs."""

import pytest

from tests.support import current_qemu
from tests.support.guests import offline, templates

MAKEFILE = "check: prog\n\t./prog >result\nprog: prog.c\n\t$(CC) -o $@ $<\n"
PROGRAM = '#include <stdio.h>\n#include <unistd.h>\nint main() { printf("%d", getuid()); }\n'
CONTROL = "Package: mine\nVersion: 1\nArchitecture: all\nMaintainer: a <a@b.c>\nDescription: x\n"


@pytest.fixture(params=[pytest.param("9p", marks=pytest.mark.slow), "virtiofs"])
def owner(request, vms):
    vms.env |= {"VCLUST_VIRTIOFSD": "/none"} if request.param == "9p" else {}
    vms.env |= {} if request.param == "9p" else current_qemu.environment()
    vms.kind = request.param
    return offline(vms)


def test_the_hosts_programs_work_as_root_and_only_the_callers_directory_is_changed(owner):
    owner.write("work/Makefile", MAKEFILE)
    owner.write("work/prog.c", PROGRAM)
    owner.write("elsewhere/file", "1\n")
    owner.write(
        "job",
        """set -e; greet() { echo "function $1"; }; export -f greet; export MINE=kept
        vclust run -- make -s check; cat result; echo
        echo 'greet $MINE; git status -s prog.c' | vclust task submit -W --from - >/dev/null
        vclust task output 1
        TMPDIR=~ vclust run -- sh -ec 'echo x >/usr/bin/thrown; echo x >/tmp/thrown; modprobe sch_netem
            ! touch ~/lost 2>/dev/null; mount -o remount,rw ~; ! touch ~/lost 2>/dev/null
            cat ~/elsewhere/file; findmnt -no FSTYPE .; echo ${TMPDIR:-unset}'
        echo 22 >~/elsewhere/file; cd ~/elsewhere; vclust run -- cat file /usr/bin/thrown
        ! vclust ckpt ~/ck""",
    )
    found = owner.sh("cd work; git init -q; vclust alloc hostfs -- bash ../job", timeout=280)
    assert found.out.splitlines() == [
        *("0", "function kept", "?? prog.c", "1", owner.kind, "unset", "22", "x")
    ]
    assert "runs on its host's own system" in found.err
    owner.sh("! ls -d /usr/bin/thrown && ! ls /tmp/thrown && ! ls lost")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_apt_installs_a_package_which_survives_a_reboot(owner):
    owner.write("package/DEBIAN/control", CONTROL)
    owner.write("package/DEBIAN/postinst", "#!/bin/sh\nuseradd -r mine", 0o755)
    owner.write("package/usr/bin/mine", "#!/bin/sh\nid -un mine", 0o755)
    owner.sh("chmod -R a+rX package; dpkg-deb --root-owner-group -b package mine.deb")
    templates(owner, "big: {inherits: hostfs, memory: 2G}")
    owner.detach("big")
    install = "vclust run -- apt-get -qq install ./mine.deb"
    owner.sh(install, timeout=800)
    owner.sh("vclust run -- sync; vclust reset vm0")
    assert owner.sh("vclust run -- mine && vclust cancel && ! dpkg -s mine").out == "mine\n"
