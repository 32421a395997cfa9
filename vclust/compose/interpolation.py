"""Replaces $NAME, ${NAME} and ${NAME:-default} with its relatives."""

import re
from collections.abc import Callable, Mapping

from ..model.errors import UsageError
from ..model.text import printable
from .nodes import Budget, Node, Report, Scope

_MAX_DEPTH = 32
_NAME = "[_A-Za-z][_A-Za-z0-9]*"
_DOLLAR = re.compile(rf"\$(?:\$|({_NAME})|\{{({_NAME})(\}}|:?[-+?])|\{{)")
_BRACE = re.compile("[{}\n]")


class MissingVariable(UsageError):
    """A ${NAME:?message} has no value."""


def substitute(
    text: str,
    variables: Mapping[str, str],
    on_unset: Callable[[str], None],
    budget: Budget,
    depth: int = 0,
) -> str:
    def inner(word: str) -> str:
        if depth == _MAX_DEPTH:
            raise UsageError(f"variables are nested past the limit of {_MAX_DEPTH} levels.")
        return substitute(word, variables, on_unset, budget, depth + 1)

    pieces, done = [], 0
    while found := _DOLLAR.search(text, done):
        pieces.append(text[done : found.start()])
        name, operator, done = found[1] or found[2], found[3], found.end()
        if found[0] == "$$":
            value = "$"
        elif not name:
            raise _malformed()
        elif operator in (None, "}"):
            if name not in variables:
                on_unset(name)
            value = variables.get(name, "")
        else:
            end = _closing_brace(text, done)
            word, done, value = text[done:end], end + 1, variables.get(name, "")
            is_set = bool(value) if operator[0] == ":" else name in variables
            if operator[-1] == "?" and not is_set:
                reason = printable(inner(word)[:200]).rstrip(".")
                raise MissingVariable(f"{name} needs a value{': ' if reason else ''}{reason}.")
            if operator[-1] == ("+" if is_set else "-"):
                value = inner(word)
        budget.spend(1, len(value))
        pieces.append(value)
    return "".join(pieces) + text[done:]


def _closing_brace(text: str, start: int) -> int:
    """Find the brace that balances an open one, or else the last of the line."""
    level, last = 1, -1
    for brace in _BRACE.finditer(text, start):
        if brace[0] == "\n":
            break
        level += 1 if brace[0] == "{" else -1
        if brace[0] == "}":
            last = brace.start()
        if not level:
            break
    if last < 0:
        raise _malformed()
    return last


def _malformed() -> UsageError:
    return UsageError("a `${` is malformed.", "Write ${NAME}, ${NAME:-default}, or $$ for a $.")


def unset_warning(report: Report, place: str) -> Callable[[str], None]:
    return lambda name: report.notice(f"{place}: {name} is not set, and counts as empty.", name)


def interpolate(node: Node, scope: Scope, report: Report, field: str = "") -> Node:
    """Replace the variables in all values, and tell each node its scope and its field."""
    value, fault, is_plain = node.value, "", node.is_plain
    if node.tag == "!reset":
        value = None
    elif isinstance(value, dict):
        prefix = f"{field[:200]}." if field else ""
        value = {k: interpolate(v, scope, report, prefix + k) for k, v in value.items()}
    elif isinstance(value, list):
        value = [interpolate(v, scope, report, field) for v in value if v.tag != "!reset"]
    elif value and "$" in value:
        is_plain = False
        try:
            on_unset = unset_warning(report, node.place)
            value = substitute(value, scope.variables, on_unset, scope.budget)
        except UsageError as error:
            value, fault = None, str(error)
            if not isinstance(error, MissingVariable):
                report.refuse(node.having(None, field=field), fault)
    return node.having(value, field=field, scope=scope, fault=fault, is_plain=is_plain)
