"""Files of shell commands, one a line, as people really save them."""

import os
import re

from ...config.encoding import decode, encode, read_file
from ...model.errors import UsageError
from ...model.shell import line_fault
from ...model.tasks.task import MAX_TASKS, MAX_WORD

MAX_LIST_SIZE = 128 << 20


def read_commands(path: str) -> list[str]:
    """Read a file of commands; `-` is standard input."""
    name = "standard input" if path == "-" else path
    try:
        return parse_commands(read_file(os.dup(0) if path == "-" else path, name, MAX_LIST_SIZE))
    except ValueError as error:
        raise UsageError(f"{name} {error}.") from None


def parse_commands(data: bytes) -> list[str]:
    """The lines that are neither blank nor comments. Their bytes reach the shell as they are."""
    text = decode(data)
    if "\0" in text:
        number = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"is not text: line {number} holds a NUL. Save it as UTF-8")
    commands = []
    for found in re.finditer(r"[^\s\ufeff][^\n]*", text, re.ASCII):  # lists may have been joined
        line = _trimmed(found[0].rstrip("\r"))
        if not line.startswith("#"):
            commands.append(os.fsdecode(encode(line)))
        if len(commands) > MAX_TASKS:
            raise ValueError(f"is past the limit of {MAX_TASKS:,} tasks")
        if fault := _fault(line):
            number = text.count("\n", 0, found.start()) + 1
            raise ValueError(f"cannot be queued: line {number} {fault}")
    if not commands:
        raise ValueError("holds no command")
    return commands


def _is_escaping(line: str) -> bool:
    return (len(line) - len(line.rstrip("\\"))) % 2 == 1


def _trimmed(line: str) -> str:
    """The line without outer spaces, so that an editor's tidying makes no new task of it."""
    bare = line.rstrip(" \t")
    return line[: len(bare) + _is_escaping(bare)]


def _fault(line: str) -> str:
    if len(encode(line)) > MAX_WORD:
        return "is past the limit of 128 KiB for one command"
    if line.endswith("\\") and _is_escaping(line) and not line.startswith("#"):
        return "is continued with a backslash. Each task is one line"
    return line_fault(line)
