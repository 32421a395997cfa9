"""A launcher's threads that speak to etcd: its heartbeat, its turn, and requests to cancel."""

import threading
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from ...keystore.heartbeat import Heartbeat
from ...keystore.job_status import JobStatus
from ...model import lifecycle
from ...model.cores import Demand
from ...model.errors import Unreachable, VclustError
from ...system.debug_log import ignored
from ..manager import Allocation, Observer
from .registrar import Admission

if TYPE_CHECKING:
    from .allocation import Host

_RACE_SECONDS = 0.5
_RETRY_SECONDS = 5
_SWEEP_SECONDS = 30


class StatusPublisher:
    def __init__(
        self, host: "Host", allocation: Allocation, demand: Demand, observer: Observer
    ) -> None:
        self._host = host
        self._allocation = allocation
        self._demand = demand
        self._observer = observer
        self._stopped = threading.Event()
        self._asking = threading.Lock()
        self._watching: list[JobStatus] = []
        board = JobStatus(host.access.connect())
        self._heartbeat = Heartbeat(
            board, allocation.job, allocation.placement, self._on_unregistered
        )
        if host.access.is_site:
            self._start(self._await_cancel)

    def update(self) -> None:
        self._heartbeat.update(self._allocation.job, self._allocation.placement)

    def await_turn(self, on_admission: Callable[[Admission], None]) -> None:
        self._start(lambda board: self._await_turn(board, on_admission))

    def stop(self) -> None:
        with self._asking:  # so that nothing is reserved after the job's release
            self._stopped.set()
        self._heartbeat.stop()
        for board in self._watching:
            board.client.connection.interrupt()

    def _start(self, work: Callable[[JobStatus], None]) -> None:
        board = JobStatus(self._host.access.connect())
        self._watching.append(board)

        def run() -> None:
            with closing(board.client):
                work(board)

        threading.Thread(target=run, daemon=True).start()

    def _await_cancel(self, board: JobStatus) -> None:
        while not self._stopped.is_set():
            with ignored(VclustError):
                board.await_cancel(self._allocation.job)
                self._observer.on_end(lifecycle.cancelled())
                return
            self._stopped.wait(_RETRY_SECONDS)

    def _await_turn(self, board: JobStatus, on_admission: Callable[[Admission], None]) -> None:
        job, has_waited = self._allocation.job, False
        while not self._stopped.is_set():
            try:
                if has_waited:
                    board.await_turn(job, self._demand, _SWEEP_SECONDS)
                    self._host.sweep()
                with self._asking:
                    if self._stopped.is_set():
                        return
                    admission = self._host.authority.resume(job, self._demand)
                    on_admission(admission)
                if not admission.waiting:
                    return
                if has_waited:  # it lost a race, or nothing had changed
                    self._stopped.wait(_RACE_SECONDS)
                has_waited = True
            except (VclustError, OSError) as error:
                if not has_waited or not isinstance(error, Unreachable):
                    self._observer.on_end(lifecycle.failed(str(error)))
                    return
                self._stopped.wait(_RETRY_SECONDS)  # an outage costs no job its place

    def _on_unregistered(self, board: JobStatus) -> None:
        job = self._allocation.job
        recorded = board.find(job.id)
        if recorded and recorded.cluster == job.cluster:  # `cancel --force`, while it was cut off
            self._observer.on_end(lifecycle.cancelled())
            return
        cpus = {cpu for slot in set(self._allocation.placement.slots) for cpu in slot.cores}
        with self._asking:
            if not self._stopped.is_set():
                self._host.authority.restore(board.client, job, self._demand, cpus)
