"""Serves forwarded ports on a thread of their own, and turns away those who may not use them."""

import asyncio
import errno
import pwd
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from ...guest.ports.multiplexer import MAX_DATAGRAM, set_abortive
from ...jobs.record import Job
from ...model.errors import VclustError, os_errors_as
from ...model.report import Reporter
from ...protocol.listening import accept_all, open_files_limit
from ...system import signals
from ...system.debug_log import ignored
from .listeners import Listener, listen
from .peers import Peers
from .ports import SCREEN, Access, ForwardedPort, Wanted
from .relays import Connection, Flow, Relay
from .screens import Viewer

_MAX_FLOWS = 512  # of one UDP socket; the least recent makes way
_MAX_NOTICES = 100
_FINISH_SECONDS = 1


@contextmanager
def forwarding(
    job: Job, wanted: Sequence[Wanted], access: Access, reporter: Reporter
) -> Iterator[list[ForwardedPort]]:
    """Forward ports during the block. After it, connections have a second to finish."""
    with ExitStack() as stack:
        listeners = listen(job, wanted, reporter, stack)
        peers = None if access.is_public else _checked_peers(listeners, stack)
        loop = stack.enter_context(closing(asyncio.new_event_loop()))
        forwarder = _Forwarder(job, access, peers, reporter)
        work = partial(loop.run_until_complete, loop.create_task(forwarder.serve(listeners)))
        thread = threading.Thread(target=work, daemon=True)
        with signals.blocked(signal.valid_signals()):
            thread.start()
        try:
            yield [listener.port for listener in listeners]
        finally:
            if thread.is_alive():  # in a fork, the parent goes on
                loop.call_soon_threadsafe(forwarder.stopping.set)
                thread.join()
            else:
                stack.pop_all()


def _checked_peers(listeners: Sequence[Listener], stack: ExitStack) -> Peers:
    hint = "With --public, a port serves every user of this host."
    with os_errors_as(VclustError, "cannot tell whose a connection is", hint):
        peers = stack.enter_context(closing(Peers()))
        for listener in {it.port.protocol: it for it in listeners}.values():
            peers.check(listener.sockets[0])
    return peers


class _Forwarder:
    def __init__(self, job: Job, access: Access, peers: Peers | None, reporter: Reporter) -> None:
        self._job = job
        self._access = access
        self._peers = peers
        self._reporter = reporter
        self._relays: dict[int, Relay] = {}
        self._connections: set[Connection | Viewer] = set()
        self._told: set[str] = set()
        self.stopping = asyncio.Event()

    async def serve(self, listeners: Sequence[Listener]) -> None:
        loop, accepting = asyncio.get_running_loop(), []
        for listener in listeners:
            for bound in listener.sockets:
                if bound.type == socket.SOCK_DGRAM:
                    loop.add_reader(bound, self._on_datagram, listener, bound, {})
                else:
                    work = accept_all(bound, partial(self._on_connection, listener))
                    accepting.append(asyncio.create_task(work))
        await self.stopping.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FINISH_SECONDS):
                while self._connections:
                    await next(iter(self._connections)).closed.wait()
                    await asyncio.sleep(0)
        for task in accepting:
            task.cancel()
        await asyncio.gather(*accepting, return_exceptions=True)
        for relay in self._relays.values():
            relay.multiplexer.end()

    async def _on_connection(self, listener: Listener, client: socket.socket) -> None:
        with client:
            set_abortive(client, True)
            if not self._admits(listener.port, client):
                return
            connection = self._connect(listener, client)
            self._connections.add(connection)
            try:
                await connection.closed.wait()
            finally:
                self._connections.remove(connection)
                connection.close()

    def _connect(self, listener: Listener, client: socket.socket) -> Connection | Viewer:
        if listener.port.vm_port == SCREEN:
            return Viewer(self._job, listener.rank, client, self._tell)
        return Connection(self._relay(listener.rank), listener.port, client)

    def _admits(self, port: ForwardedPort, client: socket.socket) -> bool:
        # The rest is for the relays, and for a launcher or a program in the same process.
        if len(self._connections) >= (most := open_files_limit() // 2):
            self._tell(f"connections past {most} are turned away (half of ulimit -n)")
            return False
        if not self._peers:
            return True
        if (uid := self._peers.owner_of(client)) is not None:
            return self._admits_all(port, {uid})
        with ignored(OSError):
            if client.recv(1, socket.MSG_PEEK):  # else it has only probed the port
                self._admits_all(port, set())
        return False

    def _admits_all(self, port: ForwardedPort, uids: set[int]) -> bool:
        strangers = [uid for uid in uids if not self._access.admits(uid)]
        if strangers:
            self._tell(f"{port.local} has turned away {_user_name(strangers[0])}")
        elif not uids:
            self._tell(
                f"{port.local} has turned away a sender that closed its socket at once, which "
                "hides whose it was"
            )
        return bool(uids) and not strangers

    def _on_datagram(
        self, listener: Listener, bound: socket.socket, flows: dict[Any, Flow]
    ) -> None:
        def is_admitted() -> bool:
            return not self._peers or self._admits_all(
                listener.port, self._peers.senders_at(source)
            )

        def answer(data: bytes) -> None:
            with ignored(OSError):  # by now its port may be another user's
                uids = self._peers.senders_at(source) if self._peers else None
                if uids is None or (uids and all(map(self._access.admits, uids))):
                    bound.sendmsg([data], destination, 0, source)

        with ignored(OSError):
            data, destination, _, source = bound.recvmsg(MAX_DATAGRAM, socket.CMSG_SPACE(32))
            if not is_admitted():
                return
            if not (flow := flows.pop(source, None)):
                if len(flows) >= _MAX_FLOWS:
                    next(iter(flows.values())).reset(errno.ENOBUFS)
                forget = partial(flows.pop, source, None)
                flow = Flow(self._relay(listener.rank), listener.port, answer, forget)
            flows[source] = flow
            flow.send(data)

    def _relay(self, rank: int) -> Relay:
        """A VM's relay. It starts with the first connection, and again after a reboot."""
        if rank not in self._relays or self._relays[rank].has_ended:
            is_for_owner = not self._access.is_public and not self._access.uids
            self._relays[rank] = Relay(self._job, rank, is_for_owner, self._tell)
        return self._relays[rank]

    def _tell(self, text: str) -> None:
        """Say a thing once, since clients try again and again."""
        if text not in self._told and len(self._told) < _MAX_NOTICES and not self.stopping.is_set():
            self._told.add(text)
            self._reporter.notice(text)


def _user_name(uid: int) -> str:
    try:
        return f"the user {pwd.getpwuid(uid).pw_name}"
    except KeyError:
        return f"the user with id {uid}"
