"""Ways to change an input that leave most of its structure whole."""

import json
import re
from contextlib import suppress
from copy import deepcopy

import atheris

_VALUES = [None, True, 0, -1, 2**63, 1.5, float("nan"), "", "../x", "/x", "\0", "\n", "\ud800"]
_VALUES += [[], {}, [[]], [None], ["a"], {"a": 1}, [[1, 2]], "9" * 5000, 1, 10**400, "\x1b[2J"]


def any_bytes(data, dice=None):
    """libFuzzer's own changes."""
    return atheris.Mutate(data, len(data) + 64)


def in_place(data, dice):
    """Change a few bytes near one that is not zero, and move none, so that offsets stay right."""
    used = [found.start() for found in re.finditer(b"[^\0]", data)]
    if not used or dice.random() < 0.03:
        return any_bytes(data)
    start = max(dice.choice(used) - dice.randrange(4), 0)
    old = data[start : start + dice.choice((1, 1, 2, 4, 8, 12))]
    new = dice.choice((b"\xff" * 12, bytes(12), b"../../../../", *[any_bytes(old)] * 5))
    return data[:start] + (new + old[len(new) :])[: len(old)] + data[start + len(old) :]


def text(data, dice, samples):
    """Put a line or a word of the samples among the lines or the words, or in place of one."""
    if dice.random() < 0.3:
        return any_bytes(data)
    pattern = dice.choice((rb".*\n|.+", rb"\w+|\W", rb"\S+|\s"))
    pieces, at = re.findall(pattern, data), dice.random()
    start = int(at * (len(pieces) + 1))
    pieces[start : start + dice.randrange(2)] = dice.choices(
        re.findall(pattern, dice.choice(samples)), k=dice.choice((0, 1, 1, 1, 2))
    )
    return b"".join(pieces)


def json_lines(data, dice):
    """Changed bytes are seldom JSON still, so every other change is to one value within it."""
    with suppress(ValueError, RecursionError):
        if dice.random() < 0.5:
            lines = data.split(b"\n")
            head, brace, rest = lines[at := dice.randrange(len(lines))].partition(b"{")
            lines[at] = head + json.dumps(changed(json.loads(brace + rest), dice)).encode()
            return b"\n".join(lines)
    return any_bytes(data)


def changed(value, dice):
    """A JSON value, with one of those within it dropped, repeated, misspelt or replaced."""
    if isinstance(value, str) and dice.random() < 0.5:
        return any_bytes(value.encode(errors="replace")).decode(errors="surrogateescape")
    if not isinstance(value, dict | list) or not value or dice.random() < 0.1:
        return deepcopy(dice.choice(_VALUES))
    key = dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if dice.random() < 0.1:
        del value[key]
    elif isinstance(value, list) and dice.random() < 0.1:
        value.append(deepcopy(value[key]))
    else:
        value[key] = changed(value[key], dice)
    return value
