"""The kernel, initramfs and modules in a checkpoint, which a host packs or unpacks only once."""

import asyncio
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from ....checkpoints import packing
from ....config.settings import Settings
from ....images.blobs import Held, Progress
from ....system.debug_log import ignored
from ....system.files import fingerprint
from ....system.loop import uninterrupted
from ....vm import scratch
from ....vm.spec import Boot


class BootFiles:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._turn = asyncio.Lock()
        self._names: dict[tuple[int, ...], str] = {}  # of packed files, by their originals
        self._unpacked: dict[str, IO[bytes]] = {}  # they last as long as the node agent

    async def keep(
        self, held: Held, directory: Path, progress: Progress, near: Sequence[Path]
    ) -> str:
        """Put a file in a checkpoint, unless it or one of those `near` has it. Return its name."""

        def work() -> str:
            name = self._names.get(key := (*fingerprint(held.alias),), "")
            for place in near if name else ():
                with ignored(OSError):
                    os.link(place / name, directory / name)
            if not name or not (directory / name).exists():
                name = self._names[key] = packing.pack_file(held.alias, directory, progress)
            return name

        async with self._turn:
            return await uninterrupted(asyncio.to_thread(work))

    async def unpacked(self, boot: Boot) -> Boot:
        """The boot method with paths that QEMU can read."""
        async with self._turn:
            new = [it for it in boot.files if packing.is_packed(it) and it not in self._unpacked]
            await asyncio.gather(*(asyncio.to_thread(self._unpack, path) for path in new))
        own = f"/proc/{os.readlink('/proc/self')}/fd"
        paths = {path: f"{own}/{file.fileno()}" for path, file in self._unpacked.items()}
        return boot.with_files(lambda path: paths.get(path, path))

    def _unpack(self, path: str) -> None:
        file = tempfile.TemporaryFile(dir=scratch.directory(self._settings))  # noqa: SIM115
        packing.unpack(path, file)
        file.flush()
        self._unpacked[path] = file
