"""Parses one file of templates. A fault in a template is kept for when that one is used."""

import re
from pathlib import Path
from typing import Any

import jsonschema
import yaml

from ..model.definition import NAME
from ..model.errors import UsageError, nearest
from ..model.text import printable, quoted
from ..system.package import load_schema
from .document import choices_in, compose, line_of
from .files import TRUE
from .strict import is_null
from .templates import Definition, Value

MAX_TEMPLATES = 1000  # in a file
_MAX_NODES = 200_000  # aliases can multiply them
_MAX_DEPTH = 5
_TRUTHS = dict.fromkeys(TRUE, "yes") | dict.fromkeys(("false", "no", "n", "off", "0"), "no")


def parse_templates(path: Path, text: bytes) -> dict[str, Definition]:
    root = compose(path, text)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path}: write each template as `NAME:`, with its keys indented below.")
    if len(root.value) > MAX_TEMPLATES:
        raise UsageError(f"{path} is past the limit of {MAX_TEMPLATES} templates.")
    reader, templates = _Reader(), dict[str, Definition]()
    for name_node, body in root.value:
        name, line = _key(name_node), line_of(name_node)
        try:
            if not re.fullmatch(NAME, name):
                raise UsageError("a name has up to 64 letters, digits, '_', '.', '+' and '-'.")
            if name in templates:
                raise UsageError("it is defined twice.", "Keep one.")
            if not is_null(body) and not isinstance(body, yaml.MappingNode):
                raise UsageError("a template takes indented `key: value` lines.")
            values = {} if is_null(body) else reader.values(body, name, str(path))
            templates[name] = Definition(str(path), line, values)
        except (UsageError, OverflowError) as error:
            raise UsageError(f"{path}:{line}: {quoted(name)}: {error}") from None
    return templates


def _key(node: yaml.Node) -> str:
    return str(node.value) if isinstance(node, yaml.ScalarNode) else "?"


class _Reader:
    def __init__(self) -> None:
        self._schema = load_schema("templates")
        self._fields = self._schema["$defs"]["template"]["properties"]
        self._nodes_left = _MAX_NODES
        self._switches = {  # the keys that take yes and no
            key
            for part in self._schema["$defs"].values()
            for key, field in part.get("properties", {}).items()
            if field.get("$ref") == "#/$defs/switch" or True in field.get("enum", ())
        }

    def values(self, body: yaml.Node, template: str, file: str) -> dict[str, Value]:
        found = {}
        try:
            entries = self._entries(body, 0)
        except UsageError as error:
            return {
                "its keys": Value(None, template, file, line_of(body), error.message, error.hint)
            }
        for key, (key_node, node) in entries.items():
            try:
                found[key] = Value(self._value(key, node), template, file, line_of(key_node))
            except UsageError as error:
                problem, hint = printable(error.message), printable(error.hint)
                found[key] = Value(None, template, file, line_of(key_node), problem, hint)
        return found

    def _entries(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        self._spend(depth)
        if not isinstance(node, yaml.MappingNode):
            raise UsageError("`<<` takes mappings.")
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged = own.copy()
        for key, value in node.value:
            if key.tag.endswith(":merge"):
                for part in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    merged = self._entries(part, depth + 1) | merged
            elif _key(key) in own:
                raise UsageError(f"{quoted(_key(key))} is set twice.", "Keep one.")
            else:
                self._spend(depth)
                own[_key(key)] = key, value
        return merged | own

    def _value(self, key: str, node: yaml.Node) -> Any:
        if key not in self._fields:
            raise UsageError("vclust has no such key.", nearest(key[:80], self._fields))
        if key == "user-data" and isinstance(node, yaml.MappingNode):
            return "#cloud-config\n" + str(yaml.serialize(node, allow_unicode=True))
        value = self._plain(node, 0, key)
        validator = jsonschema.Draft202012Validator(
            self._fields[key] | {"$defs": self._schema["$defs"]}
        )
        for error in validator.iter_errors(value) if value is not None else ():
            place = "".join(f"{str(step)[:80]}: " for step in error.path)
            problem, hint = _explain(error)
            raise UsageError(place + problem, hint)
        return value

    def _plain(self, node: yaml.Node, depth: int, name: str = "") -> Any:
        """A node as lists, mappings and text. Numbers stay text: YAML would read 010 as 8."""
        self._spend(depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            entries = self._entries(node, depth).items()
            return {key: self._plain(value, depth + 1, key) for key, (_, value) in entries}
        if "\0" in node.value:
            raise UsageError("it has a NUL character.")
        text = node.value
        if name in self._switches:
            text = _TRUTHS.get(text.lower(), text)
        return None if is_null(node) else text

    def _spend(self, depth: int) -> None:
        self._nodes_left -= 1
        if self._nodes_left < 0:
            raise OverflowError(f"the file is past the limit of {_MAX_NODES} values.")
        if depth > _MAX_DEPTH:
            raise UsageError("it is nested too deeply.")


def _explain(error: Any) -> tuple[str, str]:
    """A message and a hint for one of jsonschema's errors."""
    if error.validator == "enum":
        words = choices_in(error.validator_value)
        return f"{quoted(str(error.instance))} is unknown.", f"Choose from: {', '.join(words)}."
    if error.validator == "additionalProperties":
        known = error.schema["properties"]
        extra = min(error.instance.keys() - known.keys())
        return f"vclust has no key {quoted(extra)} here.", nearest(extra[:80], known)
    if error.validator == "pattern":
        return f"{quoted(error.instance)} is not valid here.", ""
    return f"{error.message[:200]}.", ""
