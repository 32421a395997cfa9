"""The life of the service that a Compose file gives a VM: its start, restarts and stop."""

import asyncio
import dataclasses
import posixpath
import signal
import time
from collections.abc import Coroutine
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ...checkpoints.work import KeptService
from ...guest.command import EXITED, NOT_STARTED, UNATTENDED_SIZE, Command, Result
from ...guest.wire import Kind, Payload
from ...jobs.directory import JobDirectory
from ...jobs.spool import Spool
from ...model.errors import VclustError
from ...model.stack.project import Bind, StackService
from ...model.stack.startup import Phase
from ...protocol.calls import Service, ServiceInfo
from ...protocol.events import ServiceChanged
from ...vm.spec import CLUSTER_DIR, RANK, VmSpec
from ...vm.templates.services import linked_file
from ..commands.background import BackgroundCommand, new_key
from ..commands.services import RunningService
from ..rank import Node
from . import files
from .furnisher import Furnisher
from .health import watch_health
from .settling import await_idle

if TYPE_CHECKING:
    from ..vm.rank import VmRank

_FIRST_DELAY, _LONGEST_DELAY = 0.1, 10.0
_STEADY_SECONDS = 10  # after a run of that length, the delay starts anew
_LAST_LINES = 20
_HEALTH = {Phase.CHECKING: "starting", Phase.UP: "healthy", Phase.UNHEALTHY: "unhealthy"}


