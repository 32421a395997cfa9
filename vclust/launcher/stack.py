"""Conducts the services of a Compose file: the order of their start and stop, and their news."""

import asyncio
from collections.abc import Awaitable, Callable

from ..jobs.directory import JobDirectory
from ..model import lifecycle
from ..model.console import readable
from ..model.errors import Cause, VclustError
from ..model.lifecycle import Ending, Lifecycle
from ..model.report import Reporter
from ..model.stack.project import Project
from ..model.stack.roster import Member, Roster
from ..model.stack.startup import Phase, Startup
from ..model.states import State
from ..protocol.calls import StopServices
from ..protocol.events import ServiceChanged
from ..system.debug_log import ignored
from .agents import Agents, name_some
from .job_log import JobLog
from .links import Links
from .service_output import ServiceOutput

_STOP_MARGIN = 10  # seconds, beyond a service's own grace period
_NOTE_SECONDS = 2


class Conductor:
    def __init__(
        self, project: Project, life: Lifecycle, log: JobLog, directory: JobDirectory, is_work: bool
    ) -> None:
        """If the stack `is_work`, the job has no command: its output is the services' logs."""
        self._project, self._life, self._log, self._directory = project, life, log, directory
        self._startup = Startup(project)
        self._labels = Roster(
            (*(Member(it.name) for it in self._startup.services.values()),)
        ).labels()
        self._latest: dict[int, ServiceChanged] = {}
        self._has_restarted: set[int] = set()
        self._has_last_word = False
        self.is_work = is_work
        self._output: ServiceOutput | None = None
        life.awaits_services = True

    @property
    def is_unfinished(self) -> bool:
        """Whether the job's result is still to come from its services."""
        return bool(self.is_work or self._project.exit_code_from)

    @property
    def progress(self) -> str:
        phases, awaited = self._startup.phases, self._startup.awaited
        first = [it for it in awaited if phases[it] is not Phase.WAITING] or awaited
        return f"waiting for {name_some([self._labels[it] for it in first])}" if first else ""

    async def begin(self, ranks_off: list[int]) -> None:
        await asyncio.to_thread(self._directory.echoes_services.write, self.is_work, False)
        if self.is_work:
            self._output = ServiceOutput(self._directory.spool, self._labels)
        self._startup.excuse(ranks_off)

    def hear(self, change: ServiceChanged) -> list[int]:
        """Return the ranks whose services may start now."""
        rank, startup, earlier = change.rank, self._startup, self._latest.get(change.rank)
        self._latest[rank], was_ready = change, startup.is_ready
        starting = startup.change(
            rank, change.phase, change.status, change.is_earlier, change.is_lasting
        )
        self._life.awaits_services = not startup.is_ready
        if failure := startup.failure:
            last = self._latest[failure.rank]
            reason = self._account(last, failure.consequence)
            self._life.end(Ending(Cause.SERVICE, State.FAILED, reason, last.status or 1))
            return []
        if not change.is_earlier:
            self._report(change, earlier)
        if not (change.is_earlier and was_ready):  # in a rewind, the others have yet to go back
            self._end_if_done(change)
        return starting

    async def stop(self, agents: Agents, on_wait: Callable[[], Awaitable[None]]) -> None:
        """Stop each service before those that it depends on."""
        is_saved = self._life.ending and self._life.ending.cause is Cause.CHECKPOINTED
        for group in self._startup.stop_order() if agents.are_introduced and not is_saved else ():
            if ranks := [it for it in group if not self._startup.phases[it].is_over]:
                await self._stop(agents.links, ranks, on_wait)

    async def close(self) -> None:
        """Call it once the node agents have gone: after `scancel`, they stop the services."""
        if self._output:
            await self._output.close()

    async def _stop(
        self, links: Links, ranks: list[int], on_wait: Callable[[], Awaitable[None]]
    ) -> None:
        services = [self._startup.services[it] for it in ranks]
        call = StopServices(ranks, [*{it.name for it in services}], [], 0, None)
        stopping = asyncio.create_task(links.ask(call, "", Reporter()))
        with ignored(TimeoutError, VclustError):  # its node agent then sees to it
            async with asyncio.timeout(max(it.stop_grace for it in services) + _STOP_MARGIN):
                while not (await asyncio.wait([stopping], timeout=_NOTE_SECONDS))[0]:
                    await on_wait()
                stopping.result()
        stopping.cancel()

    def _report(self, change: ServiceChanged, earlier: ServiceChanged | None) -> None:
        rank, phase = change.rank, change.phase
        is_first_crash = (
            phase is Phase.RESTARTING and change.status and rank not in self._has_restarted
        )
        if phase in (Phase.FAILED, Phase.UNHEALTHY) or is_first_crash:
            if is_first_crash:
                self._has_restarted.add(rank)
            self._log.notice(self._account(change), is_vital=True)
        elif phase is Phase.UP and earlier and earlier.phase is Phase.UNHEALTHY:
            self._log.notice(f"service {self._labels[rank]} is healthy again", is_vital=True)
        else:
            self._log.record(f"service {self._labels[rank]}: {phase}")

    def _account(self, change: ServiceChanged, consequence: str = "") -> str:
        """What has happened to a service. Other users of a site see the first line."""
        ended = f"ended with status {change.status}"
        texts = {Phase.UNHEALTHY: "is unhealthy", Phase.RESTARTING: f"{ended}, and restarts"}
        what = texts.get(change.phase, ended)
        if change.phase is Phase.RESTARTING and self._startup.failure:
            what = f"fails again and again, with status {change.status}"
        head = f"service {self._labels[change.rank]} {what}"
        lines = [f"{head}, and {consequence}." if consequence else f"{head}."]
        lines += readable(change.reason.encode(errors="replace")).splitlines()
        if change.last_words.strip() and not self.is_work:
            said = readable(change.last_words.encode(errors="replace")).splitlines()
            lines += ["Its log ends with:", *(f"  {line}" for line in said)]
        return "\n".join(lines)

    def _end_if_done(self, change: ServiceChanged) -> None:
        """A user who stops the last service may want to look around, so that ends no job."""
        is_stopped = change.phase is Phase.STOPPED
        have_all_ended = not is_stopped and all(it.is_over for it in self._startup.phases.values())
        if self._startup.services[change.rank].name == self._project.exit_code_from:
            if change.phase.is_over and not self._has_last_word:  # it may run again
                self._has_last_word = True
                self._life.command_ended(change.status or (143 if is_stopped else 0))
        elif self.is_work and not self._project.exit_code_from and have_all_ended:
            self._life.end(lifecycle.finished(max(it.status for it in self._latest.values())))
