"""Batch scripts, as people really save them."""

import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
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


@contextmanager
def command_for(text: str) -> Iterator[list[str]]:
    """The command that runs a script where it is. As in pcocc, `text` may be a command line."""
    path, arguments = text, list[str]()
    if not os.path.exists(text):
        with suppress(ValueError):
            path, *arguments = shlex.split(text)
    is_here = os.path.isfile(path)
    program = shutil.which(os.path.abspath(path) if is_here else path)
    if program and (not is_here or _is_binary(program)):
        yield [program, *arguments]
        return
    script, path = read_script(path), os.path.abspath(path)
    if is_here and Path(path).read_bytes() == script.text:
        yield [*script.interpreter, path, *arguments]
        return
    with tempfile.NamedTemporaryFile(prefix="vclust-script-") as copy:  # as from Windows, or a pipe
        copy.write(script.text)
        copy.flush()
        yield [*script.interpreter, copy.name, *arguments]


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"\x7fELF"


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
