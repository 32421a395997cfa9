"""Keeps a running job's keys current, on a thread, so that no outage of etcd holds up the job."""

import threading
from collections.abc import Callable

from ..jobs.record import Job
from ..model.errors import VclustError
from ..model.placement import Placement
from .job_status import JobStatus

LEASE_SECONDS = 15


class Heartbeat:
    """Owns the board. `on_unregistered` is called if etcd does not know the job."""

    def __init__(
        self,
        board: JobStatus,
        job: Job,
        placement: Placement,
        on_unregistered: Callable[[JobStatus], None],
    ) -> None:
        self._board = board
        self._latest = job, placement
        self._on_unregistered = on_unregistered
        self._stopping = False
        self._wake = threading.Event()
        self._tried = threading.Condition()
        self._last_tried: object = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def update(self, job: Job, placement: Placement) -> None:
        self._latest = job, placement
        self._wake.set()

    def flush(self, seconds: float) -> None:
        """Wait until the latest update has been written, or has failed to be."""
        with self._tried:
            self._tried.wait_for(lambda: self._last_tried is self._latest, seconds)

    def stop(self) -> None:
        """A write that is still on its way fails, once the job has been released."""
        self._stopping = True
        self._wake.set()

    def _run(self) -> None:
        client, lease, published = self._board.client, 0, self._latest
        while not self._stopping:
            self._wake.clear()
            job, placement = latest = self._latest
            try:
                if not lease or not client.renew(lease):
                    lease = client.grant(LEASE_SECONDS)
                    registered = self._board.publish(job, placement, lease)
                else:
                    moved = placement if placement is not published[1] else None
                    registered = latest is published or self._board.publish(job, moved)
                published = latest
                if not registered and not self._stopping:
                    lease = 0
                    self._on_unregistered(self._board)
            except (VclustError, OSError):
                lease = 0  # the next beat writes everything again
            with self._tried:
                self._last_tried = latest
                self._tried.notify_all()
            if not self._stopping:
                self._wake.wait(LEASE_SECONDS / 3)
        client.close()
