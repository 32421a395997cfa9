"""The pieces of which the table of keys is made.

A form checks a node, and gives it in one shape, whichever syntax the file has. Lists become
mappings by what makes an item unique, so that one rule merges everything.
"""

import re
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ...model.errors import UsageError
from ...model.text import quoted
from ..nodes import Node

Form = Callable[[Node], Node]
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read(form: Form, node: Node) -> Node:
    """Apply a form, and keep its refusal in the node."""
    if node.value is None:
        return node
    try:
        return form(node)
    except UsageError as error:
        return node.failing(str(error))


def is_text(value: str) -> bool:
    return not _NOT_TEXT.search(value)


def check_text(value: str) -> str:
    if not is_text(value):
        raise UsageError("it holds a NUL, or bytes that are not UTF-8.", "Save it as UTF-8 text.")
    return value


def text(node: Node) -> Node:
    if not isinstance(node.value, str):
        raise UsageError("it takes one value, not a list or a mapping.")
    check_text(node.value)
    return node


def scalar(parse: Callable[[str], Any]) -> Form:
    return lambda node: node.having(parse(text(node).value))


def matching(pattern: str, what: str, hint: str = "") -> Form:
    def form(node: Node) -> Node:
        if not re.fullmatch(pattern, text(node).value, re.ASCII):
            raise UsageError(f"{quoted(node.value)} is not {what}.", hint)
        return node

    return form


def choice(*words: str, **synonyms: str) -> Form:
    known = dict(zip(words, words, strict=True)) | synonyms

    def form(node: Node) -> Node:
        if text(node).value not in known:
            raise UsageError(f"{quoted(node.value)} is unknown.", node.hint(node.value, known))
        return node.having(known[node.value])

    return form


def only(allowed: tuple[object, ...], reason: str, form: Form = text) -> Form:
    """A key of which vclust can honour some values."""

    def limited(node: Node) -> Node:
        if (result := form(node)).value not in allowed:
            raise UsageError(f"{quoted(node.value)} cannot be honoured: {reason}.")
        return result

    return limited


def refused(reason: str) -> Form:
    def form(node: Node) -> Node:
        if node.value in ("", [], {}):  # it asks for nothing
            return node.having(None)
        raise UsageError(f"it cannot be honoured: {reason}.")

    return form


def warned(form: Form, reason: str) -> Form:
    """A key that is accepted, but of whose loss the user is told."""

    def warning(node: Node) -> Node:
        result = form(node)
        if not result.value:
            return result
        return result.having(result.value, warning=f"it has no effect: {reason}.")

    return warning


def whole(form: Form) -> Form:
    """A value that a later file replaces, and does not add to."""

    def replacing(node: Node) -> Node:
        result = form(node)
        return result.having(result.value, is_whole=True)

    return replacing


def mapping(node: Node) -> dict[str, Node]:
    if not isinstance(node.value, dict):
        raise UsageError("it takes indented `key: value` lines.")
    return node.value


def items(node: Node, may_be_single: bool = False) -> list[Node]:
    if may_be_single and isinstance(node.value, str):
        return [node.having(node.value, tag="")]
    if not isinstance(node.value, list):
        raise UsageError("it takes a list, with `- ` before each item.")
    empty = "an item of the list is empty."
    return [it.failing(it.fault or empty) if it.value is None else it for it in node.value]


def record(
    fields: Mapping[str, Form], short: str = "", required: tuple[str, ...] = (), **more: Form
) -> Form:
    """A mapping with known keys. One value in its place stands for the key `short`."""
    known = {**fields, **more}

    def form(node: Node) -> Node:
        if short and isinstance(node.value, str):
            node = node.having({short: node.having(node.value, tag="")})
        found = {}
        for key, child in mapping(node).items():
            if key in known:
                found[key] = read(known[key], child)
            elif key == "x-vclust":
                found[key] = child.failing("it belongs directly in a service.")
            elif key.startswith("x-"):
                found[key] = child
            else:
                hint = "It has no-break spaces." if "\xa0" in key else child.hint(key, known)
                found[key] = child.failing(f"there is no such key. {hint}")
        for key in required:
            if not node.has(key):
                found[key] = node.part(None).failing(f"it lacks `{key}`.")
        return node.having(found)

    return form


def named(form: Form, pattern: str = r"[A-Za-z0-9._-]+", may_be_list: bool = False) -> Form:
    """A mapping whose keys the user chooses. A list gives the names alone."""

    def entries(node: Node) -> Node:
        found: dict[Any, Node] = {}
        if may_be_list and isinstance(node.value, list):
            for number, item in enumerate(read(text, item) for item in items(node)):
                found[number if item.fault else item.value] = item.having(None, is_whole=False)
        else:
            found = mapping(node)
        result = {}
        for name, child in found.items():
            if child.fault or child.tag == "!reset":
                result[name] = child
            elif not re.fullmatch(pattern, name):
                hint = "Use letters, digits, '.', '_' and '-'."
                result[name] = child.failing(f"{quoted(name)} is not a valid name. {hint}")
            else:
                result[name] = read(form, child.having({}) if child.value is None else child)
        return node.having(result)

    return entries


def listed(
    form: Form,
    key: Callable[[Node], Hashable] = lambda node: node.value,
    may_be_single: bool = False,
    clash: str = "",
) -> Form:
    """A list, of whose items with one `key` the last counts, unless that is a `clash`."""

    def entries(node: Node) -> Node:
        found: dict[Hashable, Node] = {}
        written: dict[Hashable, Node] = {}
        for item in items(node, may_be_single):
            result = read(whole(form), item)
            if result.value is None or (name := key(result)) is None:
                name = object()
            if clash and name in found and _bare(written[name]) != _bare(item):
                result = item.failing(f"{clash}, here and on line {found[name].line}.")
            found[name], written[name] = result, item
        return node.having(found)

    return entries


def _bare(node: Node) -> list[object]:
    return [it.value for it in node.walk() if isinstance(it.value, str)]


def pairs(form: Form, inherits: bool = False) -> Form:
    """A mapping, or a list of NAME=VALUE. With `inherits`, a bare name takes its variable."""

    def entries(node: Node) -> Node:
        given: dict[Any, Node] = {}
        if isinstance(node.value, list):
            for item in items(node):
                if isinstance(item.value, dict):
                    item = item.failing("write `- NAME=VALUE`, or `NAME: VALUE` with no dash.")
                if (item := read(text, item)).fault:
                    given[object()] = item
                else:
                    name, equals, value = item.value.partition("=")
                    given[name] = item.part(value if equals else None)
        elif isinstance(node.value, dict):
            given = node.value
        else:
            raise UsageError("it takes `NAME: VALUE` lines, or a list of NAME=VALUE.")
        found = {}
        for name, child in given.items():
            if not child.fault and child.tag != "!reset":
                if not name or name.endswith(" ") or "=" in name or not is_text(name):
                    child = child.failing(f"{quoted(name)} is not a valid name.")
                elif child.value is None and inherits:
                    child = child.having(child.context.variables.get(name), is_plain=False)
            found[name] = read(form, child.having(child.value, is_whole=True))
        return node.having(found)

    return entries
