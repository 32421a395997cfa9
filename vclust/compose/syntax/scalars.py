"""Single values as Compose reads them: numbers, sizes, durations, paths and addresses."""

import ipaddress
import math
import os
import re
from decimal import Decimal

from ...model.errors import UsageError
from ...model.service import parse_signal
from ...model.text import quoted
from ...model.units import MAX_SECONDS
from ..nodes import Node
from .forms import Form, check_text, matching, scalar, text

_INTEGER = re.compile(r"([-+]?)(0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+|0[0-7]*|[1-9][0-9]*)")
_DECIMAL = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_FLOAT = re.compile(rf"[-+]?{_DECIMAL}(?:[eE][-+]?[0-9]+)?")
_FLAGS = dict.fromkeys(("true", "yes", "y", "on"), True)
_FLAGS |= dict.fromkeys(("false", "no", "n", "off"), False)
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\xb5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3}
_SECONDS |= {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = f"({_DECIMAL})({'|'.join(_SECONDS)})"


def yaml_number(node: Node) -> int | float | None:
    """The number that Compose sees in a value without quotes: 010 is 8, and 1:30 is none."""
    if not node.is_plain or len(node.value) > 400 or node.value.startswith("_"):
        return None
    word = node.value.replace("_", "")
    if node.value == "-0":
        return -0.0
    if word.startswith(".") and re.search("(?<![0-9])_|_(?![0-9])", node.value):
        return None
    if found := _INTEGER.fullmatch(word):
        number = int(word, 8 if found[2].isdigit() and found[2][0] == "0" else 0)
        if -(1 << 63) <= number < 1 << 64:
            return number
    if _FLOAT.fullmatch(word) and math.isfinite(float(word)):
        return float(word)
    return None


def setting(node: Node) -> Node:
    """The value of a variable. Compose writes numbers and booleans anew, so 1.10 becomes 1.1."""
    value, number = text(node).value, yaml_number(node)
    if number is not None:
        value = _go_float(number) if isinstance(number, float) else str(number)
    elif node.is_plain and value in ("True", "TRUE", "False", "FALSE"):
        value = value.lower()
    if value == node.value:
        return node
    return node.having(value, warning="YAML changes this value. Put it in quotes to keep it.")


def _go_float(number: float) -> str:
    exact = Decimal(repr(number)).normalize()
    if -4 <= exact.adjusted() < 6:
        return f"{exact:f}"
    digits, _, exponent = f"{exact:e}".partition("e")
    return f"{digits}e{int(exponent):+03}"


def flag(node: Node) -> Node:
    if (value := _FLAGS.get(text(node).value.lower())) is None:
        raise UsageError(f"{quoted(node.value)} is neither true nor false.")
    return node.having(value)


def integer(least: int = 0, most: int = (1 << 63) - 1) -> Form:
    def form(node: Node) -> Node:
        number = yaml_number(text(node))
        if number is None and re.fullmatch(r"[-+]?[0-9]{1,20}", node.value):
            number = int(node.value)
        if number is None or number != int(number) or not least <= number <= most:
            span = f"from {least} to {most}" if most < 1 << 62 else f"of {least} or more"
            raise UsageError(f"{quoted(node.value)} is not a whole number {span}.")
        return node.having(int(number))

    return form


def amount(node: Node) -> Node:
    number = yaml_number(text(node))
    if number is None and _FLOAT.fullmatch(node.value[:400]) and len(node.value) < 400:
        number = float(node.value)
    if number is None or not 0 <= number < math.inf:
        raise UsageError(f"{quoted(node.value)} is not a number such as 2 or 0.5.")
    return node.having(number)


def size(node: Node) -> Node:
    """A number of bytes."""
    number = yaml_number(text(node))
    pattern = rf"({_DECIMAL}) ?(?:([kmgtp])(?:i?b)?|b)?"
    if number is None and (found := re.fullmatch(pattern, node.value.lower())):
        number = float(found[1]) * 1024 ** " kmgtp".index(found[2] or " ")
    if number is None or not 0 <= number < 1 << 63:
        raise UsageError(f"{quoted(node.value)} is not a size.", "Write 512m, 2g or 1.5gb.")
    return node.having(int(number))


def permissions(node: Node) -> Node:
    number, warning = yaml_number(text(node)), ""
    if number is None and re.fullmatch("[0-7]{1,6}", node.value):
        number = int(node.value, 8)
    if not isinstance(number, int) or not 0 <= number <= 0o7777:
        raise UsageError(f"{quoted(node.value)} is not a file's mode.", "Write it as in 0440.")
    if node.is_plain and node.value[0] != "0":
        warning = f"with no 0 before it, {node.value} is decimal, and gives the mode 0{number:o}."
    return node.having(number, warning=warning)


@scalar
def duration(word: str) -> float:
    if word != "0" and (len(word) > 80 or not re.fullmatch(f"(?:{_SPAN})+", word)):
        raise UsageError(f"{quoted(word)} is not a duration.", "Write 10s, 500ms or 1m30s.")
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_SPAN, word))
    if seconds > MAX_SECONDS:
        raise UsageError(f"{quoted(word)} is past the limit of {MAX_SECONDS // 86400} days.")
    return float(seconds)


@scalar
def stop_signal(word: str) -> int:
    return parse_signal(word) if word else 0


def host_path(node: Node) -> Node:
    path = text(node).value
    if not path:
        raise UsageError("the path is empty.")
    try:
        os.fsencode(path)
    except UnicodeError:
        raise UsageError("the locale cannot spell this path.", "Set LC_ALL=C.UTF-8.") from None
    if path.startswith("~"):
        if path[1:2] not in ("", "/"):
            raise UsageError(f"{quoted(path)}: only ~/ stands for a home.", "Write the whole path.")
        path = (node.context.variables.get("HOME") or os.path.expanduser("~")) + path[1:]
    return node.having(check_text(os.path.normpath(os.path.join(node.context.directory, path))))


def parse_address(word: str) -> str:
    """An IPv4 or IPv6 address, which may stand in brackets."""
    bare = word[1:-1] if word.startswith("[") and word.endswith("]") else word
    try:
        ipaddress.ip_address(bare.replace("%", "/"))  # a zone may hold any text
    except ValueError:
        raise UsageError(f"{quoted(word)} is not an IP address.") from None
    return bare


address = scalar(parse_address)
address_or_empty = scalar(lambda word: word and parse_address(word))
host_name = matching(r"|\w[\w.-]{0,252}", "a host's name", "Use letters, digits, '.', '_' and '-'.")
