"""The guest's text files, with as few imports as will do."""

import os

_BEGIN, _END = "# vclust: begin\n", "# vclust: end\n"


def read(path: str) -> str:
    """A file's text, or nothing if the file is not there."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except FileNotFoundError:
        return ""


def write(path: str, text: str, mode: int = 0o644) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(os.fsencode(text))


def append(path: str, lines: str) -> None:
    lines = _missing_newline(read(path)) + lines
    with open(path, "ab") as file:
        file.write(os.fsencode(lines))


def write_block(path: str, text: str, first: bool = False, after: str = "") -> None:
    """Put vclust's lines in one of the guest's files, in place of any from an earlier boot.

    A first line that begins with `after` stays the first.
    """
    before, _, rest = read(path).partition(_BEGIN)
    others = before + rest.partition(_END)[2]
    others += _missing_newline(others)
    block = _BEGIN + text + _END
    if after and others.startswith(after):
        header, _, others = others.partition("\n")
        block = f"{header}\n{block}"
    write(path, block + others if first else others + block)


def _missing_newline(text: str) -> str:
    return "\n" if text and not text.endswith("\n") else ""
