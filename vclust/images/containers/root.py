"""A container's root while it is being built: its tree in memory, and its data on a disk."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping

from ...model.text import quoted
from ..filesystem.attributes import BLOCK, attribute_block, can_keep
from ..filesystem.ext4 import MAX_LINKS, Ext4Writer, Piece
from ..filesystem.tree import Node, directory
from .streams import Budget, Refused

MAX_FILES = 3_000_000
MAX_PATH = 4095
_MAX_NAME = 255
_MAX_FILE_SIZE = 1 << 43
_MAX_FOLLOWED = 255  # links in one path
_X86 = ("x86-64", "i386")
_MACHINES = {62: "x86-64", 3: "i386", 183: "arm64", 40: "arm", 21: "ppc64", 243: "riscv"}


def refusal(path: bytes, cause: object) -> Refused:
    return Refused(f"it has {quoted(os.fsdecode(path))}, and {cause}")


def split(path: bytes) -> list[bytes]:
    """The names in a path of an archive's. Refuse one that leads out of the root."""
    names: list[bytes] = []
    for name in path.split(b"/"):
        if name == b"..":
            if not names:
                raise refusal(path, "that path escapes from the image's root")
            names.pop()
        elif name not in (b"", b"."):
            names.append(name)
    return names


class Root:
    def __init__(self, disk: Ext4Writer, budget: Budget) -> None:
        self.top = directory()
        self.budget = budget
        self._disk = disk
        self._count = 0
        self._links: dict[Node, int] = {}
        self._machines: set[str] = set()  # that its programs are for
        self._has_program = False

    def node(
        self,
        path: bytes,
        mode: int,
        owner: tuple[int, int],
        mtime: int,
        attributes: Mapping[bytes, bytes],
        target: bytes = b"",
        device: tuple[int, int] = (0, 0),
    ) -> Node:
        """A new node. Refuse what Linux could not have in a file system."""
        mode |= 0o777 if stat.S_ISLNK(mode) else 0
        node = Node(mode, *owner, mtime, target=target, device=device)
        if not all(0 <= number < 2**32 - 1 for number in owner):
            raise refusal(path, "its owner is not valid")
        if not (0 <= device[0] < 1 << 12 and 0 <= device[1] < 1 << 20):
            raise refusal(path, "its device number is not valid")
        if stat.S_ISLNK(mode) and (not 0 < len(target) <= MAX_PATH or 0 in target):
            raise refusal(path, "its link's target is not valid")
        if kept := {name: value for name, value in attributes.items() if can_keep(name)}:
            try:
                attribute_block(kept)
            except ValueError as error:
                raise refusal(path, error) from None
            node.attributes = kept
        self._charge(len(target) + sum(map(len, (*kept, *kept.values()))), files=bool(kept))
        return node

    def store(self, path: bytes, node: Node, size: int, pieces: Iterable[Piece]) -> None:
        if not 0 <= size <= _MAX_FILE_SIZE:
            raise refusal(path, "its size is not valid")
        self._has_program |= bool(node.mode & 0o111)
        self._disk.store(node, size, self._watched(node, pieces))

    def add(self, path: bytes, parent: Node, name: bytes, node: Node) -> None:
        """Put a node in a directory. A directory that is there already keeps its files."""
        self._check_name(path, name)
        old = parent.entries.get(name)
        if old and old.children is not None and node.children is not None:
            old.take_metadata(node)
        else:
            parent.entries[name] = node

    def link(self, path: bytes, parent: Node, name: bytes, node: Node) -> None:
        """Add a hard link."""
        self._links[node] = self._links.get(node, 1) + 1
        if node.children is not None or self._links[node] > MAX_LINKS:
            raise refusal(path, "that is a hard link to a directory, or one too many")
        self.add(path, parent, name, node)

    def make_directories(self, path: bytes, names: list[bytes]) -> list[Node]:
        """The directories from the top down to those `names`, made if need be."""
        nodes = [self.top]
        for name in names:
            child = nodes[-1].entries.get(name)
            if child is None or child.children is None:
                self._check_name(path, name)
                child = nodes[-1].make_directories([name])
            nodes.append(child)
        return nodes

    def resolve(self, path: bytes, names: list[bytes]) -> tuple[list[bytes], Node | None]:
        """Follow symbolic links as the guest would. Return where that ends, and what is there."""
        waiting, followed = names[::-1], 0
        self.budget.work(len(names))
        found: list[bytes] = []
        nodes: list[Node | None] = [self.top]
        while waiting:
            name, here = waiting.pop(), nodes[-1]
            node = here.children.get(name) if here and here.children else None
            if name == b"..":
                del found[-1:], nodes[len(found) + 1 :]
            elif node and node.target:
                if (followed := followed + 1) > _MAX_FOLLOWED:
                    raise refusal(path, "its symbolic links form a loop")
                self.budget.work(1 + node.target.count(b"/"))
                waiting += reversed(node.target.split(b"/"))
                if node.target.startswith(b"/"):
                    del found[:], nodes[1:]
            elif name not in (b"", b"."):
                found.append(name)
                nodes.append(node)
        return found, nodes[-1]

    def has(self, path: str) -> bool:
        return bool(self.resolve(path.encode(), split(path.encode()))[1])

    def check_runnable(self) -> None:
        """For a source that does not say what it is: refuse it if nothing in it could run."""
        if not self._has_program:
            raise Refused("it is no root file system, as it has no program at all")
        if self._machines and self._machines.isdisjoint(_X86):
            raise wrong_architecture(", ".join(sorted(self._machines)))

    def _check_name(self, path: bytes, name: bytes) -> None:
        if len(path) > MAX_PATH or len(name) > _MAX_NAME:
            raise refusal(path, "that path is too long")
        if name in (b"", b".", b"..") or b"/" in name or 0 in name:
            raise refusal(path, "that path escapes from its directory")
        self._charge(len(name), files=1)

    def _charge(self, size: int, files: int) -> None:
        """Count what stays in memory, and a block for each file. Long names count as more files."""
        self.budget.spend(BLOCK * files)
        self._count += files + size // 256
        if self._count > MAX_FILES:
            raise Refused(f"it is past the limit of {MAX_FILES:,} files")

    def _watched(self, node: Node, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """Note what machine a program is for. Each piece after a hole counts as a file."""
        charged = 1
        for offset, data in pieces:
            if len(node.extents) > charged:
                self._charge(0, files=1)
                charged += 1
            if not offset and node.mode & 0o111 and data.startswith(b"\x7fELF"):
                machine = int.from_bytes(data[18:20], "little")
                self._machines.add(_MACHINES.get(machine, "another kind of CPU"))
            yield offset, data


def wrong_architecture(found: str) -> Refused:
    return Refused(
        f"its architecture is {found}, and vclust's VMs are linux/amd64",
        "Get or build it for that platform.",
    )
