"""Reads what a guest has written, as text that is safe for a terminal."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..model.console import readable


def log_bytes(paths: Iterable[Path]) -> bytes:
    data = b""
    for path in paths:
        with suppress(FileNotFoundError):
            data += path.read_bytes()
    return data


def console_text(paths: Iterable[Path]) -> str:
    return readable(log_bytes(paths))
