"""Reads a configuration file, without parsing it again while it stays the same."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import __version__
from ..model.errors import UsageError, VclustError
from ..system.debug_log import ignored
from ..system.directories import make_directory
from ..system.files import digest
from ..system.records import read_record, write_record

SITE_DIR = Path("/etc/vclust")
MAX_FILE_SIZE = 256 << 10


def absolute_path(value: str) -> str:
    path = os.path.expanduser(value) if "\0" not in value else ""
    if not os.path.isabs(path):
        raise UsageError(f"{value[:80]!r} is not an absolute path.")
    return path


def read_text(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_SIZE + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    if len(text) > MAX_FILE_SIZE:
        raise UsageError(f"{path} is past the limit of {MAX_FILE_SIZE >> 10} KiB.")
    return text


def read_cached(
    path: Path, cache: Path, parse: Callable[[Path, bytes], dict[str, Any]]
) -> dict[str, Any]:
    """Importing the parser and the validator would double the time that `vclust run` takes."""
    text = read_text(path)
    if text is None:
        return {}
    key = digest(__version__, text.hex())
    with ignored(OSError, VclustError):
        if (cached := read_record(cache)) and cached["key"] == key:
            return dict(cached["values"])
    values = parse(path, text)
    with ignored(VclustError):
        make_directory(cache.parent)
        write_record(cache, {"key": key, "values": values}, durable=False)
    return values
