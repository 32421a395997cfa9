"""Files of shell commands, one a line, as people really save them."""

import codecs
import os
import re

from ..model.errors import UsageError
from ..model.task import MAX_TASKS, MAX_WORD
from ..model.text import narrowed

MAX_LIST_SIZE = 128 << 20


def read_commands(path: str) -> list[str]:
    """`-` is standard input."""
    name = "standard input" if path == "-" else path
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            text = file.read(MAX_LIST_SIZE + 1)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}.") from None
    try:
        return parse_commands(text)
    except ValueError as error:
        raise UsageError(f"{name} {error}.") from None


def parse_commands(text: bytes) -> list[str]:
    """Blank lines and comments are no tasks. A line's bytes reach the shell as they are."""
    if len(text) > MAX_LIST_SIZE:
        raise ValueError(f"is past the limit of {MAX_LIST_SIZE >> 20} MiB")
    text = narrowed(text)
    if b"\0" in text:
        number = text.count(b"\n", 0, text.index(b"\0")) + 1
        raise ValueError(f"is not text: line {number} holds a NUL. Save it as UTF-8")
    if b"\n" not in text.rstrip():
        text = text.replace(b"\r", b"\n")
    commands = []
    for found in re.finditer(rb"[^\s][^\n]*", text):
        line = found[0].removeprefix(codecs.BOM_UTF8).rstrip(b"\r\x1a").lstrip()
        if line and not line.startswith(b"#"):
            commands.append(os.fsdecode(_trimmed(line)))
        if fault := _fault(line, len(commands)):
            raise ValueError(fault.format(text.count(b"\n", 0, found.start()) + 1))
    if not commands:
        raise ValueError("holds no command")
    return commands


def _is_escaping(line: bytes) -> bool:
    return (len(line) - len(line.rstrip(b"\\"))) % 2 == 1


def _trimmed(line: bytes) -> bytes:
    """So that an editor's tidying does not make it a new task to --resume."""
    bare = line.rstrip(b" \t")
    return line[: len(bare) + _is_escaping(bare)]


def _fault(line: bytes, count: int) -> str:
    if count > MAX_TASKS:
        return f"is past the limit of {MAX_TASKS:,} tasks"
    if len(line) > MAX_WORD:
        return "is past the limit of 128 KiB for one command, in line {}"
    if line.endswith(b"\\") and _is_escaping(line) and not line.startswith(b"#"):
        return "continues line {} with a backslash. Each task is one line"
    return ""
