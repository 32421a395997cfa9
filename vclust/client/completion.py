"""Words for a shell's completion. Whatever goes wrong, there are only fewer of them."""

import os
from contextlib import closing

from ..batch.backends import backends_in_use
from ..config.settings import load_settings
from ..jobs.directory import JobDirectory
from ..jobs.record import Job
from ..model.definition import vm_name
from ..model.errors import VclustError
from ..system.debug_log import ignored

_ANSWER_SECONDS = 2


def job_words(kind: str | None) -> list[str]:
    """The words for jobs that have not ended: their names, and but for `job_name` their ids."""
    with ignored(VclustError, OSError):
        jobs = [job for manager in backends_in_use(load_settings()) for job in manager.recorded()]
        ids = [job.id for job in jobs if kind != "job_name"]
        return ids + [job.name for job in jobs if job.name]
    return []


def meant_jobs(job_id: str | None, job_name: str | None) -> list[Job]:
    """Those that have not ended, and that -j and -J leave."""
    if job_id is None and job_name is None:
        job_id = os.environ.get("VCLUST_JOB_ID") or None
    jobs = (it for each in backends_in_use(load_settings()) for it in each.recorded())
    return [it for it in jobs if job_id in (None, it.id, it.name) and job_name in (None, it.name)]


def vm_names(job_id: str | None, job_name: str | None) -> list[str]:
    names: list[str] = []
    with ignored(VclustError, OSError):
        for job in meant_jobs(job_id, job_name):
            names += map(vm_name, range(job.vm_count))
            names += JobDirectory.of(job).read_roster().ranks_by_name()
    return list(dict.fromkeys(names))


def snapshot_names(job_id: str | None, job_name: str | None) -> list[str]:
    from ..jobs import launcher_link
    from ..protocol.vm_calls import ListSnapshots

    with ignored(VclustError, OSError):
        for job in meant_jobs(job_id, job_name)[:1]:
            with closing(launcher_link.connect(job, _ANSWER_SECONDS)) as link:
                return [it.name for it in link.call(ListSnapshots(), lambda _: None)]
    return []


def template_names() -> list[str]:
    from . import templates

    with ignored(VclustError, OSError):
        return templates.template_names()
    return []


def image_names() -> list[str]:
    from ..images.repository import Images

    with ignored(VclustError, OSError):
        return Images(load_settings()).names()
    return []
