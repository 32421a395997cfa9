"""The services of one job."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from ..guest.command import Command
from ..jobs.record import Job
from ..model.errors import UsageError, VclustError
from ..model.report import Reporter
from ..model.service import MAX_TAGS, check_name, check_tag, log_path
from ..model.task import check_surroundings, check_text, check_words
from ..model.text import printable
from ..vm.console import older
from .calls import Calls
from .jobs import Jobs
from .run.execution import with_caller
from .vm_sets import fold

SETTLE_SECONDS = 1.0
_MAX_FAULTS = 10

Description = dict[str, Any]


class ServiceFailed(VclustError):
    """The service's own failure, not vclust's."""

    status = 1


class Service(NamedTuple):
    name: str
    command: Command
    tags: Sequence[str] = ()
    init: str = ""
    core_dumps: bool = False
    settle: float = SETTLE_SECONDS


class Services:
    def __init__(self, jobs: Jobs, job: Job, reporter: Reporter) -> None:
        self._jobs = jobs
        self.job = job
        self._reporter = reporter

    def start(self, service: Service, ranks: Sequence[int]) -> list[Description]:
        """If it fails in some VMs, it goes on in the others."""
        name, tags = check_name(service.name), list(dict.fromkeys(map(check_tag, service.tags)))
        if len(tags) > MAX_TAGS:
            raise UsageError(f"{len(tags)} tags are past the limit of {MAX_TAGS}.")
        check_words(service.command.argv)
        check_text(service.init)
        check_surroundings(service.command._replace(timeout=service.settle or None))
        command = with_caller(service.command)._asdict()
        request = service._asdict() | {"command": command, "tags": tags}
        answers = self._ask(ranks, "start_service", f"starting {name}", service=request)
        faults: dict[str, list[int]] = {}
        for answer in answers:
            faults.setdefault(answer["fault"], []).append(answer["rank"])
        started = faults.pop("", None)
        if not faults:
            return [answer["service"] for answer in answers]
        lines = [f"{fold(some)}: {name} {printable(it, chr(10))}" for it, some in faults.items()]
        lines = lines[:_MAX_FAULTS] + ([f"It has started in {fold(started)}."] if started else [])
        has_run = started or any(answer["fault"] and "service" in answer for answer in answers)
        raise (ServiceFailed if has_run else UsageError)("\n".join(lines))

    def describe(
        self, ranks: Sequence[int], names: Sequence[str] = (), tags: Sequence[str] = ()
    ) -> list[Description]:
        return self._ask(ranks, "list_services", "listing services", names=names, tags=tags)

    def stop(
        self,
        ranks: Sequence[int],
        names: Sequence[str] = (),
        tags: Sequence[str] = (),
        number: int = signal.SIGTERM,
        grace: float | None = None,
    ) -> list[Description]:
        """Return when all that they have started is gone. KILL follows after `grace`."""
        grace = self._jobs.settings.grace_period if grace is None else grace
        check_surroundings(Command([], {}, timeout=grace or None))
        arguments = {"names": names, "tags": tags, "number": number, "grace": grace}
        return self._ask(ranks, "stop_services", "stopping services", **arguments)

    def log_files(self, name: str, rank: int) -> Iterator[Path]:
        """The older part first. They outlive the job."""
        log = log_path(self._jobs.directory(self.job).path, check_name(name), rank)
        return filter(Path.exists, (older(log), log))

    def _ask(self, ranks: Sequence[int], what: str, doing: str, **arguments: Any) -> list[Any]:
        self.job = self._jobs.await_ready(self.job, self._reporter)
        with closing(Calls(self.job, ranks, self._reporter)) as calls:
            return [it for of_host in calls.ask(what, doing, **arguments) for it in of_host]
