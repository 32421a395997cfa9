"""Unpacks an archive from a guest. Nothing in it can choose a path outside its target."""

import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Self

from ...model.errors import VclustError
from ...model.text import quoted
from ...system.debug_log import ignored

_MAX_HEADER = 1 << 20  # tarfile reads a long name or a pax header whole
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
_STREAM = os.O_WRONLY | os.O_TRUNC | os.O_NOCTTY
_SYSTEMS_LINKS = ("/dev", "/dev/fd", "/dev/mapper")  # such as /dev/stdout


class _Entry(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        entry = super().frombuf(buf, encoding, errors)
        if entry.size < 0 or entry.issparse() or (not entry.isreg() and entry.size > _MAX_HEADER):
            raise tarfile.ReadError("an entry is malformed")
        return entry


class _Archive(tarfile.TarFile):
    members: list[tarfile.TarInfo]  # every entry so far, unless it is cleared


class Unpacker:
    """Unpacks the trees of an archive in `directory`, each at the steps that `places` has for it.

    The name `.` stands for the whole archive. `on_file` hears of each file before it is written,
    with its steps and its path in the archive, and may refuse it.

    Files that were there are replaced only if the block ends well: a tar that cannot read a file
    sends zeros for it, and says so only with its status.
    """

    def __init__(
        self,
        directory: str,
        places: Mapping[str, Sequence[str]],
        on_file: Callable[[Sequence[str], str], None] = lambda *_: None,
    ) -> None:
        self._directory = directory
        self._places = places
        self._on_file = on_file
        self._waiting: dict[tuple[str, ...], str] = {}  # the present name of each replacement

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            for steps, new in [] if failure else list(self._waiting.items()):
                with _parent(self._directory, list(steps)) as parent:
                    os.replace(new, steps[-1], src_dir_fd=parent, dst_dir_fd=parent)
                del self._waiting[steps]
        finally:
            for steps, new in list(self._waiting.items()):
                with ignored(VclustError), _parent(self._directory, list(steps)) as parent:
                    os.unlink(new, dir_fd=parent)

    def unpack(self, stream: IO[bytes], on_skip: Callable[[str], None]) -> None:
        unfinished: list[tuple[list[str], tarfile.TarInfo]] = []
        with _Archive.open(fileobj=stream, mode="r|", tarinfo=_Entry) as archive:
            while entry := archive.next():
                archive.members.clear()
                steps = self._place(entry.name)
                if not entry.isdir():
                    self._on_file(steps, entry.name)
                _finish(self._directory, unfinished, steps)
                with _parent(self._directory, steps) as parent:
                    present = _kind(steps[-1], parent)
                    if present and entry.isdir() != (present == stat.S_IFDIR):
                        raise OSError(f"it is {'not ' if entry.isdir() else ''}a directory")
                    if entry.isdir():
                        if not present:
                            os.mkdir(steps[-1], 0o700, dir_fd=parent)
                            unfinished.append((steps, entry))
                    elif entry.isreg() and self._is_stream(steps, present):
                        _copy_content(archive, entry, os.open(steps[-1], _STREAM, dir_fd=parent))
                    elif entry.isreg() or entry.issym() or entry.islnk():
                        self._write(archive, entry, parent, steps, bool(present))
                    else:
                        on_skip(f"skipped {quoted(entry.name)}, which is a device or a pipe")
        _finish(self._directory, unfinished, [])

    def _place(self, path: str) -> list[str]:
        steps = [step for step in path.split("/") if step not in ("", ".")]
        name, *inner = [".", *steps] if "." in self._places or not steps else steps
        if ".." in steps or name not in self._places:
            raise VclustError(f"the VM sent {quoted(path)}, which was not asked for.")
        return [*self._places[name], *inner]

    def _is_stream(self, steps: list[str], present: int) -> bool:
        """Whether the target is a device or a pipe. Only the system's links lead to one."""
        if present == stat.S_IFLNK:
            return len(steps) == 1 and os.path.abspath(self._directory) in _SYSTEMS_LINKS
        return present in (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO)

    def _write(
        self,
        archive: tarfile.TarFile,
        entry: tarfile.TarInfo,
        parent: int,
        steps: list[str],
        is_present: bool,
    ) -> None:
        if earlier := self._waiting.get(tuple(steps)):
            os.unlink(earlier, dir_fd=parent)
        new = self._waiting[tuple(steps)] = f".vclust-{os.urandom(6).hex()}"
        if entry.islnk():
            original = self._place(entry.linkname)
            name = self._waiting.get(tuple(original), original[-1])
            with _parent(self._directory, original) as home:
                os.link(name, new, src_dir_fd=home, dst_dir_fd=parent, follow_symlinks=False)
        elif entry.issym():
            os.symlink(entry.linkname, new, dir_fd=parent)
        else:
            fd = os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
            _copy_content(archive, entry, fd, is_new=True)
        if not is_present:
            os.replace(new, steps[-1], src_dir_fd=parent, dst_dir_fd=parent)
            del self._waiting[tuple(steps)]


def _kind(name: str, parent: int) -> int:
    """The type of a file, or 0 if there is none."""
    try:
        return stat.S_IFMT(os.lstat(name, dir_fd=parent).st_mode)
    except FileNotFoundError:
        return 0


def _copy_content(
    archive: tarfile.TarFile, entry: tarfile.TarInfo, fd: int, is_new: bool = False
) -> None:
    with open(fd, "wb") as file:
        if content := archive.extractfile(entry):
            shutil.copyfileobj(content, file, 1 << 20)
        file.flush()
        if is_new:
            _set_mode_and_time(fd, entry)


@contextmanager
def _parent(directory: str, steps: list[str]) -> Iterator[int]:
    """Open the last step's directory. No link is followed, since the archive may have made it."""
    fd = os.open(directory, _DIRECTORY)
    try:
        for step in steps[:-1]:
            outer, fd = fd, os.open(step, _DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            os.close(outer)
        yield fd
    except (OSError, OverflowError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise VclustError(f"cannot write {os.path.join(directory, *steps)}: {cause}.") from None
    finally:
        os.close(fd)


def _finish(
    directory: str, unfinished: list[tuple[list[str], tarfile.TarInfo]], going_on: list[str]
) -> None:
    """Give new directories their modes and times, once the archive has left them."""
    while unfinished and going_on[: len(unfinished[-1][0])] != unfinished[-1][0]:
        steps, entry = unfinished.pop()
        with _parent(directory, [*steps, "."]) as fd:
            _set_mode_and_time(fd, entry)


def _set_mode_and_time(fd: int, entry: tarfile.TarInfo) -> None:
    os.fchmod(fd, entry.mode & 0o777)
    os.utime(fd, (entry.mtime, entry.mtime))
