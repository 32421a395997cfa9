"""The kernel, initramfs and modules in a checkpoint, which a host packs or unpacks only once."""

import asyncio
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

from ....checkpoints import packing, store
from ....config.settings import Settings
from ....images.blobs import Held, Progress, seal
from ....system.debug_log import ignored
from ....system.files import path_for_children
from ....system.loop import in_thread
from ....vm.spec import Boot
from ....vm.storage import scratch


class BootFiles:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._turn = asyncio.Lock()
        self._names: dict[str, str] = {}  # of packed files, by their originals
        self._unpacked: dict[str, IO[bytes]] = {}  # they last as long as the node agent

    async def keep(
        self, path: str, held: Held, is_cached: bool, directory: Path, progress: Progress
    ) -> str:
        """Put a file in a checkpoint, unless that or an earlier one has it. Return its name."""

        def work() -> str:
            name = Path(path).name if packing.is_packed(path) else self._names.get(path, "")
            for place in store.others(directory) if name else ():
                with ignored(OSError):
                    os.link(place / name, directory / name)
            if name and (directory / name).exists():
                return name
            if packing.is_packed(path):
                if not _copy(held.alias, directory / name):
                    raise OSError(f"{path} is damaged")
                return name
            is_there = is_cached and os.path.exists(path) and os.path.samefile(path, held.alias)
            self._names[path] = _pack(Path(path) if is_there else None, held, directory, progress)
            return self._names[path]

        async with self._turn:
            return await in_thread(work)

    async def unpacked(self, boot: Boot) -> Boot:
        """The boot method with paths that QEMU can read."""
        async with self._turn:
            new = [it for it in boot.files if packing.is_packed(it) and it not in self._unpacked]
            await asyncio.gather(*(asyncio.to_thread(self._unpack, path) for path in new))
        paths = {
            path: str(path_for_children(file.fileno())) for path, file in self._unpacked.items()
        }
        return boot.with_files(lambda path: paths.get(path, path))

    def _unpack(self, path: str) -> None:
        name = Path(path).name
        for known in self._settings.cache_dir.glob(f"*/*/*.{name}"):  # `_pack` has left it there
            with ignored(OSError):
                self._unpacked[path] = Path(str(known).removesuffix(f".{name}")).open("rb")  # noqa: SIM115
                return
        file = tempfile.TemporaryFile(dir=scratch.directory(self._settings))  # noqa: SIM115
        packing.unpack(path, file)
        file.flush()
        self._unpacked[path] = file


def _pack(cached: Path | None, held: Held, directory: Path, progress: Progress) -> str:
    """A file of vclust's cache is kept there packed as well, for later jobs."""
    for known in cached.parent.glob(f"{cached.name}.*.{packing.SUFFIX}") if cached else ():
        with ignored(FileNotFoundError):
            if _copy(str(known), directory / (name := ".".join(known.name.split(".")[-2:]))):
                return name
    name = packing.pack_file(held.alias, directory, progress)
    if cached:
        with ignored(OSError):
            shutil.copyfile(directory / name, f"{cached}.{name}")
    return name


def _copy(source: str, target: Path) -> bool:
    """Copy a packed file, and say whether it is whole."""
    temporary = target.with_name(f".{os.urandom(6).hex()}.{packing.SUFFIX}")
    try:
        shutil.copyfile(source, temporary)
        if is_whole := (found := packing.checksum(temporary)) == target.stem:
            seal(temporary, packing.SUFFIX, found)
        return is_whole
    finally:
        temporary.unlink(missing_ok=True)
