"""Writes doc/reference/commands.md from the parser."""

from pathlib import Path

import click

from vclust.cli.commands.reference import pages

PATH = Path(__file__).parents[2] / "doc/reference/commands.md"


def render():
    root, *commands = pages()
    text = "# Commands\n\nThis is what `--help` prints. "
    text += "The [guide](../../README.md#manual) has examples.\n"
    text += f"\n```\n{root.get_help()}\n```\n"
    for page in (page for page in commands if not isinstance(page.command, click.Group)):
        text += f"\n## {page.command_path.removeprefix('vclust ')}\n\n```\n{page.get_help()}\n```\n"
    return text


if __name__ == "__main__":
    PATH.write_text(render())
