"""Stored records: a typed value as a JSON object, with the number of its format."""

import errno
import json
import os
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from ..model.errors import VclustError
from . import codec
from .debug_log import debug, ignored
from .files import refresh, write_atomically

T = TypeVar("T")

FORMAT = 1
_BLOCK = 4096


def write_record(path: Path, record: object, durable: bool = True) -> None:
    write_atomically(path, _encode(record), durable)


def update_record(path: Path, record: object) -> None:
    """Replace a record. On a full disk, it goes into the old one's blocks."""
    try:
        write_record(path, record)
    except VclustError:
        if not _overwrite(path, _encode(record)):
            raise


def read_record(path: Path, kind: type[T]) -> T | None:
    """Read a record, or None if it is missing or damaged. Refuse one of a later release."""
    try:
        return codec.convert(read_fields(path)[1], kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        debug("%s is damaged: %s", path, error)
        return None


def read_fields(path: Path, latest: int = FORMAT) -> tuple[int, dict[str, Any]]:
    """A record's format, and its other fields. Raise ValueError if it is damaged."""
    fields = codec.decode(_read(path), dict)
    return check_format(path, fields.pop("format", None), latest), fields


def check_format(path: Path | str, value: object, latest: int = FORMAT) -> int:
    if (number := codec.convert(value, int)) > latest:
        raise VclustError(f"{path} was written by a later vclust.", "Upgrade to read it.")
    return number


class Stored(Generic[T]):
    """A record that has one field, of that name and type."""

    def __init__(self, path: Path, name: str, kind: type[T]) -> None:
        self.path = path
        self._field = name, kind

    def read(self) -> T | None:
        record = read_record(self.path, msgspec.defstruct("Record", [self._field]))
        return msgspec.structs.astuple(record)[0] if record else None

    def write(self, value: T, durable: bool = True) -> None:
        write_record(self.path, {self._field[0]: value}, durable)


def _read(path: Path, tries: int = 20) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        if error.errno != errno.ESTALE or not tries:  # on NFS: another host has just replaced it
            raise
    refresh(path.parent)
    return _read(path, tries - 1)


def _encode(record: object) -> bytes:
    return json.dumps({"format": FORMAT, **msgspec.to_builtins(record)}).encode()


def _overwrite(path: Path, data: bytes) -> bool:
    """Write in place within one block, so that neither a crash nor the full disk can tear it."""
    with ignored(OSError), path.open("r+b", buffering=0) as file:
        data = data.ljust(os.fstat(file.fileno()).st_size)
        if len(data) <= _BLOCK:
            file.write(data)
            os.fsync(file.fileno())
            return True
    return False
