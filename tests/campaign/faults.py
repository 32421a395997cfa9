"""The kinds of fault: how each is made and healed, and what vclust may lose by it."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from tests.support.lab.cluster import USERS
from tests.support.user import eventually

from . import census
from .arena import ARENAS, MEMBERS

SLURM = ("slurm", "slurm-site")
SITES = ("local-site", "slurm-site")
_SEARCH_SECONDS = 15


class Missed(Exception):
    """There was nothing to hit."""


class Kind(NamedTuple):
    """The tolerances are for the job that is aimed at, or with `is_shared` for every job."""

    make: Callable  # of the arena, the job and a choice: a context manager that names its victim
    arenas: tuple[str, ...] = ARENAS
    cause: str = ""  # a pattern for the words by which vclust must name it
    fatal_in: str = ""  # the stages in which a job may fail by it
    disturbs: bool = False  # commands may fail while it lasts
    lasts: bool = True
    is_shared: bool = False
    may_stay: bool = False
    strands: bool = False  # things may be left until the recovery that the manual gives
    lock: str = ""  # faults with the same one take turns


def _await_victim(arena, job, role, choice):
    deadline = time.monotonic() + _SEARCH_SECONDS
    while job.stage != "over" and time.monotonic() < deadline:
        if found := [it for it in census.of_job(arena, job.tag) if it.role == role]:
            yield found[choice % len(found)]
        time.sleep(0.1)
    raise Missed


@contextmanager
def _signal(role, number, arena, job, choice):
    for victim in _await_victim(arena, job, role, choice):
        if role == "helper":  # most of its life is Python's start, which holds nothing
            time.sleep(choice % 10 / 15)
        if victim.send(number):
            break
    try:
        yield victim.command
    finally:
        victim.send(signal.SIGCONT)


@contextmanager
def _scancel(arena, job, choice):
    for victim in _await_victim(arena, job, "launcher", choice):
        ids = {it.variables.get("SLURM_JOB_ID") for it in census.of_job(arena, job.tag)} - {None}
        if ids and victim.is_alive:
            break
    arena.as_root(f"scancel {min(ids)} || :")
    yield min(ids)


@contextmanager
def _lose_members(count, arena, job, choice):
    members = [MEMBERS[(choice + step) % len(MEMBERS)] for step in range(count)]
    is_frozen, victims = choice // len(MEMBERS) % 2, []
    for process in census.everyone(arena).values():
        if process.role == "etcd" and any(f"--name m{n} " in process.command for n in members):
            victims.append(process)
            process.send(signal.SIGSTOP if is_frozen else signal.SIGKILL)
    assert len(victims) == count
    try:
        yield f"{members} {'stopped' if is_frozen else 'killed'}"
    finally:
        if is_frozen:
            for victim in victims:
                victim.send(signal.SIGCONT)
        else:
            eventually(lambda: not any(victim.is_alive for victim in victims))
            arena.start_members(members)
        arena.as_etcd_admin('client.read("/vclust/")')


@contextmanager
def _kill_own_etcd(arena, job, choice):
    """The user's on one machine, and under Slurm one of their jobs'."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    while job.stage != "over" and time.monotonic() < deadline:
        for process in census.everyone(arena).values():
            is_theirs = process.role == "etcd" and process.uid == USERS[job.plan.user]
            if is_theirs and process.send(signal.SIGKILL):
                yield process.command
                return
        time.sleep(0.1)
    raise Missed


@contextmanager
def _cut(arena, job, choice):
    host = arena.nodes[choice % len(arena.nodes)]
    arena.as_root("ip link set eth0 down", host)
    try:
        yield host
    finally:
        arena.as_root("ip link set eth0 up", host)


@contextmanager
def _restart_controller(arena, job, choice):
    (victim,) = (it for it in census.everyone(arena).values() if it.role == "slurmctld")
    victim.send(signal.SIGTERM)
    try:
        eventually(lambda: not victim.is_alive, 120)
        yield "slurmctld"
    finally:
        arena.as_root("slurmctld")
        eventually(lambda: "UP" in arena.as_root("scontrol ping || :"), 120)


