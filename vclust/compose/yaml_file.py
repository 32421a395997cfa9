"""Parses YAML into nodes, with anchors, merge keys and Compose's two tags. Scalars stay text."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from ..model.errors import UsageError
from ..model.text import quoted
from .nodes import Budget, Node, TooLarge

MAX_DEPTH = 64
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STANDARD = "tag:yaml.org,2002:"
_TYPES = [_STANDARD + name for name in ("int", "float", "bool", "null", "merge")]
_TAGS = (None, "!", *_TYPES, *(_STANDARD + name for name in ("str", "map", "seq")))
_NULLS = ("", "~", "null", "Null", "NULL")
_NOT_TEXT = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")


def parse_yaml(text: str, file: str, budget: Budget) -> list[Node]:
    """The documents of a file that hold something."""
    if found := _NOT_TEXT.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise UsageError(f"{file}:{line}: this is not text.", "Save the file as UTF-8.")
    try:
        return list(_Parser(yaml.parse(text, _LOADER), file, budget).documents())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = error.problem
        if error.context_mark and error.context_mark.line + 1 != line:
            problem = f"{problem}, {error.context} from line {error.context_mark.line + 1}"
        raise UsageError(
            f"{file}:{line}: this is not valid YAML: {problem}.", _likely_cause(text)
        ) from None
    except UsageError as error:
        raise UsageError(error.message, error.hint or _likely_cause(text)) from None
    except ValueError:  # from an escape that is no character
        raise UsageError(f"{file}: this is not valid YAML: an escape is wrong.") from None


def _likely_cause(text: str) -> str:
    if text.lstrip().startswith("```"):
        return "Remove the lines with ``` around it."
    if "\xa0" in text:
        return "It has no-break spaces; use plain ones."
    return "Indent with spaces, not tabs." if re.search(r"^ *\t", text, re.MULTILINE) else ""


class _Parser:
    """Works on events, as libyaml's own composer overflows the stack on a deep file."""

    def __init__(self, events: Iterator[Any], file: str, budget: Budget) -> None:
        self._events, self._file, self._budget = events, file, budget
        self._anchors: dict[str, tuple[Node, int, int, int]] = {}  # with values, text and height
        self._deepest = 0

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                root = self._node(next(self._events), 0)
                if root.value is not None:
                    yield root

    def _error(self, line: int, message: str, hint: str = "") -> UsageError:
        return UsageError(f"{self._file}:{line}: {message}", hint)

    def _reach(self, depth: int, line: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(line, f"it is nested past the limit of {MAX_DEPTH} levels.")
        self._deepest = max(self._deepest, depth)

    def _node(self, event: Any, depth: int) -> Node:
        line, budget = event.start_mark.line + 1, self._budget
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    line, f"no anchor {quoted(str(event.anchor))} ends before this line."
                )
            node, values, text, height = self._anchors[event.anchor]
            try:
                budget.spend(values, text)
            except TooLarge as error:
                raise self._error(line, str(error), "Each use of an anchor counts.") from None
            self._reach(depth + height, line)
            return node
        values, text, outer = budget.values, budget.text, self._deepest
        self._deepest = 0
        self._reach(depth, line)
        node = self._written(event, line, depth)
        if event.anchor:
            size = budget.values - values, budget.text - text, self._deepest - depth
            self._anchors[event.anchor] = node, *size
        self._deepest = max(self._deepest, outer)
        return node

    def _written(self, event: Any, line: int, depth: int) -> Node:
        tag: Any = event.tag if event.tag in ("!reset", "!override") else ""
        if not tag and event.tag not in _TAGS:
            raise self._error(
                line, f"the tag {quoted(event.tag)} is unknown.", "There are !reset and !override."
            )
        self._budget.spend(1)
        if isinstance(event, yaml.ScalarEvent):
            self._budget.spend(text=len(event.value))
            is_plain = event.tag in _TYPES or (not event.style and (tag or not event.tag))
            value = None if is_plain and event.value in _NULLS else event.value
            return Node(value, self._file, line, tag=tag, is_plain=bool(is_plain))
        children = []
        while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
            children.append(self._node(inner, depth + 1))
        is_list = isinstance(event, yaml.SequenceStartEvent)
        content = children if is_list else self._mapping(children)
        return Node(content, self._file, line, tag=tag)

    def _mapping(self, children: list[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, child in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                raise self._error(key.line, "a key must be text.", "Put the value in quotes.")
            if key.value == "<<" and key.is_plain:
                for source in child.value if isinstance(child.value, list) else [child]:
                    if not isinstance(source.value, dict):
                        raise self._error(key.line, "`<<` takes a mapping, or a list of them.")
                    merged |= {k: v for k, v in source.value.items() if k not in merged}
            elif key.value in own:
                first = own[key.value].line
                raise self._error(key.line, f"{quoted(key.value)} is set on line {first} too.")
            else:
                own[key.value] = child.having(child.value, line=key.line)
        return merged | own
