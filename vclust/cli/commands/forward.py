"""`forward`."""

import sys

import click

from ...client.forward.ports import chosen_ports, parse_access, parse_port
from ...system.machine.resources import allow_many_files
from .. import options
from ..job_selection import ready_job
from ..output.messages import TerminalReporter
from ..output.tables import print_json, print_table

access_options = options.group(
    click.option(
        "--allow",
        "users",
        metavar="USER",
        multiple=True,
        help="Serve this user too. May be repeated.",
    ),
    click.option("--public", is_flag=True, help="Serve everyone who can reach the port."),
    click.option(
        "--address", metavar="IP", help="Listen here; other than loopback needs --public."
    ),
)


def _complete(ctx: click.Context, param: click.Parameter, begun: str) -> list[str]:
    from ...client.forward.completion import port_words

    return port_words(begun, ctx.meta.get("job_id"), ctx.meta.get("job_name"))


@click.command()
@click.argument("ports", nargs=-1, metavar="[[LOCAL:]VM:PORT...]", shell_complete=_complete)
@access_options
@options.as_json
@options.selection
def forward(
    ports: tuple[str, ...], users: tuple[str, ...], public: bool, address: str | None, as_json: bool
) -> None:
    """Bring ports of VMs to this host, until Ctrl-C or the job's end. It needs no sshd.

    With no argument, forward the `ports` of the job's Compose file. A port listens on loopback and
    serves only you. LOCAL is PORT if left out; one that is 0, taken or privileged is replaced by a
    free one. Write PORT/udp for UDP.

    \b
      vclust forward vm0:8888
      vclust forward 8080:web:80 5353:dns:53/udp
    """
    from ...client.forward.forwarder import forwarding

    access, reporter = parse_access(address, users, public), TerminalReporter()
    for text in ports:  # before any wait for the job
        parse_port(text)
    jobs, job = ready_job()
    allow_many_files()
    with forwarding(job, chosen_ports(job, ports, access, reporter), access, reporter) as used:
        if as_json:
            print_json(used)
        else:
            rows = ((it.local, it.remote, it.vm) for it in used)
            print_table([("LOCAL", "TO", "VM"), *rows], spare=["VM"])
        sys.stdout.flush()
        job = jobs.wait(job, None)
    reporter.notice(job.end_message)
