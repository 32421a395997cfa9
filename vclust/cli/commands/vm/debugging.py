"""`vm dump` and `vm monitor`."""

import click

COMMANDS: list[click.Command] = []
