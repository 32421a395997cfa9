"""`doctor`."""

import os
from collections.abc import Iterable

import click

from ...jobs.vm_sets import fold_names
from ...model.errors import UsageError
from ...model.findings import FAILURE, OK, Finding
from ...model.text import printable
from .. import options
from ..output.messages import TerminalReporter
from ..output.tables import print_json, print_labelled
from ..parsing import ForScheduler


def _print(finding: Finding, hosts: str = "") -> None:
    status = finding.status.upper() if finding.status == FAILURE else finding.status
    label = f"{status:9}{finding.check:13}"
    print_labelled(label, printable(hosts + finding.detail, "\n"))
    for line in printable(finding.fix and f"Fix: {finding.fix}", "\n").splitlines():
        click.echo(" " * len(label) + line)  # unbroken, as it may have a command to paste


def _print_folded(findings: dict[str, list[Finding]]) -> None:
    """A line for each check that hosts have passed, and one for each different fault."""
    alike: dict[Finding, list[str]] = {}
    for host, of_host in findings.items():
        faulty = {it.check for it in of_host if it.status != OK}
        for it in (it for it in of_host if it.status != OK or it.check not in faulty):
            alike.setdefault(it._replace(detail="") if it.status == OK else it, []).append(host)
    for finding, hosts in sorted(alike.items(), key=lambda pair: pair[0].status != OK):
        _print(finding, fold_names(hosts) + (": " if finding.detail else ""))


def _as_they_come(findings: Iterable[Finding], as_json: bool) -> Iterable[Finding]:
    for finding in findings:
        if not as_json:
            _print(finding)
        yield finding


@click.command(cls=ForScheduler, options_metavar="[OPTIONS] [--nodes [LIST]]")
@click.argument("hosts", required=False)
@click.option(
    "--nodes", is_flag=True, help="Check the compute nodes: all, or a LIST such as n[1-4]."
)
@click.option("--fix", is_flag=True, help="First fetch the missing programs, without root.")
@click.option("--update", is_flag=True, help="As --fix, and fetch anew what it fetched before.")
@click.option("--backend", metavar="NAME", help="Check for this backend, not the default one.")
@click.option("--token", hidden=True)
@options.as_json
def doctor(
    hosts: str | None,
    nodes: bool,
    fix: bool,
    update: bool,
    backend: str | None,
    token: str | None,
    as_json: bool,
    command: list[str],
    scheduler_args: tuple[str, ...],
) -> int:
    """Check this host, or the compute nodes, and say how to fix what is wrong.

    The status is 1 if a check fails. A warning limits vclust, and does not stop it. With --nodes,
    each node gets a short job, to which any other option is passed on.

    --fix takes QEMU, etcd and the rest from the distribution's packages, and keeps them in your
    home. vclust then uses them on each host that lacks its own.
    """
    from ...client.doctor import check_host, check_nodes, fix_host

    if command or (not nodes and (hosts or scheduler_args)):
        word = [*command, *scheduler_args, hosts][0]
        raise UsageError(
            f"doctor takes no {word}.", "To check compute nodes, write: --nodes [LIST]"
        )
    reporter, own = TerminalReporter(), list[Finding]()
    if fix or update:
        own += _as_they_come(fix_host(backend, update, reporter), as_json)
    if nodes:
        with reporter.working("checking the nodes"):
            of_nodes = check_nodes(backend, hosts, scheduler_args)
    else:
        own += _as_they_come(check_host(backend, token), as_json)
        of_nodes = {}
    findings = [(os.uname().nodename, it) for it in own]
    findings += [(host, it) for host in of_nodes for it in of_nodes[host]]
    if as_json:
        print_json([{"host": host, **it._asdict()} for host, it in findings])
    else:
        _print_folded(of_nodes)
    return int(any(it.status == FAILURE for _, it in findings))
