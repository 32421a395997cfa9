"""A kernel's modules: those that tiny loads as it boots, and the disk with those for `modprobe`."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...system import spawn
from .. import blobs
from ..filesystem.ext4 import Ext4Writer
from ..filesystem.tree import Node, directory
from .bzimage import decompress

_MODULE = r"[\w-]+\.ko(\.(xz|gz|zst))?"
# Most of a distribution's modules drive hardware that no VM has. Each checkpoint would carry them.
_HARDWARE = re.compile(
    r"""kernel/(
        sound/ | net/(wireless|mac80211|mac802154|ieee802154|bluetooth|nfc|atm|ax25|rfkill)/
      | drivers/(?!
            (block|md|nvme|target|vdpa|vfio|vhost|virtio|infiniband/(core|sw|ulp))/
          | (char|net)/[^/]+$ | net/(bonding|ipvlan|netdevsim|ppp|team|vxlan|wireguard)/
          | scsi/(sd_mod|sr_mod|sg|virtio_scsi|scsi_debug|iscsi_tcp)\.
          | gpu/drm/(tiny|bochs)/bochs | input/evdev\.
        )
    )""",
    re.VERBOSE,
)
_LISTS = ("modules.builtin", "modules.builtin.modinfo", "modules.order")


def module_files(place: Path) -> dict[str, Path]:
    """The modules in a directory, by their names. Updates come after the kernel's own."""
    paths = (Path(parent, name) for parent, _, names in sorted(os.walk(place)) for name in names)
    return {
        path.name.partition(".")[0].replace("-", "_"): path
        for path in paths
        if re.fullmatch(_MODULE, path.name) and path.exists()
    }


def with_needs(names: Iterable[str], files: dict[str, Path]) -> Iterator[tuple[str, bytes]]:
    """Those modules' contents, each after what it needs. One that is not there may be built in."""
    available = dict(files)

    def collect(name: str) -> Iterator[tuple[str, bytes]]:
        if path := available.pop(name, None):
            content = decompress(path.read_bytes())
            needs = re.search(rb"depends=(?<![\w-]depends=)([\w,-]*)\0", content)
            for needed in needs[1].decode().split(",") if needs else ():
                yield from collect(needed.replace("-", "_"))
            yield name, content

    for name in names:
        yield from collect(name)


def write_disk(
    place: Path, release: str, scratch: Path, target: Path, depmod: list[str], wants_all: bool
) -> str:
    """Write what a guest has in /lib/modules/RELEASE into `target`, and return the file's name."""
    files, tree = module_files(place), scratch / "lib/modules" / release
    usual = (it for it in files if not _HARDWARE.match(str(files[it].relative_to(place))))
    tree.mkdir(parents=True)
    for name, content in with_needs(files if wants_all else usual, files):
        path = tree / files[name].relative_to(place)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_name(path.name.partition(".")[0] + ".ko").write_bytes(content)
    for name in _LISTS:
        (tree / name).write_bytes((place / name).read_bytes() if (place / name).exists() else b"")
    spawn.run([*depmod, "-b", str(scratch), release], timeout=600)
    paths = [path for path in tree.rglob("*") if path.is_file()]
    size = (64 << 20) + 2 * sum(path.stat().st_size + 4096 for path in paths)
    with (target / "modules").open("xb") as file:
        disk, root = Ext4Writer(file, size - size % (1 << 20)), directory()
        for path in paths:
            *parents, name = path.relative_to(tree).parts
            node = Node(stat.S_IFREG | 0o644)
            disk.store(node, len(content := path.read_bytes()), [(0, content)])
            root.make_directories([*map(os.fsencode, parents)]).entries[os.fsencode(name)] = node
        disk.finish(root, has_journal=False)
    return blobs.seal(target / "modules", "qcow2")
