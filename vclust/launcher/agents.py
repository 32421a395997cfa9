"""The process that runs a job's node agents: its stdin carries orders, and its stdout events."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from ..batch.allocation import Allocation
from ..model.definition import vm_name
from ..model.errors import VclustError
from ..model.hosts.placement import Endpoint
from ..model.states import VmState
from ..node.messages import (
    GoOn,
    Introductions,
    Order,
    ReleaseServices,
    RunVms,
    StopRanks,
    WarnRanks,
)
from ..node.plan import Plan
from ..protocol import events
from ..protocol.envelope import Message, Notice, line
from ..protocol.hosts import ScheduledHosts
from ..system import spawn
from ..system.debug_log import debug
from ..system.loop import in_background, lines_of, read_pipe, within
from .links import Links, most_own_links

_STOP_MARGIN = 12  # beyond the grace periods: for a guest's last answer, and QEMU's exit
_GREETING_SECONDS = 2
_DRIVE_SILENCE_SECONDS = 150  # agents speak every second, unless they wait for QEMU


class Agents:
    """A job's node agents.

    `on_event` also hears `Failed` when they exit. `on_introduced` gets their endpoints.
    """

    links: Links  # once they are introduced

    def __init__(
        self,
        allocation: Allocation,
        plan: Plan,
        on_event: Callable[[events.Event], None],
        on_introduced: Callable[[list[Endpoint]], Coroutine[Any, Any, None]],
    ) -> None:
        self._allocation = allocation
        self._plan = plan
        self._on_event = on_event
        self._on_introduced = on_introduced
        self._margin = _STOP_MARGIN
        self._hosts = allocation.placement.hosts
        self._started: set[str] = set()
        self._has_answer = False  # to the order, from any of them
        self._greetings: dict[str, events.Listening] = {}
        self._unlinked = set(self._hosts)
        self._unloaded = set(range(len(plan.saved))) - set(plan.ranks_off)
        self._is_answering_term = False  # agents wait to hear what their TERM has meant
        self._unwatched: list[str] | None = None  # until they are introduced
        self._withheld: deque[events.Event] = deque()
        with_drives = plan.ranks_with_drives(allocation.placement)
        self._drive_faults: dict[int, str | None] = dict.fromkeys(with_drives)  # None: still open
        self._with_open_drives = set(with_drives)
        self._spoke, self._drives_closed, self._exited = (asyncio.Event() for _ in range(3))

    async def launch(self) -> None:
        allocation, directory, secret = self._allocation, self._allocation.directory, ""
        if self._plan.needs_ssh_keys:
            secret = await asyncio.to_thread(directory.make_ssh_secret)
        self._child, hosts = await asyncio.to_thread(allocation.launch)
        self._is_scheduled = isinstance(hosts, ScheduledHosts)
        loop = asyncio.get_running_loop()
        self._stdin, _ = await loop.connect_write_pipe(asyncio.Protocol, self._child.stdin)
        job, runs, limit = allocation.job, allocation.placement.runs(), allocation.time_limit
        self._order(Order(job, runs, self._plan, secret, limit, hosts))
        in_background(self._listen())

    @property
    def silent(self) -> list[str]:
        """The hosts that have not come as far as the others, or else all."""
        linked = set(self._hosts) - self._unlinked
        for done in (self._started | set(self._greetings), self._greetings, linked):
            if done and (behind := [host for host in self._hosts if host not in done]):
                return behind
        return [*self._hosts]

    @property
    def have_started(self) -> bool:
        return len(self._started | set(self._greetings)) == len(self._hosts)

    def warn(self, number: int, is_for_script: bool = False) -> None:
        if not self._unlinked:
            self._order(WarnRanks(number, is_for_script))

    def release_services(self, ranks: list[int]) -> None:
        if ranks:
            self._order(ReleaseServices(ranks))

    @property
    def are_introduced(self) -> bool:
        return self._unwatched is not None

    def watch(self, most: int | None = None) -> None:
        """Stay connected to that many more of the agents, by default all."""
        for host in (unwatched := self._unwatched or [])[:most]:
            in_background(self.links.watch(host, self._hear_from_link))
        del unwatched[:most]

    async def close_drives(self, on_wait: Callable[[], Coroutine[Any, Any, None]]) -> str:
        """Have the VMs with drives shut down. Return what went wrong, or nothing."""
        if not self._drive_faults:
            return ""
        self._order(StopRanks())
        silence, most = 0, 2 * self._plan.grace + _DRIVE_SILENCE_SECONDS
        while silence < most and not await within(2, self._drives_closed):
            silence = 0 if self._spoke.is_set() else silence + 2
            self._spoke.clear()
            await on_wait()
        faults = [
            f"{vm_name(rank)} was not shut down in order, so its drives may lack data: "
            f"{fault or 'its node agent ended or fell silent first'}"
            for rank, fault in self._drive_faults.items()
            if fault != ""
        ]
        more = f"; the same for {len(faults) - 1} more" if len(faults) > 1 else ""
        return faults[0] + more if faults else ""

    async def stop(self) -> None:
        """End the agents.

        A late agent may be stopped, or its slurmstepd. Neither remedy moves the deadline.

        Agents that lack their order hear nothing and have nothing to clear, so they get less time.
        """
        self._stdin.close()
        is_early = self._is_scheduled and len(self._greetings) < len(self._hosts)
        late = _GREETING_SECONDS / 4 if is_early else self._plan.grace + _GREETING_SECONDS
        left = self._margin if is_early else 2 * self._plan.grace + self._margin - late
        if not await within(late, self._exited):
            in_background(asyncio.to_thread(self._allocation.wake))
            for host in self._hosts if self.are_introduced else ():
                in_background(self.links.dismiss(host))
        if is_early:
            await within(_GREETING_SECONDS - late, self._exited)
        if not await within(left if self._have_order else 0, self._exited):
            self._allocation.abandon(self._child)
            if not await within(self._margin, self._exited):
                self._child.kill()
                await within(5, self._exited)
        if self.are_introduced:
            await self.links.close()

    @property
    def _have_order(self) -> bool:
        return not self._is_scheduled or self.have_started or self._has_answer

    def _order(self, message: Message) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(line(message))

    async def _listen(self) -> None:
        other, reader = b"", events.EventReader()
        async for text in lines_of(await read_pipe(self._child.stdout)):
            try:
                event = reader.feed(text)
            except ValueError:
                debug("the agents' process says: %r", text[:300])
                other = (other + text + b"\n")[-4096:]
                self._allocation.on_output(text.decode(errors="replace").rstrip())
            else:
                if event:
                    self._hear(event)
        how = spawn.describe_exit(await asyncio.to_thread(self._child.wait)) + spawn.excerpt(other)
        if self._is_scheduled:
            self._hear(events.Failed(f"the step of its node agents {how}"))
        else:
            self._hear(events.Failed(f"the node agent on {self._hosts[0]} {how}"))
        self._exited.set()

    def _hear_from_link(self, event: Notice | events.Failed) -> None:
        if isinstance(event, events.Failed):
            self._margin = _GREETING_SECONDS  # the scheduler would wait for it in vain
        self._hear(event)

    def _hear(self, event: events.Event) -> None:
        """No VM counts as running until clients and all other hosts can reach it."""
        self._spoke.set()
        self._has_answer |= not isinstance(event, events.Started)
        match event:
            case events.Started(host):
                self._started.add(host)
            case events.Listening(endpoint):
                self._greetings[endpoint.host] = event
                if len(self._greetings) == len(self._hosts):
                    in_background(self._introduce([self._greetings[it] for it in self._hosts]))
            case events.Linked(host):
                self._unlinked.discard(host)
                while self._withheld and not self._unlinked:
                    self._on_event(self._withheld.popleft())
                self._run_if_loaded()
            case events.Loaded(rank):
                self._unloaded.discard(rank)
                self._run_if_loaded()
            case events.VmChanged() | events.ServiceChanged() if self._unlinked and _is_up(event):
                self._withheld.append(event)
            case events.DrivesClosed(rank, fault):
                self._drive_faults[rank] = fault
                self._with_open_drives.discard(rank)
                if not self._with_open_drives:
                    self._drives_closed.set()
            case events.Failed():
                self._drives_closed.set()
                self._on_event(event)
            case events.Terminated():
                if not self._is_answering_term:
                    self._is_answering_term = True
                    in_background(self._answer_term())
            case events.Signalled(host) if host != self._hosts[0]:
                pass  # each host gets it
            case _:
                self._on_event(event)

    def _run_if_loaded(self) -> None:
        if self._plan.saved and not self._unloaded and not self._unlinked:
            self._order(RunVms())

    async def _answer_term(self) -> None:
        if await asyncio.to_thread(self._allocation.outlives_term) and not self._unlinked:
            self._order(GoOn())
        self._is_answering_term = False

    def _write_roster(self, site_networks: int) -> None:
        directory, placement = self._allocation.directory, self._allocation.placement
        roster = self._plan.roster(placement, str(directory.path), site_networks)
        directory.roster.write(roster, durable=False)

    async def _introduce(self, greetings: list[events.Listening]) -> None:
        if sharing := [it.endpoint.host for it in greetings if it.shares_cores]:
            text = (
                f"VMs share cores on {name_some(sharing)}, as the job has too few real ones there"
            )
            self._on_event(Notice(text))
        allocation = self._allocation
        try:
            endpoints = await asyncio.to_thread(allocation.introduce, greetings)
            await asyncio.to_thread(self._write_roster, greetings[0].site_networks)
            await self._on_introduced(endpoints)
        except VclustError as error:
            self._hear(events.Failed(str(error), error.cause))
            return
        self._order(Introductions([it for it in endpoints if it.trunk_port]))
        self.links = Links(endpoints, allocation.placement, allocation.directory.path)
        self._unwatched = list(self._hosts)
        self.watch(most_own_links())  # the job's commands inherit the limit, so it is raised later


def _is_up(event: events.VmChanged | events.ServiceChanged) -> bool:
    """Whether it could make the cluster ready."""
    if isinstance(event, events.ServiceChanged):
        return True
    return event.state in (VmState.RUNNING, VmState.PAUSED) or event.is_earlier


def name_some(names: list[str]) -> str:
    listed = ", ".join(names[:5])
    return f"{listed} and {len(names) - 5} more" if len(names) > 5 else listed
