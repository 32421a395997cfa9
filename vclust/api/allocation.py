"""The ways to get a `Cluster`: start one, restore one, or connect to a running job."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypedDict, Unpack

from ..client.allocation.launcher_process import held
from ..client.jobs import Jobs
from ..model.errors import UsageError
from ..model.request import Request, parse_mount
from ..model.units import parse_numbers, parse_size, parse_time_limit, parse_timeout
from ..system import codec
from .arguments import PathLike, keywords, optional_text, several, text_of
from .cluster import Cluster
from .notices import REPORTER


def connect(job_id: str | int | None = None, *, name: str | None = None) -> Cluster:
    """A running job, chosen as on the command line. It waits for one that is starting."""
    jobs = Jobs()
    job = jobs.select(None if job_id is None else str(job_id), name)
    return Cluster(jobs, jobs.await_ready(job, REPORTER))


class JobOptions(TypedDict, total=False):
    name: str | None
    time_limit: str | float | None
    backend: str | None
    scheduler_args: Sequence[str]
    resource_set: str | None
    core_set: str | None
    exclusive: bool
    boot_timeout: float | None


def allocate(
    definition: str,
    *,
    cpus: int | None = None,
    memory_per_cpu: str | int | None = None,
    mounts: str | Iterable[str] = (),
    kernel: PathLike | None = None,
    cold: bool = False,
    **options: Unpack[JobOptions],
) -> AbstractContextManager[Cluster]:
    """A new cluster, ready when the block begins and released when it ends.

    As numbers, `memory_per_cpu` is in MiB and `time_limit` in seconds. As text, they and `mounts`
    are written as for `vclust alloc`.
    """
    return _held(
        definition,
        options,
        cpus=cpus,
        memory_per_cpu=None if memory_per_cpu is None else parse_size(str(memory_per_cpu)),
        mounts=tuple(map(parse_mount, several(mounts))) or None,
        kernel=optional_text(kernel),
        cold=bool(cold) or None,
    )


def restore(directory: PathLike, **options: Unpack[JobOptions]) -> AbstractContextManager[Cluster]:
    """The cluster that a checkpoint holds, running again until the block ends."""
    return _held("", options, restore=text_of(directory))


@contextmanager
def _held(definition: str, options: JobOptions, **asked: Any) -> Iterator[Cluster]:
    keywords(options, JobOptions)
    if isinstance(words := options.get("scheduler_args", ()), str):
        raise UsageError("scheduler_args is a list of words.")
    limit, cores, seconds = map(options.get, ("time_limit", "core_set", "boot_timeout"))
    if isinstance(limit, int | float):
        limit = f"0:{math.ceil(limit)}"
    asked |= {
        "time_limit": None if limit is None else parse_time_limit(str(limit)) or 0,
        "backend": options.get("backend"),
        "scheduler_args": tuple(words) or None,
        "resource_set": options.get("resource_set"),
        "core_set": None if cores is None else parse_numbers(str(cores), 1 << 16),
        "exclusive": bool(options.get("exclusive")) or None,
        "boot_timeout": None if seconds is None else parse_timeout(str(seconds)),
    }
    stated = {key: value for key, value in asked.items() if value is not None}
    request = Request(definition, options.get("name"), stated=(*stated,), **stated)
    try:
        codec.decode(codec.encode(request), Request)
    except (TypeError, ValueError) as error:
        raise UsageError(f"an argument has the wrong type: {error}.") from None
    with ExitStack() as last, held(request, REPORTER) as job:
        # Closed after the release, so that each future gets what the log says in the end.
        yield last.enter_context(Cluster(Jobs(), job))
