"""The `vclust volume` commands."""

import click

from ...client.volumes import Volumes
from ...model.errors import VclustError
from ...model.units import format_bytes
from ...system.debug_log import ignored
from .. import options
from ..output.tables import format_moment, print_json, print_table


def _complete(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    with ignored(VclustError, OSError):
        return [it.name for it in Volumes().list() if it.name.startswith(begun)]
    return []


@click.group(no_args_is_help=False)
def volume() -> None:
    """The named volumes of Compose files, which outlast their jobs."""


@volume.command("list")
@options.as_json
def listing(as_json: bool) -> None:
    """List your volumes."""
    found = Volumes().list()
    if as_json:
        print_json(found)
        return
    rows = [
        [it.name, it.project, format_bytes(it.bytes), format_moment(it.created_at), it.used_by]
        for it in found
    ]
    titles = ["NAME", "PROJECT", "STORED", "CREATED", "USED BY"]
    print_table([titles, *rows], spare=["CREATED", "PROJECT", "STORED"])


@volume.command()
@click.argument("name")
def create(name: str) -> None:
    """Make an empty volume, for a file that says `external: true`. Others make themselves."""
    Volumes().create(name)


@volume.command()
@click.argument("names", nargs=-1, required=True, shell_complete=_complete)
def delete(names: tuple[str, ...]) -> None:
    """Delete volumes, with all their data."""
    Volumes().delete(*names)
