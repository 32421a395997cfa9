"""A launcher in a process of its own, for `batch` and `alloc --detach`."""

import os
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from msgspec import Struct

from ..batch.backends import open_backend
from ..checkpoints.work import BatchWork
from ..config.settings import load_settings
from ..jobs.directory import JobDirectory
from ..model.errors import Finished, VclustError
from ..model.report import Reporter, describe
from ..model.request import Request
from ..model.states import State
from ..node.plan import Plan
from ..system.codec import convert
from ..system.debug_log import ignored
from ..system.records import read_fields, write_record
from ..system.signals import WARNINGS
from ..vm import migration
from .host_commands import HostCommand
from .launcher import Launcher


class _Work(Struct):
    """What a submitted job is to do, as its request.json has it."""

    plan: Plan
    commands: Sequence[HostCommand]
    batch: BatchWork = BatchWork()
    format: int = migration.FORMAT


class _FlatPlan(Struct):
    """The plan of a job that an earlier release has submitted."""

    designs: dict[str, migration.FlatSpec]
    boot_timeout: float
    grace: float
    request: Request
    saved: list[migration.FlatSavedVm]


def write_request(
    directory: JobDirectory, plan: Plan, commands: Sequence[HostCommand], batch: BatchWork
) -> None:
    write_record(directory.request, _Work(plan, commands, batch))


def _read_request(path: Path) -> _Work:
    try:
        number, fields = read_fields(path, migration.FORMAT)
        if number == migration.FORMAT:
            return convert(fields, _Work)
        old = convert(fields["plan"], _FlatPlan)
        specs = {name: flat.migrated() for name, flat in old.designs.items()}
        saved = tuple(flat.migrated() for flat in old.saved)
        plan = Plan(specs, old.boot_timeout, old.grace, old.request, saved)
        return _Work(plan, [HostCommand(**command) for command in fields["commands"]])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise VclustError(f"{path} is missing or damaged.") from None


class _ToStderr(Reporter):
    """Writes notices to stderr, which is the job's error file."""

    def notice(self, text: str) -> None:
        with ignored(OSError):
            sys.stderr.write(f"vclust: {text}\n")
            sys.stderr.flush()


def _run(signals: int, reporter: Reporter) -> int:
    allocation = open_backend(load_settings(), sys.argv[1]).adopt(sys.argv[2:])
    work = _read_request(allocation.directory.request)
    launcher = Launcher(allocation, work.plan, work.commands, False, reporter, work.batch)

    def relay() -> None:
        while number := os.read(signals, 1)[0]:
            allocation.on_signal(number, launcher)

    threading.Thread(target=relay, daemon=True).start()
    job = launcher.run()
    if job.reason and job.state is not State.CHECKPOINTED:  # or its output is to go on from here
        reporter.notice(job.end_message)
    return allocation.exit_status(job)


def main() -> NoReturn:
    """Arguments: the backend, then whatever it needs to take over the allocation."""
    # Through a pipe, since a handler would wait for the main thread to wake for another reason.
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in WARNINGS:
        signal.signal(number, lambda *_: None)
    reporter = _ToStderr()
    try:
        status = _run(signals, reporter)
    except (VclustError, OSError) as error:
        reporter.notice(describe(error))
        status = error.status if isinstance(error, Finished) else VclustError.status
    os._exit(status)  # a scheduler keeps it as the job's
