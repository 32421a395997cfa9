"""Kernels for tiny, each fetched or built once and kept in the environment."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from vclust.images.tiny import packages
from vclust.model.report import Reporter
from vclust.system.files import digest

# Debian 12's own is 6.1. In Debian 13 the second name is the first's.
_NEWER = ("linux-image-6.12-amd64", "linux-image-amd64")
# Added to tinyconfig. Without PVH it boots as a bzImage, and so with KASLR.
_BUILT_IN = """
    64BIT SMP ACPI PCI PCI_MSI PRINTK BUG KALLSYMS TTY SERIAL_8250 SERIAL_8250_CONSOLE
    BLK_DEV_INITRD BINFMT_ELF BINFMT_SCRIPT MULTIUSER FUTEX POSIX_TIMERS PROC_FS PROC_SYSCTL SYSFS
    DEVTMPFS NET INET NETDEVICES NET_CORE BLOCK BLK_DEV EXT4_FS VIRTIO_MENU VIRTIO_PCI
    VIRTIO_CONSOLE VIRTIO_BLK MODULES MAGIC_SYSRQ DEBUG_KERNEL DEBUG_INFO_DWARF4 KEXEC
    RELOCATABLE RANDOMIZE_BASE KERNEL_GZIP SLUB
"""
_CONFIG = {
    **dict.fromkeys(_BUILT_IN.split(), "enable"),
    **dict.fromkeys(("VIRTIO_NET", "DUMMY"), "module"),
    **dict.fromkeys(("KERNEL_XZ", "SLOB", "DEBUG_INFO_NONE", "VT", "IPV6", "WLAN"), "disable"),
    **dict.fromkeys(("WIRELESS", "ETHERNET", "ETHTOOL_NETLINK", "INET_DIAG"), "disable"),
}


def newer():
    """Linux 6.12, whose 9p caches otherwise than 6.1's does."""
    place = Path(sys.prefix, "kernels", "6.12-whole")
    if not place.exists():
        place.parent.mkdir(exist_ok=True)
        work = Path(tempfile.mkdtemp(dir=place.parent))
        with patch.object(packages, "_META_PACKAGES", _NEWER):
            kernel = packages.fetch_kernel(work, Reporter())
        release = kernel.name.removeprefix("vmlinuz-")
        assert release.startswith("6.12."), release
        (work / "kept/lib").mkdir(parents=True)
        next(work.glob("**/lib/modules")).rename(work / "kept/lib/modules")
        kernel.rename(work / "kept/vmlinuz")
        (work / "kept").rename(place)
        shutil.rmtree(work)
    return place / "vmlinuz"


def built():
    """What `make O=` leaves of a small kernel with debug information. It takes minutes."""
    place = Path(sys.prefix, "kernels", f"built-{digest(_CONFIG)}")
    if not place.exists():
        place.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=place.parent) as work:
            _build(Path(work)).rename(place)
    return place


def _build(work):
    def run(*argv):
        return subprocess.check_output(argv, cwd=work, stdin=subprocess.DEVNULL, text=True)

    package = run("apt-cache", "depends", "linux-source").split("Depends:")[1].split()[0]
    run("apt-get", "-qq", "download", package)
    run("dpkg-deb", "--extract", next(work.glob("*.deb")), ".")
    run("tar", "-xf", f"usr/src/{package}.tar.xz")
    make = ("nice", "make", "-s", "-C", package, f"O={work}/out")
    run(*make, "tinyconfig")
    changes = (word for name, verb in _CONFIG.items() for word in (f"--{verb}", name))
    run(f"{package}/scripts/config", "--file", "out/.config", *changes)
    run(*make, "olddefconfig")
    run(*make, f"-j{os.cpu_count()}")
    return work / "out"


def lay_out_tree(user, first_use, name):
    """Give the user a build tree that is made of the packaged kernel's files."""
    records = Path(first_use.env["XDG_CACHE_HOME"]).glob("vclust/kernels/*/entry.json")
    record = min(records, key=lambda path: path.stat().st_mtime)  # that of the first use
    modules = [record.parent / it for it in json.loads(record.read_text())["modules"]]
    user.write(f"{name}/vmlinux", (record.parent / "kernel").read_bytes())
    for module in modules:
        user.write(f"{name}/drivers/{module.name}", module.read_bytes())
    user.write(f"{name}/modules.order", "".join(f"drivers/{it.stem}.o\n" for it in modules))
    options = dict.fromkeys((*_BUILT_IN.split(), "X86_64", "PVH", "VIRTIO_NET"), "y")
    options |= {it.stem.upper(): "m" for it in modules}
    user.write(f"{name}/.config", "".join(f"CONFIG_{k}={v}\n" for k, v in options.items()))
    return user.home / name
