"""Finds the processes that use files of the host's."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ..files import read
from ..kernel import pids


class Use(NamedTuple):
    pid: int
    path: str  # with the kernel's " (deleted)", if it has no name any more
    is_program: bool  # the process runs code from it


def uses(places: list[str]) -> Iterator[Use]:
    """The directories, open files and mapped files at or below those places."""
    prefixes = tuple(place.rstrip("/") + "/" for place in places)
    for pid in pids():
        with suppress(OSError):  # it has ended, or is a thread of the kernel's
            for path, is_program in _files(pid) if pid != os.getpid() else ():
                if f"{path}/".startswith(prefixes):
                    yield Use(pid, path, is_program)


def name_holder(place: str) -> str:
    """A process that keeps a mount busy, or nothing."""
    for use in uses([place]):
        return f"process {use.pid} ({read(f'/proc/{use.pid}/comm').strip()}) uses {use.path}"
    return ""


def _files(pid: int) -> Iterator[tuple[str, bool]]:
    yield os.readlink(f"/proc/{pid}/exe"), True
    for link in ("cwd", *(f"fd/{number}" for number in os.listdir(f"/proc/{pid}/fd"))):
        with suppress(FileNotFoundError):
            yield os.readlink(f"/proc/{pid}/{link}"), False
    for row in read(f"/proc/{pid}/maps").split("\n"):
        if len(fields := row.split(None, 5)) == 6:
            yield fields[5], "x" in fields[1]
