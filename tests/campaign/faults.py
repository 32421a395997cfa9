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
from vclust.model.errors import Cause

from . import census, supplies
from .arena import ARENAS, MEMBERS


def _where(test):
    return tuple(name for name, layout in ARENAS.items() if test(layout))


ALL = tuple(ARENAS)
SLURM = _where(lambda it: it.scheduler == "slurm")
GRID = _where(lambda it: it.scheduler == "grid")
SITES = _where(lambda it: it.is_site)
_SEARCH_SECONDS = 15


class Missed(Exception):
    """There was nothing to hit."""


class Kind(NamedTuple):
    """The tolerances are for the job that is aimed at, or with `is_shared` for every job."""

    make: Callable  # of the arena, the job and a choice: a context manager that names its victim
    arenas: tuple[str, ...] = ALL
    causes: tuple[Cause, ...] = ()  # by one of which vclust must name it
    fatal_in: str = ""  # the stages in which a job may fail by it
    disturbs: bool = False  # commands may fail while it lasts
    lasts: bool = True
    is_shared: bool = False
    may_stay: bool = False
    strands: bool = False  # things may be left until the recovery that the manual gives
    aftermath: float = 3  # seconds in which what it has broken may still show
    lock: str = ""  # faults with the same one take turns
    fatal_for: Callable = lambda plan: False  # jobs that may fail by it in any stage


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


def _await_id(arena, job, choice):
    """The scheduler's id of the job, once that has a launcher."""
    for victim in _await_victim(arena, job, "launcher", choice):
        ids = {census.scheduler_id(it.variables) for it in census.of_job(arena, job.tag)} - {None}
        if ids and victim.is_alive:
            return min(ids)
    raise Missed


@contextmanager
def _cancel(arena, job, choice):
    arena.cancel(job_id := _await_id(arena, job, choice))
    yield job_id


@contextmanager
def _requeue(arena, job, choice):
    job_id = _await_id(arena, job, choice)
    if not arena.as_root(f"! scontrol requeue Incomplete {job_id} || echo done"):
        raise Missed
    yield job_id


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
        arena.as_root(f"slurmctld -f {arena.slurm_dir}/slurm.conf")
        eventually(lambda: "UP" in arena.as_root("scontrol ping || :"), 120)


@contextmanager
def _restart_master(arena, job, choice):
    arena.kill_master()
    try:
        yield "sge_qmaster"
    finally:
        arena.start_master()


@contextmanager
def _lose_registry(arena, job, choice):
    next(_await_victim(arena, job, "skopeo", choice))
    time.sleep(choice % 10 / 50)
    (victim,) = (it for it in census.everyone(arena).values() if it.role == "registry")
    victim.send(signal.SIGKILL)
    try:
        yield "the registry"
    finally:
        supplies.start_registry(arena)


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


_ANY = "starting running resting ending"
_VICTIMS = {  # where each runs, and how its loss is named
    "client": (ALL, (Cause.LAUNCHER,)),  # until its launcher has taken over, it is that
    "launcher": (ALL, (Cause.LAUNCHER,)),
    "node agent": (ALL, (Cause.NODE_AGENT, Cause.DRIVES)),
    "QEMU": (ALL, (Cause.QEMU, Cause.DRIVES)),
    "virtiofsd": (_where(lambda it: it.has_virtiofs), (Cause.QEMU, Cause.DRIVES)),
    "skopeo": (ALL, (Cause.REGISTRY,)),
    "helper": (SITES, (Cause.HELPER,)),
    "slurmstepd": (SLURM, (Cause.HOST, Cause.NODE_AGENT, Cause.LAUNCHER, Cause.DRIVES)),
    "sge_shepherd": (GRID, (Cause.NODE_AGENT, Cause.LAUNCHER, Cause.DRIVES)),
}
KINDS = {}
for _role, (_arenas, _causes) in _VICTIMS.items():
    KINDS[f"SIGKILL {_role}"] = Kind(
        partial(_signal, _role, signal.SIGKILL),
        _arenas,
        _causes,
        fatal_in={"client": "starting", "helper": "starting", "skopeo": ""}.get(_role, _ANY),
        disturbs=_role == "client",
        lasts=False,
        strands=_role != "skopeo",
        # Its script's output goes through a client.
        fatal_for=lambda plan, role=_role: role == "client" and plan.has_script,
    )
    KINDS[f"SIGSTOP {_role}"] = Kind(
        partial(_signal, _role, signal.SIGSTOP),
        _arenas,
        (*_causes, Cause.GUEST) if Cause.QEMU in _causes else _causes,  # which then falls silent
        disturbs=_role == "node agent",
        fatal_in="starting" if _role in ("node agent", "helper", "slurmstepd") else "",
        may_stay=_role in ("launcher", "node agent", "QEMU"),
    )
_shared = partial(Kind, is_shared=True)
_outage = partial(_shared, strands=True)
_ETCD, _AWAY = (Cause.ETCD,), (Cause.SCHEDULER_AWAY,)
_CUT_OFF = (Cause.HOST, Cause.NODE_AGENT, Cause.LAUNCHER, Cause.ETCD, Cause.SCHEDULER, *_AWAY)
KINDS |= {
    "scancel": Kind(_cancel, SLURM, (Cause.CANCELLED,), _ANY, lasts=False),
    "scontrol requeue": Kind(_requeue, SLURM, (Cause.SCHEDULER,), _ANY, lasts=False),
    "qdel": Kind(_cancel, GRID, (Cause.LAUNCHER,), _ANY, lasts=False, strands=True),
    "loss of an etcd member": _shared(partial(_lose_members, 1), SITES, lock="etcd"),
    "loss of quorum": _outage(partial(_lose_members, 2), SITES, _ETCD, "starting", lock="etcd"),
    "loss of the only etcd": _outage(
        _kill_own_etcd, _where(lambda it: not it.is_site), _ETCD, "starting", lasts=False
    ),
    "loss of a host's network": _outage(
        _cut, (*SLURM, *GRID, "local-site"), _CUT_OFF, "starting", True, lock="net"
    ),
    "slurmctld restart": _shared(_restart_controller, SLURM, _AWAY, "starting", True, lock="ctl"),
    # Its hosts' daemons start again with it, and then take a minute to see that a job has ended.
    "sge_qmaster restart": _shared(
        _restart_master, GRID, (Cause.SCHEDULER, *_AWAY), "starting", True, aftermath=70, lock="ctl"
    ),
    "loss of the registry": _shared(_lose_registry, ALL, (Cause.REGISTRY,), lock="registry"),
    "token expiry": _shared(_expire_tokens, SITES, lasts=False, lock="etcd"),
    "compaction": _shared(_compact, SITES, lasts=False, lock="etcd"),
    "full disk": _outage(
        _fill_disk,
        ALL,
        (Cause.NO_SPACE,),
        "starting ending",
        True,
        lock="disk",
        fatal_for=lambda plan: plan.has_script or plan.has_disk,
    ),
}
