"""What a host lacks, and fetching it."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..config.settings import Settings
from ..model.errors import UsageError
from ..model.findings import OK, WARNING, Finding
from ..model.report import Reporter
from ..model.units import format_bytes
from ..system.directories import make_directory
from ..system.files import disk_usage, locked, remove_tree
from . import bundle, lookup
from .apt import Apt
from .catalogue import OVMF, Program
from .dnf import Dnf
from .packages import DOWNLOAD_SECONDS, PackageManager
from .store import Store

CHECK = "fetch"
_WORK = "packages"


def _titles(programs: Sequence[Program]) -> str:
    return ", ".join(program.title for program in programs)


def is_missing(settings: Settings, program: Program, trusts_host: bool = True) -> bool:
    """Whether no copy of it works. One that the settings name is the user's own business."""
    if lookup.configured(settings, program):
        return False
    if trusts_host and _host_has(settings, program):
        return False
    store = Store(settings)
    found = store.bundle_of(program)
    return not found or not store.is_whole(found) or bool(_fault_in(found, program))


@contextmanager
def alone(settings: Settings, reporter: Reporter) -> Iterator[None]:
    """Fetch within this. On other hosts, others may fetch meanwhile, which does no harm."""
    reporter.progress("waiting for another `vclust doctor --fix`")
    with locked(settings.local("locks") / "programs", DOWNLOAD_SECONDS, "another doctor --fix"):
        remove_tree(settings.local(_WORK))  # what a fetch that was killed has left
        Store(settings).tidy()
        reporter.progress("looking for what is missing")
        yield


def fetch(settings: Settings, programs: Sequence[Program], reporter: Reporter) -> list[Finding]:
    """Fetch those that can be, and warn of each other one. After an error, nothing has changed."""
    store = Store(settings)
    with _package_manager(settings, programs, reporter) as manager, store.new_bundle() as new:
        packages = {it: name for it in programs if (name := manager.package_of(it))}
        lacking = (it for it in programs if it not in packages and is_missing(settings, it))
        faults = dict.fromkeys(lacking, "is in none of this host's repositories")
        if packages:
            reporter.notice(f"fetching {_titles([*packages])} into {store.path}")
            files = manager.download_with_needs(sorted(set(packages.values())))
            manager.unpack(files, new / "root", bundle.needed_by([*packages]))
            reporter.progress("trying the programs")
            for program, name in packages.items():
                bundle.add_command(new, program)
                fault = _fault_in(new, program)
                faults[program] = fault and f"from the package {name} {fault}"
        findings = [
            Finding(CHECK, WARNING, f"{it.title} {fault}", it.otherwise)
            for it, fault in faults.items()
            if fault
        ]
        if sound := [it for it in packages if not faults[it]]:
            done = store.put_to_use(new, [file.name for file in files], sound)
            detail = f"{_titles(sound)}: {format_bytes(disk_usage(done))} in {store.path}"
            findings.insert(0, Finding(CHECK, OK, detail))
    lookup.is_fit.cache_clear()
    return findings


def _host_has(settings: Settings, program: Program) -> bool:
    if program is OVMF:
        return bool(lookup.uefi_builds("/usr/share"))
    own = lookup.hosts_own(settings, program)
    return own is not None and not lookup.fault_of(program, own)


def _fault_in(place: Path, program: Program) -> str:
    if program is OVMF:
        return "" if lookup.uefi_builds(place / "root/usr/share") else "needs SMM"
    command = place / "bin" / program.name
    return lookup.fault_of(program, str(command)) if os.path.lexists(command) else "is missing"


@contextmanager
def _package_manager(
    settings: Settings, programs: Sequence[Program], reporter: Reporter
) -> Iterator[PackageManager]:
    """Its lists and downloads are on the host's own disk, where they count against no quota."""
    # Each family can have the other's tool installed.
    has_apt = shutil.which("apt-get") and os.path.exists("/etc/debian_version")
    if not has_apt and not shutil.which("dnf"):
        raise UsageError(
            f"cannot fetch {_titles(programs)}: this host has neither apt-get nor dnf.",
            "Install them in another way, and put them on your PATH.",
        )
    # A new name, since the apt of a fetch that was killed may still write in the old one.
    work = make_directory(settings.local(_WORK) / os.urandom(6).hex())
    try:
        yield (Apt if has_apt else Dnf)(work, reporter)
    finally:
        remove_tree(work)
