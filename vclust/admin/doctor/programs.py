"""The programs that a host lacks, and `doctor --fix`."""

import os
from collections.abc import Iterator
from functools import partial

from ...config.settings import Settings
from ...images.tiny.build import find_busybox, obtain_tiny
from ...model.findings import OK, WARNING, Finding, examine
from ...model.report import Reporter
from ...programs import fetching
from ...programs.catalogue import ETCD, FIX, PROGRAMS, Program
from ...programs.store import Store

_AGAIN = "Correct that, and run `vclust doctor --fix` again."


def check_programs(settings: Settings, submits: bool, holds_vms: bool) -> list[Finding]:
    def look() -> Iterator[Finding]:
        wanted = [
            it
            for it in _usable()
            if it is not ETCD  # which has checks of its own
            if (submits and it.is_on_login) or (holds_vms and it.is_on_nodes)
        ]
        if missing := [it for it in wanted if fetching.is_missing(settings, it)]:
            lacks = ", ".join(f"{it.title} (for {it.purpose})" for it in missing)
            yield Finding("programs", WARNING, f"missing, too old or broken: {lacks}", FIX)
        else:
            yield Finding("programs", OK, "none is missing")

    return examine("programs", look, FIX, WARNING)


def fix(settings: Settings, has_nodes: bool, update: bool, reporter: Reporter) -> list[Finding]:
    """Fetch what is missing. With `update`, also all that has been fetched before."""
    store = Store(settings)

    def is_wanted(program: Program) -> bool:
        # What this host has says nothing of the compute nodes.
        trusts_host = not (has_nodes and program.is_on_nodes)
        is_stale = update and store.bundle_of(program) is not None
        return is_stale or fetching.is_missing(settings, program, trusts_host)

    def fetch() -> list[Finding] | str:
        with fetching.alone(settings, reporter):
            wanted = list(filter(is_wanted, _usable()))
            return fetching.fetch(settings, wanted, reporter) if wanted else "no program is missing"

    with reporter.working():
        findings = examine(fetching.CHECK, fetch, _AGAIN)
        has_busybox = examine("", partial(find_busybox, settings), "")[0].status == OK
        if has_busybox and _can_run_vms():
            findings += examine(fetching.CHECK, partial(_tiny, settings, reporter), _AGAIN, WARNING)
    return findings


def _tiny(settings: Settings, reporter: Reporter) -> str:
    """Make it now, since that may take a download, and later there may be no network."""
    obtain_tiny(settings, "", reporter)
    return f"tiny and its kernel are in {settings.cache_dir}"


def _usable() -> tuple[Program, ...]:
    return PROGRAMS if _can_run_vms() else (ETCD,)


def _can_run_vms() -> bool:
    return os.uname().machine == "x86_64"
