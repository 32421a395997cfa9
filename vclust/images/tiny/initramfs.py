"""Packs busybox, this Python and the guest agent into tiny, or into other guests' runtime."""

import importlib.util
import json
import marshal
import re
import stat
import sys
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from ...model.errors import UsageError, VclustError
from ...system import spawn
from ...system.package import PACKAGE
from ..iso import Iso

_LIST_MODULES = """
import sys
sys.path.append(sys.argv[1])
import vclust.guest.libc, vclust.guest.saving.free_memory, vclust.guest.saving.holders, mmap
import vclust.guest.building.steps, vclust.guest.stack.furnishing
import encodings.ascii, encodings.latin_1, encodings.utf_8, warnings, vclust.guest.agent, json
files = {name: getattr(m, "__file__", None) for name, m in sys.modules.items()}
print(json.dumps({name: file for name, file in files.items() if file}))
"""
_TEXT_FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "etc/os-release": 'ID=vclust-tiny\nNAME="vclust tiny"\n',
}


class Archive:
    """Writes cpio's `newc` format, which is what the kernel unpacks."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._names = {"."}

    def add(self, name: str, mode: int, content: bytes = b"", device: int = 0) -> None:
        if name in self._names:
            return
        self.add(str(PurePosixPath(name).parent), stat.S_IFDIR | 0o755)
        self._names.add(name)
        encoded = name.encode() + b"\0"
        fields = (len(self._names), mode, 0, 0, 1, 0, len(content), 0, 0, *divmod(device, 256))
        header = b"070701" + b"".join(b"%08X" % field for field in (*fields, len(encoded), 0))
        for part in (header + encoded, content):
            self._file.write(part + bytes(-len(part) % 4))

    def add_file(self, name: str, content: bytes, mode: int = 0o755) -> None:
        self.add(name, stat.S_IFREG | mode, content)

    def add_link(self, name: str, target: str) -> None:
        self.add(name, stat.S_IFLNK | 0o777, target.encode())

    def finish(self) -> None:
        self.add("TRAILER!!!", 0)


def write_initramfs(path: Path, busybox: str, modules: Sequence[Path]) -> None:
    with path.open("wb") as file:
        archive = Archive(file)
        for name in ("proc", "sys", "home", "mnt", "run", "var/log", ".vclust/modules"):
            archive.add(name, stat.S_IFDIR | 0o755)
        archive.add("root", stat.S_IFDIR | 0o700)
        for name in ("tmp", "var/tmp"):
            archive.add(name, stat.S_IFDIR | 0o1777)
        archive.add("dev/console", stat.S_IFCHR | 0o600, device=5 * 256 + 1)
        archive.add_link("etc/mtab", "/proc/mounts")
        for name, text in _TEXT_FILES.items():
            archive.add_file(name, text.encode(), 0o644)
        archive.add_file("init", Path(__file__).with_name("init.sh").read_bytes())
        for index, module in enumerate(modules):
            archive.add_file(f".vclust/modules/{index:02}-{module.name}", module.read_bytes())
        _add_busybox(archive, busybox)
        _add_python(archive)
        archive.finish()


def write_runtime(path: Path, busybox: str | None) -> None:
    iso = Iso("vclust")
    iso.add_file("start", Path(__file__).with_name("init-service.sh").read_bytes())
    if busybox and not _libraries(busybox):  # for a guest that has no tar
        iso.add_file("bin/tar", Path(busybox).read_bytes())
    _add_python(iso)
    iso.write(path)


def _libraries(program: str) -> dict[str, str]:
    """A program's shared libraries, by the names it asks for. The loader's name is its path."""
    try:
        listing = spawn.run(["ldd", program]).decode()
    except VclustError as error:
        if "not a dynamic executable" in str(error):
            return {}
        raise
    found = re.findall(r"^\s*(?:(\S+) => )?(/.*) \(0x", listing, re.MULTILINE)
    return {name or path: path for name, path in found}


def _add_busybox(archive: Archive, busybox: str) -> None:
    applets = spawn.run([busybox, "--list"]).decode().split()
    needed = {"sh", "mount", "insmod", "ip", "grep", "poweroff", "reboot"}
    if missing := needed - set(applets):
        raise UsageError(f"{busybox} lacks {', '.join(sorted(missing))}.", "Set VCLUST_BUSYBOX.")
    archive.add_file(".vclust/bin/busybox", Path(busybox).read_bytes())
    for applet in {*applets, "busybox"}:
        archive.add_link(f"bin/{applet}", "/.vclust/bin/busybox")
        archive.add_link(f".vclust/bin/{applet}", "busybox")  # these stay when the root changes
    archive.add_link("usr/bin/env", "/.vclust/bin/busybox")
    for name, path in _libraries(busybox).items():
        for place in {name, path} if name.startswith("/") else {path}:
            archive.add_file(place.lstrip("/"), Path(path).read_bytes())


def _add_python(archive: Archive | Iso) -> None:
    """Add this Python and the agent under /.vclust, with the loader and all libraries."""
    ask = [sys.executable, "-I", "-S", "-c", _LIST_MODULES, str(PACKAGE.parent)]
    listing = spawn.run(ask)
    binaries = {".vclust/bin/python": sys.executable}
    for name, file in json.loads(listing).items():
        source, target = Path(file), ".vclust/python/" + name.replace(".", "/")
        if source.suffix == ".so":
            binaries[f"{target}.so"] = file
        elif name != "os.path":
            code = compile(source.read_bytes(), name, "exec", dont_inherit=True, optimize=2)
            target += "/__init__.pyc" if source.stem == "__init__" else ".pyc"
            archive.add_file(target, importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(code))
    for target, binary in binaries.items():
        archive.add_file(target, Path(binary).read_bytes())
        for name, path in _libraries(binary).items():
            is_loader = Path(path).name.startswith("ld-")
            place = "loader" if is_loader else Path(name).name
            archive.add_file(f".vclust/lib/{place}", Path(path).read_bytes())
            users = Path(path).with_name("libnss_files.so.2")  # part of libc since 2.34
            if users.exists():
                archive.add_file(f".vclust/lib/{users.name}", users.read_bytes())
