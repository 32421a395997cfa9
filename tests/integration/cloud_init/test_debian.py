"""A full guest, in a lab that has no way out. A boot takes minutes, so each test checks much."""

import shutil

import pytest

from tests.support import debian_image
from tests.support.lab.fixtures import checked, started

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]
NODE = "a"
TEMPLATES = """
debian:
  inherits: debian
  warm: true
  memory: 512M
  user-data:
    bootcmd: [[touch, /booted]]
    write_files:
      - {path: /greeting, content: "h\\u00e9llo"}
      - {path: /etc/ssh/sshd_config.d/00-locked.conf, content: "DenyUsers *"}
cold:
  image: mine
  firmware: uefi
  user-data: data.sh
  persistent-drives: ['%{homedir}/disk-%{vm_rank}']
  mount-points: {data: {path: ~/ro, guest-path: /ro, readonly: yes}}
"""
UNLOCK = "vclust run -- rm /etc/ssh/sshd_config.d/00-locked.conf"
_SERVER = "/opt/vclust/bin/python -um http.server --bind {} 8000 & read -r; kill $!"
_FETCH = """
import socket, urllib.request
for address in ("10.77.0.1", "10.0.2.2"):
    try:
        print(urllib.request.urlopen(f"http://{address}:8000", timeout=5).status)
    except OSError:
        print("closed")
asker = socket.socket(type=socket.SOCK_DGRAM)
asker.settimeout(5)
asker.sendto(b"resolver", ("10.0.2.3", 53))
try:
    print(asker.recv(99).decode())
except OSError:
    print("closed")
"""
_RESOLVER = """/opt/vclust/bin/python -uc '
import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
print()
while True:
    server.sendto(*server.recvfrom(999))' & read -r; kill $!"""


@pytest.fixture(scope="module")
def imported():
    with started([NODE], plugin=False) as lab:
        shutil.copy(debian_image.obtain(), lab.home / "cloud.qcow2")
        lab.sh("vclust image import cloud.qcow2 debian; rm cloud.qcow2")
        lab.write(".config/vclust/templates.yaml", TEMPLATES)
        lab.as_root("ip route add default via 10.77.0.1", NODE)
        lab.as_root("rm -f /etc/resolv.conf; echo nameserver 127.0.0.1 >/etc/resolv.conf")
        yield lab


@pytest.fixture
def lab(imported):
    with checked(imported):
        yield imported


def boot(lab, arguments, status=0, **where):
    process = lab.start(f"vclust alloc --boot-timeout 1000 {arguments}", **where)
    process.wait(1100)
    return lab.finish(process, status)


def test_clones_have_their_own_keys_and_are_reached_from_the_login_node_in_every_way(lab):
    job = boot(lab, "-d debian:2").stdout.strip()
    assert "Permission denied" in lab.sh("vclust ssh vm0 true", 255).stderr
    lab.sh(f"{UNLOCK} && vclust run -- systemctl restart ssh")
    facts = "hostname; id -un; sudo id -un; cat /greeting /booted"
    assert lab.out(f"vclust ssh vm1 '{facts}'").split() == ["vm1", "alice", "root", "héllo"]
    assert lab.out("vclust ssh vm0 ssh vm1 hostname") == "vm1"
    lab.sh("vclust ssh -l root vm1 exit 22", 22)
    own = lab.out("vclust run -- sh -c 'cat /etc/ssh/ssh_host_*.pub /etc/machine-id' | cut -c6-")
    assert len(set(own.splitlines())) == len(own.splitlines()) == 4
    lab.sh("mkdir tree; echo data >tree/file; vclust scp -r tree vm0:")
    lab.sh('rsync -a -e "ssh -F $(vclust ssh --config)" vm0:tree/ back')
    lab.sh("vclust cp back vm1:/srv && vclust cp vm1:/srv/back/file copy && cmp copy tree/file")
    lab.sh("mkdir -p over/lib/new; vclust cp over/. vm1:/ && vclust run -w vm1 -- ls /usr/lib/new")
    seeded = "grep -qaF $(cat /var/lib/cloud/data/instance-id) /dev/disk/by-label/cidata"
    lab.sh(f"vclust run -- sh -c '{seeded}'")  # or a reboot would run the user's data again
    weight = "cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/cpu.weight; cat /proc/self/cgroup"
    lab.sh(f"vclust task submit -W --user alice -- sh -c '{weight}'")
    assert lab.out("vclust task output").startswith("100\n0::/vclust/vclust-")
    assert "no VM 'login'" in lab.sh("vclust ssh login true", 255).stderr
    forge = "cd /etc/ssh; rm ssh_host_*; ssh-keygen -qt ed25519 -N '' -f ssh_host_ed25519_key"
    lab.sh(f'vclust run -w vm1 -- sh -c "{forge}; systemctl restart ssh"')
    assert "Host key verification failed" in lab.sh("vclust ssh vm1 true", 255).stderr
    lab.sh("vclust run -w vm0 -- systemctl kill --kill-who=main vclust-agent", None)
    lab.sh("vclust run -w vm0 -- true")
    lab.sh("vclust run -- systemctl --force poweroff", None)
    assert lab.json(f"vclust wait --json {job}")["reason"] == "its last VM powered off"
    assert not list(lab.home.glob(".local/state/vclust/**/ssh"))


