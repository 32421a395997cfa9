"""Brings single files of the host's to a VM, which must not see the files beside them.

A small one that the VM only reads is copied in, and again when it changes. Any other gets a hard
link in a directory of its own, which is then shared.

Their paths had no symbolic links at the job's submission, and none is followed here: a guest that
shares a file's directory could put one there.
"""

import asyncio
import os
import shutil
import stat
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from ...jobs.directory import LINKS_PREFIX
from ...model.errors import UsageError, os_errors_as
from ...model.stack.project import MAX_COPIED, Bind
from ...system.debug_log import ignored
from ...system.directories import make_directory

LINK = "file"  # its name in that directory
_LOOK_SECONDS = 1
Stamp = tuple[int, int, int]


def check_directory(bind: Bind) -> None:
    with (
        os_errors_as(UsageError, f"{bind.place}: cannot share {bind.source}"),
        _entered(Path(bind.source)),
    ):
        pass


def link(bind: Bind, place: Path) -> None:
    """Make `place` a directory with the file in it. `JobDirectory` removes it."""
    source = Path(bind.source)
    with (
        os_errors_as(UsageError, f"{bind.place}: cannot share {source}"),
        _entered(source.parent) as parent,
    ):
        make_directory(place)
        with ignored(OSError):
            os.link(source.name, place / LINK, src_dir_fd=parent, follow_symlinks=False)
            return
        beside = source.with_name(LINKS_PREFIX + os.urandom(6).hex())  # on its own file system
        place.rmdir()
        place.symlink_to(beside)
        try:
            beside.mkdir(0o700)
            os.link(source.name, beside / LINK, src_dir_fd=parent, follow_symlinks=False)
        except OSError:
            if not bind.read_only:
                raise
            with ignored(OSError):
                beside.rmdir()
            place.unlink()
            with _opened(source) as file, (make_directory(place) / LINK).open("xb") as copy:
                os.fchmod(copy.fileno(), os.fstat(file.fileno()).st_mode & 0o777)
                shutil.copyfileobj(file, copy)


def read(path: str) -> tuple[bytes, os.stat_result]:
    with os_errors_as(UsageError, f"cannot read {path}"), _opened(Path(path)) as file:
        if len(content := file.read(MAX_COPIED + 1)) > MAX_COPIED:
            raise UsageError(f"{path} has grown past the limit of {MAX_COPIED >> 20} MiB.")
        return content, os.fstat(file.fileno())


def stamps(paths: Mapping[int, str]) -> dict[int, Stamp]:
    found = {}
    for number, path in paths.items():
        with ignored(OSError), _opened(Path(path)) as file:  # an editor may be replacing it
            facts = os.fstat(file.fileno())
            found[number] = facts.st_ino, facts.st_size, facts.st_ctime_ns
    return found


async def keep_current(
    paths: Mapping[int, str],
    sent: dict[int, Stamp],
    send: Callable[[int, bytes], Awaitable[object]],
) -> None:
    """Send each file whose stamp is no longer the one that was `sent`. NFS has no events."""
    while paths:
        await asyncio.sleep(_LOOK_SECONDS)
        for number, stamp in (await asyncio.to_thread(stamps, paths)).items():
            if sent.get(number) != stamp:
                sent[number] = stamp
                with ignored(UsageError):
                    await send(number, (await asyncio.to_thread(read, paths[number]))[0])


@contextmanager
def _entered(directory: Path) -> Iterator[int]:
    with ExitStack() as held:
        fd = None
        for name in directory.parts:
            fd = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            held.callback(os.close, fd)
        assert fd is not None
        yield fd


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)

    with _entered(path.parent) as parent, open(path.name, "rb", opener=opener) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError("it is no longer a plain file")
        yield file
