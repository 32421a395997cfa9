"""Finds the etcd that holds a job's keys: a private one, a site's, or the job's own."""

from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..config.settings import Settings
from ..jobs.directory import JobDirectory
from ..jobs.record import Job
from ..model.errors import Unreachable
from ..system.directories import user_name
from .etcd_access import EtcdAccess

if TYPE_CHECKING:
    from ..keystore.client import Client


def as_registered(settings: Settings, job: Job) -> Job:
    """The job under its id in etcd, where local jobs and other Slurm clusters have theirs too."""
    if not job.is_scheduled:
        return job
    return replace(job, id=f"{job.scheduler.number or job.id}@{settings.batch.slurm_cluster}")


def connect(
    settings: Settings, access: EtcdAccess, job: Job | None, timeout: float = 20
) -> "Client":
    """Connect to a job's etcd, or without a job to the one that lists them all."""
    from ..keystore import keys
    from ..keystore.client import Client
    from ..keystore.connection import Connection
    from ..keystore.endpoints import JobEndpoint

    if job and job.is_scheduled:
        hosts = JobDirectory.of(job).endpoints.read() if job.has_directory else []
        if hosts and hosts[0].etcd_port:
            endpoint = JobEndpoint(hosts[0].address, hosts[0].etcd_port, Path(job.job_dir))
            return Client(Connection(endpoint, timeout), keys.receipts(user_name()))
        if not settings.batch.spank_plugin:
            raise Unreachable("the job's etcd has not started yet.")
    return access.connect(timeout)