@contextmanager
def _expire_tokens(arena, job, choice):
    """A new user makes etcd refuse every token. They also expire by age, after 10 s."""
    arena.as_etcd_admin(f"""from vclust.keystore.auth.accounts import Accounts
Accounts(client.connection).add_user("new{os.urandom(4).hex()}", "x", [])""")
    yield "all tokens"


@contextmanager
def _compact(arena, job, choice):
    arena.as_etcd_admin("""from vclust.keystore.operations import get
client.compact(client.transact([get("/")]).revision)""")
    yield "all history"


@contextmanager
def _fill_disk(arena, job, choice):
    """The shared homes or one host's /tmp, out of blocks or out of inodes, as past a quota."""
    host = arena.nodes[choice % len(arena.nodes)]
    place, what = ("home", "tmp")[choice // 3 % 2], ("blocks", "blocks", "inodes")[choice // 6 % 3]
    path = arena.root_of(host) / place
    before = os.statvfs(path)

    def shrink():
        now = os.statvfs(path)
        size = (now.f_blocks - now.f_bfree + 1) * now.f_frsize
        option = f"size={size}" if what == "blocks" else f"nr_inodes={now.f_files - now.f_ffree}"
        return arena.as_root(f"! mount -o remount,{option} /{place} || echo done", host)

    with (path / "filler").open("wb", buffering=0) as filler:
        eventually(shrink)  # which fails if it has grown since
        with suppress(OSError):
            for _ in range(1 << 16) if what == "blocks" else ():
                filler.write(bytes(4096))
    try:
        yield f"the {what} of /{place} on {host}"
    finally:
        limits = f"size={before.f_blocks * before.f_frsize},nr_inodes={before.f_files}"
        arena.as_root(f"mount -o remount,{limits} /{place}; rm /{place}/filler", host)


_CUT_OFF = "reach(?!ed its time)|no answer|host . failed|Slurm could not start|on . said nothing"
_ANY = "starting running resting ending"
_VICTIMS = {  # where each runs, and how its loss is named
    "client": (ARENAS, "launcher was killed"),  # until its launcher has taken over, it is that
    "launcher": (ARENAS, "launcher"),
    "node agent": (ARENAS, "node agent"),
    "QEMU": (ARENAS, "QEMU"),
    "helper": (SITES, "helper"),
    "slurmstepd": (SLURM, "slurmstepd|node agent|launcher"),
}
KINDS = {}
for _role, (_arenas, _cause) in _VICTIMS.items():
    KINDS[f"SIGKILL {_role}"] = Kind(
        partial(_signal, _role, signal.SIGKILL),
        _arenas,
        _cause,
        fatal_in={"client": "starting", "helper": "starting"}.get(_role, _ANY),
        disturbs=_role == "client",
        lasts=False,
        strands=True,
    )
    KINDS[f"SIGSTOP {_role}"] = Kind(
        partial(_signal, _role, signal.SIGSTOP),
        _arenas,
        f"{_cause}|no answer|within",
        disturbs=_role == "node agent",
        fatal_in="starting" * (_role in ("node agent", "helper", "slurmstepd")),
        may_stay=_role in ("launcher", "node agent", "QEMU"),
    )
_shared = partial(Kind, is_shared=True)
_outage = partial(_shared, strands=True)
KINDS |= {
    "scancel": Kind(_scancel, SLURM, "cancelled", _ANY, lasts=False),
    "loss of an etcd member": _shared(partial(_lose_members, 1), SITES, lock="etcd"),
    "loss of quorum": _outage(partial(_lose_members, 2), SITES, "etcd", "starting", lock="etcd"),
    "loss of the only etcd": _outage(
        _kill_own_etcd, ("local", "slurm"), "etcd", "starting", lasts=False
    ),
    "loss of a host's network": _outage(
        _cut, (*SLURM, "local-site"), _CUT_OFF, "starting", True, lock="net"
    ),
    "slurmctld restart": _shared(
        _restart_controller, SLURM, "Slurm", "starting", True, lock="slurmctld"
    ),
    "token expiry": _shared(_expire_tokens, SITES, lasts=False, lock="etcd"),
    "compaction": _shared(_compact, SITES, lasts=False, lock="etcd"),
    "full disk": _outage(_fill_disk, ARENAS, "No space left", "starting ending", True, lock="disk"),
}
