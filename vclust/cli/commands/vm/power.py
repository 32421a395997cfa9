"""`vm`: power and time."""

import click

from . import debugging


@click.group(no_args_is_help=False, commands=debugging.COMMANDS)
def vm() -> None:
    """Kill, start and pause VMs, skew their clocks, and look inside."""
