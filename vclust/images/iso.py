"""Writes ISO 9660 file systems, which every guest that has cloud-init can mount."""

import io
import stat
from pathlib import Path, PurePosixPath


class Iso:
    def __init__(self, label: str) -> None:
        from pycdlib.pycdlib import PyCdlib

        self._iso = PyCdlib()
        self._iso.new(vol_ident=label, rock_ridge="1.09")
        self._names = {PurePosixPath("."): ""}  # guests see only the Rock Ridge ones

    def add_file(self, name: str, content: bytes, mode: int = 0o755) -> None:
        if (path := PurePosixPath(name)) not in self._names:
            place = self._name(path) + ".;1"
            self._iso.add_fp(
                io.BytesIO(content), len(content), place, path.name, file_mode=stat.S_IFREG | mode
            )

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            self._iso.write_fp(file)
        self._iso.close()

    def _name(self, path: PurePosixPath) -> str:
        if path.parent not in self._names:
            self._iso.add_directory(self._name(path.parent), path.parent.name)
        self._names[path] = f"{self._names[path.parent]}/N{len(self._names)}"
        return self._names[path]
