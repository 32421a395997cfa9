"""What a hostfs guest sees of this host, and the disk that takes its writes to system directories.

The disk has the upper layers of two overlays: one on the host's root, and one on /tmp.
"""

import glob
import os
import re
import stat
from pathlib import Path

from ...guest.programs import BUSYBOX
from ...images.filesystem.ext4 import Ext4Writer
from ...images.filesystem.tree import Node, directory
from ...model.container import ROOT_SIZE
from ...system.debug_log import ignored

_GUESTS_OWN = r"/(proc|sys|dev|run|\.vclust)(/.*)?"
# These may be file systems of their own, and still hold no user's data.
_SYSTEM = (
    r"/(bin|boot(/efi)?|etc|lib\w*|opt|root|sbin|tmp|usr(/local)?"
    r"|var(/(cache|lib|log(/audit)?|spool|tmp))?)"
)
# Where package managers and their scripts write, and only root may read.
_MAY_BE_CLOSED = (
    *(
        "/root",
        "/etc/*",
        "/etc/.pwd.lock",
        "/etc/ssl/*",
        "/var/cache/*",
        "/var/lib/*",
        "/var/log/*",
    ),
    *("/var/cache/apt/archives/*", "/var/cache/debconf/*", "/var/lib/apt/lists/*"),
    *("/var/lib/dpkg/*", "/var/lib/dpkg/triggers/*", "/var/log/apt/*"),
)
_ROOM = 64 << 30  # a larger file system takes longer to mount
_OPAQUE = {b"trusted.overlay.opaque": b"y"}
# The agent writes these as it starts, which is quicker if they are there, and are no links.
_GUESTS_FILES = ("/etc/hostname", "/etc/machine-id", "/etc/resolv.conf")


def data_directories(home: str) -> list[str]:
    """The host's directories in which a write would be a result. None lies within another."""
    import psutil

    found = {entry.path for entry in os.scandir("/") if entry.is_dir(follow_symlinks=False)}
    found |= {mount.mountpoint for mount in psutil.disk_partitions(all=True)}
    found = {it for it in found if not re.fullmatch(f"/|{_GUESTS_OWN}|{_SYSTEM}", it)}
    if not re.fullmatch(f"/|{_GUESTS_OWN}|/tmp", home):
        found.add(home)
    outermost = (it for it in found if found.isdisjoint(map(str, Path(it).parents)))
    # Only one below a system directory is looked at, since a file server may hang.
    return sorted(it for it in outermost if it.count("/") == 1 or os.path.isdir(it))


def write_disk(path: Path, data: list[str]) -> None:
    with path.open("wb") as file:
        disk, top = Ext4Writer(file, _ROOM, disk_size=ROOT_SIZE), directory()
        for name in b"system data root system-upper system-work tmp-upper tmp-work".split():
            top.entries[name] = directory(0o1777 if name == b"tmp-upper" else 0o755)
        for place in data:
            _cover(top, place, directory())
        for place in (it for pattern in _MAY_BE_CLOSED for it in glob.glob(pattern)):
            is_data = any(f"{place}/".startswith(f"{it}/") for it in data)
            if not is_data and not os.access(place, os.R_OK) and (node := _like(place)):
                _cover(top, place, node)
                content = os.fsencode(_stand_in(place))
                disk.store(node, len(content), [(0, content)])
        for place in _GUESTS_FILES:
            _cover(top, place, Node(stat.S_IFREG | 0o644))
        if not os.path.lexists("/sbin/modprobe"):
            link = Node(stat.S_IFLNK | 0o777, target=BUSYBOX.encode())
            _cover(top, os.path.realpath("/sbin/modprobe"), link)
        with ignored(FileNotFoundError):
            names = Path("/etc/hosts").read_bytes()
            _cover(top, "/etc/hosts", hosts := Node(stat.S_IFREG | 0o644))
            disk.store(hosts, len(names), [(0, names)])
        disk.finish(top)


def _stand_in(place: str) -> str:
    """The content for a closed file. Without these two, `su` and `sudo` would refuse root."""
    if place == "/etc/sudoers":
        return f"root, #{os.getuid()} ALL=(ALL:ALL) NOPASSWD: ALL\n"
    if place == "/etc/shadow":
        rows = os.fsdecode(Path("/etc/passwd").read_bytes()).splitlines()
        return "".join(f"{row.partition(':')[0]}:*:::::::\n" for row in rows)
    return ""


def _cover(top: Node, place: str, node: Node) -> None:
    """Put a file or an empty directory over the host's."""
    names, here, parent = [*Path(place).parts[1:]], "", top.entries[b"system-upper"]
    if names[0] == "tmp":
        here, parent = "/" + names.pop(0), top.entries[b"tmp-upper"]
    for name in names[:-1]:
        like = _like(here := f"{here}/{name}")
        if not like or like.children is None:  # a symbolic link leads there
            return
        parent = parent.entries.setdefault(os.fsencode(name), like)
    if node.children is not None:
        node.attributes = _OPAQUE
    parent.entries[os.fsencode(names[-1])] = node


def _like(place: str) -> Node | None:
    """An empty node like the host's file or directory."""
    with ignored(OSError):
        found = os.lstat(place)
        if stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode):
            return Node(found.st_mode, found.st_uid, found.st_gid, found.st_mtime_ns)
    return None
