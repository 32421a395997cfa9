"""Prints what guests and commands have written."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import click

from ...client.console_logs import console_text


def print_text(paths: Iterable[Path], label: str = "") -> None:
    for line in console_text(paths).splitlines():
        click.echo(label + line)


def print_bytes(path: Path | str, stream: TextIO, start: int = 0) -> int:
    """Print a file byte for byte, and return where it ends. A missing one has nothing to print."""
    import shutil

    with suppress(FileNotFoundError), open(path, "rb") as file:
        stream.flush()
        if start:
            file.seek(start)
        shutil.copyfileobj(file, stream.buffer)
        stream.flush()
        return file.tell() if file.seekable() else 0
    return start
