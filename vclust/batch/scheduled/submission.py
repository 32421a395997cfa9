"""The steps of starting a job that are the same under every scheduler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ...images import leases
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...jobs.store import LinkedStore
from ...model.errors import Cause, UsageError, VclustError
from ...model.report import Reporter
from ...model.request import Request
from ...model.scheduler_options import Option, parse_options
from ...system.debug_log import ignored
from ...system.files import remove_tree
from ...system.records import read_record, write_record
from ..allocation import new_job, start_launcher
from ..manager import Handover
from .manager import ScheduledManager

_ORDER = "order.json"


class Cancelled(VclustError):
    """The job was cancelled before its launcher had taken it over."""

    own_cause = Cause.CANCELLED


class Restart(Struct):
    """What a job with `--ckpt` needs to start more than once, with the output of a single run."""

    argv: list[str]  # the command that submits it again
    truncates: bool  # its outputs at its first start. The scheduler always appends
    merges_errors: bool  # with its output. The scheduler's own messages go to another file


class Order(Struct):
    """What a submitter leaves for the launcher's allocation."""

    job: Job
    request: Request
    is_batch: bool
    restart: Restart | None = None


def write_order(
    job: Job, request: Request, handover: Handover, restart: Restart | None = None
) -> None:
    handover.write(JobDirectory.of(job))
    write_record(Path(job.job_dir, _ORDER), Order(job, request, handover.is_batch, restart))


def read_order(directory: Path) -> tuple[Order, LinkedStore]:
    """Return the order in a job's directory, and the store that has that directory."""
    if not (order := read_record(directory / _ORDER, Order)):
        raise VclustError(f"{directory / _ORDER} is missing or damaged.")
    return order, LinkedStore(directory.parents[1])


def create_job(manager: ScheduledManager, request: Request) -> Job:
    """Make the directory of a job that has no id yet."""
    manager.store.forget_expired(manager.note_end)
    here, path = manager.here, manager.store.create().path
    leases.claim(request.uses, path.name, path)
    job = new_job(manager.settings, request, manager.name, path.name)
    return replace(job, job_dir=str(path)).noting(cluster=here)


def note_submitted(store: LinkedStore, job: Job, reporter: Reporter) -> None:
    try:
        JobDirectory.of(job).write_submission(job)
        store.link(job)
    except (VclustError, OSError) as error:
        reporter.notice(f"job {job.id} is submitted, but will not show until it starts: {error}")


@contextmanager
def borrowed(
    manager: ScheduledManager, job_id: str, request: Request, reporter: Reporter
) -> Iterator[Job]:
    """Make a job in the allocation that this process is in, which holds one cluster at a time."""
    last = manager.record_of(job_id)
    if last and not last.state.ended:
        last = manager.current(last)
    busy = UsageError(
        f"job {job_id} already holds a cluster.",
        f"Use `vclust run`, or end that one with: vclust cancel {job_id}",
    )
    if last and not last.state.ended:
        raise busy
    job = replace(create_job(manager, request), id=job_id).noting(is_borrowed=True)
    job = manager.placed_in(manager.present_cluster(), job)
    with removed_on_error(job):
        JobDirectory.of(job).write_submission(job)
        if not manager.store.claim(job, last):
            raise busy
    unused = [option for option in parse_options(request.scheduler_args) if option.name != "nodes"]
    if request.exclusive:
        unused.append(Option("exclusive"))
    if words := " ".join(word for option in unused for word in option.words):
        reporter.notice(f"using the present job {job_id} as it is, without {words}")
    try:
        yield job
    except BaseException as error:
        record_failure(job, error)
        raise


def detach_here(
    manager: ScheduledManager,
    job_id: str,
    request: Request,
    handover: Handover,
    reporter: Reporter,
    check_fit: Callable[[Job], object],
) -> Job:
    """Start a launcher in the allocation that this process is in, if `check_fit` allows."""
    with borrowed(manager, job_id, request, reporter) as job:
        check_fit(job)
        write_order(job, request, handover)
        start_launcher(manager.settings, [manager.name, job.job_dir])
        return job


@contextmanager
def removed_on_error(job: Job) -> Iterator[None]:
    try:
        yield
    except BaseException:
        remove_tree(Path(job.job_dir))
        raise


@contextmanager
def adopting(store: LinkedStore, job: Job) -> Iterator[None]:
    """Link a job that its launcher takes over, and record why that has failed if it has."""
    try:
        yield
    except (VclustError, OSError) as error:
        record_failure(job, error)
        raise
    finally:
        store.link(job)


def record_failure(job: Job, error: BaseException) -> None:
    """Record the end of a job that never had a launcher."""
    job = job.as_failed_by(error)
    if isinstance(error, KeyboardInterrupt | Cancelled):
        job = job.as_cancelled()
    with ignored(VclustError):
        JobDirectory.of(job).write_failure(job)
