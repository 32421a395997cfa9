"""`vm display`."""

import sys

import click

from ....client.forward.ports import parse_access
from ....jobs.vm_sets import parse_target
from ... import options
from ...job_selection import chosen_job, complete_vm, reachable
from ...output.messages import TerminalReporter
from ...output.tables import print_json
from ..forward import access_options


@click.command()
@click.argument("vm", default="vm0", shell_complete=complete_vm)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="Listen on this port; 0 is any [5900 + the VM's rank].",
)
@access_options
@options.as_json
@options.selection
def display(
    vm: str,
    port: int | None,
    users: tuple[str, ...],
    public: bool,
    address: str | None,
    as_json: bool,
) -> None:
    """Give the screen of VM to a VNC viewer on this host, until Ctrl-C or the job's end.

    It prints where to connect, and works while the VM boots. As with `forward`, the port listens
    on loopback and serves only you. There is no password, so whoever is served has the VM's
    keyboard. A VM without a disk image needs `remote-display: vnc` in its template.
    """
    from ....client.forward.forwarder import forwarding
    from ....client.forward.screens import screen_port

    access, reporter = parse_access(address, users, public), TerminalReporter()
    jobs, job = chosen_job()
    rank, job = parse_target(vm, job), reachable(jobs, job)
    wanted = screen_port(job, rank, port, access)
    with forwarding(job, [wanted], access, reporter) as (used,):
        if as_json:
            print_json(used)
        else:
            click.echo(f"vnc://{used.local}")
        sys.stdout.flush()
        job = jobs.wait(job, None)
    reporter.notice(job.end_message)
