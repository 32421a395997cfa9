"""`reset`, `save` and `ckpt`."""

import shlex

import click

from ...client.checkpoints import Checkpoints, Machines
from ...jobs.vm_sets import parse_target, parse_targets
from ...model.units import format_bytes
from ...protocol.calls import Saved
from ...system import signals
from .. import options
from ..job_selection import ready_job, vms_argument
from ..output.messages import TerminalReporter, say


@click.command()
@vms_argument
@options.selection
def reset(vms: str) -> None:
    """Reset VMS, such as vm0 or 'vm[0-3]', and return at once. `run` waits until they are up."""
    jobs, job = ready_job()
    Machines(jobs, job, TerminalReporter()).reset(parse_targets(vms, job))


@click.command()
@click.argument("vm", default="vm0")
@click.option("-d", "--dest", metavar="IMAGE", help="Save to this image, which may be new.")
@options.selection
def save(vm: str, dest: str | None) -> None:
    """Save the disk of VM as a new revision of its image, and print that revision's name.

    Its file systems are frozen for a moment, and the VM goes on.
    """
    jobs, job = ready_job()
    rank = parse_target(vm, job)
    click.echo(Machines(jobs, job, TerminalReporter()).save(rank, dest).label)


@click.command()
@click.argument("directory", metavar="DIR")
@click.option("--continue", "goes_on", is_flag=True, help="Let the cluster run on afterwards.")
@options.selection
def ckpt(directory: str, goes_on: bool) -> None:
    """Save every VM's memory and disk in DIR, and end the cluster. `alloc -r DIR` restores it.

    A checkpoint that is there already is replaced, once the new one is whole.
    """

    def on_saved(saved: Saved) -> None:
        signals.ignore_from_now()  # the job's end may bring TERM
        how = "Go on with: vclust batch" if saved.is_unfinished else "Restore it with: vclust alloc"
        say(f"saved {format_bytes(saved.size)}. {how} -r {shlex.quote(directory)}")

    Checkpoints(*ready_job(), TerminalReporter()).make(directory, goes_on, on_saved)
