"""The names of VMs, for a shell's completion."""

import os

from ...batch.backends import backends_in_use
from ...config.settings import load_settings
from ...jobs.directory import JobDirectory
from ...model.definition import vm_name
from ...model.errors import VclustError
from ...system.debug_log import ignored


def vm_words(job_id: str | None, job_name: str | None) -> list[str]:
    """The names in the job that is meant, or else in any that has not ended."""
    words: list[str] = []
    job_id = job_id or (None if job_name else os.environ.get("VCLUST_JOB_ID"))
    with ignored(VclustError, OSError):
        for manager in backends_in_use(load_settings()):
            for job in manager.recorded():
                if job_id in (None, job.id) and job_name in (None, job.name):
                    words += map(vm_name, range(job.vm_count))
                    words += JobDirectory.of(job).read_roster().ranks_by_name()
    return list(dict.fromkeys(words))
