"""Reads a configuration file for a user, and reports each problem with its line and field.

Values stay text: YAML would read 010 as 8, and 1:30 as 90.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import jsonschema
import yaml

from ..model.errors import UsageError, nearest
from ..model.text import printable, quoted
from ..system.codec import convert
from ..system.package import load_schema
from .files import Read
from .strict import is_null

_MAX_PROBLEMS = 20
_MAX_ITEMS = 256

T = TypeVar("T")


def parse_document(
    path: Path,
    text: bytes,
    schema: str,
    kind: type[T],
    read: Read,
    cross_check: Callable[[T], Iterable[tuple[str, str]]] = lambda _: (),
) -> T:
    """Read a file as a `kind`. `cross_check` yields its fields with what is wrong with them."""
    root = compose(path, text)
    if root is None:
        return convert({}, kind)
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path}:{line_of(root)}: write one `setting: value` a line.")
    reader = _Reader(read)
    values = convert(reader.mapping(root, load_schema(schema), ""), kind)
    faulty = {field for _, field, _ in reader.problems}
    for field, message in cross_check(values):
        if field not in faulty:
            line = reader.lines.get(field) or reader.lines.get(field.rpartition(".")[0], 1)
            reader.problems.append((line, field, message))
    if reader.problems:
        problems = sorted(reader.problems, key=lambda problem: problem[0])[:_MAX_PROBLEMS]
        raise UsageError("\n".join(f"{path}:{n}: {printable(f[:80])}: {m}" for n, f, m in problems))
    return values


def line_of(node: yaml.Node) -> int:
    return node.start_mark.line + 1


class _Reader:
    def __init__(self, read: Read) -> None:
        self._read = read
        self.lines: dict[str, int] = {}
        self.problems: list[tuple[int, str, str]] = []

    def mapping(self, node: yaml.MappingNode, schema: Any, prefix: str) -> dict[str, object]:
        fields, values = schema.get("properties", {}), {}
        named = schema.get("additionalProperties")  # the schema of entries that the user names
        if named and len(node.value) > _MAX_ITEMS:
            self.problems.append((1, "the file", f"it is past the limit of {_MAX_ITEMS} entries."))
            return {}
        for key_node, child in node.value:
            key = key_node.value if isinstance(key_node, yaml.ScalarNode) else "?"
            field, line = prefix + key, line_of(key_node)
            try:
                if named and not re.fullmatch(r"\w[\w-]{0,63}", key, re.ASCII):
                    raise UsageError("a name has up to 64 letters, digits, '_' and '-'.")
                if key not in fields and not named:
                    raise UsageError(f"there is no such setting. {_suggestion(key, fields)}")
                if field in self.lines:
                    raise UsageError("it is set twice.", "Keep one.")
                self.lines[field] = line
                if not is_null(child):
                    values[key] = self._value(child, fields.get(key, named), field)
                elif named:
                    values[key] = {}
            except UsageError as error:
                self.problems.append((line, field, str(error)))
                if len(self.problems) > _MAX_PROBLEMS:
                    break
        return values

    def _value(self, node: yaml.Node, schema: Any, field: str) -> object:
        if "properties" in schema or schema.get("additionalProperties"):
            if not isinstance(node, yaml.MappingNode):
                raise UsageError("it takes indented `setting: value` lines.")
            return self.mapping(node, schema, f"{field}.")
        if "items" not in schema:
            return self._scalar(node, schema, field)
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if len(items) > _MAX_ITEMS:
            raise UsageError(f"it is past the limit of {_MAX_ITEMS} items.")
        values = []
        for item in items:
            try:
                values.append(self._scalar(item, schema["items"], field))
            except UsageError as error:
                self.problems.append((line_of(item), field, str(error)))
        return values

    def _scalar(self, node: yaml.Node, schema: Any, field: str) -> object:
        if not isinstance(node, yaml.ScalarNode):
            raise UsageError("it takes one value, not a list or a mapping.")
        value: str = node.value
        for error in jsonschema.Draft202012Validator(schema).iter_errors(value):
            if choices := choices_in(schema.get("enum", ())):
                raise UsageError(f"{quoted(value)} is unknown.", nearest(value[:80], choices))
            raise UsageError(f"{error.message[:200]}.")
        return self._read(field, value)


def choices_in(enum: Iterable[object]) -> list[str]:
    """The words to offer of a schema's choices, without the rarer spellings of yes and no."""
    words = (it for it in enum if isinstance(it, str) and it.islower())
    return [word for word in words if word not in ("y", "n", "on", "off")]


def _suggestion(key: str, fields: Any) -> str:
    for name, schema in fields.items():
        if key in schema.get("properties", ()):
            return f"Indent it under `{name}`."
    return nearest(key[:80], fields)


def compose(path: Path, text: bytes) -> yaml.Node | None:
    """Parse YAML into nodes, which know their lines. None if the text holds nothing."""
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "It has no-break spaces; use plain ones." if "\xa0".encode() in text else ""
        if error.problem_mark and "character '%'" in str(error.problem):
            hint = 'Put quotes around a value that begins with %, as in "%{env:NAME}".'
        raise UsageError(f"{path}:{line}: this is not valid YAML: {error.problem}.", hint) from None
    except yaml.reader.ReaderError as error:
        raise UsageError(
            f"{path}: {error.reason} at position {error.position}.", "Save it as UTF-8 text."
        ) from None
    except RecursionError:
        raise UsageError(f"{path}: it is nested too deeply.") from None
    return None if root is None or is_null(root) else root
