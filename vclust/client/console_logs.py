"""Reads what a guest has written, as text that is safe for a terminal."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..model.text import printable


def log_bytes(paths: Iterable[Path]) -> bytes:
    data = b""
    for path in paths:
        with suppress(FileNotFoundError):
            data += path.read_bytes()
    return data


def console_text(paths: Iterable[Path]) -> str:
    data = re.sub(rb"\x1b(\[[0-9;?=]*[A-Za-z]|c)", b"", log_bytes(paths))  # colours, cursor moves
    lines = data.decode(errors="replace").splitlines()
    return "".join(printable(line, keep="\t") + "\n" for line in lines)
