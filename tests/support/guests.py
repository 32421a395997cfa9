import os

import pytest

# It writes "up" to the serial port, and then each key that the BIOS reads there.
_BOOT_SECTOR = bytes.fromhex("baf803 b075ee b070ee b400 cd16 ee ebf9")
# For `wrap_qemu`: a QEMU that is built without its user network.
NO_SLIRP = """
case $* in
'-netdev help') $qemu "$@" | grep -vx user; exit;;
*'-netdev user'*) echo "network backend 'user' is not compiled into this binary" >&2; exit 1
esac
"""
# A QEMU whose CPUs can be pinned one by one, as under KVM, however old it is. It is safe only for a
# guest that does not rewrite its own code.
THREAD_FOR_EACH_CPU = '#!/bin/bash\nexec qemu-system-x86_64 "${@/,thread=single/}"\n'
# The start of a command on a host that denies them. The limit is that of its own namespace.
# Where /proc/sys is read-only, as in `bootstrap debian13`, that namespace mounts a /proc for it.
_OWN_PROC = "unshare -pf --mount-proc" if os.statvfs("/proc/sys").f_flag & os.ST_RDONLY else ""
NO_USER_NAMESPACES = (
    "unshare --map-current-user --keep-caps sh -c '"
    f"echo 0 | {_OWN_PROC} tee /proc/sys/user/max_user_namespaces >/dev/null"
    """ && exec setpriv --inh-caps=-all --ambient-caps=-all "$@"' sh"""
)


def boot_sector_disk(rest=b""):
    return (_BOOT_SECTOR.ljust(510, b"\0") + b"\x55\xaa" + rest).ljust(1 << 20, b"\0")


def offline(user, more=""):
    """No guest of these tests has a way out."""
    user.configure(f"nat: false\ngrace-period: 1\nsite-images: {user.home}/site\n{more}")
    return user


def with_9p(user):
    """Mounts go through 9p, whatever this machine's QEMU and virtiofsd."""
    user.env["VCLUST_VIRTIOFSD"] = "/none"
    return offline(user)


def templates(user, text):
    return user.write(".config/vclust/templates.yaml", text)


@pytest.fixture
def bare(user):
    """With the image `bare`, which is only a boot sector, and the template `quick` for it."""
    user.write("bare.raw", boot_sector_disk(b"payload"))
    offline(user).sh("vclust image import bare.raw bare")
    user.write(
        ".config/vclust/templates.d/quick.yaml", "quick: {image: bare, cloud-init: no, memory: 128}"
    )
    return user
