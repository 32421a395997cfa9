"""Copies trees between this host and VMs, as tar archives through the agent."""

import glob
import os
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
from ...model.definition import vm_name
from ...model.errors import UsageError, VclustError, os_errors_as
from ...model.report import Reporter
from ...model.text import printable, quoted
from ...protocol.streams import COPY_MARK
from ..run.execution import Execution, reason_of, with_caller
from .fetches import Fetch, Origins, Source, plan
from .patterns import is_pattern, loosened, matches
from .scripts import LIST, PRELUDE, RECEIVE, SEND
from .unpacking import Unpacker

_LAST_SECONDS = 5  # for a thread that has been cut off to remove its unfinished file
_MAX_ERROR_TEXT = 2000
_MAX_LISTING = 16 << 20  # bytes of one VM's candidates for a pattern
_BROKEN_PIPE = 141  # this side has given up, and says why


class Copier:
    """Copies as `cp -R` does. Modes, times and links are kept; owners are not."""

    def __init__(self, job: Job, user: str | None, reporter: Reporter) -> None:
        self._job = job
        self._user = user
        self._reporter = reporter

    def to_vms(self, sources: Sequence[str], ranks: Sequence[int], target: str) -> None:
        sources = _on_this_host(sources)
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

    def from_vms(self, sources: Sequence[Source], target: str) -> None:
        """A source that fails does not keep the others from being copied."""
        faults: list[VclustError] = []
        found: list[Source] = []
        for source in sources:
            with _collected(faults):
                found += (source._replace(path=path) for path in self._matches(source))
        if any(source.is_apart for source in found):
            _make_directory(target)
        directory, fetches = plan(found, target) if found else (target, [])
        # Remembering every file costs memory, so it is only done where two could meet.
        can_meet = len(fetches) > max(1, len({it.rank for it in fetches if it.is_apart}))
        origins = Origins(directory) if can_meet else None
        for fetch in fetches:
            with _collected(faults):
                self._fetch(fetch, directory, origins)
        if len(faults) > 1:
            raise VclustError("\n".join(map(str, faults)), cause=faults[0].cause)
        if faults:
            raise faults[0]

    def _matches(self, source: Source) -> list[str]:
        if not is_pattern(pattern := _guarded(source.path)):
            return [pattern]
        name, listing = vm_name(source.rank), bytearray()

        def take(stream: IO[bytes]) -> None:
            listing.extend(stream.read(_MAX_LISTING + 1))
            if len(listing) > _MAX_LISTING:
                raise VclustError(
                    f"{name}: too many files might match {quoted(source.path)}.",
                    "Copy their directory.",
                )

        with _beside(take, "rb") as (end, taken):
            self._run([source.rank], LIST, (pattern, loosened(pattern)), None, end, taken)
        if not (found := matches(pattern, os.fsdecode(bytes(listing)).split("\0"))):
            raise VclustError(f"{name}: nothing matches {quoted(source.path)}.")
        return found

    def _fetch(self, fetch: Fetch, directory: str, origins: Origins | None) -> None:
        def on_file(steps: Sequence[str], name: str) -> None:
            if origins:
                origins.claim(fetch, steps, name)

        def take(stream: IO[bytes]) -> None:
            unpacker.unpack(stream, self._reporter.notice)
            while stream.read(1 << 16):
                pass

        if fetch.is_apart:
            _make_directory(os.path.join(directory, vm_name(fetch.rank)))
        arguments = fetch.parent, *(f"./{name}" for name in fetch.places)
        unpacker = Unpacker(directory, fetch.places, on_file)
        with unpacker, _beside(take, "rb") as (end, taken):
            self._run([fetch.rank], SEND, arguments, None, end, taken)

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
                said[rank] = (said[rank] + view)[-_MAX_ERROR_TEXT:]
            else:
                stdout.sendall(view, socket.MSG_NOSIGNAL)

        argv = ["sh", "-c", PRELUDE + script, "sh", *arguments]
        command = with_caller(Command(argv, {COPY_MARK: "1"}, user=self._user))
        execution = Execution(self._job, ranks, command, stdin.fileno() if stdin else None, hear)
        with self._reporter.working("copying"):
            results = execution.wait()
        if stdout:
            stdout.shutdown(socket.SHUT_WR)
        faults: dict[str, list[int]] = {}
        for rank, result in results.items():
            if result.status and result.status != _BROKEN_PIPE:
                text = "" if result.outcome == LOST else said[rank].decode(errors="replace").strip()
                text = text or reason_of(result) or "tar failed"
                faults.setdefault(printable(text, "\n"), []).append(rank)
        own_fault = own_half.exception() if stdout or not faults or own_half.done() else None
        if own_fault and not (faults and isinstance(own_fault, tarfile.TarError)):
            if isinstance(own_fault, tarfile.TarError):
                raise VclustError(f"{fold(list(ranks))} sent a broken archive: {own_fault}.")
            raise own_fault
        if faults:
            lines = (f"{fold(some)}: {text}" for text, some in faults.items())
            first = results[min(map(min, faults.values()))]
            raise VclustError("\n".join(lines), cause=execution.cause_of(first))
        if any(result.status for result in results.values()):
            raise VclustError(f"{fold(list(ranks))}: the copy was cut short.")


def _on_this_host(sources: Sequence[str]) -> list[str]:
    """The files that the sources name, or else match."""
    found: list[str] = []
    for source in sources:
        if not (paths := [source] if os.path.lexists(source) else sorted(glob.glob(source))):
            raise UsageError(f"there is no {source}.")
        found += paths
    files: dict[str, str] = {}
    for path in (it for it in found if not os.path.isdir(it)):
        if os.path.abspath(first := files.setdefault(_name(path), path)) != os.path.abspath(path):
            raise UsageError(f"{quoted(path)} would take the place of {quoted(first)}.")
    return found


def _make_directory(path: str) -> None:
    with os_errors_as(UsageError, f"cannot make the directory {path}"):
        if not os.path.isdir(path):
            os.mkdir(path)


@contextmanager
def _collected(faults: list[VclustError]) -> Iterator[None]:
    try:
        yield
    except VclustError as error:
        faults.append(error)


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
