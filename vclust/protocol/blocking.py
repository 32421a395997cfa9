"""The RPC's calling side for a process with no event loop. It makes one call at a time."""

import itertools
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from ..model.errors import Cause, Unreachable, VclustError
from ..system.debug_log import debug, ignored
from . import envelope
from .envelope import Call, Message, Result, Update

_CANCEL_SECONDS = 30


class Disconnected(Unreachable):
    """The other end has hung up."""


class Connection:
    """It owns its socket, and raises Unreachable if that ends or falls silent.

    `peer` names the other end in errors, as in "the launcher of job 7", and `cause` is theirs.
    """

    def __init__(
        self,
        link: socket.socket,
        peer: str,
        silence: float | None = envelope.SILENCE_SECONDS,
        cause: Cause = Cause.LAUNCHER,
    ) -> None:
        link.settimeout(silence)
        self._link = link
        self._lines = link.makefile("rb")
        self._peer, self._cause = peer, cause
        self._numbers = itertools.count(1)
        self._open = 0
        self._sending = threading.Lock()
        self.heard_at = 0.0  # by the monotonic clock

    def call(
        self, call: Call[Result, Update], on_update: Callable[[Update], object] = lambda _: None
    ) -> Result:
        number = self._ask(call)
        while isinstance(answer := self._answer(number), envelope.Progress):
            on_update(envelope.update_of(call, answer.update))
        return envelope.result_of(call, answer.result)

    def updates(self, call: Call[None, Update]) -> Iterator[Update]:
        """Make a call whose answer is all in its updates. They come as fast as they are taken."""
        number = self._ask(call)
        while isinstance(answer := self._answer(number), envelope.Progress):
            yield envelope.update_of(call, answer.update)

    def note(self, message: Message) -> None:
        """Safe in any thread."""
        self._send(envelope.Note(message))

    def cancel(self) -> None:
        """Give up on the last call, and wait a while for the other end to undo it."""
        self._send(envelope.Cancel(self._open))
        deadline = time.monotonic() + _CANCEL_SECONDS
        with ignored(VclustError):
            while self._open and (left := deadline - time.monotonic()) > 0:
                self._link.settimeout(left)
                match self._receive():
                    case envelope.Reply(self._open) | envelope.Failure(self._open):
                        self._open = 0

    def interrupt(self) -> None:
        """End a call that another thread waits in."""
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()  # a fork may have a copy
        self._lines.close()
        self._link.close()

    def _ask(self, call: Message) -> int:
        debug("asking %s: %s", self._peer, type(call).__name__)
        self._open = next(self._numbers)
        self._send(envelope.Request(self._open, call))
        return self._open

    def _send(self, message: Message) -> None:
        with self._sending, ignored(OSError):  # reading finds that out
            self._link.sendall(envelope.line(message))

    def _answer(self, number: int) -> envelope.Progress | envelope.Reply:
        while True:
            match self._receive():
                case envelope.Progress() as progress if progress.id == number:
                    return progress
                case envelope.Reply() as reply if reply.id == number:
                    self._open = 0
                    return reply
                case envelope.Failure() as failure if failure.id in (0, number):
                    self._open = 0
                    raise failure.error()

    def _receive(self) -> envelope.Envelope:
        text = b""
        try:
            with suppress(ConnectionError):
                text = self._lines.readline()
        except TimeoutError:
            seconds = self._link.gettimeout()
            message = f"{self._peer} has said nothing for {seconds:g} s."
            raise Unreachable(message, cause=self._cause) from None
        if not text.endswith(b"\n"):
            raise Disconnected(f"the connection to {self._peer} was lost.", cause=self._cause)
        self.heard_at = time.monotonic()
        return envelope.parse(text)
