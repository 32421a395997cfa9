"""Reads `.env` and `env_file`. No message quotes a value, which may be a secret.

python-dotenv differs from Compose in quotes, comments and interpolation, so it is not used.
"""

import re
from collections import ChainMap
from collections.abc import Mapping

from ..config.encoding import decode, read_file
from ..model.errors import UsageError
from .interpolation import substitute, unset_warning
from .nodes import Budget, Report

MAX_FILE = 4 << 20
_BLANK = "[\t\v\f\r \x85\xa0]*+"
_GAP = re.compile(r"(?:\s++|#[^\n]*+)*+")
_KEY = re.compile(rf"(?:export[ \t]++)?([\w.\[\]-]++){_BLANK}(?:([=:]){_BLANK}|(?=\n)|\Z)")
_QUOTED = {mark: re.compile(rf"{mark}((?:[^\\{mark}]++|\\.)*+){mark}", re.DOTALL) for mark in "'\""}
_LINE = re.compile("[^\n]*")
_ESCAPE = re.compile(r'\\([abfnrtv$"\\]|0[0-9]{0,3})')
_ESCAPES = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True)) | {"$": "$$"}


def read_text(path: str | int, name: str, budget: Budget) -> str:
    data = read_file(path, name, MAX_FILE)
    budget.spend(10, len(data))
    try:
        return decode(data)
    except ValueError as error:
        raise UsageError(f"{name} {error}.") from None


def parse_env(
    text: str,
    file: str,
    found: dict[str, str],
    outer: Mapping[str, str],
    report: Report,
    budget: Budget,
) -> None:
    """Add a file's variables to `found`. Where a value names one, `outer` goes first."""
    variables = ChainMap(outer, found)  # type: ignore[arg-type]
    at = counted = 0
    line = 1
    while (at := _end(_GAP, text, at)) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        budget.spend(1)
        try:
            if not (key := _KEY.match(text, at)):
                raise UsageError("write NAME=VALUE, with no space or symbol in the name.")
            at = key.end()
            if key[2]:
                value, at = _value(text, at)
                on_unset = unset_warning(report, f"{file}:{line}")
                found[key[1]] = substitute(value, variables, on_unset, budget)
            elif key[1] in outer:
                found[key[1]] = outer[key[1]]
        except UsageError as error:
            raise UsageError(f"{file}:{line}: {error.message}", error.hint) from None


def _end(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _value(text: str, at: int) -> tuple[str, int]:
    """The value that starts here, ready for interpolation, and its end."""
    mark = text[at : at + 1]
    if mark not in _QUOTED:
        end = _end(_LINE, text, at)
        return text[at:end].partition(" #")[0].rstrip(), end
    if not (found := _QUOTED[mark].match(text, at)):
        raise UsageError(f"the quote {mark} is not closed.")
    if mark == "'":
        return found[1].replace("\\'", "'").replace("$", "$$"), found.end()
    return _ESCAPE.sub(_unescape, found[1]), found.end()


def _unescape(found: re.Match[str]) -> str:
    if re.fullmatch("0[0-3][0-7]{2}", found[1]):
        return chr(int(found[1], 8))
    return _ESCAPES.get(found[1], "\\" + found[1][1:])


def parse_raw_env(text: str, file: str, found: dict[str, str], outer: Mapping[str, str]) -> None:
    """Read `format: raw`, in which quotes and dollars are part of the value."""
    for number, line in enumerate(text.split("\n"), 1):
        name, equals, value = line.lstrip().removesuffix("\r").partition("=")
        if name.startswith("#") or not (name or equals):
            continue
        if not re.fullmatch(r"\S+", name):
            raise UsageError(f"{file}:{number}: write NAME=VALUE, with no space in the name.")
        if equals or name in outer:
            found[name] = value if equals else outer[name]
