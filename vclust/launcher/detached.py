"""A launcher in a process of its own, for `batch` and `alloc --detach`."""

import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from ..batch.backends import open_backend
from ..config.settings import load_settings
from ..jobs.directory import JobDirectory
from ..model import lifecycle
from ..model.errors import VclustError, describe
from ..model.report import Reporter
from ..node.plan import Plan
from ..system.debug_log import ignored
from ..system.records import read_record, write_record
from .host_commands import HostCommand
from .launcher import Launcher

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM)


def write_request(directory: JobDirectory, plan: Plan, commands: Sequence[HostCommand]) -> None:
    record = {"plan": plan.to_json(), "commands": [c._asdict() for c in commands]}
    write_record(directory.request, record)


class _ToStderr(Reporter):
    """That is the job's error file."""

    def notice(self, text: str) -> None:
        with ignored(OSError):
            sys.stderr.write(f"vclust: {text}\n")
            sys.stderr.flush()


def _run(signals: int, reporter: Reporter) -> int:
    allocation = open_backend(load_settings(), sys.argv[1]).adopt(sys.argv[2:])
    request = read_record(allocation.directory.request)
    if not request:
        raise VclustError(f"{allocation.directory.request} is missing or damaged.")
    commands = [HostCommand(**command) for command in request["commands"]]
    launcher = Launcher(allocation, Plan.from_json(request["plan"]), commands, False, reporter)

    def relay() -> None:
        while number := os.read(signals, 1)[0]:
            if number in _ENDING:
                launcher.on_end(lifecycle.signalled(number))
            elif number in _PASSED_ON:
                launcher.on_signal(number)
            else:
                allocation.on_warning()

    threading.Thread(target=relay, daemon=True).start()
    job = launcher.run()
    if job.reason:
        reporter.notice(job.end_message)
    return allocation.exit_status(job)


def main() -> NoReturn:
    """Arguments: the backend, then whatever it needs to take over the allocation."""
    # Through a pipe, since a handler would wait for the main thread to wake for another reason.
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (*_ENDING, *_PASSED_ON, signal.SIGURG):
        signal.signal(number, lambda *_: None)
    reporter = _ToStderr()
    try:
        status = _run(signals, reporter)
    except (VclustError, OSError) as error:
        reporter.notice(describe(error))
        status = VclustError.status
    os._exit(status)  # a scheduler keeps it as the job's
