"""Tables for people, and JSON for programs."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import click
from msgspec import to_builtins

from ...model.text import printable
from .columns import Columns, Priorities
from .widths import terminal_width, width_of, wrapped

AT_ONCE = 2000  # rows, so that a long listing takes no more memory than a short one


def format_moment(seconds: float | None) -> str | None:
    return None if seconds is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def print_json(value: object) -> None:
    click.echo(json.dumps(to_builtins(value), indent=2))


def print_json_list(items: Iterable[object]) -> None:
    """Print what `print_json` would for a list, without holding it all."""
    left, opening = iter(items), "["
    while batch := list(islice(left, AT_ONCE)):
        click.echo(opening + json.dumps(to_builtins(batch), indent=2)[1:-2], nl=False)
        opening = ","
    click.echo("[]" if opening == "[" else "\n]")


def print_table(
    rows: Iterable[Sequence[object]], prose: Sequence[str] = (), spare: Sequence[str] = ()
) -> None:
    """Print rows under their titles, which come first. `Priorities` describes the options."""
    left, columns = iter(rows), None
    while batch := list(islice(left, AT_ONCE)):
        cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in batch]
        columns = columns or Columns(cells[0], Priorities(prose, spare), terminal_width(1))
        click.echo("\n".join(columns.lines(cells)))


def print_facts(facts: Mapping[str, object]) -> None:
    """Print each fact that is not None, in full."""
    known = {f"{key}:": value for key, value in facts.items() if value is not None}
    for label, value in known.items():
        print_labelled(label.ljust(max(map(len, known)) + 2), printable(str(value)))


def print_labelled(label: str, text: str) -> None:
    """Print lines beside a label. On a terminal they are broken between words, and never cut."""
    width, margin = terminal_width(1), " " * len(label)
    for line in text.split("\n"):
        for piece in wrapped(line, width - len(margin)) if width else [line]:
            # A long word, such as a path, takes the margin too.
            if width and (room := width - width_of(piece)) < len(margin):
                if label != margin:
                    click.echo(label.rstrip())
                label = " " * room
            click.echo((label + piece).rstrip())
            label = margin
