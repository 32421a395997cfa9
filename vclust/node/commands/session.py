"""The node agent's side of the connection to one guest agent, which it does not trust."""

import asyncio
import itertools
import os
import time
from collections.abc import Callable, Mapping
from math import inf

from ...checkpoints.work import KeptChannel
from ...guest import wire
from ...guest.command import EXITED, SCRIPT_KEY, Result
from ...guest.link import Link
from ...guest.setup.machine import Machine
from ...guest.wire import Kind, Payload, ProtocolError
from ...model.text import printable
from ...system.loop import until, within
from .channel import ENDING_SIGNALS, Channel, FrameSink, InternalCommand
from .hints import with_hint
from .liveness import SILENCE_SECONDS, LivenessProbe

_MAX_UNREAD = 2 * wire.MAX_REQUEST
FROZEN = f"gave no answer for {SILENCE_SECONDS} s: it has frozen, or was stopped"
_NO_MOUNTS = "is getting its mounts back after a checkpoint. The command waits; Ctrl-C gives up"
_SIGNAL_SECONDS = 10
_NOT_KEPT = Result.lost("was restored with an agent of release 0.1.0, which cannot take it up")
_DEAF = Result.lost("does not answer. If it runs again, the command gets the signal and is ended")


class Session:
    """A connection to a guest agent. `on_fault` is told if that leaves or breaks the protocol."""

    def __init__(self, fd: int, grace: float, on_fault: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._grace = grace
        self._on_fault = on_fault
        self._channels: dict[int, Channel] = {}
        self._held: list[tuple[Kind, int, bytes]] | None = None
        self._deferred: list[Channel] = []  # opened while held, in doubt, or without mounts
        self._unheard: list[Channel] = []  # opened since the guest last spoke
        self._chases: dict[int, asyncio.Task[None]] = {}
        self._echoed = asyncio.Event()
        self._moved = asyncio.Event()  # a command has ended
        self.has_mounts = asyncio.Event()  # clear while a checkpoint has the shares unmounted
        self.has_mounts.set()
        self.leaving = self.has_greeted = self._is_current = self._is_in_doubt = False
        self._caller_env: dict[str, str] | None = None
        self._numbers = itertools.count(1)
        self._held_at = 0.0
        self._is_guest_held = False
        self._kept: dict[str, KeptChannel] = {}  # from a checkpoint, and not yet taken up
        self._scripts: list[Channel] = []  # a checkpoint keeps their results too
        self._awaited: tuple[Kind, asyncio.Future[bytes]] | None = None
        self._liveness: LivenessProbe | None = None
        self._probe: InternalCommand | None = None
        self.is_stopped: Callable[[], bool] = lambda: False  # its VM, whose silence is no freeze
        self.is_tiny = False
        self.clock: Callable[[], float] = time.time  # what its guest's is to show
        self._link = Link(self._loop, fd, wire.Decoder(0), self._on_frame, self._on_end)

    @property
    def can_keep_commands(self) -> bool:
        """Whether its agent is later than release 0.1.0, so that a restore can take them up."""
        return self._is_current

    def expect(self, kept: Mapping[str, KeptChannel]) -> None:
        """Note the commands that run in a restored guest. `open` takes one up by its key."""
        self._kept = dict(kept)
        self._numbers = itertools.count(max((it.number for it in kept.values()), default=0) + 1)

    def fed(self, key: str) -> int:
        """How much input such a command has had."""
        return self._kept.get(key, KeptChannel()).fed

    def kept(self) -> dict[str, KeptChannel]:
        """The commands for a checkpoint, after `quieten`."""
        frames: dict[int, list[tuple[int, bytes]]] = {}
        for kind, number, payload in self._held or ():
            if kind is not Kind.CREDIT:
                frames.setdefault(number, []).append((int(kind), payload))
        kept = {it.command.key: KeptChannel(result=it.result) for it in self._scripts if it.result}
        for number, channel in self._channels.items():
            if (key := channel.command.key) and not channel.finished:
                running = KeptChannel(number, channel.fed, (*frames.get(number, ()),))
                kept[key] = running if self._is_current else KeptChannel(result=_NOT_KEPT)
        return self._kept | kept

    async def greet(self) -> None:
        """Wait for the agent, whatever an earlier boot left half sent in either direction."""
        self.leaving = self.has_greeted = self._is_in_doubt = False
        self._held, self._is_guest_held = None, False
        sync = wire.SYNC_HEADER + os.urandom(wire.NONCE_SIZE)
        self._link.decoder = wire.Decoder(wire.MAX_REPLY, sync)
        self._link.outbox.discard()
        self._link.outbox.write(sync)
        hello = wire.decode(await self._reply(Kind.HELLO))
        if hello.get("version") != wire.VERSION:
            raise ProtocolError("it is from another release of vclust")
        self._is_current = hello.get("level") != 2
        self.has_greeted = True

    def monitor(self, on_change: Callable[[bool], None]) -> None:
        """Until its commands are lost, tell `on_change` when the guest freezes or thaws."""

        def changed(is_frozen: bool) -> None:
            on_change(is_frozen)
            if is_frozen:
                self._give_up()

        self._stop_monitoring()
        self._liveness = LivenessProbe(
            self._ask, lambda: self._held is not None or self.is_stopped(), changed
        )

    async def answers(self, seconds: float | None) -> bool:
        self._echoed.clear()
        self._ask()
        return await within(seconds, self._echoed)

    async def proves_alive(self, seconds: float) -> bool:
        """Whether the guest answers. New commands wait, so that none is blamed for its death."""
        self._is_in_doubt = True
        if not await self.answers(seconds):
            return False
        self._is_in_doubt = False
        self._open_deferred()
        return True

    async def configure(self, machine: Machine) -> tuple[str, object]:
        """Give the guest its identity and mounts. Return why that failed, if so, and its code."""
        request = {"machine": machine._asdict(), "grace": self._grace}
        self._link.send(Kind.CONFIGURE, 0, wire.encode(request))
        reply = wire.decode(await self._reply(Kind.CONFIGURED))
        return printable(str(reply.get("error") or "")[:1000]), reply.get("code")

    async def shut_down(self) -> None:
        """Return when every process of the rank has ended, or the agent has."""
        self._link.send(Kind.SHUTDOWN)
        if not self._link.closed:
            await self._reply(Kind.STOPPED)

    async def stop_commands(self) -> None:
        """Stop every command, and wait. Unlike after `shut_down`, the agent takes new ones."""
        for channel in list(self._channels.values()):
            channel.stop(self._grace)
        await until(lambda: not self._channels, self._moved, self._grace + 2)

    @property
    def commands(self) -> list[Channel]:
        return [channel for channel in self._channels.values() if not channel.finished]

    def open(self, channel: Channel, through: FrameSink | None = None) -> None:
        is_held, lacks_mounts = self._held is not None, not self.has_mounts.is_set()
        if (is_held or self._is_in_doubt or lacks_mounts) and not through:
            if lacks_mounts and not is_held:
                channel.notice(_NO_MOUNTS)
            self._deferred.append(channel)
            return
        if channel.command.key.startswith(SCRIPT_KEY):
            self._scripts.append(channel)
        if kept := self._kept.pop(channel.command.key, None):
            self._take_up(channel, kept)
            return
        number = next(self._numbers)
        self._channels[number] = channel
        env, earlier = channel.command.caller_env, self._caller_env
        self._caller_env = env or earlier
        channel.attach(through or self, number, self._grace, bool(env) and env is earlier)
        if channel.has_client and not channel.command.timeout:
            self._unheard.append(channel)

    def _take_up(self, channel: Channel, kept: KeptChannel) -> None:
        if kept.result:
            channel.finish(kept.result)
        else:
            self._channels[kept.number] = channel
            channel.take_up(self, kept, self._grace)

    def internal_command(self, name: str, *arguments: str) -> InternalCommand:
        """Run one of the guest agent's own commands, also while frames are held."""
        return self.run([f"vclust:{name}", *arguments])

    def run(self, argv: list[str]) -> InternalCommand:
        """Run a program of the guest's for the node agent, also while frames are held."""
        internal_command = InternalCommand(argv)
        self.open(internal_command.channel, self._link)
        return internal_command

    def send(self, kind: Kind, channel: int, payload: Payload, /) -> None:
        is_ending = kind is Kind.SIGNAL and wire.number(payload) in ENDING_SIGNALS
        if is_ending and channel not in self._chases:
            self._chases[channel] = chase = asyncio.create_task(self._chase(channel))
            chase.add_done_callback(lambda _: self._chases.pop(channel))
        if self._held is None:
            self._link.send(kind, channel, payload)
        else:
            self._held.append((kind, channel, bytes(payload)))

    def hold(self) -> None:
        """Keep clients' frames back, so that no checkpoint finds the agent within one."""
        if self._held is None:
            self._held, self._held_at = [], time.monotonic()
            for channel in self._channels.values():
                channel.allow_for_pause(inf)

    async def quieten(self) -> None:
        """Hold the guest's frames too. When this returns, none is on its way, to or fro."""
        self.hold()
        if self._is_current:
            self._is_guest_held = True
            self._link.send(Kind.HOLD)
            await self._reply(Kind.HOLD)
        else:  # its own frames are dropped by the next `greet`
            await self.answers(None)

    def unmount(self) -> InternalCommand:
        """Unmount the 9p shares. New commands wait, lest they write to a bare mount point."""
        self.has_mounts.clear()
        return self.internal_command("unmount")

    def resume(self) -> InternalCommand:
        """Set the guest's clock, and mount the shares again. Call it once `unmount` has ended."""

        def on_end() -> None:
            if resuming.result and resuming.result.outcome == EXITED:  # else it was cut short
                self.has_mounts.set()
                if self.has_greeted:
                    self._open_deferred()

        resuming = self.internal_command("resume", str(self.clock()))
        resuming.on_end = on_end
        return resuming

    async def set_clock(self, reseeds: bool = False) -> None:
        """Return once later commands are sure to find the guest's clock set."""
        if self._is_current:
            seed = os.urandom(64).hex() if reseeds else ""
            self._link.send(Kind.CLOCK, 0, wire.encode({"now": self.clock(), "seed": seed}))
        else:
            await self.resume().error_text()

    def let_guest_speak(self) -> None:
        for number in self._channels if self._is_guest_held else ():
            self._link.send(Kind.RESUME, number, wire.NUMBER.pack(0))
        self._is_guest_held = False

    def let_through(self) -> None:
        self.let_guest_speak()
        for channel in self._channels.values() if self._held is not None else ():
            channel.allow_for_pause(time.monotonic() - self._held_at)
        held, self._held = self._held or [], None
        for frame in held:
            self._link.send(*frame)
        self._open_deferred()

    def _open_deferred(self) -> None:
        deferred, self._deferred = self._deferred, []
        for channel in deferred:
            if not channel.finished:
                self.open(channel)

    def lose_commands(self, reason: str, last_words: bytes = b"", is_panic: bool = False) -> None:
        """End every command as lost, with the guest's `last_words` on its stderr."""
        for _ in range(64):  # results may be waiting in the socket
            if not self._link.receive():
                break
        self._stop_monitoring()
        self.has_greeted = False
        for channel in [*self._channels.values(), *self._deferred]:
            if channel.has_begun and (words := last_words[: channel.room]):
                channel.from_guest(Kind.STDERR, words)
            channel.finish(Result.lost(reason), is_panic and channel.has_begun)
        lost = Result.lost(reason)
        self._kept = {key: KeptChannel(result=it.result or lost) for key, it in self._kept.items()}
        for channels in (self._channels, self._deferred, self._unheard):
            channels.clear()

    def close(self) -> None:
        self._stop_monitoring()
        self._link.close()

    def _stop_monitoring(self) -> None:
        if self._liveness:
            self._liveness.stop()
            self._liveness = None

    def _ask(self) -> None:
        if self._is_current:
            self._link.send(Kind.PING)
        elif not self._probe or self._probe.channel.finished:
            self._probe = self.internal_command("nothing")
            self._probe.on_end = self._echoed.set

    def _give_up(self) -> None:
        """Give up a frozen guest's commands, except a client's that it has taken."""
        for channel in self._deferred:
            channel.finish(Result.lost(FROZEN))
        for channel in self.commands:
            if channel.is_task or channel in self._unheard:
                channel.abort(Result.lost(FROZEN))
            else:
                channel.notice(f"{FROZEN}. Its command is waited for; Ctrl-C gives up")

    async def _chase(self, number: int) -> None:
        """Give up a command that was signalled to end, if its guest cannot hear that."""
        if self._held is None:
            is_deaf = not await self.answers(_SIGNAL_SECONDS)
        else:
            await asyncio.sleep(_SIGNAL_SECONDS)
            is_deaf = self._held is not None
        if is_deaf and number in self._channels:
            self._channels[number].abort(_DEAF)

    def _reply(self, kind: Kind) -> "asyncio.Future[bytes]":
        self._awaited = kind, self._loop.create_future()
        return self._awaited[1]

    def _on_frame(self, kind: Kind, number: int, payload: Payload) -> None:
        if self._link.outbox.pending > _MAX_UNREAD + wire.MAX_WINDOW * len(self._channels):
            raise ProtocolError("it writes and never reads")
        self._unheard.clear()
        if self._liveness:
            self._liveness.hear()
        if kind is Kind.SYNC and self._awaited and self._awaited[0] is Kind.HELLO:
            return
        if self._awaited and kind is self._awaited[0]:
            self._answer(bytes(payload))
        elif kind is Kind.PING and self._is_current:
            self._echoed.set()
        elif kind is Kind.LEAVING:
            self.leaving = True
        elif number not in self._channels:
            raise ProtocolError(f"a {kind.name} frame is out of turn")
        elif kind is Kind.RESULT:
            result = Result.from_json(wire.decode(payload))
            channel = self._channels.pop(number)
            channel.finish(with_hint(channel.command, result, self.is_tiny))
            self._moved.set()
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
