"""A launcher's threads that speak to etcd. No outage of etcd holds up the job."""

import threading
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from ..jobs.record import Job
from ..model.errors import VclustError
from ..model.hosts.placement import Placement
from ..system.debug_log import debug, ignored

if TYPE_CHECKING:
    from ..keystore.job_status import JobStatus

LEASE_SECONDS = 15
RETRY_SECONDS = 5
Work = Callable[["JobStatus"], None]


class StatusPublisher:
    """Keeps a job's status and heartbeat in etcd current. `latest` gives what is to be there."""

    def __init__(
        self, connect: Callable[[], "JobStatus"], latest: Callable[[], tuple[Job, Placement]]
    ) -> None:
        self._connect = connect
        self._latest = latest
        self._is_started = False
        self._changed = threading.Event()
        self._tried = threading.Condition()
        self._last_tried: tuple[Job, Placement] | None = None
        self._watching: dict[Work, JobStatus] = {}
        self.stopped = threading.Event()

    def start(self, register: Work, on_unregistered: Work) -> None:
        """Begin to publish. `register` runs first, and `on_unregistered` if etcd lacks the job."""
        self._is_started = True
        threading.Thread(target=self._beat, args=(register, on_unregistered), daemon=True).start()

    def watch(self, work: Work) -> None:
        """Run `work` on a thread and a connection of its own, and again whenever it fails."""
        threading.Thread(target=self._repeat, args=(work,), daemon=True).start()

    def update(self) -> None:
        self._changed.set()

    def flush(self, seconds: float) -> None:
        """Wait until the latest status has been written, or has failed to be."""
        self.update()
        with self._tried:
            if self._is_started and not self.stopped.is_set():
                self._tried.wait_for(lambda: self._last_tried == self._latest(), seconds)

    def stop(self) -> None:
        """End the threads. A write that is still on its way fails once the job is released."""
        self.stopped.set()
        self._changed.set()
        for status in list(self._watching.values()):
            status.client.connection.interrupt()

    def _repeat(self, work: Work) -> None:
        while not self.stopped.is_set():
            with ignored(VclustError, OSError):
                status = self._watching[work] = self._connect()
                with closing(status.client):
                    if not self.stopped.is_set():
                        work(status)
                    return
            self.stopped.wait(RETRY_SECONDS)

    def _beat(self, register: Work, on_unregistered: Work) -> None:
        status, has_registered, lease, published = None, False, 0, self._latest()
        while not self.stopped.is_set():
            self._changed.clear()
            job, placement = latest = self._latest()
            try:
                status = status or self._connect()
                if not has_registered:
                    register(status)
                    has_registered = True
                if not lease or not status.client.renew(lease):
                    lease = status.client.grant(LEASE_SECONDS)
                    is_known = status.publish(job, placement, lease)
                else:
                    moved = placement if placement is not published[1] else None
                    is_known = latest == published or status.publish(job, moved)
                published = latest
                if not is_known and not self.stopped.is_set():
                    lease = 0
                    on_unregistered(status)
            except (VclustError, OSError) as error:
                debug("the job's status is not published: %s", error)
                lease = 0  # the next beat writes everything again
            with self._tried:
                self._last_tried = latest
                self._tried.notify_all()
            if not self.stopped.is_set():
                self._changed.wait(LEASE_SECONDS / 3)
        if status:
            status.client.close()
