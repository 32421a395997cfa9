"""What a round has left behind, and the recovery that the manual gives for a crash."""

import stat
import time

from tests.support.lab.cluster import USERS

from . import census
from .arena import PLAYERS

# What vclust keeps between jobs on purpose: caches, their locks, and a private etcd's data.
_KEPT = {"warm", "probes", "etcd", "locks"}
_ROOTS = ("helper", "slurmstepd", "sge_shepherd")
_STAGING = "home/*/.local/share/vclust/images/.staging/*"
_SLURMS_RETRY = 90  # a slurmstepd that was cut off reports its end again after a minute


def _processes(arena):
    for process in census.everyone(arena).values():
        if process.uid in map(USERS.get, PLAYERS) or process.role in _ROOTS:
            yield "process", process.command[:120]


def _files(arena, host):
    root = arena.root_of(host)
    for path in (*root.glob("tmp/**/*"), *root.glob("var/tmp/**/*"), *root.glob("run/vclust*/*")):
        top, *below = str(path.relative_to(root)).removeprefix("var/").split("/")[1:]
        if path.is_socket():
            yield "socket", f"{host}:{path.relative_to(root)}"
        elif top.startswith("vclust") and (not below or below[0] in _KEPT):
            continue
        elif not (path.is_dir() and len(below) == 1) and not stat.S_ISLNK(path.lstat().st_mode):
            yield "scratch file", f"{host}:{path.relative_to(root)}"


def _on_hosts(arena):
    yield from _processes(arena)
    yield from (("cgroup", path.name) for path in arena.job_cgroups())
    for host in arena.hosts:
        yield from _files(arena, host)
        yield from (("mount", f"{host}:{it}") for it in arena.mounts(host) - arena.own_mounts[host])
    for host in arena.nodes:
        yield from (("device", f"{host}:{name}") for name in arena.devices(host))
    for path in arena.private_keys():
        yield "key", str(path.relative_to(arena.root_of()))
    for path in arena.root_of().glob(_STAGING):
        yield "half-made image", str(path.relative_to(arena.root_of()))
    for line in arena.as_root(arena.LIST_BUSY).splitlines() if arena.is_scheduled else ():
        yield "job or node", " ".join(line.split())


def find(arena, seconds):
    """Pairs of a kind and a thing."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            found = list(_on_hosts(arena))
        except FileNotFoundError as error:
            found = [("scratch file", error.filename)]
        is_completing = any(kind == "job or node" and " CG " in it for kind, it in found)
        if not found or time.monotonic() > deadline + _SLURMS_RETRY * is_completing:
            return found + [("key", key) for key in arena.lasting_keys()]
        time.sleep(0.5)


def recover(arena):
    """`gc` wherever a user has been, and with the plugin a cluster on each node."""
    arena.as_root(f"find /{_STAGING} -exec touch -hd '2 days ago' {{}} + || :")  # gc waits a day
    for user in PLAYERS:
        for host in arena.hosts if arena.is_scheduled else [arena.desk]:
            arena.sh("vclust gc", user=user, host=host)
    if arena.is_slurm and arena.is_site:
        count = len(arena.nodes)
        arena.sh(f"vclust alloc -N{count} host:{count} -- true")
