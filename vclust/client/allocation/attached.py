"""Clusters whose launcher is a thread of this process, which must be vclust's own."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ...jobs.record import Job
from ...launcher.host_commands import HostCommand
from ...launcher.launcher import Launcher
from ...model import lifecycle
from ...model.errors import Interrupted
from ...model.report import Reporter
from ...model.request import Request
from .prepare import prepare


class HeldCluster:
    """A cluster that lasts as long as the block that has allocated it."""

    def __init__(self, launcher: Launcher, grace: float) -> None:
        self._launcher = launcher
        self._ended = threading.Event()
        self.grace = grace
        # What the job's record will say, if it has no command of its own.
        self.exit_status = 0

    @property
    def job(self) -> Job:
        return self._launcher.job

    @property
    def drive_fault(self) -> str:
        return self._launcher.drive_fault

    def await_ready(self) -> bool:
        """Wait until the cluster is ready. Return False if it ends first; the job says why."""
        self._launcher.settled.wait()
        return bool(self.job.started_at)

    def wait(self) -> Job:
        self._ended.wait()
        return self.job

    def end(self, ending: lifecycle.Ending) -> None:
        """Begin to end the job, from any thread."""
        self._launcher.on_end(ending)

    def _run(self) -> None:
        try:
            self._launcher.run()
        finally:
            self._ended.set()

    def _end(self, ending: lifecycle.Ending) -> None:
        """End the job and wait for its release, which is bounded. No signal cuts it short."""
        while not self._ended.is_set():
            try:
                self._launcher.on_end(ending)
                self._ended.wait()
            except KeyboardInterrupt:
                continue


@contextmanager
def allocate(
    request: Request, reporter: Reporter, command: Sequence[str] | None = None
) -> Iterator[HeldCluster]:
    """Start a cluster that ends with the block, or with `command`; an empty one is a shell."""
    _, manager, request, plan = prepare(request, reporter, may_nest=command is None)
    allocation = manager.allocate(request, reporter)
    commands = [] if command is None else [HostCommand(command)]
    cluster = HeldCluster(Launcher(allocation, plan, commands, True, reporter), plan.grace)
    ending = lifecycle.failed("its client failed")
    thread = threading.Thread(target=cluster._run, daemon=True)
    try:
        thread.start()
        yield cluster
        ending = lifecycle.finished(cluster.exit_status)
    except KeyboardInterrupt as interrupt:
        number = interrupt.number if isinstance(interrupt, Interrupted) else signal.SIGINT
        ending = lifecycle.signalled(number)
        raise
    finally:
        if thread.ident:
            cluster._end(ending)
