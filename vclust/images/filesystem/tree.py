"""A tree of files in memory. It has all about them but their data, which is on the disk."""

import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

Extent = tuple[int, int, int]  # its first block in the file and on the disk, and their number
_NONE: Mapping[bytes, bytes] = {}


@dataclass(slots=True, eq=False)
class Node:
    """One inode. A file with several hard links is the same node in several directories."""

    mode: int
    uid: int = 0
    gid: int = 0
    mtime: int = 0  # nanoseconds
    attributes: Mapping[bytes, bytes] = field(default_factory=lambda: _NONE)  # the extended ones
    size: int = 0
    extents: Sequence[Extent] = ()
    target: bytes = b""  # of a symbolic link
    device: tuple[int, int] = (0, 0)
    children: "dict[bytes, Node] | None" = None

    def __post_init__(self) -> None:
        if stat.S_ISDIR(self.mode):
            self.children = {}

    @property
    def entries(self) -> "dict[bytes, Node]":
        """The children of a node that is known to be a directory."""
        assert self.children is not None
        return self.children

    def take_metadata(self, other: "Node") -> None:
        """Take the other's mode, owner, time and attributes, and keep its own content."""
        self.mode, self.uid, self.gid = other.mode, other.uid, other.gid
        self.mtime, self.attributes = other.mtime, other.attributes

    def make_directories(self, names: Sequence[bytes]) -> "Node":
        """The directory at that path below this one. What is in its way gets replaced."""
        node = self
        for name in names:
            child = node.entries.get(name)
            if child is None or child.children is None:
                child = node.entries[name] = directory(mtime=node.mtime)
            node = child
        return node

    def directories(self) -> "Iterator[tuple[Node, Node]]":
        """This directory and all below it, each after its parent and with that."""
        waiting = [(self, self)]
        while waiting:
            yield (pair := waiting.pop())
            waiting += ((it, pair[0]) for it in pair[0].entries.values() if it.children is not None)


def directory(mode: int = 0o755, mtime: int = 0) -> Node:
    return Node(stat.S_IFDIR | mode, mtime=mtime)
