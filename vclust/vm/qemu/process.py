"""One QEMU process."""

import asyncio
import errno
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

from qemu.qmp import QMPClient, QMPError, Runstate

from ...guest.link import read_ready, widen
from ...model.errors import Cause, VclustError
from ...system import spawn
from ...system.children import Children
from ...system.debug_log import ignored
from ...system.machine import numa
from ..console import Console
from .command_line import with_control

logging.getLogger("qemu.qmp").addHandler(logging.NullHandler())
_EXIT_SECONDS = 3
_FAULTS = ("internal-error", "io-error", "guest-panicked", "watchdog")
_UNPLUGGED = b"is not connected to host network"  # its warning about a card that is meant to be so
_MIGRATION_ENDS = ("completed", "failed", "cancelled")
_UNLIMITED = 1 << 40
NO_SPACE = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)  # QEMU gives an error as text


class QemuFailed(VclustError):
    """QEMU exited or refused a command, as opposed to a guest that does not boot."""

    own_cause = Cause.QEMU


class VmEvent(Enum):
    RESET = auto()
    POWER_OFF = auto()
    EXIT = auto()  # of QEMU
    HANG_UP = auto()  # the agent has closed its port
    STOPPED = auto()  # by QEMU, for the cause in `stopped_by`
    DIED = auto()  # the console shows a panic or a halt


def _call_each(*steps: Callable[[], None] | None) -> None:
    for step in filter(None, steps):
        step()


