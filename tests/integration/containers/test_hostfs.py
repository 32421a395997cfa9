"""VMs whose root is this host's own, through 9p and through virtiofs."""

import pytest

from tests.support import apptainer, current_qemu
from tests.support.containers import small_system, write_image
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
        TMPDIR=~ vclust run -- sh -ec 'echo x >/usr/bin/thrown; echo x >/tmp/thrown
            modprobe sch_netem
            ! touch ~/lost 2>/dev/null; mount -o remount,rw ~; ! touch ~/lost 2>/dev/null
            cat ~/elsewhere/file; findmnt -no FSTYPE .; echo ${TMPDIR:-unset}'
        echo 22 >~/elsewhere/file; cd ~/elsewhere; vclust run -- cat file /usr/bin/thrown
        ! vclust save -d mine""",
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


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_modules_conda_netfilter_netem_fuse_and_a_container_engine_work(owner):
    write_image(owner.home / "app", small_system())
    apptainer.obtain()  # a conda environment
    tools = apptainer.STORE / "bin"
    owner.write("modulefiles/tools", f"#%Module\nprepend-path PATH {tools}\n")
    owner.write(
        "inside",
        """set -e
        module use modulefiles; module load tools; command -v apptainer
        apptainer --version | cut -c-9
        tc qdisc add dev eth0 root netem delay 1ms; tc qdisc show dev eth0 | grep -o netem
        nft add table ip t; nft add chain ip t c '{ type filter hook output priority 0; }'
        nft add rule ip t c ip daddr 127.0.0.9 drop; ! busybox ping -c1 -W1 127.0.0.9 &>/dev/null
        sudo -u daemon true; su -s /bin/true daemon
        mkdir /fuse; bindfs /etc /fuse; findmnt -no FSTYPE /fuse
        engine="buildah --root /engine/root --runroot /engine/run"
        $engine run --network none $($engine from -q oci:app) echo contained""",
    )
    run = "vclust run --new hostfs --disk 1G:/engine -- bash inside"
    found = owner.sh(f". /usr/share/modules/init/bash; {run}", timeout=800).out
    assert found.split() == [f"{tools}/apptainer", "apptainer", "netem", "fuse", "contained"]
