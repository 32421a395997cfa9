"""What VMs and host ranks have in common."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.settings import Settings
from ..guest.command import ATTACH, CONSOLE, NOT_STARTED, Command, Result
from ..guest.wire import NUMBER, Kind
from ..jobs.record import Job
from ..model.errors import Cause, VclustError, cause_of
from ..model.hosts.placement import Placement
from ..model.stack.hosts import HostsFiles
from ..model.stack.project import StackService
from ..model.stack.roster import Roster
from ..model.stack.wiring import has_own_networks
from ..model.states import VmState
from ..protocol.events import Event, VmChanged
from ..protocol.streams import COPY_MARK
from ..system.children import Children
from ..system.debug_log import ignored
from ..system.machine.resources import allowed_cpus
from .commands.channel import Channel
from .commands.session import FROZEN, Session
from .plan import Plan

if TYPE_CHECKING:
    from ..jobs.ssh_keys import SshKeys
    from ..privileged.messages import HostNetwork
    from .commands.background import BackgroundCommand
    from .commands.services import RunningService
    from .stack.service import StackServiceRun
    from .stack.turns import Turns
    from .vm.saving.boot_files import BootFiles

BUILT_IN = "vclust:"  # begins the names of the guest agent's own commands
_ORDER_SECONDS = 1  # a client can be quicker than the queue's order to start its task


def is_vclusts(command: Command) -> bool:
    """Whether it is one of the agent's own commands, or a part of `cp`."""
    return command.argv[0].startswith(BUILT_IN) or COPY_MARK in command.env


@dataclass(frozen=True)
class Node:
    """What the ranks of one host share."""

    job: Job
    placement: Placement
    plan: Plan
    settings: Settings
    cluster_dir: Path
    job_dir: Path
    ssh_secret: str  # empty if no VM has a disk
    children: Children
    # Starting all at once would make each so slow that it passes its deadline.
    starting: asyncio.Semaphore
    tell: Callable[[Event], None]
    networks: "Sequence[HostNetwork]"  # with none, VMs are on the switch
    variables: Mapping[str, str]  # from the scheduler, for every command
    gpus_per_rank: int | None = None  # 0: the host's ranks share them. None: no scheduler gives any
    has_own_cores: bool = False  # no two ranks share a CPU, and no other job is given one
    all_loaded: asyncio.Event = field(default_factory=asyncio.Event)  # a checkpoint's VMs are

    @cached_property
    def ssh_keys(self) -> "SshKeys":
        from ..jobs.ssh_keys import SshKeys

        return SshKeys(self.ssh_secret, self.job.vm_count)

    @cached_property
    def boot_files(self) -> "BootFiles":
        from .vm.saving.boot_files import BootFiles

        return BootFiles(self.settings)

    @cached_property
    def service_turns(self) -> "Turns":
        from .stack.turns import Turns

        return Turns(len(allowed_cpus()))

    @cached_property
    def roster(self) -> Roster:
        return self.plan.roster(self.placement, str(self.job_dir), len(self.networks))

    @cached_property
    def hosts_files(self) -> HostsFiles:
        return HostsFiles(self.roster)

    @cached_property
    def least_cards(self) -> int:
        """A VM has a card on each of the site's networks, unless it says which it is on."""
        return 0 if has_own_networks(self.plan.request) else len(self.networks)

    def service_of(self, rank: int) -> StackService | None:
        name, stack = self.placement.slots[rank].template, self.plan.request.stack
        return next((it for it in stack.services if it.name == name), None) if stack else None


