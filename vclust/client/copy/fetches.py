"""Plans a copy from VMs: which archives to ask for, and where on this host their trees go."""

import os
import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from ...model.definition import vm_name
from ...model.errors import UsageError, VclustError
from ...model.text import quoted

_MOST_NAMES = 200  # in one command


class Source(NamedTuple):
    rank: int
    path: str
    is_apart: bool = False  # it goes into a directory that is named after its VM


class Fetch(NamedTuple):
    """One archive, of names in one directory of a VM."""

    rank: int
    parent: str
    places: dict[str, tuple[str, ...]]  # for each name, its steps from the host's directory
    is_apart: bool


def plan(sources: Sequence[Source], target: str) -> tuple[str, list[Fetch]]:
    """The host's directory, and the fetches into it. No source is a pattern any more."""
    directory, new_name = target, None
    if not os.path.isdir(target):
        if len(sources) > 1:
            raise UsageError(f"{target} is not a directory.")
        directory, new_name = os.path.split(target.rstrip("/"))
        if not os.path.isdir(directory := directory or "."):
            raise UsageError(f"there is no directory {directory}.")
        if target.endswith("/"):
            raise UsageError(f"there is no directory {target}.")
    return directory, _fetches(sources, new_name)


def _fetches(sources: Sequence[Source], new_name: str | None) -> list[Fetch]:
    fetches: list[Fetch] = []
    for rank, path, is_apart in sources:
        parent, name = posixpath.split(path.rstrip("/"))
        if name in ("", ".", ".."):
            parent, name = path, "."
        fetch = Fetch(rank, parent or "/", {}, is_apart)
        if not fetches or fetches[-1]._replace(places={}) != fetch or _is_full(fetches[-1], name):
            fetches.append(fetch)
        own = (vm_name(rank),) if is_apart else ()
        fetches[-1].places[name] = (*own, name if new_name is None else new_name)
    return fetches


def _is_full(fetch: Fetch, name: str) -> bool:
    """A whole directory, which has the name `.`, takes an archive of its own."""
    return len(fetch.places) >= _MOST_NAMES or name == "." or "." in fetch.places


class Origins:
    """Where each file of one copy came from, so that none takes the place of another."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._origins: dict[str, str] = {}

    def claim(self, fetch: Fetch, steps: Sequence[str], name: str) -> None:
        path = os.path.normpath(os.path.join(self._directory, *steps))
        inside = posixpath.normpath(posixpath.join(fetch.parent, name.lstrip("/")))
        origin = f"{vm_name(fetch.rank)}:{inside}"
        if (first := self._origins.setdefault(path, origin)) != origin:
            raise VclustError(
                f"will not overwrite {quoted(path)}, just copied from {quoted(first)}, with "
                f"{quoted(origin)}.",
                "Copy them to different places. A set of VMs, as in 'vm[0-1]:PATH', gives each "
                "VM a directory.",
            )
