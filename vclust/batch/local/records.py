"""Upkeep of local jobs' records: after a crash, and when they expire."""

import time

from ...config.settings import Settings
from ...jobs.cluster_dir import ClusterDirectory, cluster_path, job_directory_of
from ...jobs.directory import JobStore
from ...model.errors import VclustError
from ...system.debug_log import ignored
from ...system.files import remove_tree
from .registrar import Registrar

_EXPIRED_AT_ONCE = 256


def clear(settings: Settings, authority: Registrar, cluster: ClusterDirectory) -> None:
    """Finish for a launcher that did not. If etcd is out of reach, a later command tries again."""
    try:
        cluster.end_processes(settings.grace_period)
        directory, job, known = job_directory_of(cluster.path), cluster.recorded_job(), None
        if directory and job:
            known = directory.read()
            directory.forget_key()
            job = known if known and known.state.ended else (known or job).as_lost(time.time())
            if not known:  # it never got as far as being a job
                remove_tree(directory.path)
            elif job != known:
                with ignored(VclustError):  # it shows as lost all the same
                    directory.write(job)
        authority.release(cluster.path.name, job, keep_record=bool(known))
        cluster.remove()
    except VclustError:
        return
    finally:
        cluster.unlock()


def forget_expired(store: JobStore, ids: list[str]) -> None:
    """Each new job looks at the oldest few, which keeps up at a cost that does not grow."""
    for directory in map(store.directory, filter(store.is_old, ids[:_EXPIRED_AT_ONCE])):
        with ignored(VclustError):
            job = directory.read()
            if not job or not cluster_path(job).exists():
                remove_tree(directory.path)
