"""Tables for people, and JSON for programs."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, zip_longest

import click
from msgspec import to_builtins

from ...model.text import printable

_WIDEST = 60
_AT_ONCE = 2000  # rows, so that a long listing takes no more memory than a short one


def brief(text: str) -> str:
    return text if len(text) <= _WIDEST else text[: _WIDEST - 3] + "..."


def format_moment(seconds: float | None) -> str | None:
    return None if seconds is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def print_json(value: object) -> None:
    click.echo(json.dumps(to_builtins(value), indent=2))


def print_json_list(items: Iterable[object]) -> None:
    """Print what `print_json` would for a list, without holding it all."""
    left, opening = iter(items), "["
    while batch := list(islice(left, _AT_ONCE)):
        click.echo(opening + json.dumps(to_builtins(batch), indent=2)[1:-2], nl=False)
        opening = ","
    click.echo("[]" if opening == "[" else "\n]")


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Print rows in columns. In a long table, a column widens where it must."""
    left, widths = iter(rows), list[int]()
    while batch := list(islice(left, _AT_ONCE)):
        cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in batch]
        needed = (max(map(len, column)) for column in zip(*cells, strict=True))
        widths = list(map(max, zip_longest(needed, widths, fillvalue=0)))
        click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def print_facts(facts: Mapping[str, object]) -> None:
    """Print a line for each fact that is not None."""
    print_table([(f"{key}:", value) for key, value in facts.items() if value is not None])
