"""One end of an RPC connection on an asyncio loop. It can both make calls and answer them."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..model.errors import Unreachable, VclustError
from ..system.debug_log import debug
from ..system.loop import lines_of
from . import envelope
from .envelope import SIGN_OF_LIFE_SECONDS, SILENCE_SECONDS, Call, Message, Result, Update

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]
SendUpdate = Callable[[object], None]


class Peer:
    """A subclass names the unions of the `calls` and `notes` that it takes, and handles them.

    Each call is answered in a task of its own, which is cancelled if the caller gives up or
    leaves. `name` stands for the other end in errors.
    """

    calls: Any = None
    notes: Any = None

    def __init__(self, stream: Stream, name: str) -> None:
        self._reader, self._writer = stream
        # asyncio would allocate 256 KiB for each read, which malloc maps and unmaps every time.
        vars(self._writer.transport)["max_size"] = 1 << 16
        self._name = name
        self._numbers = itertools.count(1)
        self._asked: dict[int, tuple[asyncio.Future[object], Callable[[object], object]]] = {}
        self._answering: dict[int, asyncio.Task[object]] = {}
        self._silent_seconds = 0
        self.closed = asyncio.Event()

    async def answer(self, call: Any, send_update: SendUpdate) -> object:
        """Return the call's result, or raise its error."""
        return None

    def hear(self, note: Any) -> None:
        """Notes are handled at once, and in order."""

    async def serve(self) -> None:
        """Handle what arrives. Return once the connection, and every call on it, has ended."""
        ticking = asyncio.create_task(self._tick())
        try:
            async for text in lines_of(self._reader):
                if self.closed.is_set():
                    break
                self._silent_seconds = 0
                self._take(text)
        except VclustError as error:
            self.refuse(error)
        finally:
            ticking.cancel()
            self.close()
            await asyncio.gather(*self._answering.values(), return_exceptions=True)

    async def call(
        self, call: Call[Result, Update], on_update: Callable[[Update], object] = lambda _: None
    ) -> Result:
        """Raise Unreachable if the connection ends or falls silent."""
        if self.closed.is_set():
            raise Unreachable(f"the connection to {self._name} was lost.")
        debug("asking %s: %s", self._name, type(call).__name__)
        number, reply = next(self._numbers), asyncio.get_running_loop().create_future()
        self._asked[number] = reply, lambda value: on_update(envelope.update_of(call, value))
        self._send(envelope.Request(number, call))
        try:
            return envelope.result_of(call, await reply)
        finally:
            if self._asked.pop(number, None):
                self._send(envelope.Cancel(number))

    def note(self, message: Message) -> None:
        self._send(envelope.Note(message))

    async def drain(self) -> None:
        """Wait until the other end has taken most of what was sent."""
        with suppress(OSError):  # `serve` finds that out
            await self._writer.drain()

    def refuse(self, error: VclustError) -> None:
        """End the connection, with an error for all its calls."""
        self._send(envelope.Failure.of(0, error))
        self.close()

    def close(self) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self._writer.close()
            self._reader.set_exception(ConnectionAbortedError())  # even if nobody takes the rest
            self._fail_calls(Unreachable(f"the connection to {self._name} was lost."))
            for task in self._answering.values():
                task.cancel()

    def _send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(envelope.line(message))

    def _take(self, text: bytes) -> None:
        match envelope.parse(text):
            case envelope.Note(message):
                self.hear(envelope.unpack(message, self.notes))
            case envelope.Request(number) if number in self._answering:
                raise VclustError(f"{self._name} has given two calls the number {number}.")
            case envelope.Request(number, value):
                call = envelope.unpack(value, self.calls)
                debug("%s asks: %s", self._name, type(call).__name__)
                work = self.answer(call, lambda it: self._send(envelope.Progress(number, it)))
                self._answering[number] = asyncio.create_task(work)
                self._answering[number].add_done_callback(partial(self._reply, number))
            case envelope.Cancel(number) if number in self._answering:
                self._answering[number].cancel()
            case envelope.Progress(number, update) if number in self._asked:
                self._asked[number][1](update)
            case envelope.Reply(number, result) if number in self._asked:
                with suppress(asyncio.InvalidStateError):  # its caller has just given up
                    self._asked.pop(number)[0].set_result(result)
            case envelope.Failure(0) as failure:
                self._fail_calls(failure.error())
            case envelope.Failure(number) as failure if number in self._asked:
                with suppress(asyncio.InvalidStateError):
                    self._asked.pop(number)[0].set_exception(failure.error())

    def _reply(self, number: int, task: "asyncio.Task[object]") -> None:
        del self._answering[number]
        if error := VclustError("it was cancelled.") if task.cancelled() else task.exception():
            debug("a call of %s failed: %r", self._name, error)
            self._send(envelope.Failure.of(number, error))
        else:
            self._send(envelope.Reply(number, task.result()))

    def _fail_calls(self, error: VclustError) -> None:
        for reply, _ in self._asked.values():
            if not reply.done():
                reply.set_exception(error)

    async def _tick(self) -> None:
        """Silence is counted in ticks, so that time for which this process was stopped is not."""
        while True:
            await asyncio.sleep(SIGN_OF_LIFE_SECONDS)
            if self._answering:
                self._send(envelope.Progress(0))
            self._silent_seconds = self._silent_seconds + SIGN_OF_LIFE_SECONDS if self._asked else 0
            if self._silent_seconds > SILENCE_SECONDS:
                self._fail_calls(
                    Unreachable(f"{self._name} has said nothing for {SILENCE_SECONDS} s.")
                )
                self.close()  # should the other end wake, it undoes what it has begun
