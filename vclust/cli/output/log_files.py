"""Prints what guests and commands have written."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import click

from ...model.text import printable


def print_text(paths: Iterable[Path], label: str = "") -> None:
    """A guest chooses what its console says, so it must not reach a terminal as it is."""
    text = b""
    for path in paths:
        with suppress(FileNotFoundError):
            text += path.read_bytes()
    text = re.sub(rb"\x1b(\[[0-9;?=]*[A-Za-z]|c)", b"", text)  # colours and cursor moves
    for line in text.decode(errors="replace").splitlines():
        click.echo(label + printable(line, keep="\t"))


def print_bytes(path: Path | str, stream: TextIO) -> None:
    """As it is. A file that is missing has nothing to print."""
    import shutil

    with suppress(FileNotFoundError), open(path, "rb") as file:
        stream.flush()
        shutil.copyfileobj(file, stream.buffer)
        stream.flush()
