"""Batch scripts, as people really save them."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...checkpoints.work import Script
from ...config.encoding import decode, encode, read_file
from ...model.errors import UsageError

MAX_SCRIPT_SIZE = 4 << 20


class Batch(NamedTuple):
    """What a batch job runs, and the files that take its output."""

    command: Sequence[str] = ()
    host_script: str | None = None
    guest_script: str | None = None
    output: str | None = None
    error: str | None = None


def header_of(script: Script) -> bytes:
    """The comments and blank lines before its first command."""
    first_command = re.search(rb"^[ \t]*[^#\s]", script.text, re.MULTILINE)
    return script.text[: first_command.start()] if first_command else script.text


def read_script(path: str) -> Script:
    try:
        return parse_script(read_file(path, f"the script {path}", MAX_SCRIPT_SIZE))
    except ValueError as error:
        raise UsageError(f"the script {path} {error}.") from None


def parse_script(data: bytes) -> Script:
    """Undo what an editor added. A Unix script keeps its odd CR, and any binary payload."""
    text = encode(decode(data))
    if not text.strip():
        raise ValueError("is empty")
    first = text.lstrip().partition(b"\n")[0]
    if b"\0" in first:
        raise ValueError("is not text. To run a program, give it after --")
    if not first.startswith(b"#!"):
        return Script(["/bin/sh"], text)
    # As the kernel does: an interpreter, and all the rest as one argument.
    interpreter = [os.fsdecode(word) for word in first[2:].strip().split(None, 1)]
    return Script(interpreter or ["/bin/sh"], text.lstrip())
