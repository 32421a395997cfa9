"""Typed values as JSON, for messages and for stored records.

The text goes through the standard library, since msgspec's own JSON refuses the lone surrogates
that stand for a file name's or a variable's undecodable bytes.
"""

import json
from typing import TypeVar

import msgspec

T = TypeVar("T")

_to_text = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(value: object) -> bytes:
    return _to_text(msgspec.to_builtins(value, enc_hook=_plain)).encode()


def decode(data: bytes, kind: type[T]) -> T:
    """Read JSON as a `kind`. Raise ValueError if it is not JSON, or not of that type."""
    try:
        return convert(json.loads(data), kind)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def convert(value: object, kind: type[T]) -> T:
    """Make a `kind` from what `json.loads` gives. Raise ValueError if it is not of that type."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def _plain(value: object) -> object:
    """A subclass of text or of a number, such as numpy's, as the built-in type."""
    return json.loads(_to_text(value))
