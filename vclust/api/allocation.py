"""The ways to get a `Cluster`: start one, restore one, or connect to a running job."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Unpack

from ..client.allocation.launcher_process import held
from ..client.jobs import Jobs
from .arguments import PathLike, keywords
from .cluster import Cluster
from .notices import REPORTER
from .requests import ClusterOptions, JobOptions, request_of
from .results import JobInfo


def connect(job_id: JobInfo | str | int | None = None, *, name: str | None = None) -> Cluster:
    """A running job, chosen as on the command line. It waits for one that is starting."""
    if isinstance(job_id, JobInfo):
        job_id = f"{job_id.backend}:{job_id.id}"
    jobs = Jobs()
    job = jobs.select(None if job_id is None else str(job_id), name)
    return Cluster(jobs, jobs.await_ready(job, REPORTER))


def allocate(
    definition: str | None = None, **options: Unpack[ClusterOptions]
) -> AbstractContextManager[Cluster]:
    """A new cluster, ready when the block begins and released when it ends.

    As numbers, `memory_per_cpu` is in MiB and `time_limit` in seconds. As text, they, `mounts`
    and `disks` are written as for `vclust alloc`. With an `image`, the definition may be a count.
    `compose` names Compose files, in place of a definition.
    """
    keywords(options, ClusterOptions)
    return _held(definition, None, options)


def restore(directory: PathLike, **options: Unpack[JobOptions]) -> AbstractContextManager[Cluster]:
    """The cluster that a checkpoint holds, running again until the block ends."""
    keywords(options, JobOptions)
    return _held(None, directory, options)


@contextmanager
def _held(
    definition: str | None, checkpoint: PathLike | None, options: JobOptions
) -> Iterator[Cluster]:
    request = request_of(definition, checkpoint, options)
    with ExitStack() as last, held(request, REPORTER) as job:
        # Closed after the release, so that each future gets what the log says in the end.
        yield last.enter_context(Cluster(Jobs(), job))
