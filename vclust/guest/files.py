"""The guest's text files. An emulated clone would take 15 ms to translate the code of `open`."""

import os

_BEGIN, _END = "# vclust: begin\n", "# vclust: end\n"


def read(path: str) -> str:
    """A file's text, or nothing if the file is not there."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return ""
    try:
        data = b""
        while more := os.read(fd, 1 << 16):
            data += more
        return os.fsdecode(data)
    finally:
        os.close(fd)


def write(path: str, text: str, mode: int = 0o644, how: int = os.O_TRUNC) -> None:
    fd, data = os.open(path, os.O_WRONLY | os.O_CREAT | how, mode), os.fsencode(text)
    try:
        while data:
            data = data[os.write(fd, data) :]
    finally:
        os.close(fd)


def append(path: str, lines: str) -> None:
    write(path, _missing_newline(read(path)) + lines, how=os.O_APPEND)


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
