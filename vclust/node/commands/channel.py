"""One command, between its client and a guest agent."""

import asyncio
import signal
from collections.abc import Callable
from math import inf
from typing import Protocol

from ...checkpoints.work import KeptChannel
from ...guest import wire
from ...guest.command import NOT_STARTED, SIGNALLED, TIMED_OUT, Command, Result
from ...guest.wire import NUMBER, Kind, Payload, ProtocolError
from ...model.text import printable
from ...protocol.streams import CommandEnded
from ...system import codec

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_TIMEOUT_MARGIN = 5


class FrameSink(Protocol):
    """One end of a channel: its client, or its guest agent."""

    def send(self, kind: Kind, channel: int, payload: Payload, /) -> None: ...


class Channel:
    """One client's command in one rank. It holds each side to its window."""

    def __init__(
        self,
        client: FrameSink,
        rank: int,
        command: Command,
        window: int,
        on_result: Callable[[Result], None] | None = None,
    ) -> None:
        """`on_result` takes the place of the last frame, for a client in this process."""
        self._client = client
        self._on_result = on_result
        self._rank = rank
        self.command = command
        self._timeout = command.timeout
        self._window = window
        self._input = self._output = 0  # bytes not yet acknowledged
        self._reader_was_slow = self._wants_input = True
        self._guest: tuple[FrameSink, int] | None = None
        self._backlog: list[tuple[Kind, bytes]] = []
        self._backstop: asyncio.TimerHandle | None = None
        self._repeated = 0  # bytes of input that it had before a checkpoint, and that come again
        self.fed = 0  # bytes of input, from the command's start
        self.result: Result | None = None
        self.verdict: Result | None = None  # in the place of its own result, whatever that is
        self.is_job_ending = self.finished = False

    def attach(
        self, guest: FrameSink, number: int, grace: float, is_same_caller: bool = False
    ) -> None:
        command = {
            name: value
            for name, value in zip(Command._fields, self.command, strict=True)
            if value is not None
        }
        start: dict[str, object] = {"window": self._window, "command": command}
        if is_same_caller:  # an environment is most of a task's cost here
            start["is_same_caller"] = bool(command.pop("caller_env"))
        guest.send(Kind.START, number, wire.encode(start))
        self._connect(guest, number, grace)

    def take_up(self, guest: FrameSink, kept: KeptChannel, grace: float) -> None:
        """Attach to a command that runs in a restored guest. A client sends all its input again."""
        for kind, payload in kept.frames:
            guest.send(Kind(kind), kept.number, payload)
        guest.send(Kind.RESUME, kept.number, NUMBER.pack(self._window))
        self.fed, self._repeated = kept.fed, kept.fed if self.has_client else 0
        self._connect(guest, kept.number, grace)

    def _connect(self, guest: FrameSink, number: int, grace: float) -> None:
        self._guest = guest, number
        backlog, self._backlog = self._backlog, []
        for kind, payload in backlog:
            self._pass_on(kind, payload)
        if self._timeout:
            self._expect_end(self._timeout + grace)

    def _pass_on(self, kind: Kind, payload: Payload) -> None:
        assert self._guest
        if kind is Kind.STDIN:
            if skipped := min(self._repeated, len(payload)):
                self._repeated, payload = self._repeated - skipped, payload[skipped:]
                self.from_guest(Kind.CREDIT, NUMBER.pack(skipped))
            self.fed += len(payload)
        self._guest[0].send(kind, self._guest[1], payload)

    def allow_for_pause(self, seconds: float) -> None:
        """Its guest's clock stands still in a checkpoint. Give `inf` at the start of that."""
        if self._backstop and not self.finished:
            self._backstop.cancel()
            if seconds < inf:
                when = self._backstop.when() + seconds
                self._backstop = asyncio.get_running_loop().call_at(when, self._overdue)

    def from_client(self, kind: Kind, payload: Payload) -> None:
        if kind is Kind.STDIN:
            self._input += len(payload)
        elif kind is Kind.CREDIT:
            self._output -= wire.number(payload)
            self._reader_was_slow = True
        if self._input > self._window or self._output < 0:
            raise ProtocolError("a client overran its window")
        if self._guest and not self.finished:
            self._pass_on(kind, payload)
        elif kind is Kind.SIGNAL and wire.number(payload) in ENDING_SIGNALS:
            self.finish(Result(SIGNALLED, 128 + wire.number(payload), "the command had not begun"))
        elif not self.finished:
            self._backlog.append((kind, bytes(payload)))

    def from_guest(self, kind: Kind, payload: Payload) -> None:
        if kind is Kind.CREDIT and 0 < wire.number(payload) <= self._input:
            self._input -= wire.number(payload)
        elif kind is Kind.STDIN_END and self._wants_input and not payload:
            self._wants_input = False
        elif kind in (Kind.STDOUT, Kind.STDERR) and self._output + len(payload) <= self._window:
            self._output += len(payload)
        else:
            raise ProtocolError(f"a {kind.name} frame is out of turn or past its window")
        if not self.finished:
            self._client.send(kind, self._rank, payload)

    @property
    def room(self) -> int:
        return self._window - self._output

    def finish(self, result: Result, is_panic: bool = False) -> None:
        """Give the result, once. `is_panic`: the guest's kernel panicked while it ran."""
        if not self.finished:
            self.finished, result = True, self.verdict or result
            if self.is_job_ending and result.status and not result.reason:
                result = result._replace(reason="the command has ended with its job")
            self.result = result
            if self._on_result:
                self._on_result(result)
            else:
                last = codec.encode(CommandEnded(result, is_panic, self.is_job_ending))
                self._client.send(Kind.RESULT, self._rank, last)
        if self._backstop:
            self._backstop.cancel()

    def notice(self, text: str) -> None:
        if self.has_client and not self.finished:
            self._client.send(Kind.NOTICE, self._rank, text.encode())

    def abort(self, result: Result) -> None:
        self.from_client(Kind.ABORT, b"")
        self.finish(result)

    @property
    def has_client(self) -> bool:
        """Whether its client is another process."""
        return not self._on_result

    @property
    def is_task(self) -> bool:
        """Whether it is a task or a part of one, which the queue can run elsewhere."""
        return bool(self.command.cores) and "VCLUST_TASK_ID" in self.command.env

    @property
    def has_begun(self) -> bool:
        return bool(self._guest)

    def stop(self, grace: float, number: int = signal.SIGTERM) -> None:
        """Stop the command. Its result comes when its processes are gone, or the guest froze."""
        if not self._guest:
            self.finish(Result(NOT_STARTED, 125, "was stopped before it began"))
        elif not self.finished:
            self.from_client(Kind.STOP, wire.encode({"number": number, "grace": grace}))
            self._expect_end(grace)

    def _expect_end(self, seconds: float) -> None:
        if self._backstop:
            self._backstop.cancel()
        self._reader_was_slow = False
        loop = asyncio.get_running_loop()
        self._backstop = loop.call_later(seconds + _TIMEOUT_MARGIN, self._overdue)

    def _overdue(self) -> None:
        """Give up on a command past its timeout, which a frozen guest does not enforce."""
        if self.has_client and (self._reader_was_slow or self._output == self._window):
            self._expect_end(0)
        else:
            self.abort(Result(TIMED_OUT, 124, "timed out, and does not answer"))


class InternalCommand:
    """A command of the node agent's own. Its output is bounded by one window."""

    def __init__(self, argv: list[str]) -> None:
        self._said = self.output = b""
        self.on_end: Callable[[], object] = lambda: None
        self.result: Result | None = None
        self._ended = asyncio.Event()
        self.heard = asyncio.Event()  # it has written to stdout, or ended
        self.channel = Channel(self, 0, Command(argv, {}), wire.MAX_REPLY, self._end)

    def send(self, kind: Kind, channel: int, payload: Payload, /) -> None:
        if kind is Kind.STDERR:
            self._said += payload
        elif kind is Kind.STDOUT:
            self.output += payload
            self.heard.set()

    def _end(self, result: Result) -> None:
        self.result = result
        self._ended.set()
        self.heard.set()
        self.on_end()

    def end_input(self) -> None:
        self.channel.from_client(Kind.STDIN_END, b"")

    async def error_text(self) -> str:
        """Wait for the command's end, and return why it failed, or nothing."""
        await self._ended.wait()
        assert self.result
        text = self._said.decode(errors="replace").strip() or self.result.reason or "it failed"
        return printable(text[-6000:], "\n") if self.result.status else ""
