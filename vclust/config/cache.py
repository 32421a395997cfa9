"""Keeps what is slow to derive, such as a parsed configuration file, while its source lasts."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from .. import __version__
from ..model.errors import VclustError
from ..system.codec import convert
from ..system.debug_log import ignored
from ..system.directories import make_directory
from ..system.records import read_record, write_record
from .files import read_text

T = TypeVar("T")


class _Cached(Struct):
    key: str
    values: object


def cached(cache: Path, key: str, make: Callable[[], T], kind: type[T]) -> T:
    """Return what `make` gives, or what it gave for the same key."""
    with ignored(OSError, ValueError, VclustError):
        if (found := read_record(cache, _Cached)) and found.key == key:
            return convert(found.values, kind)
    values = make()
    with ignored(VclustError):
        make_directory(cache.parent)
        write_record(cache, _Cached(key, values), durable=False)
    return values


def read_cached(
    path: Path, cache: Path, parse: Callable[[Path, bytes], T], kind: type[T], part: str = ""
) -> T | None:
    """Return what `parse` makes of a file, or None if there is no such file.

    Importing the parser and the validator would double the time that `vclust run` takes. The
    key is the text itself, which saves the import of hashlib. If `parse` reads only a part of the
    file, `part` names that.
    """
    if (text := read_text(path)) is None:
        return None
    return cached(cache, f"{__version__} {text.hex()} {part}", lambda: parse(path, text), kind)