class Rank(ABC):
    """One member of a cluster, in which commands run. It starts as soon as it is made."""

    def __init__(self, node: Node, rank: int) -> None:
        self._node = node
        self._rank = rank
        self._slot = node.placement.slots[rank]
        self._session: Session | None = None  # while it takes commands
        self._waiting: list[Channel] = []
        self._gone = ""
        self._unable = ""  # why it runs, and takes no commands
        self.trouble = ""  # why it does not run, though it may again
        self.has_panicked = self._has_run = False
        self.services: dict[str, RunningService] = {}
        self.joinable: dict[str, BackgroundCommand] = {}  # by `service NAME` or `task ID`
        self.own_service: StackServiceRun | None = None  # that its Compose file gives it
        self.state = VmState.BOOTING  # as its launcher was last told
        self.reason, self.cause, self.change_count = "", Cause.GUEST, 0
        self._changed = asyncio.Event()
        self.begin_life(self._run)

    @property
    def is_out(self) -> bool:
        """Whether it refuses commands."""
        return bool(self._gone or self.trouble or self._unable)

    @property
    def is_lost(self) -> bool:
        """Whether it refuses commands, and not because its user has turned it off."""
        return self.is_out and not self.state.is_on_purpose

    @property
    def reason_to_skip(self) -> str:
        """Why a command for all VMs leaves it out, if it does."""
        return ""

    def adapt(self, command: Command) -> Command:
        """The command with the environment that it gets in this rank."""
        job = self._node.job
        identity = {
            **self._node.variables,
            "VCLUST_JOB_ID": job.id,
            "VCLUST_JOB_NAME": job.name or "",
            "VCLUST_RANK": str(self._rank),
            "VCLUST_COUNT": str(job.vm_count),
        }
        if self.own_service and not is_vclusts(command):
            command = self.own_service.surround(command)
        return command._replace(env=identity | command.env)

    def open(self, channel: Channel) -> None:
        if self.is_out:
            channel.finish(Result.lost(self._gone or self.trouble or self._unable))
        elif channel.command.argv[0] == CONSOLE:
            channel.finish(Result(NOT_STARTED, 2, "a host rank has no console"))
        elif channel.command.argv[0] == ATTACH:
            self._join(channel, " ".join(channel.command.argv[1:]), may_wait=True)
        elif self._session and not self._session.leaving:
            self._session.open(channel)
        else:
            self._waiting.append(channel)

    def _join(self, channel: Channel, name: str, may_wait: bool) -> None:
        if name in self.joinable:
            self.joinable[name].admit(channel)
        elif may_wait:
            asyncio.get_running_loop().call_later(_ORDER_SECONDS, self._join, channel, name, False)
        else:
            channel.finish(Result(NOT_STARTED, 2, f"{name} has ended"))

    def fed(self, key: str) -> int:
        """How much input a command of a restored VM has had."""
        return self._session.fed(key) if self._session else 0

    def warn(self, number: int, key: str = "") -> None:
        """Signal what a scheduler would call steps: commands and tasks, not services or copies.

        With a `key`, only that command.
        """
        for channel in self._session.commands if self._session else ():
            if key and key != channel.command.key:
                continue
            if channel.is_task or (channel.has_client and not is_vclusts(channel.command)):
                channel.from_client(Kind.SIGNAL, NUMBER.pack(number))

    async def stop(self) -> None:
        """TERM every process, wait out the grace period, KILL, and release the rank."""
        await self.end_life()
        if self.own_service:
            await self.own_service.close()
        self._gone = self._gone or "was released, as its job ended"
        await self._wind_down()
        self._lose_commands(self._gone)
        await self._release()

    async def _wind_down(self) -> None:
        if self._session:
            with ignored(TimeoutError):
                await asyncio.wait_for(self._session.shut_down(), self._node.plan.grace + 2)

    def begin_life(self, work: Callable[[], Awaitable[None]]) -> "asyncio.Task[None]":
        """Run the rank until it is off.

        `work` returns if the rank powers off, and raises if it fails.
        """
        self._life = asyncio.create_task(self._live(work))
        return self._life

    async def end_life(self) -> None:
        self._life.cancel()
        await self.await_life()

    async def await_life(self) -> None:
        await asyncio.wait([self._life])

    async def await_change(self, count: int) -> None:
        """Wait until its state has been reported more often than that."""
        while self.change_count <= count:
            self._changed.clear()
            await self._changed.wait()

    def report(
        self,
        state: VmState,
        reason: str = "",
        last_words: str = "",
        is_earlier: bool = False,
        cause: Cause = Cause.GUEST,
    ) -> None:
        self.state, self.reason, self.cause = state, reason, cause
        self.change_count += 1
        self._changed.set()
        facts = state, reason, last_words, self.change_count, is_earlier, cause
        self._node.tell(VmChanged(self._rank, *facts))

    async def _live(self, work: Callable[[], Awaitable[None]]) -> None:
        state, reason, cause = VmState.FAILED, "", Cause.GUEST
        try:
            await work()
            state, reason = VmState.OFF, "powered off"
        except (VclustError, OSError) as error:
            reason = f"{'failed' if self._has_run else 'failed to start'}: {error}"
            cause = cause_of(error)
        except Exception as error:  # a bug must end the rank, not leave the job waiting for it
            reason, cause = f"failed: internal error: {error!r}", Cause.BUG
        if self._gone and self.state.is_off:  # `work` has said why
            return
        self._gone = reason.partition("\n")[0].rstrip(":")
        self._lose_commands(self._gone)
        self.report(state, reason, cause=cause)
        await self._power_down()

    def _ready(self, session: Session, state: VmState = VmState.RUNNING) -> None:
        self._session, self._unable, self._has_run = session, "", True
        self.trouble, self.has_panicked = "", False
        session.monitor(self._on_frozen)
        waiting, self._waiting = self._waiting, []
        for channel in waiting:
            if not channel.finished:
                session.open(channel)
        if self.own_service:
            self.own_service.on_boot()
        self.report(state)

    def _on_frozen(self, is_frozen: bool) -> None:
        self.trouble = FROZEN if is_frozen else ""
        if is_frozen:
            self.report(VmState.FROZEN, FROZEN)
        else:
            self.report(VmState.RUNNING, "answers again")

    def _ready_without_agent(self, reason: str, state: VmState) -> None:
        self._unable, self._has_run = reason, True
        self._lose_commands(reason)
        if self.own_service:
            self.own_service.on_boot()
        self.report(state)

    def _lose_session(self, reason: str, last_words: str = "") -> None:
        session, self._session = self._session, None
        if self.own_service and (session or self._gone):
            self.own_service.on_down(self._gone)
        if session:
            session.lose_commands(reason, last_words.encode(), self.has_panicked)

    def _lose_commands(self, reason: str) -> None:
        self._lose_session(reason)
        self._refuse_waiting(reason)

    def _refuse_waiting(self, reason: str) -> None:
        for channel in self._waiting:
            channel.finish(Result.lost(reason))
        self._waiting.clear()

    @abstractmethod
    async def _run(self) -> None:
        """Start, call `_ready`, and return if it powers off. Raise if it fails."""

    async def _power_down(self) -> None:
        """Free what it does not need for another life."""
        await self._release()

    @abstractmethod
    async def _release(self) -> None:
        """Free all that the rank holds. This may be repeated, also after being cancelled."""
