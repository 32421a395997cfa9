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


def print_bytes(path: Path | str, stream: TextIO) -> None:
    """Print a file byte for byte. A file that is missing has nothing to print."""
    import shutil

    with suppress(FileNotFoundError), open(path, "rb") as file:
        stream.flush()
        shutil.copyfileobj(file, stream.buffer)
        stream.flush()
