"""Lends PCI devices to jobs, by whole IOMMU groups, and takes them back.

A group has a marker from before its first change until it is back with its drivers, and is lent
only while it has none. So whatever a crash or a stubborn process leaves, nobody else gets it.
"""

import os
import resource
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from itertools import product
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

from ..config.site_networks import Pool
from ..model.errors import UsageError, VclustError, os_errors_as
from ..system.handles import Handle
from . import audit, iommu
from .iommu import DEVICES, NODES, VFIO, driver_of
from .markers import Marker, locked_marker, peek, peek_all
from .messages import Lent
from .programs import run

LOANS = Path("/run/vclust/pci")
_DRIVERS = DEVICES.parent / "drivers"
_SECONDS = 20  # for a driver, and for another helper
_WRITER_SECONDS = 3
_SPARE_MEMORY = 1024  # MiB that a QEMU may lock beyond its guest's memory


def lend(borrower: Marker, uid: int, pools: Mapping[str, Pool], vm_count: int) -> Lent:
    """Give each VM its count of each kind. After a failure, `take_back` undoes what was done."""
    if not pools:
        raise UsageError("on this host, the resource set has no devices.")
    groups: list[list[str]] = [[] for _ in range(vm_count)]
    for kind, pool in pools.items():
        for index, group in enumerate(_reserve(borrower, kind, pool, vm_count * pool.count)):
            groups[index // pool.count].append(group)
    if not (_DRIVERS / VFIO).exists():
        run("modprobe", VFIO)
    return [[_grant(group, uid) for group in own] for own in groups]


def allow_locking(pid: int, memory: int) -> None:
    """Let a process's QEMUs lock that many MiB each. VFIO locks all of a guest's memory."""
    most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    least = min(memory << 20, most) + (_SPARE_MEMORY << 20)
    limits = resource.prlimit(pid, resource.RLIMIT_MEMLOCK)
    soft, hard = (least if 0 <= limit < least else limit for limit in limits)
    resource.prlimit(pid, resource.RLIMIT_MEMLOCK, (soft, hard))


def take_back() -> set[Path]:
    """Return each group whose job is over, if it can be. Name the jobs of those that cannot."""
    left, due = set(), [*filter(_is_due, peek_all(LOANS))]
    for step, found in product((_revoke, _restore), due):  # resets may outlast this helper
        try:
            with locked_marker(found.name, _SECONDS, LOANS) as loan:
                if _is_due(loan):
                    step(loan)
        except (VclustError, OSError) as error:
            left.add(Path(found.notes.borrower))
            audit.refused(None, f"IOMMU group {found.name} stays out of use: {error}")
    return left


def _is_due(loan: Marker) -> bool:
    """Whether its job is over. A dead launcher shows that even if no helper has run since."""
    if not loan.notes.borrower:
        return False
    path = Path(loan.notes.borrower)
    job = peek(path.name, path.parent)
    return not job or job.notes.is_over or not (job.notes.launcher and job.notes.launcher.alive)


def _reserve(borrower: Marker, kind: str, pool: Pool, count: int) -> list[str]:
    """Record that many free groups as the borrower's, with all that `_restore` needs."""
    groups, obstacles = list[str](), ""
    for address in pool.addresses:
        if len(groups) == count:
            break
        try:
            group = iommu.group_of(address)
            with locked_marker(group, _SECONDS, LOANS) as loan:
                if _is_due(loan):
                    raise UsageError(f"{address} is not back from its last job yet.")
                if loan.notes.borrower:
                    continue
                iommu.check_companions(address, pool)
                if pool.withheld:
                    iommu.check_for_slurm(address)
                with _alone_with(group):
                    drivers = {it: (driver_of(it), _override(it)) for it in iommu.members(group)}
                loan.save(borrower=str(borrower.path), drivers=drivers)
            groups.append(group)
        except UsageError as error:
            obstacles += f" {error}"
    if len(groups) < count:
        raise UsageError(
            f"{len(groups)} of the {count} `{kind}` devices needed are free.{obstacles}"
        )
    return groups


def _grant(group: str, uid: int) -> list[str]:
    with locked_marker(group, _SECONDS, LOANS) as loan:
        for address, (driver, _) in loan.notes.drivers.items():
            if driver != VFIO:
                _write(loan, DEVICES / address / "driver_override", VFIO)
                if driver:
                    _write(loan, _DRIVERS / driver / "unbind", address)
                _write(loan, _DRIVERS / VFIO / "bind", address)
        if os.path.exists("/run/udev/control"):  # udev would give the new node back to root
            run("udevadm", "settle")
        with _alone_with(group):
            _give_node(group, uid)
        return list(loan.notes.drivers)


def _revoke(loan: Marker) -> None:
    with suppress(FileNotFoundError):
        _give_node(loan.name, 0)


def _restore(loan: Marker) -> None:
    """Undo as much of `_grant` as has been done, and as is not undone yet."""
    if writer := loan.notes.writer:  # which a killed helper may just have started
        writer.wait(time.monotonic() + _WRITER_SECONDS)
        if writer.alive:
            raise VclustError("a driver is still busy with it.")
    _revoke(loan)
    present = [it for it in iommu.members(loan.name) if it in loan.notes.drivers]
    with _alone_with(loan.name):  # else unbinding would wait for as long as the user likes
        for address in present:
            if driver_of(address) == VFIO and (DEVICES / address / "reset").exists():
                _write(loan, DEVICES / address / "reset", "1")
        for address in present:
            driver, override = loan.notes.drivers[address]
            if driver_of(address) == VFIO != driver:
                _write(loan, _DRIVERS / VFIO / "unbind", address)
            _write(loan, DEVICES / address / "driver_override", override)
            if driver and not driver_of(address) and (_DRIVERS / driver).exists():
                _write(loan, _DRIVERS / driver / "bind", address)
    loan.remove()


def _override(address: str) -> str:
    return (DEVICES / address / "driver_override").read_text().strip().replace("(null)", "")


def _give_node(group: str, uid: int) -> None:
    os.chown(NODES / group, uid, 0)
    os.chmod(NODES / group, 0o600)  # which also voids any ACL that its last owner has set


@contextmanager
def _alone_with(group: str) -> Iterator[None]:
    """Hold a group open, if VFIO has it. That fails while anyone has it or one of its devices."""
    with os_errors_as(UsageError, f"cannot open {NODES / group}"):
        node = (NODES / group).open("rb") if (NODES / group).exists() else nullcontext()
    with node:
        yield


def _write(loan: Marker, path: Path, text: str) -> None:
    """Write to sysfs in a child, since a driver can block that for ever, and past any signal."""
    child = Popen(["tee", path], stdin=PIPE, stdout=DEVNULL, stderr=PIPE, env={"PATH": os.defpath})
    loan.save(writer=Handle.of(child.pid))
    try:
        said = child.communicate(f"{text}\n".encode(), _SECONDS)[1]
    except TimeoutExpired:
        said = f"{path}: no answer within {_SECONDS} s, so the host may be using it".encode()
    if child.returncode != 0:
        raise VclustError(f"a driver has refused {text}: {os.fsdecode(said).strip()}.")