def test_nat_leads_out_through_passt_and_never_to_the_hosts_loopback(lab):
    servers = [lab.start(_SERVER.format("10.77.0.1")), lab.start(_RESOLVER, "root", NODE)]
    servers += [lab.start(_SERVER.format("127.0.0.1"), host=NODE)]
    for server in servers:
        server.stdout.readline()
    boot(lab, "-d debian")
    fetch = "vclust run -- python3 -"
    assert lab.out(fetch, feed=_FETCH).split() == ["200", "closed", "resolver"]
    lab.sh("vclust ckpt nat; mkdir -p off/vclust; echo 'nat: false' >off/vclust/config.yaml")
    restore = f"vclust alloc -r nat -- {fetch}"
    assert lab.out(f"XDG_CONFIG_HOME=~/off {restore}", feed=_FETCH).split() == ["closed"] * 3
    lab.as_root("mount --bind /dev/null /usr/bin/passt", NODE)
    try:
        assert lab.out(restore, feed=_FETCH).split() == ["closed"] * 3
    finally:
        lab.as_root("umount /usr/bin/passt; rm -r /home/alice/nat", NODE)
    for server in servers:
        lab.finish(server)


def test_a_disk_outlives_its_image_in_a_checkpoint_which_moves_between_backends(lab):
    boot(lab, "-d --backend local debian", host=NODE)
    write = "vclust run -- sh -c 'echo one >/file; echo memory >/run/file'"
    lab.sh(f"{UNLOCK} && {write} && vclust ckpt ck", host=NODE)
    lab.sh("mv .local/share/vclust/images aside && vclust alloc -d -r ck")
    lab.sh("vclust run -- sh -c 'echo two >>/file' && vclust save -d other && vclust ckpt ck")
    read = "vclust ssh vm0 'sudo sysctl -q vm.drop_caches=3; cat /file /run/file'"
    found = lab.out(f"vclust alloc --backend local -r ck -- {read}", host=NODE)
    assert found.split() == ["one", "two", "memory"]
    lab.sh("rm -rf ck .local/share/vclust/images; mv aside .local/share/vclust/images")


def test_a_mount_that_neither_9p_nor_virtiofs_can_serve_names_the_fix(lab):
    error = lab.sh("VCLUST_VIRTIOFSD=/none vclust alloc --mount .:/x debian -- true", 125).stderr
    assert "has no 9p" in error
    assert "generic kernel" in error


def test_a_saved_image_boots_by_uefi_with_a_drive_and_mounts_and_a_failure_is_reported(lab):
    boot(lab, "-d debian")
    assert lab.out("vclust run -- sh -c 'echo kept >/kept' && vclust save -d mine") == "mine@1"
    lab.sh("vclust run -- touch /later && vclust cancel && vclust image resize mine +1G")
    lab.sh("mkdir rw ro; echo shared >ro/file; truncate -s 1M disk-0")
    script = [
        "\ufeff#!/bin/sh",
        "printf x >/dev/vdb; mount -o remount,rw /ro; touch /ro/new",
        "(hostname; cat /kept /ro/file; ls -d /later /sys/firmware/efi",
        "df -BG --output=fstype,size / | tail -1; findmnt -no fstype /rw) >/rw/facts",
        "echo no luck; exit 3",
    ]
    lab.write(".config/vclust/data.sh", "\r\n".join(script))
    error = boot(lab, "--backend local --mount rw:/rw cold -- true", 125, host=NODE).stderr
    assert "vm0 failed to start: cloud-init failed" in error
    assert "no luck" in error
    assert lab.out("cat rw/facts; ls ro; head -c1 disk-0").split() == [
        *("vm0", "kept", "shared", "/sys/firmware/efi", "ext4", "3G", "virtiofs", "file", "x"),
    ]
