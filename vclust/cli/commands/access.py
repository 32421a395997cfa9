"""`cp`, `nc` and `console`."""

import re

import click

from ...guest.command import CONSOLE
from ...jobs.vm_sets import parse_target, parse_targets
from ...model.errors import UsageError
from .. import options
from ..foreground import join, join_terminal
from ..job_selection import chosen_job, reachable, ready_job
from ..output.log_files import print_text
from ..output.messages import TerminalReporter


def _split(words: tuple[str, ...]) -> list[tuple[str | None, str]]:
    """Each word's VMs and path. Beside a `vmN:`, a word such as `a:b` is a file of this host."""
    numbered = [re.fullmatch(r"(vm[0-9\[][^/:]*):(.*)", it, re.DOTALL) for it in words]
    named = [re.fullmatch(r"([^/:]+):(.*)", it, re.DOTALL) for it in words]
    pairs = zip(numbered if any(numbered) else named, words, strict=True)
    return [(found[1], found[2]) if found else (None, word) for found, word in pairs]


@click.command()
@click.argument("words", nargs=-1, required=True, metavar="SOURCE... TARGET")
@click.option("--user", metavar="USER", help="Read and write as this user of the VM [root].")
@click.option("-r", "-R", "-a", is_flag=True, expose_value=False, hidden=True)
@options.selection
def cp(words: tuple[str, ...], user: str | None) -> None:
    """Copy files and trees, as `cp -R` does. A path in a VM is VM:PATH.

    A source may be a pattern. From a set of several VMs, each gets its own directory in TARGET.

    \b
      vclust cp src 'vm[0-3]:/opt'
      vclust cp vm0:/var/log logs
      vclust cp 'vm[0-3]:/out/*.csv' results
    """
    from ...client.copy.fetches import Source
    from ...client.copy.transfer import Copier

    *sources, (vms, target) = _split(words)
    if not sources or any((vm is None) == (vms is None) for vm, _ in sources):
        raise UsageError("give sources and a target, with VM: before one side, as in: src vm0:/opt")
    _, job = ready_job()
    copier = Copier(job, user, TerminalReporter())
    if vms:
        copier.to_vms([path for _, path in sources], parse_targets(vms, job), target)
        return
    sets = [(parse_targets(vm, job), path) for vm, path in sources if vm]
    copier.from_vms([Source(it, path, len(some) > 1) for some, path in sets for it in some], target)


@click.command()
@click.argument("vm")
@click.argument("port", type=click.IntRange(1, 65535))
@click.option("--patient", is_flag=True, help="Wait up to 60 s for the port to open.")
@options.selection
def nc(vm: str, port: int, patient: bool) -> int:
    """Connect stdin and stdout to a TCP port of VM. The status is 1 if nothing listens there."""
    from ...client.ssh import connection

    _, job = ready_job()
    rank = parse_target(vm, job)
    return join(job, rank, connection(job, rank, port, patient))


@click.command()
@click.argument("vm", default="vm0")
@click.option("-l", "--log", is_flag=True, help="Print what it has shown so far.")
@options.selection
def console(vm: str, log: bool) -> int:
    """Join the serial console of VM, also while it boots. Ctrl-] leaves it."""
    jobs, job = chosen_job()
    rank = parse_target(vm, job)
    if log:
        print_text(jobs.console_logs(job, rank))
        return 0
    return join_terminal(reachable(jobs, job), rank, [CONSOLE], f"the console of {vm}")
