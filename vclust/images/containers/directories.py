"""Reads a directory of the host into a root."""

import os
import stat
from collections.abc import Iterator

from ...model.errors import UsageError, os_errors_as
from ...system.debug_log import ignored
from ..filesystem.ext4 import Piece
from ..filesystem.tree import Node
from .root import Root, refusal
from .streams import CHUNK


def walk(top: str) -> Iterator[tuple[bytes, os.stat_result]]:
    """The paths below a directory, each after its parent. Symbolic links are not followed."""
    waiting, prefix = [b""], os.fsencode(top)
    while waiting:
        above = waiting.pop()
        with os_errors_as(UsageError, f"cannot read {os.fsdecode(prefix + above)}"):
            names = sorted(os.listdir(prefix + above))
            found = [(path := above + b"/" + name, os.lstat(prefix + path)) for name in names]
        yield from found
        waiting += (path for path, status in found if stat.S_ISDIR(status.st_mode))


def read_directory(root: Root, top: str) -> None:
    """The files of the user who imports it become root's, as nobody else could unpack a root."""
    # The list is made first, since the disk that is being written may lie within the directory.
    found, prefix = list(walk(top)), os.fsencode(top)
    sizes = {(it.st_dev, it.st_ino): it.st_size for _, it in found if stat.S_ISREG(it.st_mode)}
    root.budget.meter.begin("reading", sum(sizes.values()))
    root.top.take_metadata(_node(root, prefix + b"/.", os.stat(top)))
    root.top.mode |= 0o555  # a temporary directory is closed to all others
    directories, linked = {b"": root.top}, dict[tuple[int, int], Node]()
    for path, status in found:
        (above, _, name), identity = path.rpartition(b"/"), (status.st_dev, status.st_ino)
        if identity in linked:
            root.link(path, directories[above], name, linked[identity])
            continue
        root.add(path, directories[above], name, node := _node(root, prefix + path, status))
        if node.children is not None:
            directories[path] = node
        elif status.st_nlink > 1:
            linked[identity] = node


def _node(root: Root, path: bytes, status: os.stat_result) -> Node:
    mode, attributes = status.st_mode, {}
    with ignored(OSError):  # the file system has none
        for name in os.listxattr(path, follow_symlinks=False):
            attributes[os.fsencode(name)] = os.getxattr(path, name, follow_symlinks=False)
    uid = 0 if status.st_uid == os.getuid() else status.st_uid
    is_own_group = not uid and os.getuid() and status.st_gid in (os.getgid(), *os.getgroups())
    node = root.node(
        path,
        mode,
        (uid, 0 if is_own_group else status.st_gid),
        status.st_mtime_ns,
        attributes,
        os.readlink(path) if stat.S_ISLNK(mode) else b"",
        (os.major(status.st_rdev), os.minor(status.st_rdev)),
    )
    if stat.S_ISREG(mode):
        root.store(path, node, status.st_size, _pieces(root, path, status.st_size))
    return node


def _pieces(root: Root, path: bytes, size: int) -> Iterator[Piece]:
    failure, hint = f"cannot read {os.fsdecode(path)}", "If the tree is yours: chmod -R u+rX TREE"
    with os_errors_as(UsageError, failure, hint), open(path, "rb") as file:
        for offset in range(0, size, CHUNK):
            root.budget.spend(wanted := min(size - offset, CHUNK))
            if len(data := file.read(wanted)) < wanted:
                raise refusal(path, "that has shrunk while it was read")
            root.budget.meter.add(wanted)
            yield offset, data
