"""A Python program's cluster, whose launcher is a process of its own.

No fork, signal or change of environment in the program reaches it. They speak in JSON lines: the
request, then the ready job or an error, then how the program's block has ended, and last an error
if the release has lost data.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from msgspec import to_builtins

from ...jobs.record import Job
from ...model import errors, lifecycle
from ...model.errors import Interrupted, VclustError, describe
from ...model.lifecycle import Ending
from ...model.report import Reporter
from ...model.request import Request
from ...system import limits, sockets, spawn
from ...system.codec import convert
from ...system.debug_log import ignored
from ...system.processes import Handle

_ENDINGS = {
    "finished": lifecycle.finished(0),
    "failed": lifecycle.failed("its client failed"),
    "interrupted": lifecycle.signalled(signal.SIGINT),
    "gone": lifecycle.failed("its client has gone"),
}
_KINDS = (errors.UsageError, errors.Finished, errors.Unreachable, errors.Denied)


@contextmanager
def held(request: Request) -> Iterator[Job]:
    """The ready job. It is released when this process, and no fork of it, leaves the block."""
    owner, ending = os.getpid(), "failed"
    link, theirs = socket.socketpair()
    with link, link.makefile("rb") as lines:
        with theirs:
            argv = [*spawn.module(__name__), str(theirs.fileno())]
            launcher = spawn.start(argv, fds=[theirs.fileno()], session=True)
        try:
            yield _await_job(link, answers := sockets.messages(lines), launcher, request)
            ending = "finished"
        except KeyboardInterrupt:
            ending = "interrupted"
            raise
        finally:
            if os.getpid() == owner:
                _release(link, launcher, ending)
        if os.getpid() == owner:
            link.shutdown(socket.SHUT_RD)
            if last := next(answers, None):
                raise VclustError(last["error"])


def _await_job(
    link: socket.socket, answers: Iterator[sockets.Message], launcher: spawn.Child, request: Request
) -> Job:
    with suppress(ConnectionError):
        link.sendall(sockets.line(request=to_builtins(request), owner=Handle.of(os.getpid())))
    if not (answer := next(answers, None)):
        raise VclustError(limits.named(f"the launcher {spawn.describe_exit(launcher.wait())}."))
    if "job" in answer:
        return convert(answer["job"], Job)
    if "errno" in answer:
        raise OSError(*answer["errno"])
    raise getattr(errors, answer["kind"])(answer["error"])


def _release(link: socket.socket, launcher: spawn.Child, ending: str) -> None:
    """No interruption cuts it short."""
    while launcher.returncode is None:
        with suppress(KeyboardInterrupt):
            with ignored(OSError):
                link.sendall(sockets.line(ending=ending))
                link.shutdown(socket.SHUT_WR)
            launcher.wait()


def _serve(link: socket.socket) -> None:
    from .attached import allocate

    messages = sockets.messages(link.makefile("rb"))
    order, ends = next(messages), list[Callable[[Ending], None]]()

    def end(name: str) -> None:
        if ends:
            ends[0](_ENDINGS[name])
        else:  # it may be waiting in a scheduler's queue
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def await_owner() -> None:
        """Its forks have the link too, so that does not end with it."""
        while (owner := Handle(*order["owner"])).alive:
            owner.wait(time.monotonic() + 3600)
        end("gone")

    for watch in (await_owner, lambda: end(next(messages, {}).get("ending", "gone"))):
        threading.Thread(target=watch, daemon=True).start()
    with allocate(convert(order["request"], Request), Reporter()) as cluster:
        ends.append(cluster.end)
        if not cluster.await_ready():
            raise VclustError(cluster.job.end_message)
        with suppress(ConnectionError):
            link.sendall(sockets.line(job=to_builtins(cluster.job)))
        cluster.wait()
        if cluster.drive_fault:
            raise VclustError(cluster.job.end_message)


def _explain(error: BaseException) -> bytes:
    if isinstance(error, OSError) and error.errno:
        return sockets.line(errno=(error.errno, limits.named(str(error.strerror)), error.filename))
    kind = next((it for it in _KINDS if isinstance(error, it)), VclustError)
    text = (
        describe(error)
        if isinstance(error, VclustError | OSError)
        else f"the launcher failed: {error!r}"
    )
    return sockets.line(kind=kind.__name__, error=limits.named(text))


def main() -> NoReturn:
    def interrupt(number: int, _: object) -> None:
        for other in ending:
            signal.signal(other, lambda *_: None)  # the release that follows must finish
        raise Interrupted(number)

    ending = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    for number in ending:
        signal.signal(number, interrupt)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    link = socket.socket(fileno=int(sys.argv[1]))
    link.set_inheritable(False)
    try:
        _serve(link)
    except KeyboardInterrupt:
        pass  # a program that still waits for its job learns that the launcher has gone
    except Exception as error:
        with ignored(OSError):
            link.sendall(_explain(error))
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
