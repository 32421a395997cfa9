"""`snapshot` and `rewind`."""

import click

from ....client.vm.snapshots import Snapshots
from ....model.units import format_bytes
from ... import options
from ...job_selection import ready_job
from ...output.messages import TerminalReporter
from ...output.tables import format_moment, print_json, print_table


def _open() -> Snapshots:
    return Snapshots(*ready_job(), TerminalReporter())


def _complete(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    from ....client.completion import snapshot_names

    names = snapshot_names(ctx.meta.get("job_id"), ctx.meta.get("job_name"))
    return [name for name in names if name.startswith(begun)]


_existing = click.argument("name", shell_complete=_complete)


@click.group(no_args_is_help=False)
def snapshot() -> None:
    """Record a whole cluster, to rewind to. Snapshots end with their job."""


@snapshot.command()
@click.argument("name")
@options.selection
def take(name: str) -> None:
    """Record every VM's memory and disks, the services and the network's faults, at one instant.

    The cluster is paused for a moment, and runs on.
    """
    _open().take(name)


@snapshot.command()
@_existing
@options.selection
def delete(name: str) -> None:
    """Delete a snapshot, and free its room."""
    _open().delete(name)


@snapshot.command("list")
@options.as_json
@options.selection
def listing(as_json: bool) -> None:
    """List the job's snapshots."""
    found = _open().describe()
    if as_json:
        print_json(found)
    else:
        rows = ([it.name, format_moment(it.taken_at), format_bytes(it.bytes)] for it in found)
        print_table([["NAME", "TAKEN", "SIZE"], *rows], spare=["SIZE", "TAKEN"])


@click.command()
@_existing
@options.selection
def rewind(name: str) -> None:
    """Take the whole cluster back to a snapshot, and return when it runs from there.

    What has happened in the VMs since then is undone, also on a Compose file's volumes. Files in
    mounts are the host's, and stay as they are.
    """
    _open().rewind(name)
