"""Tables for people, and JSON for programs."""

import json
import time
from collections.abc import Mapping, Sequence

import click

from ..model.text import printable

_WIDEST = 60


def brief(text: str) -> str:
    return text if len(text) <= _WIDEST else text[: _WIDEST - 3] + "..."


def format_moment(seconds: float | None) -> str | None:
    return None if seconds is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def print_facts(facts: Mapping[str, object]) -> None:
    """A line for each that is known."""
    print_table([(f"{key}:", value) for key, value in facts.items() if value is not None])
