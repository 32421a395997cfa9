"""The options that `run`, tasks and services share."""

import os
import re

import click

from ..model.errors import UsageError
from ..model.text import quoted
from . import options


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[^\s=]+", name):
        raise UsageError(f"{quoted(text)} is neither NAME=VALUE nor NAME.")
    if not equals and name not in os.environ:
        raise UsageError(f"{name} is not set here.", f"Write {name}=VALUE.")
    return name, value if equals else os.environ[name]


surroundings = options.group(
    click.option(
        "--env",
        metavar="NAME[=VALUE]",
        multiple=True,
        callback=options.parsed(_variable),
        help="Set a variable, or pass on yours. May be repeated.",
    ),
    click.option("--cwd", metavar="DIR", help="Run in this directory of the VM."),
    click.option("--user", metavar="USER", help="Run as this user of the VM [root]."),
)
targets_option = click.option(
    "-w", "targets", metavar="VMS", multiple=True, help="Only in these, as in 'vm[0-3]'."
)
