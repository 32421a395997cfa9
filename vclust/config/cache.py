"""Reads a configuration file, without parsing it again while it stays the same."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from .. import __version__
from ..model.errors import VclustError
from ..system.codec import convert
from ..system.debug_log import ignored
from ..system.directories import make_directory
from ..system.files import digest
from ..system.records import read_record, write_record
from .files import read_text

T = TypeVar("T")


class _Cached(Struct):
    key: str
    values: object


def read_cached(
    path: Path, cache: Path, parse: Callable[[Path, bytes], T], kind: type[T]
) -> T | None:
    """Return what `parse` makes of a file, or None if there is no such file.

    Importing the parser and the validator would double the time that `vclust run` takes.
    """
    text = read_text(path)
    if text is None:
        return None
    key = digest(__version__, text.hex())
    with ignored(OSError, ValueError, VclustError):
        if (cached := read_record(cache, _Cached)) and cached.key == key:
            return convert(cached.values, kind)
    values = parse(path, text)
    with ignored(VclustError):
        make_directory(cache.parent)
        write_record(cache, _Cached(key, values), durable=False)
    return values
