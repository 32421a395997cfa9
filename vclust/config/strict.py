"""Root's reader of configuration files. It stops at the first fault; `document` explains all."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import yaml
from jsonschema import Draft202012Validator

from ..model.errors import UsageError
from ..system.codec import convert
from ..system.package import load_schema
from .files import Read

T = TypeVar("T")


def parse_strictly(
    path: Path,
    text: bytes,
    schema: str,
    kind: type[T],
    read: Read,
    cross_check: Callable[[T], Iterable[tuple[str, str]]],
) -> T:
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if root is None or is_null(root):
            return convert({}, kind)
        values = convert(_value(root, load_schema(schema), "", read), kind)
        for field, message in cross_check(values):
            raise UsageError(f"{field}: {message}")
    except (UsageError, yaml.YAMLError) as error:
        raise UsageError(f"{path}: {error}", "`vclust doctor` says more.") from None
    return values


def is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.tag.endswith(":null")


def _value(node: yaml.Node, schema: Any, field: str, read: Read) -> object:
    fields, named = schema.get("properties", {}), schema.get("additionalProperties")
    if "items" in schema:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return [_value(item, schema["items"], field, read) for item in items]
    if isinstance(node, yaml.MappingNode) and (fields or named):
        children = {str(key.value): child for key, child in node.value}
        if len(children) == len(node.value) and (named or children.keys() <= fields.keys()):
            values: dict[str, object] = {key: {} for key in children if named}
            for key in (key for key in children if not is_null(children[key])):
                inner = f"{field}.{key}" if field else key
                values[key] = _value(children[key], fields.get(key, named), inner, read)
            return values
    elif isinstance(node, yaml.ScalarNode) and Draft202012Validator(schema).is_valid(node.value):
        return read(field, node.value)
    raise UsageError(f"line {node.start_mark.line + 1}: {field or 'the file'} is not valid.")
