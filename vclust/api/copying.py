"""Copies trees between this host and VMs, as tar archives through the agent."""

import os
import posixpath
import tarfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import IO

from ..guest.command import LOST, Command
from ..guest.wire import Kind, Payload
from ..model.errors import UsageError, VclustError
from ..model.job import Job
from ..model.report import Reporter
from ..model.text import printable
from ..system.unpacking import unpack
from .execution import Execution, with_caller
from .targets import fold

_WITH_TAR = "PATH=$PATH:/run/vclust/runtime/bin; unset CDPATH TAR_OPTIONS\n"
# Arguments: the target, and the name of the one source if that may take the target's name.
_RECEIVE = """
[ "$2" != . ] || [ -d "$1" ] || mkdir "$1" || exit
case $(tar --version 2>&1) in *GNU*) careful='--keep-directory-symlink --no-overwrite-dir' ;; esac
if [ -d "$1" ]; then cd "$1" && exec tar ${careful:-} -xof -; exit; fi
[ -n "$2" ] || { echo "$1 is not a directory" >&2; exit 1; }
parent=$(dirname "$1")
[ -d "$parent" ] || { echo "there is no directory $parent" >&2; exit 1; }
work=$(mktemp -d "$parent/.vclust.XXXXXX") || exit
trap 'rm -rf "$work"' EXIT
trap 'exit 1' TERM
(cd "$work" && tar -xof -) && mv -f "$work/$2" "$1"
"""
_SEND = """
[ -e "$1" ] || [ -L "$1" ] || { echo "there is no $1" >&2; exit 1; }
cd "$2" && exec tar -cf - "./$3"
"""
_MAX_COMPLAINT = 2000
_BROKEN_PIPE = 141  # this side has given up, and says why


class Copier:
    """As `cp -R` does. Modes, times and links are kept; owners are not."""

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

        def pack(stream: IO[bytes]) -> None:
            with tarfile.open(fileobj=stream, mode="w|", format=tarfile.GNU_FORMAT) as archive:
                for source, name in zip(sources, names, strict=True):
                    for part in [name] if name != "." else sorted(os.listdir(source)):
                        path = os.path.realpath(source)
                        archive.add(path if name != "." else os.path.join(path, part), part)

        reader, writer = os.pipe()
        packed = _beside(pack, writer, "wb")
        try:
            arguments = _guarded(target.rstrip("/") or target), names[0] * may_rename
            self._run(ranks, _RECEIVE, arguments, reader, None, packed)
        finally:
            os.close(reader)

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
            unpack(stream, name, directory, new_name, self._reporter.notice)
            while stream.read(1 << 16):
                pass

        reader, writer = os.pipe()
        taken = _beside(take, reader, "rb")
        with open(writer, "wb", buffering=0) as sink:
            self._run([rank], _SEND, (source, parent or "/", name), None, sink, taken)

    def _run(
        self,
        ranks: Sequence[int],
        script: str,
        arguments: Sequence[str],
        stdin: int | None,
        stdout: IO[bytes] | None,
        own_half: "Future[None]",
    ) -> None:
        said = dict.fromkeys(ranks, b"")

        def hear(rank: int, kind: Kind, data: Payload) -> None:
            view = memoryview(data)
            if kind is Kind.STDERR or not stdout:
                said[rank] = (said[rank] + view)[-_MAX_COMPLAINT:]
            while kind is Kind.STDOUT and stdout and view:
                view = view[stdout.write(view) :]

        argv = ["sh", "-c", _WITH_TAR + script, "sh", *arguments]
        command = with_caller(Command(argv, {}, user=self._user))
        with self._reporter.working("copying"):
            results = Execution(self._job, ranks, command, stdin, hear).wait()
        if stdout:
            stdout.close()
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


def _name(source: str) -> str:
    """`DIRECTORY/.` means what is in it."""
    name = os.path.basename(source.rstrip("/"))
    return "." if name in ("", ".", "..") else name


def _guarded(path: str) -> str:
    """Commands start in the home, and a leading `-` must not make an option."""
    path = path[2:] if path.startswith("~/") or path == "~" else path
    return path if path.startswith("/") else f"./{path}"


def _beside(work: Callable[[IO[bytes]], None], fd: int, mode: str) -> "Future[None]":
    outcome: Future[None] = Future()

    def run() -> None:
        with suppress(BrokenPipeError), open(fd, mode) as stream:
            try:
                work(stream)
            except Exception as error:
                outcome.set_exception(error)  # before the other side can notice
            else:
                outcome.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return outcome
