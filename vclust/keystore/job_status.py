"""The part of jobs in etcd that users read, and that owners write."""

from msgspec.structs import replace

from ..jobs.record import Job
from ..model.errors import VclustError
from ..model.hosts.cores import WAITING, Demand, has_turn
from ..model.hosts.placement import Placement, StoredPlacement
from ..model.states import State
from . import keys, values
from .client import Client
from .job_values import job_from, status_of
from .keys import ENDED, JOBS
from .operations import Entry, get, put, rpc, unchanged
from .scope import Scope
from .values import Identity, Status, decode, encode


class JobStatus:
    """Reads and writes the status of jobs, over one connection to etcd."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._status_revision = 0

    def publish(self, job: Job, placement: Placement | None = None, lease: int = 0) -> bool:
        """Write a job's status, and what else is given. Return False if root has no such job."""
        job_key, status_key = JOBS + job.id, keys.status(job.user, job.id)
        writes = [put(status_key, encode(status_of(job)))]
        if lease:
            writes.append(put(keys.heartbeat(job.user, job.id), encode(), lease))
        if placement:
            key = keys.private(job.user, job.cluster) + "placement"
            writes.append(put(key, encode(StoredPlacement(placement.runs()))))
        is_registered = unchanged(job_key, 0) | {"result": rpc.Compare.GREATER}
        for _ in range(5):  # the revision keeps a late copy from undoing a newer write
            conditions = [is_registered, unchanged(status_key, self._status_revision)]
            reply = self.client.transact(writes, conditions, [get(job_key), get(status_key)])
            found = {entry.key: entry.revision for entry in reply.entries}
            self._status_revision = reply.revision if reply.succeeded else found.get(status_key, 0)
            if reply.succeeded or job_key not in found:
                return reply.succeeded
        raise VclustError(f"something else keeps writing {status_key}.")

    def jobs(self, ended: bool = False, user: str | None = None) -> list[Job]:
        """List the jobs on all hosts, of one user or of all, in one request."""
        trees = [JOBS, keys.public(user) if user else keys.PUBLIC, *([ENDED] if ended else [])]
        found = _assemble(self.client.transact([get(tree, tree=True) for tree in trees]).entries)
        return [job for job in found if user in (None, job.user)]

    def find(self, job_id: str) -> Job | None:
        reads = [get(JOBS + job_id), get(keys.ended(job_id))]
        for job in _assemble(self.client.transact(reads).entries):
            if job.state.ended:
                return job
            reads += [get(keys.status(job.user, job.id)), get(keys.heartbeat(job.user, job.id))]
            return next(iter(_assemble(self.client.transact(reads).entries)), None)
        return None

    def placement(self, job: Job) -> Placement | None:
        """Read a job's placement, as its owner or root. It expires with the cluster's keys."""
        entry = self._cluster(job).get("placement")
        stored = decode(entry.value, StoredPlacement) if entry else None
        counts = [run.count for run in stored.slots] if stored else []
        # Root reads what any user has written.
        if not stored or sum(counts) != job.vm_count or min(counts, default=0) < 1:
            return None
        return Placement.from_runs(stored.slots)

    def request_cancel(self, job: Job) -> None:
        self._cluster(job).put("cancel", encode(), ttl=600)

    def await_cancel(self, job: Job) -> None:
        next(filter(None, self._cluster(job).follow("cancel", None)))

    def await_end(self, job: Job, timeout: float | None) -> Job:
        """Return the job once root has released it. Raise TimeoutError."""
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
        scope = Scope(self.client, keys.claims(job.host))
        queue = [it.key.rpartition("/")[2] for it in scope.starting_with(WAITING + "/")]
        seconds = timeout * (1 + sum(int(other) < int(job.id) for other in queue))
        for entries in scope.follow("", seconds, tree=True):
            claims = [values.claim_from(key, entry.value) for key, entry in entries.items()]
            own = next((claim for claim in claims if claim.job == job.id), None)
            if not own or own.kind != WAITING or has_turn(own, demand, claims):
                return

    def _cluster(self, job: Job) -> Scope:
        return Scope(self.client, keys.private(job.user, job.cluster))


def _assemble(entries: list[Entry]) -> list[Job]:
    """Join root's record of each job with what its owner has written."""
    found = {entry.key: entry.value for entry in entries}
    jobs = []
    for key, value in found.items():
        if not key.startswith(keys.GLOBAL) or not (identity := decode(value, Identity)):
            continue
        if not key.startswith(JOBS):
            jobs.append(job_from(identity, decode(value, Status) or Status()))
            continue
        status = values.status_from(found.get(keys.status(identity.user, identity.id), b""))
        job = job_from(identity, status)
        if values.is_stale(identity, found):
            job = replace(job, state=State.STALE)
        # It is not over until root has released it.
        jobs.append(replace(job, state=State.ENDING) if job.state.ended else job)
    return sorted(jobs, key=lambda job: job.order)
