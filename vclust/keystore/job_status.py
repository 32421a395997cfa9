"""The part of jobs in etcd that users read, and that owners write."""

import time

from msgspec import to_builtins
from msgspec.structs import replace

from ..jobs.record import Job
from ..model.cores import WAITING, Demand, has_turn
from ..model.errors import VclustError
from ..model.placement import Placement, Run
from ..model.states import State
from ..system.codec import convert
from . import keys, records
from .client import Client
from .operations import Entry, exists, get, put, unchanged
from .records import ENDED, JOBS, decode, encode
from .scope import Scope

_FIRST_BEAT_SECONDS = 60


class JobStatus:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._status_revision = 0

    def publish(self, job: Job, placement: Placement | None = None, lease: int = 0) -> bool:
        """Write its status, and what else is given. False if root has no such job."""
        job_key, status_key = JOBS + job.id, records.status_key(job)
        writes = [put(status_key, encode(**records.status(job)))]
        if lease:
            writes.append(put(records.heartbeat_key(job), encode(), lease))
        if placement:
            key = keys.private(job.user, job.cluster) + "placement"
            writes.append(put(key, encode(slots=to_builtins(placement.runs()))))
        for _ in range(5):  # the revision keeps a late copy from undoing a newer write
            conditions = [exists(job_key), unchanged(status_key, self._status_revision)]
            reply = self.client.transact(writes, conditions, [get(job_key), get(status_key)])
            found = {entry.key: entry.revision for entry in reply.entries}
            self._status_revision = reply.revision if reply.succeeded else found.get(status_key, 0)
            if reply.succeeded or job_key not in found:
                return reply.succeeded
        raise VclustError(f"something else keeps writing {status_key}.")

    def jobs(self, ended: bool = False, user: str | None = None) -> list[Job]:
        """Of all hosts, and with no `user` of all users, in one request."""
        trees = [JOBS, keys.public(user) if user else keys.PUBLIC, *([ENDED] if ended else [])]
        found = _assemble(self.client.transact([get(tree, tree=True) for tree in trees]).entries)
        return [job for job in found if user in (None, job.user)]

    def find(self, job_id: str) -> Job | None:
        reads = [get(JOBS + job_id), get(records.ended_key(job_id))]
        for job in _assemble(self.client.transact(reads).entries):
            if job.state.ended:
                return job
            reads += [get(records.status_key(job)), get(records.heartbeat_key(job))]
            return next(iter(_assemble(self.client.transact(reads).entries)), None)
        return None

    def placement(self, job: Job) -> Placement | None:
        """For the owner and root. None once the cluster's keys have expired."""
        entry = self._cluster(job).get("placement")
        try:
            runs = decode(entry.value)["slots"] if entry else []
            counts = [run["count"] for run in runs]
            if sum(counts) != job.vm_count or min(counts) < 1:
                return None
            return Placement.from_runs(convert(runs, list[Run]))
        except (KeyError, TypeError, ValueError):  # root reads what any user has written
            return None

    def request_cancel(self, job: Job) -> None:
        self._cluster(job).put("cancel", encode(), ttl=600)

    def await_cancel(self, job: Job) -> None:
        self._cluster(job).wait_for("cancel", None)

    def await_end(self, job: Job, timeout: float | None) -> Job:
        """Raise TimeoutError."""
        for entries in Scope(self.client, JOBS).follow(job.id, timeout):
            if not entries:
                if ended := self.find(job.id):
                    return ended
                raise VclustError(f"the record of job {job.id} is gone.")
        raise TimeoutError

    def await_turn(self, job: Job, demand: Demand, timeout: float) -> None:
        """Return when it is worth asking root for the job's cores.

        That is also after `timeout` seconds for each job up to it in the queue, since a job that
        was killed frees nothing until root looks.
        """
        scope = Scope(self.client, records.claims_tree(job.host))
        queue = [key.rpartition("/")[2] for key in scope.listing(WAITING).entries]
        seconds = timeout * (1 + sum(int(other) < int(job.id) for other in queue))
        for entries in scope.follow("", seconds, tree=True):
            claims = [records.claim_from(key, entry.value) for key, entry in entries.items()]
            own = next((claim for claim in claims if claim.job == job.id), None)
            if not own or own.kind != WAITING or has_turn(own, demand, claims):
                return

    def _cluster(self, job: Job) -> Scope:
        return Scope(self.client, keys.private(job.user, job.cluster))


def _assemble(entries: list[Entry]) -> list[Job]:
    values = {entry.key: entry.value for entry in entries}
    jobs = []
    for key, value in values.items():
        job = records.job_from(value) if key.startswith(keys.GLOBAL) else None
        if job and key.startswith(JOBS):
            status = values.get(records.status_key(job))
            job = records.with_status(job, status)
            if job.state.ended:  # it is not over until root has released it
                job = replace(job, state=State.ENDING)
            is_due = status or time.time() - job.submitted_at > _FIRST_BEAT_SECONDS
            if is_due and records.heartbeat_key(job) not in values:
                job = replace(job, state=State.STALE)
        if job:
            jobs.append(job)
    return sorted(jobs, key=lambda job: job.order)
