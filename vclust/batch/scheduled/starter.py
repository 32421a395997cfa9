"""How a cluster comes to its job under any scheduler."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec import to_builtins
from msgspec.structs import replace

from ...config.settings import Settings
from ...images import leases
from ...jobs.directory import JobDirectory
from ...jobs.record import Job
from ...model.errors import UsageError, VclustError
from ...model.report import Reporter
from ...model.request import Request
from ...model.scheduler_options import Option, parse_options
from ...model.states import State
from ...system import spawn
from ...system.codec import convert
from ...system.debug_log import ignored
from ...system.directories import host_name, user_name
from ...system.files import remove_tree
from ...system.processes import unmarked_environment
from ...system.records import read_record, write_record
from ..manager import Allocation, Handover
from .store import Origin, Store, origin_of
from .tracker import Tracker

_ORDER = "order.json"


class Order(NamedTuple):
    """What a submitter leaves for the launcher's allocation."""

    job: Job
    request: Request
    is_batch: bool

    @classmethod
    def read(cls, directory: Path) -> "Order":
        order = read_record(directory / _ORDER)
        if not order:
            raise VclustError(f"{directory / _ORDER} is missing or damaged.")
        job, request = convert(order["job"], Job), convert(order["request"], Request)
        return cls(job, request, order["is_batch"])


class Starter(ABC):
    backend: str

    def __init__(self, settings: Settings, store: Store, tracker: Tracker) -> None:
        self._settings = settings
        self._store = store
        self._tracker = tracker

    @abstractmethod
    def allocate(self, request: Request, reporter: Reporter) -> Allocation: ...

    @abstractmethod
    def submit(self, request: Request, handover: Handover, reporter: Reporter) -> Job: ...

    @abstractmethod
    def adopt(self, path: Path) -> Allocation: ...

    @abstractmethod
    def _present_id(self) -> str:
        """Of the scheduler's job that this process is in."""

    @abstractmethod
    def _check_fit(self, request: Request, job: Job) -> None:
        """Raise UsageError if the present job has no room for the request."""

    def _new_job(self, request: Request, name: str | None) -> Job:
        self._store.forget_expired(self._tracker.current)
        origin, directory = Origin(self._tracker.here), self._store.create()
        leases.claim(request.uses, directory.path.name, directory.path)
        return Job(
            id="",
            name=name,
            user=user_name(),
            host=host_name(),
            definition=request.definition,
            vm_count=len(request.templates()),
            cluster=directory.path.name,
            local_dir=str(self._settings.local_dir),
            submitted_at=time.time(),
            time_limit=request.time_limit or None,
            state=State.PENDING,
            backend=self.backend,
            job_dir=str(directory.path),
            scheduler=origin._asdict(),
        )

    @staticmethod
    def _write_order(job: Job, request: Request, handover: Handover) -> None:
        directory = JobDirectory(Path(job.job_dir))
        handover.write(directory)
        order = {
            "job": to_builtins(job),
            "request": to_builtins(request),
            "is_batch": handover.is_batch,
        }
        write_record(directory.path / _ORDER, order)

    def _note_submitted(self, job: Job, reporter: Reporter) -> None:
        try:
            self._store.note_submission(job)
            self._store.link(job)
        except (VclustError, OSError) as error:
            reporter.notice(
                f"job {job.id} is submitted, but will not show until it starts: {error}"
            )

    @contextmanager
    def _borrowed(self, request: Request, reporter: Reporter) -> Iterator[Job]:
        """A job for the present allocation, which holds one cluster at a time."""
        job_id = self._present_id()
        last = self._tracker.recorded(job_id)
        if last and not last.state.ended:
            last = self._tracker.current(last)[0]
        busy = UsageError(
            f"job {job_id} already holds a cluster.",
            f"Use `vclust run`, or end that one with: vclust cancel {job_id}",
        )
        if last and not last.state.ended:
            raise busy
        job = self._new_job(request, request.name)
        origin = origin_of(job)._replace(is_borrowed=True)
        job = replace(job, id=job_id, scheduler=origin._asdict())
        try:
            self._store.note_submission(job)
            if not self._store.claim(job, last):
                raise busy
        except BaseException:
            remove_tree(Path(job.job_dir))
            raise
        unused = [o for o in parse_options(request.scheduler_args) if o.name != "nodes"]
        if unused := unused + [Option("exclusive")] * request.exclusive:
            words = " ".join(word for option in unused for word in option.words)
            reporter.notice(f"using the present job {job_id} as it is, without {words}")
        try:
            yield job
        except BaseException as error:
            record_failure(job, error)
            raise

    def _detach_here(self, request: Request, handover: Handover, reporter: Reporter) -> Job:
        with self._borrowed(request, reporter) as job:
            self._check_fit(request, job)
            self._write_order(job, request, handover)
            launcher = spawn.start(
                [*spawn.module("vclust.launcher"), self.backend, job.job_dir],
                env=unmarked_environment() | self._settings.absolute_paths(),
                cwd="/",
                session=True,
            )
            spawn.reap_later(launcher)
            return job


def record_failure(job: Job, error: BaseException) -> None:
    """Record the end of a job that never had a launcher."""
    job = replace(job.as_failed(str(error)), ended_at=time.time())
    if isinstance(error, KeyboardInterrupt) or str(error).endswith("it was cancelled."):
        job = job.as_cancelled()
    with ignored(VclustError):
        JobDirectory(Path(job.job_dir)).write_failure(job)
