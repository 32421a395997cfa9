"""A Python program's cluster, whose launcher is a process of its own.

No fork, signal or change of environment in the program reaches it. The program makes one call,
which lasts as long as the cluster, and later notes how its `with` block has ended.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import NoReturn

from ...jobs.launcher_link import report
from ...jobs.record import Job
from ...model import lifecycle
from ...model.errors import VclustError
from ...model.lifecycle import Ending
from ...model.report import Reporter
from ...model.request import Request
from ...protocol import envelope
from ...protocol.blocking import Connection, Disconnected
from ...protocol.calls import Forwarder, News
from ...protocol.envelope import Call, Message
from ...system import limits, signals, spawn
from ...system.debug_log import ignored
from ...system.handles import Handle

_CALL_ID = 1  # of the one call
_GONE = lifecycle.failed("its client has gone")


class Ready(Message, frozen=True):
    job: Job


class FileError(Message, frozen=True):
    """An OSError, which the program gets as such."""

    number: int
    text: str
    filename: str | None


class HoldCluster(Call[FileError | None, News | Ready], frozen=True):
    request: Request
    owner: Handle


class Release(Message, frozen=True):
    ending: Ending


@contextmanager
def held(request: Request, reporter: Reporter) -> Iterator[Job]:
    """The ready job. It is released when this process, and no fork of it, leaves the block."""
    owner, ending = Handle.of(os.getpid()), lifecycle.failed("its client failed")
    assert owner
    ours, theirs = socket.socketpair()
    connection, ready, ended = Connection(ours, "the launcher", None), Future[Job](), Future[None]()

    def on_update(update: News | Ready) -> None:
        if isinstance(update, Ready):
            ready.set_result(update.job)
        else:
            report(update, reporter)

    def hold() -> None:
        try:
            if error := connection.call(HoldCluster(request, owner), on_update):
                raise OSError(error.number, error.text, error.filename)
        except Exception as error:
            (ended if ready.done() else ready).set_exception(error)

    with theirs:
        argv = [*spawn.module(__name__), str(theirs.fileno())]
        launcher = spawn.start(argv, fds=[theirs.fileno()], session=True)
    thread = threading.Thread(target=hold, daemon=True)
    try:
        thread.start()
        if isinstance(ready.exception(), Disconnected):
            raise VclustError(limits.named(f"the launcher {spawn.describe_exit(launcher.wait())}."))
        yield ready.result()
        ending = lifecycle.finished(0)
    except KeyboardInterrupt:
        ending = lifecycle.signalled(signal.SIGINT)
        raise
    finally:
        if os.getpid() == owner.pid:
            _release(connection, launcher, ending, thread)
    if ended.done() and not isinstance(ended.exception(), Disconnected):
        ended.result()  # raises if the release has lost data


def _release(
    connection: Connection, launcher: spawn.Child, ending: Ending, thread: threading.Thread
) -> None:
    """End the job, and wait for its launcher. No interruption cuts that short."""
    while launcher.returncode is None:
        with suppress(KeyboardInterrupt):
            connection.note(Release(ending))
            launcher.wait()
    connection.interrupt()  # what has arrived can still be read
    if thread.ident:
        thread.join()
    connection.close()


_sending = threading.Lock()


def _send(link: socket.socket, message: Message) -> None:
    with _sending, ignored(OSError):
        link.sendall(envelope.line(message))


def _serve(link: socket.socket) -> None:
    from .attached import allocate

    lines = link.makefile("rb")
    call = envelope.unpack(envelope.read(next(lines), envelope.Request).call, HoldCluster)
    ends: list[Callable[[Ending], None]] = []

    def end(ending: Ending) -> None:
        if ends:
            ends[0](ending)
        else:  # it may be waiting in a scheduler's queue
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def await_owner() -> None:
        """End the job when the program dies. Its forks keep the connection open."""
        while call.owner.alive:
            call.owner.wait(time.monotonic() + 3600)
        end(_GONE)

    def await_release() -> None:
        ending = _GONE
        with ignored(OSError, VclustError):
            note = envelope.read(next(lines, b""), envelope.Note)
            ending = envelope.unpack(note.message, Release).ending
        end(ending)

    def update(news: News | Ready) -> None:
        _send(link, envelope.Progress(_CALL_ID, news))

    for watch in (await_owner, await_release):
        threading.Thread(target=watch, daemon=True).start()
    with allocate(call.request, Forwarder(update)) as launcher:
        ends.append(launcher.on_end)
        if not launcher.await_ready():
            raise VclustError(launcher.job.end_message)
        update(Ready(launcher.job))
        launcher.released.wait()
        if launcher.drive_fault:
            raise VclustError(launcher.job.end_message)


def _answer(error: Exception) -> Message:
    if isinstance(error, OSError) and error.errno:
        text, filename = limits.named(str(error.strerror)), error.filename and str(error.filename)
        return envelope.Reply(_CALL_ID, FileError(error.errno, text, filename))
    failure = envelope.Failure.of(_CALL_ID, error)
    if (text := limits.named(str(failure.error()))) != str(failure.error()):
        return envelope.Failure(_CALL_ID, failure.cause, text)
    return failure


def main() -> NoReturn:
    signals.set_up()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    link = socket.socket(fileno=int(sys.argv[1]))
    link.set_inheritable(False)
    try:
        _serve(link)
        _send(link, envelope.Reply(_CALL_ID))
    except KeyboardInterrupt:
        pass  # a program that still waits for its job learns that the launcher has gone
    except Exception as error:
        _send(link, _answer(error))
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
