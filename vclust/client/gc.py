"""Clearing what crashes have left on this host, and trimming what vclust keeps between jobs."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..batch.backends import backends_in_use
from ..config.settings import Settings, load_settings
from ..images.build_cache import BuildCache
from ..images.cache import IN_USE_SECONDS, KEPT_ENTRIES, Cache
from ..images.repository import Images
from ..jobs.cluster_dir import ClusterDirectory, clear_dead_agents, launcher_paths
from ..model.errors import Unreachable
from ..model.report import Reporter
from ..programs.store import Store
from ..system.files import disk_usage, entries, remove_tree
from ..vm import warm
from ..vm.storage import scratch


class Garbage(NamedTuple):
    kind: str  # cluster, keys, etcd, snapshot, cache, programs or image
    path: str  # of `keys`, the job's in etcd
    bytes: int
    processes: int = 0


def collect_garbage(everything: bool, dry_run: bool, reporter: Reporter) -> Iterator[Garbage]:
    """Remove and yield what nothing needs. What a living job uses is never removed."""
    settings = load_settings()
    yield from _clusters(settings, dry_run, reporter)
    for manager in backends_in_use(settings):
        if not dry_run:
            manager.write_off_lost()
        try:
            yield from (Garbage("keys", key, 0) for key in manager.release_orphans(dry_run))
        except Unreachable as error:
            reporter.notice(f"keys are left for later: {error}")
    if everything and (damaged := settings.local("etcd") / "data.damaged").exists():
        yield Garbage("etcd", str(damaged), disk_usage(damaged))
        if not dry_run:
            remove_tree(damaged)
    room = 0 if everything else settings.warm_cache_size << 20
    for cache in scratch.warm_caches(settings):
        yield from _of("snapshot", warm.trim(cache, room, dry_run))
    keep = 0 if everything else KEPT_ENTRIES
    for kind in ("images", "kernels"):
        yield from _of("cache", Cache(settings, kind).trim(keep, dry_run))
    yield from _of("programs", Store(settings).trim(dry_run))
    builds = BuildCache(settings)
    if (freed := builds.trim(everything, dry_run)) is not None:
        yield Garbage("cache", str(builds.root), freed)
    timeout = {"timeout": IN_USE_SECONDS} if everything else {}
    yield from _of("image", Images(settings).own.purge(dry_run=dry_run, **timeout))


def _of(kind: str, removed: Iterable[tuple[Path, int]]) -> Iterator[Garbage]:
    return (Garbage(kind, str(path), size) for path, size in removed)


def _clusters(settings: Settings, dry_run: bool, reporter: Reporter) -> Iterator[Garbage]:
    """Clear the directories whose launcher or node agent is dead, and their processes."""
    paths = [*launcher_paths(settings), *entries(settings.local("nodes"))]
    found = [
        Garbage("cluster", str(it.path), disk_usage(it.path), len(it.processes()))
        for it in ClusterDirectory.abandoned(paths)
    ]
    if not dry_run:
        for manager in backends_in_use(settings):
            manager.sweep()
        clear_dead_agents(settings.local_dir)
    for garbage in found:
        if dry_run or not Path(garbage.path).exists():
            yield garbage
        else:
            reporter.notice(f"{garbage.path} stays until etcd has heard of its job's end.")
