"""Brings single files of the host's to a VM, which must not see the files beside them.

A small one that the VM only reads is copied in, and again when it changes. Any other gets a hard
link in a directory of its own, which is then shared.
"""

import asyncio
import os
import shutil
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from ...jobs.directory import LINKS_PREFIX
from ...model.errors import UsageError, os_errors_as
from ...model.stack.project import MAX_COPIED, Bind
from ...system.debug_log import ignored
from ...system.directories import make_directory
from ...system.files import fingerprint

LINK = "file"  # its name in that directory
_LOOK_SECONDS = 1


def link(bind: Bind, place: Path) -> None:
    """Make `place` a directory with the file in it. `JobDirectory` removes it."""
    source = Path(bind.source)
    with os_errors_as(UsageError, f"{bind.place}: cannot share {source}"):
        make_directory(place)
        with ignored(OSError):
            os.link(source, place / LINK)
            return
        beside = source.with_name(LINKS_PREFIX + os.urandom(6).hex())  # on its own file system
        place.rmdir()
        place.symlink_to(beside)
        try:
            beside.mkdir(0o700)
            os.link(source, beside / LINK)
        except OSError:
            if not bind.read_only:
                raise
            with ignored(OSError):
                beside.rmdir()
            place.unlink()
            shutil.copy2(source, make_directory(place) / LINK)


def content_of(path: str) -> bytes:
    with os_errors_as(UsageError, f"cannot read {path}"), open(path, "rb") as file:
        if len(content := file.read(MAX_COPIED + 1)) > MAX_COPIED:
            raise UsageError(f"{path} has grown past the limit of {MAX_COPIED >> 20} MiB.")
    return content


def stamps(paths: Mapping[int, str]) -> dict[int, list[int]]:
    found = {}
    for number, path in paths.items():
        with ignored(OSError):  # an editor may be replacing it
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))  # NFS then looks again
            found[number] = fingerprint(path)
    return found


async def keep_current(
    paths: Mapping[int, str],
    sent: dict[int, list[int]],
    send: Callable[[int, bytes], Awaitable[object]],
) -> None:
    """Send each file whose stamp is no longer the one that was `sent`. NFS has no events."""
    while paths:
        await asyncio.sleep(_LOOK_SECONDS)
        for number, stamp in (await asyncio.to_thread(stamps, paths)).items():
            if sent.get(number) != stamp:
                sent[number] = stamp
                with ignored(UsageError):
                    await send(number, await asyncio.to_thread(content_of, paths[number]))
