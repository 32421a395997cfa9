"""The launcher's own connection to each node agent, which carries its calls and its tasks.

It also shows that an agent has gone when the scheduler does not, as after a killed slurmstepd.
Only a refused connection proves that. Silence gets a notice, and ends nothing.

Links take at most half of the launcher's open files. Carriers hold those to any further hosts.
"""

import asyncio
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..jobs.cluster_dir import CONTROL_SOCKET
from ..jobs.vm_sets import fold
from ..model.errors import Cause, Unreachable, UsageError, VclustError
from ..model.hosts.placement import Endpoint, Placement
from ..model.measure import Measure, combined
from ..model.report import Reporter
from ..node.messages import EndAgent, TaskEnded, TaskInventory
from ..protocol import events, tls
from ..protocol.calls import News, RankCall
from ..protocol.envelope import Notice, Result, Working
from ..protocol.listening import open_files_limit
from ..protocol.peer import Peer, Stream
from ..system import sockets
from ..system.debug_log import ignored
from ..system.directories import host_name
from ..system.loop import in_background

if TYPE_CHECKING:
    from ..protocol.carriers.pool import CarrierPool
    from ..tasks.hosts import Host

_PAUSE_SECONDS = 2  # in which the scheduler can give a better account
_MAX_ERRORS = 10


def most_own_links() -> int:
    return open_files_limit() // 2


def as_one(errors: Collection[VclustError], hint: str = "") -> VclustError:
    """One error for those of several hosts. A refusal says it all, and so gets no hint."""
    text = "\n".join(list(dict.fromkeys(map(str, errors)))[:_MAX_ERRORS])
    cause = next((it.cause for it in errors if it.cause is not Cause.OTHER), Cause.OTHER)
    if all(isinstance(it, UsageError) for it in errors):
        return UsageError(text, cause=cause)
    return VclustError(text, hint, cause)


class _AgentPeer(Peer):
    notes = TaskEnded | TaskInventory
    tasks: "Host | None" = None

    def hear(self, note: TaskEnded | TaskInventory) -> None:
        if self.tasks:
            self.tasks.hear(note)


class Links:
    def __init__(self, endpoints: Sequence[Endpoint], placement: Placement, job_dir: Path) -> None:
        self._endpoints = {endpoint.host: endpoint for endpoint in endpoints}
        self._placement = placement
        self._job_dir = job_dir
        self._peers: dict[str, _AgentPeer] = {}
        self._connecting = {host: asyncio.Lock() for host in self._endpoints}
        self._turn = asyncio.Semaphore(tls.CONNECTS_AT_ONCE)
        self._task_hosts: dict[str, Host] = {}
        self._own: set[str] = set()  # the hosts whose links are this process's own connections
        self._carriers: CarrierPool | None = None

    def carry_tasks(self, hosts: "dict[str, Host]") -> None:
        self._task_hosts = hosts
        for host, peer in self._peers.items():
            self._adopt(host, peer)

    async def ask(self, call: RankCall[Result], doing: str, reporter: Reporter) -> list[Result]:
        """Make the call on each host of its ranks. All have finished, also if one has failed."""
        ranks: dict[str, list[int]] = {}
        for rank in call.ranks:
            ranks.setdefault(self._placement.host(rank), []).append(rank)
        written: dict[str, Measure] = {}

        async def ask_one(host: str) -> list[Result] | VclustError:
            def on_update(news: News) -> None:
                if isinstance(news, Working) and news.measure:
                    written[host] = news.measure
                    if (
                        len(written) == len(ranks)
                        and (whole := combined(doing, written.values())).done
                    ):
                        reporter.measure(whole)

            try:
                return await (await self._peer(host)).call(
                    replace(call, ranks=ranks[host]), on_update
                )
            except OSError as error:
                where = f"is on {host}, which cannot be reached ({error})"
                cause = (
                    Cause.NODE_AGENT if isinstance(error, ConnectionRefusedError) else Cause.HOST
                )
                return VclustError(f"{fold(ranks[host])} {where}.", cause=cause)
            except Unreachable as error:
                return VclustError(f"{fold(ranks[host])}: {error}", cause=Cause.NODE_AGENT)
            except VclustError as error:
                return error

        reporter.progress(doing)
        answers = await asyncio.gather(*map(ask_one, ranks))
        if errors := [answer for answer in answers if isinstance(answer, VclustError)]:
            raise as_one(errors)
        return [result for answer in answers if isinstance(answer, list) for result in answer]

    async def watch(self, host: str, tell: Callable[[Notice | events.Failed], None]) -> None:
        """Stay connected to that host's agent, until it has gone."""
        has_answered = is_silent = False
        while True:
            try:
                peer = await self._peer(host)
            except OSError as error:
                # Before its first answer, a firewall may be what refuses.
                if has_answered and isinstance(error, ConnectionRefusedError):
                    tell(events.Failed(f"the node agent on {host} has gone."))
                    return
                if has_answered and not is_silent:
                    tell(Notice(f"its host {host} does not answer"))
                is_silent = True
            else:
                has_answered, is_silent = True, False
                await peer.closed.wait()
            await asyncio.sleep(_PAUSE_SECONDS)

    async def dismiss(self, host: str) -> None:
        with ignored(OSError):  # most have gone already
            (await self._peer(host)).note(EndAgent())

    async def close(self) -> None:
        if self._carriers:
            await self._carriers.close()

    async def _peer(self, host: str) -> Peer:
        """Connect if need be. Raise OSError."""
        async with self._connecting[host]:
            if not (peer := self._peers.get(host)) or peer.closed.is_set():
                stream = await self._connect(self._endpoints[host])
                peer = self._peers[host] = _AgentPeer(stream, f"the node agent on {host}")
                in_background(self._serve(peer))
                self._adopt(host, peer)
            return peer

    async def _connect(self, endpoint: Endpoint) -> Stream:
        path = Path(endpoint.socket).with_name(CONTROL_SOCKET)
        if endpoint.hostname == host_name() and (near := sockets.connect(path)):
            return await asyncio.open_unix_connection(sock=near)
        if not endpoint.port:
            raise ConnectionRefusedError("its node agent has ended")
        if endpoint.host not in self._own and len(self._own) >= most_own_links():
            from ..protocol.carriers.pool import CarrierPool

            self._carriers = self._carriers or CarrierPool(self._job_dir)
            return await self._carriers.connect(endpoint, tls.Purpose.CALLS)
        self._own.add(endpoint.host)
        async with self._turn:
            context = await asyncio.shield(self._tls)
            return await tls.connect(context, endpoint.address, endpoint.port, tls.Purpose.CALLS)

    @cached_property
    def _tls(self) -> "asyncio.Task[tls.Context]":
        return asyncio.create_task(asyncio.to_thread(tls.context, self._job_dir, server=False))

    def _adopt(self, host: str, peer: _AgentPeer) -> None:
        if not peer.closed.is_set() and (tasks := self._task_hosts.get(host)):
            peer.tasks = tasks
            tasks.adopt(peer)

    async def _serve(self, peer: _AgentPeer) -> None:
        await peer.serve()
        if peer.tasks:
            peer.tasks.lose(peer)
