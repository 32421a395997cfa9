"""How much of a terminal's line a text takes. The text must be printable."""

import os

_CUT = "..."
_USUAL_COLUMNS = 80  # of a terminal that does not know its size
_ZERO_WIDTH_JAMO = ("\u1160", "\u11ff"), ("\ud7b0", "\ud7ff")  # they join the letter before them


def terminal_width(fd: int) -> int | None:
    """None for a file or a pipe."""
    return (os.get_terminal_size(fd).columns or _USUAL_COLUMNS) if os.isatty(fd) else None


def width_of(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_character_width, text))


def padded(text: str, width: int) -> str:
    return text + " " * (width - width_of(text))


def clipped(text: str, width: int) -> str:
    """As much of its beginning as fits."""
    if text.isascii():
        return text[: max(width, 0)]
    for end, character in enumerate(text):
        if (width := width - _character_width(character)) < 0:
            return text[:end]
    return text


def shortened(text: str, width: int) -> str:
    """As `clipped`, with dots for what is missing."""
    if width_of(text) <= width:
        return text
    return clipped(clipped(text, width - len(_CUT)) + _CUT, width)


def wrapped(text: str, width: int) -> list[str]:
    """Break it at spaces. A word that is too long stays whole."""
    first, *words = text.split(" ")
    lines, used = [first], width_of(first)
    for word in words:
        if (used := used + 1 + width_of(word)) <= width:
            lines[-1] += f" {word}"
        elif word:
            lines.append(word)
            used = width_of(word)
    return lines


def _character_width(character: str) -> int:
    import unicodedata

    is_mark = unicodedata.category(character) in ("Mn", "Me")
    if is_mark or any(first <= character <= last for first, last in _ZERO_WIDTH_JAMO):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1
