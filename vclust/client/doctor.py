"""Checks of this host, or of a scheduler's."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..admin.doctor import etcd, machine, pci, programs, reach, site
from ..batch.backends import backend_for_allocation
from ..batch.manager import Visit
from ..config.settings import Settings, load_settings
from ..model.findings import FAILURE, OK, WARNING, Finding, examine
from ..model.report import Reporter
from ..system import codec, spawn
from ..system.directories import make_directory
from ..system.files import refresh
from ..system.machine import limits
from .templates import template_problems

_CORRECT = "Correct that file."
_MTUS = "mtus"  # the check of a node's entry that is only for `check_nodes`: JSON, by network


def fix_host(backend: str | None, update: bool, reporter: Reporter) -> list[Finding]:
    """Fetch the programs that this host lacks, and those that a scheduler's hosts may lack."""
    manager = backend_for_allocation(load_settings(), backend)
    return programs.fix(manager.settings, not manager.runs_here, update, reporter)


def check_host(backend: str | None, token: str | None = None) -> Iterator[Finding]:
    """Check this host. A compute node gets a `token`: a directory that it should share."""
    found: list[Settings] = []

    def read() -> str:
        found.append(load_settings())
        return "config.yaml and batch.yaml are valid, or absent"

    yield from examine("settings", read, _CORRECT)
    if not found:
        return
    manager = backend_for_allocation(found[0], backend)
    settings = manager.settings
    holds_vms = manager.runs_here or token is not None
    if token is None:
        yield from examine("templates", _templates, _CORRECT)
        yield from machine.check_tiny(settings)
    if holds_vms:
        yield from machine.check_vms(settings)
    yield from programs.check_programs(settings, token is None, holds_vms)
    yield from machine.check_room(settings)
    if token is not None:
        yield _sharing(Path(token))
        yield from reach.check_ports(Path(token))
        yield from reach.check_interface(settings)
        yield _limits()
    yield from etcd.check_etcd(settings, holds_vms)
    yield from site.check_helper(settings.batch)
    yield from manager.diagnose()
    mtus: dict[str, int] = {}
    if holds_vms:
        yield from site.check_networks(settings.batch, mtus)
        yield from pci.check_devices(settings.batch)
    if token is not None and mtus:
        yield Finding(_MTUS, OK, codec.encode(mtus).decode())


def check_nodes(
    backend: str | None, hosts: str | None, options: Sequence[str]
) -> dict[str, list[Finding]]:
    settings = load_settings()
    manager = backend_for_allocation(settings, backend)
    with (
        tempfile.TemporaryDirectory(
            "", ".doctor-", make_directory(settings.job_dir), True
        ) as token,
        reach.calling_nodes(Path(token), manager.ports, manager.addresses),
    ):
        argv = [*spawn.module("vclust"), "doctor", "--json", "--backend", manager.name]
        visits = manager.visit([*argv, "--token", token], hosts, options)
    findings = {host: findings_of(visit) for host, visit in visits.items()}
    if all(it.check == "node" for of_host in findings.values() for it in of_host):  # none was seen
        findings = {
            host: [it._replace(status=FAILURE) for it in findings[host]] for host in findings
        }
    mtus = {}
    for host, of_host in findings.items():
        if of_host and of_host[-1].check == _MTUS:
            mtus[host] = codec.decode(of_host.pop().detail.encode(), dict[str, int])
    for host, finding in site.compare_networks(mtus):
        findings[host].append(finding)
    of_site = list(manager.diagnose_site(options))
    return {host: [*of_host, *of_site] for host, of_host in findings.items()}


def _limits() -> Finding:
    if low := limits.too_low():
        fix = "Raise that here, as Slurm passes your limits on, or in slurmd's unit."
        return Finding("limits", WARNING, f"a job has only {' and '.join(low)}", fix)
    return Finding("limits", OK, "they leave room for a small job")


def _templates() -> Iterator[Finding]:
    found = template_problems()
    for name, problems in found.items():
        if problems:
            text = problems[0].message.removesuffix(".") if problems[0].hint else str(problems[0])
            yield Finding("templates", WARNING, text, f"See: vclust template show {name}")
    yield Finding("templates", OK, f"{sum(not it for it in found.values())} are valid")


def _sharing(token: Path) -> Finding:
    refresh(token.parent)
    if os.path.exists(token):
        return Finding("job-dir", OK, f"{token.parent} is shared with the submitting host")
    fix = "Set `job-dir` in config.yaml, or VCLUST_JOB_DIR, to a place that all hosts share."
    return Finding(
        "job-dir", FAILURE, f"{token.parent} is not shared with the submitting host", fix
    )


def findings_of(visit: Visit) -> list[Finding]:
    """Find a node's report in its output, between what a prolog and an epilog may print."""
    try:
        records, _ = json.JSONDecoder().raw_decode(visit.output, visit.output.index("[\n"))
        return [Finding(*map(record.get, Finding._fields)) for record in records]
    except ValueError:
        install = "Install vclust at the same path on every node, or on storage that they share."
        return [
            Finding("node", WARNING if visit.fix else FAILURE, visit.fault, visit.fix or install)
        ]