class QemuProcess:
    """A QEMU, which starts paused, with its monitor and its console. It inherits `fds`.

    It runs on the host's `cpus`, and prefers the memory of its `nodes`.
    """

    def __init__(
        self,
        children: Children,
        argv: Sequence[str],
        console: Console,
        on_event: Callable[[VmEvent], None],
        fds: Sequence[int] = (),
        cpus: Sequence[int] = (),
        confine: Callable[[], None] | None = None,
        nodes: Collection[int] = (),
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._children = children
        self._console = console
        self._on_event = on_event
        self._qmp = QMPClient()
        self._listener: asyncio.Task[None] | None = None
        self._migrated: asyncio.Future[str] = self._loop.create_future()
        self._expected: list[tuple[str, dict[str, object], asyncio.Future[Any]]] = []
        self._error_output = b""
        self._unanswered: dict[asyncio.Future[Any], float] = {}  # commands, and since when
        self._handing_over = asyncio.Lock()
        self.stopped_by = ""
        self.lacks_space = False  # a guest's write has found its host's disk full
        self.on_no_space: Callable[[], None] = lambda: None  # the first time
        self.is_stopped = False  # since it first ran: by a fault, a pause or a debugger
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        monitor, serial, stderr = (end.fileno() for end in theirs)
        try:
            self._child = spawn.start(
                with_control(argv, monitor, serial),
                stderr=stderr,
                fds=[monitor, serial, *fds],
                parent_death=spawn.KILL,
                confine=partial(_call_each, numa.placer(cpus, nodes), confine),
            )
        finally:
            for end in theirs:
                end.close()
        self._monitor, self._serial, self._stderr = ours
        self.pid = self._child.pid
        self.exited = children.watch(self._child)
        self.exited.add_done_callback(lambda _: self._on_event(VmEvent.EXIT))
        for stream in (self._serial, self._stderr):
            stream.setblocking(False)
            self._loop.add_reader(stream, self._read, stream)

    def describe_exit(self) -> str:
        self.drain()
        said = self._error_output.splitlines(keepends=True)
        errors = b"".join(line for line in said if _UNPLUGGED not in line)
        return f"QEMU {spawn.describe_exit(self.exited.result())}{spawn.excerpt(errors)}"

    def drain(self) -> None:
        """Take in what the console and QEMU have already said."""
        for stream in (self._serial, self._stderr):
            for _ in range(64):
                if stream.fileno() < 0 or not self._read(stream):
                    break

    async def boot(self) -> None:
        await self.connect()
        await self.execute("cont")

    async def resume(self, state: bytes) -> None:
        """Run a clone. QEMU was started with `-incoming defer`, on a warm image's memory."""
        async with self._incoming(without_memory=True) as stream:
            await self._loop.sock_sendall(stream, state)
        await self.execute("cont")

    async def load(self, send: Callable[[socket.socket], None]) -> None:
        """Load a checkpoint's VM, which stays paused. QEMU was started with `-incoming defer`."""
        async with self._incoming(without_memory=False) as stream:
            stream.setblocking(True)
            try:
                with ignored(ConnectionError):  # QEMU has given up, and says why
                    await asyncio.to_thread(send, stream)
            except OSError as error:
                raise VclustError(f"cannot read the checkpoint: {error.strerror}.") from None
            finally:
                stream.shutdown(socket.SHUT_WR)  # which also ends the thread

    async def load_file(self, path: Path) -> None:
        """Load the state that `save_to` has written, as `load` does."""

        def send(stream: socket.socket) -> None:
            with path.open("rb") as file:
                stream.sendfile(file)

        await self.load(send)

    async def save(self) -> bytes:
        """Pause for good, and return the state of all but the memory."""
        await self.execute("stop")
        state = bytearray()
        async with self.migrating(without_memory=True) as stream:
            while data := await self._loop.sock_recv(stream, 1 << 20):
                state += data
        return bytes(state)

    async def save_to(self, path: Path, has_file_uri: bool, stall_seconds: float) -> None:
        """Have QEMU itself write a paused VM's state to that empty file, and flush its disks."""
        await self.throttle(False)
        await self._expect_migration(without_memory=False)
        if not has_file_uri:  # later QEMUs take no file as a descriptor
            with path.open("r+b") as file:  # after a truncation, ext4 would write it out at once
                await self._hand_over(file.fileno())
        await self.execute("migrate", uri=f"file:{path}" if has_file_uri else "fd:state")
        ending, size = asyncio.create_task(self._migration_end()), 0
        try:
            while not (await asyncio.wait([ending], timeout=stall_seconds))[0]:
                if size == (size := path.stat().st_size):
                    raise QemuFailed(f"QEMU has written nothing for {stall_seconds:g} s.")
            ending.result()
        finally:
            if ending.cancel():
                await self.execute("migrate_cancel")
                await asyncio.wait([self._migrated], timeout=_EXIT_SECONDS)

    @asynccontextmanager
    async def migrating(self, without_memory: bool) -> AsyncIterator[socket.socket]:
        """The stream of a paused VM's state. Once it has ended, the disks are flushed."""
        await self.throttle(False)
        with await self._migration_stream(without_memory) as stream:
            await self.execute("migrate", uri="fd:state")
            try:
                yield stream
            except BaseException:
                stream.shutdown(socket.SHUT_RDWR)
                await asyncio.wait([self._migrated], timeout=_EXIT_SECONDS)
                raise
        await self._migration_end()

    async def unpause(self) -> None:
        """Run on after `migrating`. QEMU reports the end of that a moment before it is ready to."""
        deadline = self._loop.time() + _EXIT_SECONDS
        while (await self.execute("query-status"))["status"] == "finish-migrate":
            if self._loop.time() > deadline:
                break
            await asyncio.sleep(0.01)
        await self.execute("cont")

    async def throttle(self, is_wanted: bool) -> None:
        """Let the stream of its state flow, or have it trickle at ten pages a second."""
        # With any downtime to spare, QEMU would pause a running VM by itself, and finish.
        limits = {"max-bandwidth": 10 if is_wanted else _UNLIMITED, "downtime-limit": 0}
        await self.execute("migrate-set-parameters", **limits)

    def expect(self, name: str, **data: object) -> "asyncio.Future[Any]":
        """A future of the data of QEMU's next such event. Cancel it if it is not wanted."""
        self._expected.append((name, data, future := self._loop.create_future()))
        return future

    def type(self, data: bytes) -> None:
        """Type on the console. What the guest has no room for is lost, as on a real line."""
        with ignored(OSError):
            self._serial.send(data)

    @property
    def is_connected(self) -> bool:
        """Whether it can take commands yet."""
        return bool(self._listener)

    async def add_viewer(self, fd: int) -> None:
        """Have its VNC server serve that connection."""
        await self._hand_over(fd, name := f"viewer{fd}")
        await self.execute("add_client", protocol="vnc", fdname=name)

    def cpu_seconds(self) -> float:
        import psutil

        with ignored(psutil.Error):  # it has exited, and an event says so
            return sum(psutil.Process(self.pid).cpu_times()[:2])
        return 0

    def kill(self) -> None:
        """End it at once, for a VM whose disks are of no more use. `stop` comes next."""
        self._on_event = lambda _: None
        self._children.send_signal(self._child, signal.SIGKILL)

    async def stop(self) -> None:
        self._on_event = lambda _: None
        self._children.send_signal(self._child, signal.SIGTERM)
        if signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, ()):  # then also in QEMU
            await self._quit()
        await asyncio.wait([self.exited], timeout=_EXIT_SECONDS)
        self._children.send_signal(self._child, signal.SIGKILL)
        await asyncio.wait([self.exited], timeout=_EXIT_SECONDS)
        if self._listener:
            self._listener.cancel()
        with ignored(QMPError, EOFError, OSError):
            await self._qmp.disconnect()
        self.drain()
        for stream in (self._serial, self._stderr):
            if stream.fileno() >= 0:
                self._loop.remove_reader(stream)
                stream.close()
        self._monitor.close()

    def _read(self, stream: socket.socket) -> bool:
        if (data := read_ready(stream.fileno(), 1 << 16)) is None:
            return False
        if not data:
            self._loop.remove_reader(stream)
        elif stream is self._serial:
            self._console.write(data)
        else:
            self._error_output = (self._error_output + data)[-4096:]
        return bool(data)

    async def connect(self) -> None:
        if self._listener:
            return
        try:
            await self._qmp.connect(self._monitor)
        except QMPError as error:
            raise await self._failure(error) from None
        self._listener = asyncio.create_task(self._listen())

    async def execute(self, command: str, **arguments: Any) -> Any:
        try:
            return await asyncio.shield(self._ask(command, arguments))
        except (QMPError, EOFError, OSError) as error:
            raise await self._failure(error) from None

    @property
    def silent_seconds(self) -> float:
        """For how long it has owed an answer, also one that nobody waits for any more."""
        now = self._loop.time()
        return now - min(self._unanswered.values(), default=now)

    def prod(self) -> None:
        """Have it owe an answer, so that `silent_seconds` shows whether it hangs."""
        if self._qmp.runstate is Runstate.RUNNING and not self._unanswered:
            self._ask("query-status", {})

    def _ask(self, command: str, arguments: dict[str, Any]) -> "asyncio.Future[Any]":
        answer = asyncio.ensure_future(self._qmp.execute(command, arguments))
        self._unanswered[answer] = self._loop.time()
        answer.add_done_callback(self._note_answer)
        return answer

    def _note_answer(self, answer: "asyncio.Future[Any]") -> None:
        del self._unanswered[answer]
        if not answer.cancelled():
            answer.exception()  # or asyncio would report one whose caller has left

    async def _quit(self) -> None:
        if not self._listener:  # it has no monitor yet, and so has written nothing
            self._children.send_signal(self._child, signal.SIGKILL)
        with ignored(QMPError, EOFError, OSError):
            await asyncio.wait_for(self._qmp.execute("quit"), _EXIT_SECONDS)

    async def _failure(self, cause: object) -> QemuFailed:
        await asyncio.wait([self.exited], timeout=1)
        return QemuFailed(self.describe_exit() if self.exited.done() else f"QEMU failed: {cause}.")

    async def _listen(self) -> None:
        async for event in self._qmp.events:
            data: Any = event.get("data", {})
            self._expected = [it for it in self._expected if not it[2].done()]
            for name, wanted, future in self._expected:
                if name == event["event"] and wanted.items() <= data.items():
                    future.set_result(data)
            if event["event"] == "MIGRATION" and data["status"] in _MIGRATION_ENDS:
                if not self._migrated.done():
                    self._migrated.set_result(data["status"])
            elif event["event"] == "VSERPORT_CHANGE" and data["id"] == "port" and not data["open"]:
                self._on_event(VmEvent.HANG_UP)
            elif event["event"] in ("RESET", "SHUTDOWN") and data.get("guest"):
                self._on_event(VmEvent.RESET if event["event"] == "RESET" else VmEvent.POWER_OFF)
            elif event["event"] == "BLOCK_IO_ERROR" and data["reason"] in NO_SPACE:
                if not self.lacks_space:
                    self.lacks_space = True
                    self.on_no_space()
            elif event["event"] == "RESUME":
                self.is_stopped = False
            elif event["event"] == "STOP":
                self.is_stopped = True
                with ignored(QemuFailed):
                    if (status := (await self.execute("query-status"))["status"]) in _FAULTS:
                        self.drain()
                        self.stopped_by = f"{status}{spawn.excerpt(self._error_output, 30)}"
                        self._on_event(VmEvent.STOPPED)

    @asynccontextmanager
    async def _incoming(self, without_memory: bool) -> AsyncIterator[socket.socket]:
        """The stream to write a VM's state to."""
        await self.connect()
        if without_memory:  # later rounds would go to all hosts. With none, a reset crashes QEMU
            await self.execute("migrate-set-parameters", **{"announce-rounds": 1})
        with await self._migration_stream(without_memory) as stream:
            await self.execute("migrate-incoming", uri="fd:state")
            with ignored(OSError):  # QEMU has given up, and says why
                yield stream
                stream.shutdown(socket.SHUT_WR)
            await self._migration_end()

    async def _expect_migration(self, without_memory: bool) -> None:
        self._migrated = self._loop.create_future()
        states = {"x-ignore-shared": without_memory, "events": True}
        wanted = [{"capability": name, "state": state} for name, state in states.items()]
        await self.execute("migrate-set-capabilities", capabilities=wanted)

    async def _hand_over(self, fd: int, name: str = "state") -> None:
        async with self._handing_over:  # QEMU keeps only the last that it was sent
            with ignored(QMPError, OSError):  # then the next command fails, and says why
                self._qmp.send_fd_scm(fd)
            await self.execute("getfd", fdname=name)

    async def _migration_stream(self, without_memory: bool) -> socket.socket:
        await self._expect_migration(without_memory)
        ours, theirs = socket.socketpair()
        with theirs:
            await self._hand_over(theirs.fileno())
        widen(ours.fileno())
        ours.setblocking(False)
        return ours

    async def _migration_end(self) -> None:
        outcomes: list[asyncio.Future[Any]] = [self._migrated, self.exited]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if not self._migrated.done() or self._migrated.result() != "completed":
            raise await self._failure("its state could not be transferred")
