"""The process that holds one DRMAA session, and the calls that it answers on its stdin.

libdrmaa has one session a process, calls without deadlines, and threads of its own. It also loads
only if GLIBC_TUNABLES was set when the process began.
"""

import math
import os
import socket
from contextlib import suppress
from typing import NamedTuple

from ...model.errors import Denied, SchedulerAway, UsageError, VclustError
from ...model.text import printable
from ...protocol import envelope
from ...protocol.envelope import Call
from ...system.debug_log import ignored
from .status_files import Exit

_RESULT_SECONDS = 3  # the news of a job's end may be behind its removal from the queue


class Status(NamedTuple):
    state: str  # as the binding names it, or `gone`
    exit: Exit | None


class Open(Call[tuple[str, str], None], frozen=True):
    """Open the session. The answer is its contact, and the scheduler's name."""

    contact: str


class Submit(Call[str, None], frozen=True):
    argv: list[str]
    name: str
    native: str
    log: str
    hold: bool


class AskStatus(Call[list[Status], None], frozen=True):
    ids: list[str]


class Terminate(Call[None, None], frozen=True):
    job_id: str


_Calls = Open | Submit | AskStatus | Terminate


class _Session:
    def __init__(self) -> None:
        try:
            import drmaa

            self._errors, self._session = drmaa.errors, drmaa.Session()
        except ImportError:
            raise UsageError(
                "the drmaa backend needs Python's drmaa package.",
                "Install it with: pip install drmaa",
            ) from None
        except (OSError, RuntimeError, AttributeError) as error:
            raise UsageError(
                f"cannot load the scheduler's DRMAA library: {_sentence(str(error))}",
                "Give the path of libdrmaa.so as `drmaa-library` in batch.yaml, or in "
                "DRMAA_LIBRARY_PATH.",
            ) from None

    def answer(self, call: _Calls) -> object:
        errors = self._errors
        try:
            match call:
                case Open(contact):
                    return self._open(contact)
                case Submit():
                    return self._submit(call)
                case AskStatus(ids):
                    return list(map(self._status, ids))
                case Terminate(job_id):
                    with suppress(errors.InvalidJobException):
                        self._session.control(job_id, "terminate")
                    return None
        except Exception as error:  # the binding raises bare ones too
            text = _sentence(str(error).partition(": ")[2].strip() or repr(error))
            silent = (errors.DrmCommunicationException, errors.NoActiveSessionException)
            if isinstance(error, (*silent, errors.TryLaterException)):
                raise SchedulerAway(f"cannot reach the scheduler: {text}") from None
            raise Denied(f"the scheduler refused: {text}") from None

    def close(self) -> None:
        with ignored(Exception):
            self._session.exit()

    def _open(self, contact: str) -> tuple[str, str]:
        # Only the session that submitted a job hears of its end. If that is gone, any will do.
        try:
            self._session.initialize(contact or None)
        except self._errors.DrmaaException as error:
            if not contact or isinstance(error, self._errors.DrmCommunicationException):
                raise
            self._session.initialize()
        return self._session.contact, self._session.drmsInfo

    def _submit(self, job: Submit) -> str:
        template = self._session.createJobTemplate()
        template.remoteCommand, *arguments = map(os.fsencode, job.argv)
        template.args = arguments
        template.jobName = job.name
        template.nativeSpecification = job.native
        template.jobSubmissionState = "drmaa_hold" if job.hold else "drmaa_active"
        template.workingDirectory = "/"
        template.outputPath = b":" + os.fsencode(job.log)
        template.joinFiles = True
        return str(self._session.runJob(template))

    def _status(self, job_id: str) -> Status:
        try:
            state = self._session.jobStatus(job_id)
        except self._errors.InvalidJobException:
            state = "gone"
        is_over = state in ("done", "failed", "gone")
        exit = self._exit_information(job_id, _RESULT_SECONDS if is_over else 0)
        return Status("done" if exit and not is_over else state, exit)

    def _exit_information(self, job_id: str, seconds: int) -> Exit | None:
        try:
            info = self._session.wait(job_id, seconds)
        except self._errors.NoActiveSessionException:  # no other call shows that it has expired
            raise
        except Exception:  # it lives, it is another session's, it never ran, or the news was lost
            return None
        usage: dict[str, float] = {}
        for name, text in info.resourceUsage.items():
            with suppress(ValueError):
                usage |= {name: float(text)} if math.isfinite(float(text)) else {}
        status = info.exitStatus if info.hasExited else None
        return Exit(status, info.terminatedSignal if info.hasSignal else "", info.wasAborted, usage)


def _sentence(text: str) -> str:
    return f"{printable(text[:1000]).rstrip('.')}."


def main() -> None:
    link, session = socket.socket(fileno=0), None
    with ignored(OSError):
        for text in link.makefile("rb"):
            request = envelope.read(text, envelope.Request)
            try:
                session = session or _Session()
                result = session.answer(envelope.unpack(request.call, _Calls))
                link.sendall(envelope.line(envelope.Reply(request.id, result)))
            except VclustError as error:
                link.sendall(envelope.line(envelope.Failure.of(request.id, error)))
    if session:
        session.close()
    os._exit(0)


if __name__ == "__main__":
    main()
