"""The node agent's side of the connection to one guest agent, which it does not trust."""

import asyncio
import itertools
import os
from collections.abc import Callable

from ..guest import wire
from ..guest.command import Result
from ..guest.link import Link
from ..guest.machine import Machine
from ..guest.wire import Kind, Payload, ProtocolError
from ..model.text import printable
from .channel import Channel, Errand, Peer
from .pulse import SILENCE_SECONDS, Pulse

_MAX_UNREAD = 2 * wire.MAX_REQUEST
_SILENT = Result.lost(f"gave no answer for {SILENCE_SECONDS} s: it has frozen, or was stopped")


class Session:
    """`on_fault` is told if the guest agent leaves or breaks the protocol."""

    def __init__(self, fd: int, grace: float, on_fault: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._grace = grace
        self._on_fault = on_fault
        self._channels: dict[int, Channel] = {}
        self._held: list[tuple[Kind, int, bytes]] | None = None
        self.leaving = False
        self._caller_env: dict[str, str] | None = None
        self._numbers = itertools.count(1)
        self._awaited: tuple[Kind, asyncio.Future[bytes]] | None = None
        self._pulse = Pulse(lambda: self.errand("nothing"), lambda: self._held is not None)
        self._link = Link(self._loop, fd, wire.Decoder(0), self._on_frame, self._on_end)

    async def greet(self) -> None:
        """Wait for the agent, whatever an earlier boot left half sent in either direction."""
        self.leaving, self._held = False, None
        sync = wire.SYNC_HEADER + os.urandom(wire.NONCE_SIZE)
        self._link.decoder = wire.Decoder(wire.MAX_REPLY, sync)
        self._link.outbox.discard()
        self._link.outbox.write(sync)
        hello = wire.decode(await self._reply(Kind.HELLO))
        if hello.get("version") != wire.VERSION:
            raise ProtocolError("it is from another release of vclust")

    async def configure(self, machine: Machine) -> str:
        """Return why the guest could not do it, or nothing."""
        request = {"machine": machine._asdict(), "grace": self._grace}
        self._link.send(Kind.CONFIGURE, 0, wire.encode(request))
        error = wire.decode(await self._reply(Kind.CONFIGURED)).get("error")
        return printable(str(error)[:1000]) if error else ""

    async def shut_down(self) -> None:
        """Return when every process of the rank has ended, or the agent has."""
        self._link.send(Kind.SHUTDOWN)
        if not self._link.closed:
            await self._reply(Kind.STOPPED)

    def open(self, channel: Channel, through: Peer | None = None) -> None:
        number = next(self._numbers)
        self._channels[number] = channel
        env, earlier = channel.command.caller_env, self._caller_env
        self._caller_env = env or earlier
        channel.attach(through or self, number, self._grace, bool(env) and env is earlier)
        if channel.has_client and not channel.command.timeout:
            self._pulse.expect(lambda: channel.abort(_SILENT))

    def errand(self, name: str, *arguments: str) -> Errand:
        """One of the guest agent's own commands. It is not held."""
        errand = Errand([f"vclust:{name}", *arguments])
        self.open(errand.channel, self._link)
        return errand

    def send(self, kind: Kind, channel: int, payload: Payload, /) -> None:
        if self._held is None:
            self._link.send(kind, channel, payload)
        else:
            self._held.append((kind, channel, bytes(payload)))

    def hold(self) -> None:
        """Keep clients' frames back, so that no checkpoint finds the agent within one."""
        self._held = []

    def let_through(self) -> None:
        held, self._held = self._held or [], None
        for frame in held:
            self._link.send(*frame)

    def lose_commands(self, reason: str) -> None:
        for _ in range(64):  # results may be waiting in the socket
            if not self._link.receive():
                break
        for channel in self._channels.values():
            channel.finish(Result.lost(reason))
        self._channels.clear()
        self._pulse.forget()

    def close(self) -> None:
        self._pulse.forget()
        self._link.close()

    async def _reply(self, kind: Kind) -> bytes:
        self._awaited = kind, self._loop.create_future()
        return await self._awaited[1]

    def _on_frame(self, kind: Kind, number: int, payload: Payload) -> None:
        if self._link.outbox.pending > _MAX_UNREAD + wire.MAX_WINDOW * len(self._channels):
            raise ProtocolError("it writes and never reads")
        self._pulse.forget()
        if kind is Kind.SYNC and self._awaited and self._awaited[0] is Kind.HELLO:
            return
        if self._awaited and kind is self._awaited[0]:
            self._answer(bytes(payload))
        elif kind is Kind.LEAVING:
            self.leaving = True
        elif number not in self._channels:
            raise ProtocolError(f"a {kind.name} frame is out of turn")
        elif kind is Kind.RESULT:
            result = Result.from_json(wire.decode(payload))
            self._channels.pop(number).finish(result)
        else:
            self._channels[number].from_guest(kind, payload)

    def _answer(self, payload: bytes) -> None:
        if self._awaited and not self._awaited[1].done():
            self._awaited[1].set_result(payload)
        self._awaited = None

    def _on_end(self, fault: ProtocolError | None) -> None:
        if self._awaited and self._awaited[0] is Kind.STOPPED:
            self._answer(b"")
        self._on_fault(f"its agent broke the protocol: {fault}." if fault else "")
