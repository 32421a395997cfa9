"""Joins a client's streams to the VNC server of a VM's QEMU."""

import asyncio
import socket
from typing import TYPE_CHECKING

from ....guest.command import EXITED, Result
from ....guest.link import Outbox
from ....guest.wire import CHUNK, NUMBER, Kind, Payload
from ....model.errors import VclustError
from ....protocol.streams import DISPLAY
from ....system.loop import in_background
from ....vm.display import display_refusal
from ....vm.qemu.process import QemuProcess
from ...commands.channel import Channel

if TYPE_CHECKING:
    from ..rank import VmRank

_DONE = Result(EXITED, 0)


def show_screen(vm: "VmRank", channel: Channel) -> None:
    """Raise if there is none to show. With any argument, the command only checks that."""
    starter = vm.starter
    if refusal := display_refusal(starter.qemu, starter.spec):
        raise refusal
    if channel.command.argv != [DISPLAY]:
        channel.finish(_DONE)
    elif (guest := starter.guest) and not guest.is_closed and guest.qemu.is_connected:
        in_background(_Viewer(channel).join(guest.qemu))
    else:
        channel.finish(Result.lost("is off" if vm.state.is_off else "has no screen yet"))


class _Viewer:
    """One connection. QEMU is read only as fast as the client takes it."""

    def __init__(self, channel: Channel) -> None:
        self._loop = asyncio.get_running_loop()
        self._channel = channel
        self._ours, self._theirs = socket.socketpair()
        self._ours.setblocking(False)
        self._outbox = Outbox(self._loop, self._ours.fileno(), self._on_written)
        self._loop.add_reader(self._ours, self._read)
        channel.attach(self, 0, 0)

    async def join(self, qemu: QemuProcess) -> None:
        with self._theirs:
            try:
                await qemu.add_viewer(self._theirs.fileno())
            except VclustError as error:
                self._end(Result.lost(f"has no screen now: {error}"))

    def send(self, kind: Kind, channel: int, payload: Payload, /) -> None:
        if kind is Kind.STDIN:
            self._outbox.write(payload)
        elif kind is Kind.CREDIT:
            self._loop.add_reader(self._ours, self._read)
        elif kind is not Kind.START:
            self._end(_DONE)

    def _on_written(self, count: int) -> None:
        if count:
            self._channel.from_guest(Kind.CREDIT, NUMBER.pack(count))

    def _read(self) -> None:
        if not self._channel.room:
            self._loop.remove_reader(self._ours)
            return
        try:
            data = self._ours.recv(min(self._channel.room, CHUNK))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._channel.from_guest(Kind.STDOUT, data)
        else:
            self._end(_DONE)

    def _end(self, result: Result) -> None:
        if self._ours.fileno() >= 0:
            self._loop.remove_reader(self._ours)
            self._outbox.discard()
            self._ours.close()
        self._channel.finish(result)
