"""The process that holds one DRMAA session, and answers JSON lines.

libdrmaa has one session a process, calls without deadlines, and threads of its own. It also loads
only if GLIBC_TUNABLES was set when the process began.
"""

import json
import math
import os
import sys
from contextlib import suppress
from typing import Any

from ...system import sockets
from ...system.debug_log import ignored

_RESULT_SECONDS = 3  # the news of a job's end may be behind its removal from the queue


class _Session:
    def __init__(self) -> None:
        import drmaa

        self._errors = drmaa.errors
        self._session = drmaa.Session()

    def answer(self, verb: str, **arguments: Any) -> sockets.Message:
        errors = self._errors
        try:
            return {"result": getattr(self, f"_{verb}")(**arguments)}
        except Exception as error:  # the binding raises bare ones too
            silent = (errors.DrmCommunicationException, errors.NoActiveSessionException)
            kind = "silent" if isinstance(error, (*silent, errors.TryLaterException)) else "refused"
            return {"error": kind, "text": str(error).partition(": ")[2].strip() or repr(error)}

    def close(self) -> None:
        with ignored(Exception):
            self._session.exit()

    def _open(self, contact: str) -> list[str]:
        """Only the session that submitted a job hears of its end. If that is gone, any will do."""
        try:
            self._session.initialize(contact or None)
        except self._errors.DrmaaException as error:
            if not contact or isinstance(error, self._errors.DrmCommunicationException):
                raise
            self._session.initialize()
        return [self._session.contact, self._session.drmsInfo]

    def _submit(self, argv: list[str], name: str, native: str, log: str, hold: bool) -> str:
        template = self._session.createJobTemplate()
        template.remoteCommand, *arguments = map(os.fsencode, argv)
        template.args = arguments
        template.jobName = name
        template.nativeSpecification = native
        template.jobSubmissionState = "drmaa_hold" if hold else "drmaa_active"
        template.workingDirectory = "/"
        template.outputPath = b":" + os.fsencode(log)
        template.joinFiles = True
        return str(self._session.runJob(template))

    def _status(self, ids: list[str]) -> list[tuple[str, sockets.Message | None]]:
        found = []
        for job_id in ids:
            try:
                state = self._session.jobStatus(job_id)
            except self._errors.InvalidJobException:
                state = "gone"
            is_over = state in ("done", "failed", "gone")
            exit = self._exit_information(job_id, _RESULT_SECONDS if is_over else 0)
            found.append(("done" if exit and not is_over else state, exit))
        return found

    def _terminate(self, job_id: str) -> None:
        with suppress(self._errors.InvalidJobException):
            self._session.control(job_id, "terminate")

    def _exit_information(self, job_id: str, seconds: int) -> sockets.Message | None:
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
        return {
            "status": info.exitStatus if info.hasExited else None,
            "signal": info.terminatedSignal if info.hasSignal else "",
            "aborted": info.wasAborted,
            "usage": usage,
        }


def _reply(message: sockets.Message) -> None:
    with suppress(BrokenPipeError):  # on a line of its own, as the library prints too
        os.write(1, b"\n" + sockets.line(**message))


def main() -> None:
    try:
        session = _Session()
    except ImportError:
        _reply({"error": "no binding", "text": ""})
    except (OSError, RuntimeError, AttributeError) as error:
        _reply({"error": "no library", "text": str(error)})
    else:
        for line in sys.stdin.buffer:
            _reply(session.answer(**json.loads(line)))
        session.close()
    os._exit(0)


if __name__ == "__main__":
    main()
