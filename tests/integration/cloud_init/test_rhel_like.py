"""A guest with what Rocky's and Ubuntu's images have. One boot serves all checks."""

import pytest

from tests.support import debian_image, rhel_qemu
from tests.support.guests import offline, templates
from tests.support.user import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3000)]
UNCONFINED = "unconfined_u:unconfined_r:unconfined_t:s0-s0:c0.c1023"
# A command that is running as its library is replaced, which is what an upgrade does.
UPGRADE = """
    cp /lib/x86_64-linux-gnu/libm.so.6 /usr/lib/libold.so
    LD_PRELOAD=/usr/lib/libold.so sleep 1000 >/dev/null 2>&1 &
    until grep -q libold /proc/$!/maps; do sleep 0.1; done
    rm /usr/lib/libold.so; echo; wait
"""
# NetworkManager gives up on DHCP after 45 s.
ADDRESS_STAYS = "sleep 60; ip -br -4 address show eth0; nmcli -g GENERAL.STATE device show eth0"


def run(user, script, options=""):
    return user.sh(f"vclust run -w vm0 {options} -- sh -e", feed=script.encode(), timeout=600).out


def check_selinux(user):
    assert run(user, "getenforce; id -Z").split() == ["Enforcing", UNCONFINED]
    assert user.sh("vclust ssh vm0 id -Z", timeout=600).out.split() == [UNCONFINED]
    run(user, "rsync /etc/hostname /root/copy")  # a service's child would enter rsync_t, and fail
    eventually(lambda: "marker" in run(user, "logger marker; journalctl -b"), 120)
    assert "systemd-journal" not in run(user, "journalctl -b | grep 'avc: *denied' || true")
    assert run(user, "id -Z", f"--user {user.account.name}").split() == [UNCONFINED]
    assert user.sh("vclust ssh vm0 ssh vm1 hostname", timeout=600).out == "vm1\n"


def check_name_services(user):
    assert run(user, "id -u", "--user nobody") == "65534\n"
    assert "there is no user" in user.sh("vclust run -w vm0 --user x -- true", 126).err
    loaded = run(user, "cat /proc/$PPID/maps")  # the agent's, which has looked accounts up
    assert ("/.vclust/lib/libc" in loaded, "libnss_s" in loaded) == (True, False)


def check_needrestart(user):
    command = user.start(f"exec vclust run -w vm0 -- sh -ec '{UPGRADE}'")
    assert command.stdout.readline()
    assert "vclust-agent.service" in run(user, "needrestart -l -b")
    run(user, "needrestart -l -r a; sleep 5; grep -qs libold /proc/[0-9]*/maps")
    assert command.poll() is None
    command.terminate()
    command.communicate(timeout=60)


def check_address_stays(user):
    found = run(user, ADDRESS_STAYS)
    assert ("10.200.0.1/16" in found, "unmanaged" in found) == (True, True), found
    run(user, "ping -c1 -W30 vm1")


def test_clones_work_with_selinux_sssd_needrestart_network_manager_and_gfxterm(user):
    offline(user).sh(f"vclust image import {debian_image.obtain('rhel-like')} rhel", timeout=600)
    rhel_qemu.install(user)
    templates(user, "t: {image: rhel, memory: 768M, warm: true}")
    started = user.sh("vclust alloc -d --boot-timeout 1500 t:2", timeout=1600)
    assert "cold" not in started.err
    assert "0x030000" in run(user, "cat /sys/bus/pci/devices/*/class")
    check_selinux(user)
    check_name_services(user)
    check_needrestart(user)
    check_address_stays(user)
    user.sh("vclust run -w vm0 -- systemctl reboot", None)
    eventually(lambda: user.job("")["vms"][0]["state"] != "running", 300)
    eventually(lambda: user.job("")["vms"][0]["state"] == "running", 900)
    check_address_stays(user)
    user.sh("vclust cancel")
