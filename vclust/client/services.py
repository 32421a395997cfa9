"""The services of one job."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from ..guest.command import Command
from ..jobs.vm_sets import fold
from ..model.definition import rank_of
from ..model.errors import Cause, UsageError, VclustError
from ..model.service import MAX_TAGS, check_name, check_tag, log_path, older_log
from ..model.tasks.task import check_surroundings, check_text, check_words
from ..model.text import printable
from ..protocol import calls
from ..protocol.calls import Service, ServiceInfo
from .launcher_calls import LauncherClient
from .run.execution import with_caller

SETTLE_SECONDS = 1.0
_MAX_FAULTS = 10


class ServiceFailed(VclustError):
    """The service's own failure, not vclust's."""

    status = 1
    own_cause = Cause.SERVICE


def _by_rank(services: list[ServiceInfo]) -> list[ServiceInfo]:
    return sorted(services, key=lambda it: rank_of(it.vm))


class Services(LauncherClient):
    def start(self, service: Service, ranks: Sequence[int], is_for_all: bool) -> list[ServiceInfo]:
        """Start a service. If it fails in some VMs, it goes on in the others."""
        name, tags = check_name(service.name), list(dict.fromkeys(map(check_tag, service.tags)))
        if len(tags) > MAX_TAGS:
            raise UsageError(f"{len(tags)} tags are past the limit of {MAX_TAGS}.")
        check_words(service.command.argv)
        check_text(service.init)
        check_surroundings(service.command._replace(timeout=service.settle or None))
        service = replace(service, command=with_caller(service.command), tags=tuple(tags))
        answers = self._ask_showing(calls.StartService([*ranks], service, is_for_all))
        if not answers:
            raise UsageError(f"{name} cannot start, as every VM is off or paused.")
        if skipped := sorted({*ranks} - {it.rank for it in answers}):
            self._reporter.notice(f"{fold(skipped)}: skipped, as off or paused")
        faults: dict[str, list[int]] = {}
        for answer in answers:
            faults.setdefault(answer.fault, []).append(answer.rank)
        started = faults.pop("", None)
        if not faults:
            return _by_rank([answer.service for answer in answers if answer.service])
        lines = [f"{fold(some)}: {name} {printable(it, chr(10))}" for it, some in faults.items()]
        lines = lines[:_MAX_FAULTS] + ([f"It has started in {fold(started)}."] if started else [])
        has_run = started or any(answer.fault and answer.service for answer in answers)
        raise (ServiceFailed if has_run else UsageError)("\n".join(lines))

    def describe(
        self, ranks: Sequence[int], names: Sequence[str] = (), tags: Sequence[str] = ()
    ) -> list[ServiceInfo]:
        return _by_rank(self._ask_showing(calls.ListServices([*ranks], [*names], [*tags])))

    def stop(
        self,
        ranks: Sequence[int],
        names: Sequence[str] = (),
        tags: Sequence[str] = (),
        number: int = 0,
        grace: float | None = None,
    ) -> list[ServiceInfo]:
        """Stop services, and wait until all their processes are gone. KILL follows `grace`.

        The defaults are a service's `stop_signal` and `stop_grace_period`, if it has them.
        """
        check_surroundings(Command([], {}, timeout=grace or None))
        call = calls.StopServices([*ranks], [*names], [*tags], number, grace)
        return _by_rank(self._ask_showing(call))

    def log_files(self, name: str, rank: int) -> Iterator[Path]:
        """A service's log files, the older first. They outlive the job."""
        log = log_path(self._jobs.directory(self.job).path, check_name(name), rank)
        return filter(Path.exists, (older_log(log), log))