class StackServiceRun(RunningService):
    """The service that a Compose file gives one VM.

    A VM of a template may have no command. It then counts as running, and can be checked.
    """

    def __init__(
        self, node: Node, number: int, rank: "VmRank", service: StackService, spec: VmSpec
    ) -> None:
        self._node, self._vm, self._service, self._spec = node, rank, service, spec
        self._phase, self._restarts = Phase.WAITING, 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._furnisher: asyncio.Task[None] | None = None
        self._is_furnished, self._exited = asyncio.Event(), asyncio.Event()
        self._last = Result(EXITED, 0)
        self._is_running = False
        self._failing_since, self._last_seconds = inf, 0.0  # of its runs that have failed in a row
        self._boot_timeout = node.plan.request.boot_timeout or node.settings.boot_timeout
        spool = JobDirectory(node.job_dir).spool
        self._spool = Spool(spool, number) if node.plan.echoes_services else None
        self._is_restored = bool(node.plan.saved)
        self.released = asyncio.Event()  # all that it depends on is there
        rank.own_service = self
        terminal = UNATTENDED_SIZE if service.has_terminal else None
        command = Command([*(service.command or ())], {}, terminal=terminal)
        super().__init__(node, number, rank, Service(service.name, command, (), "", True, 0), "")
        self._key = new_key()

    async def prepare(self) -> None:
        """Call it before the VM starts."""
        self._node.service_turns.note(self._number, is_booting=True)
        for number, mount in enumerate(self._service.mounts):
            if isinstance(mount, Bind) and mount.way == "share":
                await asyncio.to_thread(files.check_directory, mount)
            elif isinstance(mount, Bind) and mount.way == "link":
                place = linked_file(number, mount).host.replace(RANK, str(self._number))
                place = place.replace(CLUSTER_DIR, str(self._node.job_dir))
                await asyncio.to_thread(files.link, mount, Path(place))
        if not self._is_restored:
            self._rank.services[self.name] = self
            self._spawn(self._live())

    def surround(self, command: Command) -> Command:
        """Any command in its VM runs as it does, as with `docker exec`."""
        service, names = self._service, self._node.roster.members[self._number].names
        user = service.user if not service.user or ":" in service.user else f"{service.user}:"
        return command._replace(
            env={"HOSTNAME": names[0], **dict(service.environment), **command.env},
            user=command.user or user or None,
            cwd=posixpath.join(service.working_dir, command.cwd or "") or None,
            limits=[*service.ulimits] or None,
            groups=[*service.groups] or None,
        )

    def on_boot(self) -> None:
        self._node.service_turns.note(self._number, is_booting=False)
        is_restored, self._is_restored = self._is_restored, False
        if is_restored and self._rank.services.get(self.name) is not self:  # the user's is there
            self._is_stopped, self.result = True, self._last
            self._ended.set()
            self._tell(Phase.STOPPED, is_earlier=True)
        self._furnisher = self._spawn(
            self._furnish(is_restored and self._phase is not Phase.WAITING)
        )

    def on_down(self, final_reason: str) -> None:
        """Its VM reboots or has stalled. With a reason, it will not be back."""
        self._is_furnished.clear()
        if self._furnisher:
            self._furnisher.cancel()
        if final_reason and not self.result:
            has_powered_off = not self._command.argv and self._is_running
            result = Result(EXITED, 0) if has_powered_off else Result.lost(final_reason)
            asyncio.get_running_loop().call_soon(self._finish, result)  # after its VM's own report

    def set_back(self) -> None:
        """Have it wait for its VM's next boot, which starts it whatever its restart policy."""
        self.forget()
        self._key, self._rank.services[self.name] = new_key(), self
        self.released.set()
        self._tell(Phase.WAITING)
        self._spawn(self._live())

    def forget(self) -> None:
        """End its run without a word, once its VM has lost its commands."""
        for task in self._tasks:
            task.cancel()
        self._ended.set()  # for whoever is stopping it
        self._ended.clear()
        self._is_furnished.clear()
        self._node.service_turns.note(self._number, is_booting=False)
        self.result, self._last, self._ended_at = None, Result(EXITED, 0), 0
        self._is_stopped = self._is_running = self._is_restored = False
        self._failing_since, self._last_seconds = inf, 0.0

    async def stop_for_now(self) -> None:
        """Stop its process ahead of an orderly shutdown, which is not the service's end."""
        for task in self._tasks:
            task.cancel()
        if self._is_running and self._command.argv:
            service = self._service
            self._process.stop(service.stop_grace, service.stop_signal or signal.SIGTERM)
            await self._exited.wait()
        if not self.result:
            self.set_back()

    async def stop(self, number: int = 0, grace: float | None = None) -> ServiceInfo:
        if not self.result:
            self._is_stopped, service = True, self._service
            if self._is_running and self._command.argv:
                grace = service.stop_grace if grace is None else grace
                self._process.stop(grace, number or service.stop_signal or signal.SIGTERM)
            else:
                self._finish(self._last)
        await self._ended.wait()
        return self.describe()

    async def close(self) -> None:
        await self.stop()
        for task in self._tasks:
            task.cancel()

    def describe(self) -> ServiceInfo:
        info = super().describe()
        state = (
            self._phase.value if self._phase in (Phase.WAITING, Phase.RESTARTING) else info.state
        )
        health = _HEALTH.get(self._phase) if self._service.healthcheck.test else None
        return dataclasses.replace(info, state=state, health=health, restarts=self._restarts)

    def keep(self) -> KeptService:
        return replace(super().keep(), phase=self._phase, restarts=self._restarts)

    def take_up(self, kept: KeptService, log: bytes, awaits_its_starter: bool) -> None:
        self._key, self._restarts, self._phase = kept.key, kept.restarts, kept.phase or self._phase
        self._process, self._is_restored = self._new_process(), True
        self._recall(kept, log)
        self._last = kept.result or self._last
        if self._phase is not Phase.WAITING:
            self.released.set()
        self._tell(self._phase, is_earlier=True)
        if kept.result:
            self._on_end(kept.result)
            self._ended_at = kept.ended_at
        else:
            self._spawn(self._live(is_under_way=self._phase is not Phase.WAITING))

    def _new_process(self) -> BackgroundCommand:
        """No shell comes between: it would drop variables such as `discovery.type`."""
        has_input = self._service.has_input or self._service.has_terminal
        argv = self._command.argv or ["true"]
        command = self._command._replace(argv=argv, has_input=has_input, is_main=True)
        return self._in_background(command, self._on_exit)

    def _hear(self, kind: Kind, data: Payload) -> Payload:
        self._log.write(bytes(data))
        if self._spool:
            self._spool.write(bytes(data))
        return data

    def _on_exit(self, result: Result) -> None:
        self._last, self._is_running = result, False
        self._exited.set()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        def on_done(task: "asyncio.Task[None]") -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                reason = str(error) if isinstance(error, VclustError) else repr(error)
                self._finish(Result(NOT_STARTED, 126, reason.rstrip(".")))

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(on_done)
        return task

    async def _furnish(self, is_done: bool) -> None:
        is_due = self.released if self._service.depends_on else None
        facts = self._node, self._number, self._service, self._spec
        await Furnisher(self._rank, *facts).run(is_done, is_due, self._is_furnished)

    async def _live(self, is_under_way: bool = False) -> None:
        service, delay = self._service, _FIRST_DELAY
        is_taken_up = is_under_way and self._phase is not Phase.RESTARTING
        while not self.result:
            if self._phase is Phase.WAITING:
                await self._is_furnished.wait()
                await self._node.service_turns.take()
            await self._is_furnished.wait()
            if self.result:
                return
            begun = time.monotonic()
            await self._run_once(is_taken_up)
            if self.result or not self._is_to_restart():
                self._finish(self._last)
                return
            is_taken_up, self._restarts = False, self._restarts + 1
            self._last_seconds = time.monotonic() - begun if self._last.status else 0
            self._failing_since = min(self._failing_since, begun) if self._last.status else inf
            self._tell(Phase.RESTARTING)
            delay = _FIRST_DELAY if time.monotonic() - begun > _STEADY_SECONDS else delay
            await asyncio.sleep(service.restart.delay or delay)
            delay = min(2 * delay, _LONGEST_DELAY)

    async def _run_once(self, is_taken_up: bool) -> None:
        self._exited.clear()
        self._is_running = True
        if not is_taken_up:
            self._process, self._started_at = self._new_process(), time.time()
            self._tell(Phase.STARTING)
        if self._command.argv:
            self._process.start()
        watching = self._spawn(self._watch())
        try:
            await self._exited.wait()
        finally:
            watching.cancel()

    async def _watch(self) -> None:
        def on_verdict(is_healthy: bool, fault: str) -> None:
            if self._phase is not (phase := Phase.UP if is_healthy else Phase.UNHEALTHY):
                self._tell(phase, fault)

        check = self._service.healthcheck
        if self._phase is Phase.STARTING:
            if self._last_seconds and not check.test:  # it must outlast its last run well
                await asyncio.sleep(min(1 + 2 * self._last_seconds, _STEADY_SECONDS))
            elif self._command.argv:
                await await_idle(self._vm.present()[0].qemu.pid)
            if self._is_running:
                self._tell(Phase.CHECKING if check.test else Phase.UP)
        if check.test:
            await watch_health(self._rank, check, self._phase is Phase.CHECKING, on_verdict)

    def _is_to_restart(self) -> bool:
        policy, last = self._service.restart, self._last
        is_wanted = policy.when == "always" or (policy.when == "on-failure" and last.status)
        is_allowed = not policy.most or self._restarts < policy.most
        return (
            bool(is_wanted) and is_allowed and not self._is_stopped and last.outcome != NOT_STARTED
        )

    def _finish(self, result: Result) -> None:
        if not self.result:
            self._last = result
            self._on_end(result)
            self._exited.set()
            ended = Phase.FAILED if result.status else Phase.COMPLETED
            self._tell(Phase.STOPPED if self._is_stopped else ended)

    def _tell(self, phase: Phase, fault: str = "", is_earlier: bool = False) -> None:
        self._phase, last, words = phase, self._last, ""
        if phase in (Phase.UNHEALTHY, Phase.RESTARTING) or phase.is_over:
            lines = self._log.tail.decode(errors="replace").splitlines()[-_LAST_LINES:]
            words = "\n".join(line[:300] for line in lines)
        reason = fault or last.reason
        is_lasting = time.monotonic() - self._failing_since > self._boot_timeout
        facts = last.status, reason, words, is_earlier, is_lasting
        self._node.tell(ServiceChanged(self._number, phase, *facts))
