"""`vm dump` and `vm monitor`."""

import click

from ....client.vm.debugging import Inspector
from ....jobs.vm_sets import parse_target
from ... import options
from ...job_selection import complete_vm, ready_job
from ...output.messages import TerminalReporter


@click.command()
@click.argument("vm", shell_complete=complete_vm)
@click.argument("file", type=click.Path(readable=False))
@options.selection
def dump(vm: str, file: str) -> None:
    """Write the memory of VM to FILE, for `gdb vmlinux FILE` or `crash vmlinux FILE`.

    A VM that runs stands still meanwhile. One that is paused or has panicked stays so. FILE must
    be new, and on storage that the VM's host shares.
    """
    jobs, job = ready_job()
    Inspector(jobs, job, TerminalReporter()).dump(parse_target(vm, job), file)


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("vm", shell_complete=complete_vm)
@click.argument("words", metavar="COMMAND...", nargs=-1, required=True)
@options.selection
def monitor(vm: str, words: tuple[str, ...]) -> None:
    """Run COMMAND in the QEMU monitor of VM, as in `info registers`. `help` lists the commands."""
    jobs, job = ready_job()
    inspector = Inspector(jobs, job, TerminalReporter())
    click.echo(inspector.monitor(parse_target(vm, job), " ".join(words)), nl=False)


COMMANDS: list[click.Command] = [dump, monitor]
