"""The process of its own in which a Python program's job is launched or submitted.

No fork, signal or change of environment in the program reaches it. The program makes one call.
`HoldCluster` lasts as long as the cluster, and a note says how the `with` block has ended.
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
from ...model.errors import Cause, VclustError
from ...model.lifecycle import Ending
from ...model.report import Reporter
from ...model.request import Request
from ...protocol import envelope
from ...protocol.blocking import Connection, Disconnected
from ...protocol.calls import Forwarder, News
from ...protocol.envelope import Call, Message
from ...system import signals, spawn
from ...system.debug_log import ignored
from ...system.handles import Handle
from ...system.machine import limits
from ..jobs import Jobs
from .batch_scripts import Batch

_CALL_ID = 1  # of the one call
_GONE = lifecycle.failed("its client has gone", Cause.CLIENT)


class Ready(Message, frozen=True):
    job: Job


class FileError(Message, frozen=True):
    """An OSError, which the program gets as such."""

    number: int
    text: str
    filename: str | None

    def error(self) -> OSError:
        return OSError(self.number, self.text, self.filename)


class HoldCluster(Call[FileError | None, News | Ready], frozen=True):
    request: Request
    owner: Handle


class SubmitJob(Call[FileError | Ready, News], frozen=True):
    request: Request
    batch: Batch | None  # without one, it is answered when the cluster is ready


class Keep(Message, frozen=True):
    """The program knows of the job that it has submitted. Without this, the job is cancelled."""


class Release(Message, frozen=True):
    ending: Ending


def submitted(request: Request, batch: Batch | None, reporter: Reporter) -> Job:
    """A new job that outlives this process."""
    (connection, launcher), answer = _start(), None
    try:
        answer = connection.call(SubmitJob(request, batch), lambda news: report(news, reporter))
        connection.note(Keep())
        launcher.wait()
    except Disconnected:
        raise _death_of(launcher) from None
    except BaseException:
        launcher.send_signal(signal.SIGINT)  # it may be waiting in a scheduler's queue
        if isinstance(answer, Ready):  # it may have been told to keep the job
            Jobs().cancel([answer.job])
        raise
    finally:
        connection.close()
        launcher.wait()
    if isinstance(answer, FileError):
        raise answer.error()
    return answer.job


@contextmanager
def held(request: Request, reporter: Reporter) -> Iterator[Job]:
    """The ready job. It is released when this process, and no fork of it, leaves the block."""
    owner, ending = Handle.of(os.getpid()), lifecycle.failed("its client failed", Cause.CLIENT)
    assert owner
    ready, ended = Future[Job](), Future[None]()

    def on_update(update: News | Ready) -> None:
        if isinstance(update, Ready):
            ready.set_result(update.job)
        else:
            report(update, reporter)

    def hold() -> None:
        try:
            if error := connection.call(HoldCluster(request, owner), on_update):
                raise error.error()
        except Exception as error:
            (ended if ready.done() else ready).set_exception(error)

    connection, launcher = _start()
    thread = threading.Thread(target=hold, daemon=True)
    try:
        thread.start()
        if isinstance(ready.exception(), Disconnected):
            raise _death_of(launcher)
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


def _start() -> tuple[Connection, spawn.Child]:
    ours, theirs = socket.socketpair()
    with theirs:
        argv = [*spawn.module(__name__), str(theirs.fileno())]
        launcher = spawn.start(argv, fds=[theirs.fileno()], session=True)
    return Connection(ours, "the launcher", None), launcher


def _death_of(launcher: spawn.Child) -> VclustError:
    message = f"the launcher {spawn.describe_exit(launcher.wait())}."
    return VclustError(limits.named(message), cause=Cause.LAUNCHER)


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
    def update(news: News | Ready) -> None:
        _send(link, envelope.Progress(_CALL_ID, news))

    def reply(answer: Ready | None) -> None:
        _send(link, envelope.Reply(_CALL_ID, answer))

    lines = link.makefile("rb")
    call = envelope.read(next(lines), envelope.Request).call
    match envelope.unpack(call, HoldCluster | SubmitJob):
        case SubmitJob() as submission:
            _submit(submission, lines, Forwarder(update), reply)
        case HoldCluster() as hold:
            _hold(hold, lines, update)
            reply(None)


def _submit(
    call: SubmitJob, lines: Iterator[bytes], reporter: Reporter, reply: Callable[[Ready], None]
) -> None:
    from .detached import allocate_detached, submit

    if call.batch is None:
        job = allocate_detached(call.request, reporter)
    else:
        job = submit(call.request, call.batch, reporter)
    try:
        reply(Ready(job))
        envelope.unpack(envelope.read(next(lines, b""), envelope.Note).message, Keep)
    except BaseException:
        signals.ignore_from_now()
        Jobs().cancel([job])
        raise


def _hold(
    call: HoldCluster, lines: Iterator[bytes], update: Callable[[News | Ready], None]
) -> None:
    from .attached import allocate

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

    for watch in (await_owner, await_release):
        threading.Thread(target=watch, daemon=True).start()
    with allocate(call.request, Forwarder(update)) as launcher:
        ends.append(launcher.on_end)
        if not launcher.await_ready():
            raise VclustError(launcher.job.end_message, cause=launcher.job.cause)
        update(Ready(launcher.job))
        launcher.released.wait()
        if launcher.drive_fault:
            raise VclustError(launcher.job.end_message, cause=launcher.job.cause)


def _answer(error: Exception) -> Message:
    if isinstance(error, OSError) and error.errno:
        text, filename = limits.named(str(error.strerror)), error.filename and str(error.filename)
        return envelope.Reply(_CALL_ID, FileError(error.errno, text, filename))
    failure = envelope.Failure.of(_CALL_ID, error)
    if (text := limits.named(str(failure.error()))) != str(failure.error()):
        return envelope.Failure(_CALL_ID, failure.kind, text, cause=failure.cause)
    return failure


def main() -> NoReturn:
    signals.set_up()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    link = socket.socket(fileno=int(sys.argv[1]))
    link.set_inheritable(False)
    try:
        _serve(link)
    except KeyboardInterrupt:
        pass  # a program that still waits for its job learns that the launcher has gone
    except Exception as error:
        _send(link, _answer(error))
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
