"""`gc`."""

import click

from ...client.gc import collect_garbage
from ...model.text import printable
from ...model.units import format_bytes
from .. import options
from ..output.messages import TerminalReporter
from ..output.tables import print_json


@click.command()
@click.option(
    "--all", "everything", is_flag=True, help="Also empty the caches of all that is not in use."
)
@click.option("--dry-run", is_flag=True, help="Show what would go, and remove nothing.")
@options.as_json
def gc(everything: bool, dry_run: bool, as_json: bool) -> None:
    """Clear what crashes have left on this host, and trim the caches."""
    found = list(collect_garbage(everything, dry_run, TerminalReporter()))
    if as_json:
        print_json([it._asdict() for it in found])
        return
    for it in found:
        what = "a dead job's keys" if it.kind == "keys" else format_bytes(it.bytes)
        what += f", {it.processes} processes" if it.processes else ""
        click.echo(f"{'would remove' if dry_run else 'removed'} {printable(it.path)} ({what})")
    size = format_bytes(sum(it.bytes for it in found))
    click.echo(f"{'would free' if dry_run else 'freed'} {size}")
