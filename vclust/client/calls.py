"""Operations of the node agents that hold some ranks. Closing undoes what is unfinished."""

import select
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..guest import wire
from ..guest.wire import Kind
from ..jobs.record import Job
from ..jobs.routes import open_routes
from ..model.errors import UsageError, VclustError
from ..model.report import Reporter
from ..model.units import format_bytes
from ..system.debug_log import ignored
from .vm_sets import fold

_SILENCE_SECONDS = 60  # they report twice a second


class Calls:
    def __init__(self, job: Job, ranks: Sequence[int], reporter: Reporter) -> None:
        self._reporter = reporter
        self._hosts: dict[int, tuple[socket.socket, list[int], wire.Decoder]] = {}
        routes = open_routes(job, ranks)
        for here, connection in routes:
            if not isinstance(connection, str):
                self._hosts[connection.fileno()] = connection, here, wire.Decoder(wire.MAX_REQUEST)
        for here, connection in routes:
            if isinstance(connection, str):
                self.close()
                raise VclustError(f"{fold(here)} {connection}.")

    def close(self) -> None:
        for connection, _, _ in self._hosts.values():
            connection.close()
        self._reporter.progress(None)

    def ask(self, name: str, doing: str, **arguments: Any) -> list[Any]:
        """Each host's result, in the order of the ranks. All have finished if one has failed."""
        self._reporter.progress(doing)
        poll, replies, written = select.poll(), dict[int, Any](), dict[int, int]()
        for fd, (connection, ranks, _) in self._hosts.items():
            request = {"version": wire.VERSION, "name": name, "ranks": ranks, **arguments}
            with ignored(OSError):  # reading finds that out
                connection.sendall(wire.frame(Kind.CALL, 0, wire.encode(request)))
            poll.register(fd, select.POLLIN)
        while len(replies) < len(self._hosts):
            if not (ready := poll.poll(1000 * _SILENCE_SECONDS)):
                ranks = [
                    r for fd, host in self._hosts.items() if fd not in replies for r in host[1]
                ]
                raise VclustError(f"{fold(ranks)}: no answer for {_SILENCE_SECONDS} s, {doing}.")
            for fd, _ in ready:
                for message in self._receive(fd):
                    if "bytes" not in message:
                        replies[fd] = message
                        poll.unregister(fd)
                    elif message["bytes"]:
                        written[fd] = message["bytes"]
                        size = format_bytes(sum(written.values()))
                        self._reporter.progress(f"{doing}: {size}")
        failures = [reply for reply in replies.values() if "error" in reply]
        if failures:
            kind = UsageError if all(it.get("is_usage") for it in failures) else VclustError
            raise kind("\n".join(list(dict.fromkeys(it["error"] for it in failures))[:10]))
        return [replies[fd]["result"] for fd in self._hosts]

    def _receive(self, fd: int) -> list[dict[str, Any]]:
        connection, ranks, decoder = self._hosts[fd]
        data = b""
        with suppress(ConnectionError):
            data = connection.recv(1 << 16)
        if not data:
            return [{"error": f"{fold(ranks)}: the job has ended, or the node agent has."}]
        frames = [(kind, wire.decode(body)) for kind, _, body in decoder.feed(memoryview(data))]
        return [{"error": it["reason"]} if kind is Kind.REFUSED else it for kind, it in frames]
