"""Services: named commands that run until they are stopped."""

import asyncio
import signal
import time
from collections.abc import Callable, Iterable, Sequence

from ...checkpoints.work import KeptService
from ...guest.command import Command, Result
from ...guest.wire import Kind, Payload
from ...model.definition import vm_name
from ...model.service import MAX_SERVICES, log_path, older_log
from ...model.shell import shown
from ...protocol.calls import Service, ServiceInfo, ServiceStart
from ...system.directories import make_directory
from ...system.loop import within
from ...vm.console import Console
from ..rank import Node, Rank
from .background import BACKLOG, BackgroundCommand, marked, new_key

# Arguments: the limit on core dumps, the init command, and the service's own. The init command
# shares its shell, so it can set variables and limits. A NUL says that it is done, wherever
# it has sent stderr.
_WRAPPER = r"""
ulimit -S -c "${1:-$(ulimit -H -c)}"; vclust_init=$2; shift 2; exec 9>&2
vclust_run() { eval "$vclust_init"; }
vclust_run || { set -- $?; echo "its init command failed" >&9; exit "$1"; }
printf '\0' >&9
exec "$@" 9>&-
"""
_INIT_SECONDS = 600
_EXCERPT = 4096


class RunningService:
    def __init__(self, node: Node, number: int, rank: Rank, request: Service, key: str) -> None:
        self._number = number
        self._key = key
        self._request = request
        self.name = request.name
        self.tags = list(request.tags)
        self.result: Result | None = None
        self._started_at, self._ended_at = time.time(), 0.0
        self._is_stopped = self._awaits_its_starter = False
        self._error_text = b""
        self._begun, self._ended = asyncio.Event(), asyncio.Event()
        path = self._path = log_path(node.job_dir, self.name, number)
        make_directory(path.parent)
        path.touch()
        self._log = Console(path)
        self._command = request.command
        self._rank = rank
        self._grace = node.plan.grace
        self._process = self._new_process()

    def _new_process(self) -> BackgroundCommand:
        request, limit = self._request, "" if self._request.core_dumps else "0"
        argv = ["/bin/sh", "-c", _WRAPPER, "vclust", limit, request.init, *self._command.argv]
        wrapped = self._command._replace(argv=argv, has_input=bool(self._command.terminal))
        return self._in_background(wrapped, self._on_end)

    def _in_background(
        self, command: Command, on_end: Callable[[Result], None]
    ) -> BackgroundCommand:
        command = command._replace(env={"VCLUST_SERVICE": self.name} | command.env, cores=1)
        name = f"service {self.name}"
        return BackgroundCommand(self._rank, name, marked(command, self._key), self._hear, on_end)

    async def start(self, grace: float) -> str:
        """Start the service, and return why it has not stayed up, or nothing."""
        self._process.start()
        try:
            if not await within(_INIT_SECONDS, self._begun):
                self._process.stop(grace)
                return f"did not get past its init command within {_INIT_SECONDS} s"
            await within(self._request.settle, self._ended)
        except asyncio.CancelledError:  # its client has given up
            self._process.stop(grace)
            raise
        if not self.result:
            return ""
        how = self.result.reason or f"status {self.result.status}"
        if not self.result.status:
            how += "; a service must stay in the foreground"
        said = self._error_text.decode(errors="replace").replace("\r\n", "\n").strip()
        return f"ended at once ({how}):\n{said}" if said else f"ended at once ({how})"

    def keep(self) -> KeptService:
        """Its state, for a checkpoint or a snapshot."""
        state = self._started_at, self._ended_at, self.result, self._begun.is_set()
        return KeptService(self._request, self._key, *state, self._is_stopped)

    def read_log(self) -> bytes:
        paths = older_log(self._path), self._path
        return b"".join(it.read_bytes() for it in paths if it.exists())

    def note(self, line: bytes) -> None:
        """Add a line of vclust's own to its log."""
        self._log.write_line(line)

    def is_started_again(self, request: Service) -> bool:
        """Whether that is the request which started it, from a host command that runs again."""
        was_awaiting, self._awaits_its_starter = self._awaits_its_starter, False
        return was_awaiting and request.command.argv == self._command.argv

    def take_up(self, kept: KeptService, log: bytes, awaits_its_starter: bool) -> None:
        self._awaits_its_starter = awaits_its_starter
        self._recall(kept, log)
        if kept.result:
            self._on_end(kept.result)
            self._ended_at = kept.ended_at
            return
        if kept.has_begun:
            self._begun.set()
        self._process.start()

    def _recall(self, kept: KeptService, log: bytes) -> None:
        self._started_at, self._is_stopped = kept.started_at, kept.is_stopped
        for start in range(0, len(log), BACKLOG):
            self._log.write(log[start : start + BACKLOG])
        self._process.show(Kind.STDOUT, log)

    async def stop(self, number: int = 0, grace: float | None = None) -> ServiceInfo:
        if not self.result:
            self._is_stopped = True
            self._process.stop(self._grace if grace is None else grace, number or signal.SIGTERM)
        await self._ended.wait()
        return self.describe()

    def describe(self) -> ServiceInfo:
        return ServiceInfo(
            name=self.name,
            vm=vm_name(self._number),
            state=("stopped" if self._is_stopped else "ended") if self.result else "running",
            tags=self.tags,
            command=shown(self._command.argv),
            pty=bool(self._command.terminal),
            started_at=self._started_at,
            ended_at=self._ended_at or None,
            **(self.result._asdict() if self.result else {}),
        )

    def _hear(self, kind: Kind, data: Payload) -> Payload:
        text = bytes(data)
        if kind is Kind.STDERR or self._command.terminal:
            if not self._begun.is_set() and b"\0" in text:
                text = text.replace(b"\0", b"", 1)
                self._begun.set()
            self._error_text = (self._error_text + text[-_EXCERPT:])[-_EXCERPT:]
        if text:
            self._log.write(text)
        return text

    def _on_end(self, result: Result) -> None:
        self.result, self._ended_at = result, time.time()
        self._begun.set()
        self._ended.set()


async def start(node: Node, number: int, rank: Rank, request: Service) -> ServiceStart:
    """Start a service. An ended one is listed until another takes its name or its room."""
    services, name = rank.services, request.name
    if reason := rank.reason_to_skip:
        return ServiceStart(number, f"cannot start, as the VM {reason}")
    if name in services and not services[name].result:
        if services[name].is_started_again(request):
            return ServiceStart(number, "", services[name].describe())
        return ServiceStart(number, "is running already")
    services.pop(name, None)
    if len(services) >= MAX_SERVICES:
        if not (oldest := next((it for it in services if services[it].result), None)):
            return ServiceStart(number, f"is past the limit of {MAX_SERVICES} in one VM")
        del services[oldest]
    service = services[name] = RunningService(node, number, rank, request, new_key())
    fault = await service.start(node.plan.grace)
    return ServiceStart(number, fault, service.describe())


def find(ranks: Iterable[Rank], names: Sequence[str], tags: Sequence[str]) -> list[RunningService]:
    """The services with any of the names, and all of the tags."""
    return [
        service
        for rank in ranks
        for service in rank.services.values()
        if (not names or service.name in names) and set(tags) <= set(service.tags)
    ]
