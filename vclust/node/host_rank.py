"""A rank with no VM: the guest agent as a process of this host."""

import asyncio
import os
import signal
import socket

from ..guest.command import MARK, Command
from ..model.errors import Cause, VclustError
from ..model.shell import with_bash
from ..system import spawn
from ..system.debug_log import ignored
from ..system.handles import Handle
from ..system.processes import CLUSTER_MARK, descendants, terminate
from .commands.session import Session
from .cpus_and_gpus import gpus_of
from .rank import Node, Rank


class HostRank(Rank):
    _agent: tuple[spawn.Child, "asyncio.Future[int]", Session] | None = None

    def __init__(self, node: Node, rank: int) -> None:
        index, each = node.placement.index_on_host(rank), node.gpus_per_rank
        self._gpus = {} if each is None else gpus_of(index, each, os.environ)
        super().__init__(node, rank)

    @property
    def pid(self) -> int | None:
        """Its agent's, while that lives."""
        return self._agent[0].pid if self._agent and not self._agent[1].done() else None

    def adapt(self, command: Command) -> Command:
        command = super().adapt(command)
        mark = {CLUSTER_MARK: self._node.job.cluster}
        return command._replace(
            argv=with_bash(command.argv), env={**self._gpus, **command.env, **mark}
        )

    async def _run(self) -> None:
        plan = self._node.plan
        faults: asyncio.Queue[str] = asyncio.Queue()
        async with self._node.starting:
            exited, session = self._start_agent(faults)
            greeting = asyncio.create_task(session.greet())
            exited.add_done_callback(lambda _: greeting.cancel())
            try:
                await asyncio.wait([greeting], timeout=plan.boot_timeout)
            finally:
                late = greeting.cancel()
            if late:
                silence = f"its agent did not answer within {plan.boot_timeout:g} s."
                raise VclustError(silence, cause=Cause.GUEST)
        if not greeting.cancelled():
            greeting.result()
            self._ready(session)
            if fault := await faults.get():
                raise VclustError(fault, cause=Cause.GUEST)
        code = await asyncio.shield(exited)
        await asyncio.to_thread(terminate, self._orphans, 0)  # its tasks are to run elsewhere
        raise VclustError(f"its agent {spawn.describe_exit(code)}.", cause=Cause.GUEST)

    def _orphans(self) -> set[Handle]:
        """The processes that this rank's tasks and services have left behind."""
        import psutil

        found = set()
        for handle in descendants():
            with ignored(psutil.Error, OSError):
                env = psutil.Process(handle.pid).environ()
                if env.get("VCLUST_RANK") == str(self._rank) and MARK in env:
                    found.add(handle)
        return found

    def _start_agent(self, faults: "asyncio.Queue[str]") -> tuple["asyncio.Future[int]", Session]:
        grace = self._node.plan.grace
        ours, theirs = socket.socketpair()
        with ours, theirs:
            child = spawn.start(
                [*spawn.light_module("vclust.guest"), "host", str(theirs.fileno()), str(grace)],
                env=spawn.essential_environment() | {CLUSTER_MARK: self._node.job.cluster},
                fds=[theirs.fileno()],
                adopts_orphans=True,
                cpus=self._slot.cores,
            )
            session = Session(ours.detach(), grace, faults.put_nowait)
        self._agent = child, self._node.children.watch(child), session
        return self._agent[1:]

    async def _release(self) -> None:
        if self._agent:
            child, exited, session = self._agent
            session.close()
            self._node.children.send_signal(child, signal.SIGKILL)
            await asyncio.wait([exited], timeout=5)
