"""Copies trees between this host and VMs, as tar archives through the agent."""

import os
import posixpath
import socket
import stat
import tarfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import IO, Literal

from ...guest.command import LOST, Command
from ...guest.wire import CHUNK, Kind, Payload
from ...jobs.record import Job
from ...jobs.vm_sets import fold
from ...model.errors import UsageError, VclustError
from ...model.report import Reporter
from ...model.text import printable
from ...protocol.streams import COPY_MARK
from ..run.execution import Execution, with_caller
from .scripts import PRELUDE, RECEIVE, SEND
from .unpacking import Unpacker

_LAST_SECONDS = 5  # for a thread that has been cut off to remove its unfinished file
_MAX_COMPLAINT = 2000
_BROKEN_PIPE = 141  # this side has given up, and says why


class Copier:
    """Copies as `cp -R` does. Modes, times and links are kept; owners are not."""

    def __init__(self, job: Job, user: str | None, reporter: Reporter) -> None:
        self._job = job
        self._user = user
        self._reporter = reporter

    def to_vms(self, sources: Sequence[str], ranks: Sequence[int], target: str) -> None:
        for source in sources:
            if not os.path.lexists(source):
                raise UsageError(f"there is no {source}.")
        names = [_name(source) for source in sources]
        may_rename = len(names) == 1 and (not target.endswith("/") or os.path.isdir(sources[0]))

        prefix = f".vclust-{os.urandom(4).hex()}"

        def wanted(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
            """Leave out this copy's temporary files, as the target may be a mount of a source."""
            return None if os.path.basename(entry.name).startswith(prefix) else entry

        def pack(stream: IO[bytes]) -> None:
            with tarfile.open(None, "w|", stream, CHUNK, format=tarfile.GNU_FORMAT) as archive:
                for source, name in zip(sources, names, strict=True):
                    for part in [name] if name != "." else sorted(os.listdir(source)):
                        path = source if name != "." else os.path.join(source, part)
                        archive.add(path, part, filter=wanted)

        kind = {stat.S_IFREG: "file", stat.S_IFDIR: "tree"}.get(
            stat.S_IFMT(os.lstat(sources[0]).st_mode), ""
        )
        place, name = _guarded(target.rstrip("/") or target), names[0] if may_rename else ""
        arguments = place, name, prefix, kind
        with _beside(pack, "wb") as (end, packed):
            self._run(ranks, RECEIVE, arguments, end, None, packed)

    def from_vm(self, rank: int, source: str, target: str) -> None:
        source = _guarded(source)
        parent, name = posixpath.split(source.rstrip("/"))
        if name in ("", ".", ".."):
            parent, name = source, "."
        if os.path.isdir(target):
            directory, new_name = target, name
        else:
            directory, new_name = os.path.split(target.rstrip("/"))
            if not os.path.isdir(directory := directory or "."):
                raise UsageError(f"there is no directory {directory}.")
            if target.endswith("/"):
                raise UsageError(f"there is no directory {target}.")

        def take(stream: IO[bytes]) -> None:
            unpacker.unpack(stream, self._reporter.notice)
            while stream.read(1 << 16):
                pass

        with Unpacker(name, directory, new_name) as unpacker, _beside(take, "rb") as (end, taken):
            self._run([rank], SEND, (source, parent or "/", name), None, end, taken)

    def _run(
        self,
        ranks: Sequence[int],
        script: str,
        arguments: Sequence[str],
        stdin: socket.socket | None,
        stdout: socket.socket | None,
        own_half: "Future[None]",
    ) -> None:
        said = dict.fromkeys(ranks, b"")

        def hear(rank: int, kind: Kind, data: Payload) -> None:
            view = memoryview(data)
            if kind is Kind.STDERR or not stdout:
                said[rank] = (said[rank] + view)[-_MAX_COMPLAINT:]
            else:
                stdout.sendall(view, socket.MSG_NOSIGNAL)

        argv = ["sh", "-c", PRELUDE + script, "sh", *arguments]
        command = with_caller(Command(argv, {COPY_MARK: "1"}, user=self._user))
        with self._reporter.working("copying"):
            results = Execution(
                self._job, ranks, command, stdin.fileno() if stdin else None, hear
            ).wait()
        if stdout:
            stdout.shutdown(socket.SHUT_WR)
        faults: dict[str, list[int]] = {}
        for rank, result in results.items():
            if result.status and result.status != _BROKEN_PIPE:
                text = said[rank].decode(errors="replace").strip() or result.reason or "tar failed"
                text = f"the VM {result.reason}" if result.outcome == LOST else text
                faults.setdefault(printable(text, "\n"), []).append(rank)
        own_fault = own_half.exception() if stdout or not faults or own_half.done() else None
        if own_fault and not (faults and isinstance(own_fault, tarfile.TarError)):
            if isinstance(own_fault, tarfile.TarError):
                raise VclustError(f"{fold(list(ranks))} sent a broken archive: {own_fault}.")
            raise own_fault
        if faults:
            raise VclustError("\n".join(f"{fold(some)}: {text}" for text, some in faults.items()))
        if any(result.status for result in results.values()):
            raise VclustError(f"{fold(list(ranks))}: the copy was cut short.")


def _name(source: str) -> str:
    """The name under which a source is copied. `DIRECTORY/.` means what is in it."""
    name = os.path.basename(source.rstrip("/"))
    return "." if name in ("", ".", "..") else name


def _guarded(path: str) -> str:
    """A rank's path, relative to its home, and such that a leading `-` makes no option."""
    path = path[2:] if path.startswith("~/") or path == "~" else path
    return path if path.startswith("/") else f"./{path}"


@contextmanager
def _beside(
    work: Callable[[IO[bytes]], None], mode: Literal["rb", "wb"]
) -> Iterator[tuple[socket.socket, "Future[None]"]]:
    """Runs it on a thread, at the far end of a socket, which no fork can keep from ending."""
    outcome: Future[None] = Future()
    near, far = socket.socketpair()

    def run() -> None:
        with far:
            try:
                with far.makefile(mode) as stream:
                    work(stream)
            except Exception as error:
                outcome.set_exception(error)  # before the other side can notice
            else:
                outcome.set_result(None)
            far.shutdown(socket.SHUT_RDWR)

    with near:
        (thread := threading.Thread(target=run, daemon=True)).start()
        try:
            yield near, outcome
        finally:
            near.shutdown(socket.SHUT_RDWR)
            thread.join(_LAST_SECONDS)
