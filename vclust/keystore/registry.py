"""Root's part of a job in etcd: its id, its name, its cores and its result.

The setup helper plays root at a site, and the user elsewhere. Every step may be repeated.
"""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ..jobs.record import RETENTION_SECONDS, Job
from ..model.cores import EXCLUSIVE, SHARED, WAITING, Claim
from ..model.errors import Denied, UsageError, VclustError
from . import keys, records
from .client import Client
from .connection import Refused
from .operations import (
    Condition,
    Entry,
    Operation,
    attach,
    delete,
    get,
    nothing_new,
    put,
    unchanged,
)
from .records import COMPACTION, COUNTER, ENDED, JOBS, OFFSET, decode, encode
from .retries import ATTEMPTS, back_off

CLUSTER_KEYS_SECONDS = 600
COMPACTION_SECONDS = 3600
KINDS = (SHARED, EXCLUSIVE, WAITING)
_BATCH = 64  # a transaction holds 128 operations
_MAX_LINGERING = 1024

# Gives a job's claim, from those of the host's other jobs.
Chooser = Callable[[Sequence[Claim]], Claim]


class NameTaken(UsageError):
    def __init__(self, holder: str, name: str | None) -> None:
        super().__init__(
            f"your job {holder} is already named {name!r}. Choose another name, or run: "
            f"vclust cancel {holder}"
        )
        self.holder = holder


def _claim(entry: Entry) -> Claim:
    return records.claim_from(entry.key, entry.value)


class Registry:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._offset: int | None = None

    def next_id(self, highest_known: int = 0) -> str:
        """The version of a key that is written blindly, so that writers never conflict.

        A new store starts above `highest_known`, since job directories outlive a wiped /tmp.
        """
        draw = [put(COUNTER, encode()), get(COUNTER)]
        if self._offset is None:
            draw.append(get(OFFSET))
            first = put(OFFSET, encode(offset=highest_known))
            found = self._client.transact([first, *draw], [unchanged(OFFSET, 0)], draw).entries
            self._offset = int(decode(found[1].value)["offset"])
        else:
            found = self._client.transact(draw).entries
        return str(found[0].version + self._offset)

    def register(self, job: Job, choose: Chooser, considers: Sequence[str] = KINDS) -> Claim:
        """Create the job, and claim its name and its cores, in one step.

        `considers` names the kinds of claim that `choose` looks at. Jobs that look only at
        exclusive ones never conflict with each other.
        """
        job_key, name_key = JOBS + job.id, records.name_key(job)
        cluster_key = records.cluster_key(job)
        indexes = [cluster_key, *([name_key] if job.name else [])]
        absent = [job_key, records.ended_key(job.id), *indexes]
        writes = [put(job_key, encode(**records.identity(job)))]
        writes += [put(key, encode(id=job.id)) for key in indexes]
        others: list[Claim] = []  # the first attempt bets on an idle host, and reads if it loses
        revision = 0
        trees = [records.claims_tree(job.host, kind) for kind in considers]
        for attempt in range(ATTEMPTS):
            claim = choose(others)
            conditions = [unchanged(key, 0) for key in absent]
            conditions += [nothing_new(tree, revision) for tree in trees]
            if self._client.transact([*writes, self._put_claim(job, claim)], conditions).succeeded:
                return claim
            if attempt:
                back_off(attempt)
            reads = [*map(get, absent), *(get(tree, tree=True) for tree in trees)]
            _, entries, revision = self._client.transact(reads)
            found = {entry.key: decode(entry.value) for entry in entries if entry.key in absent}
            if found.get(job_key, {}).get("cluster") == job.cluster:  # an answer was lost
                return self.reserve(job, choose)
            if cluster_key in found:
                raise Denied("that cluster belongs to another job.")
            if found.keys() - {name_key}:
                raise VclustError(f"job {job.id} has ended, or is another job now.", "Try again.")
            if name_key in found:
                raise NameTaken(str(found[name_key].get("id")), job.name)
            others = [_claim(entry) for entry in entries]
        raise VclustError(f"other jobs took cores of {job.host} during {ATTEMPTS} attempts.")

    def enrol(self, job: Job) -> None:
        """Register the latest cluster of a scheduler's job, which has its id and cores already."""
        job_key, cluster_key = JOBS + job.id, records.cluster_key(job)
        writes = [
            put(job_key, encode(**records.identity(job))),
            put(cluster_key, encode(id=job.id)),
            delete(records.ended_key(job.id)),
        ]
        absent = [unchanged(job_key, 0), unchanged(cluster_key, 0)]
        for _ in range(ATTEMPTS):
            reply = self._client.transact(writes, absent, [get(job_key)])
            earlier = records.job_from(reply.entries[0].value) if reply.entries else None
            if reply.succeeded or (earlier and earlier.cluster == job.cluster):
                return
            if not earlier:
                raise Denied("that cluster belongs to another job.")
            self.release(earlier, CLUSTER_KEYS_SECONDS, keep_record=False)
        raise VclustError(f"job {job.id} was registered anew during {ATTEMPTS} attempts.")

    def reserve(self, job: Job, choose: Chooser) -> Claim:
        """A registered job's claim. If it waits, it gets its cores now if its turn has come."""
        tree = records.claims_tree(job.host)
        for attempt in range(ATTEMPTS):
            _, entries, revision = self._client.transact([get(tree, tree=True)])
            claims = {_claim(entry): entry for entry in entries}
            own = next((claim for claim in claims if claim.job == job.id), None)
            if not own:
                raise VclustError(f"job {job.id} is no longer registered.")
            if own.kind != WAITING:
                return own
            claim = choose([other for other in claims if other != own])
            if claim.kind == WAITING:
                return own
            entry = claims[own]
            conditions = [nothing_new(tree, revision), unchanged(entry.key, entry.revision)]
            swap = [delete(entry.key), self._put_claim(job, claim)]
            if self._client.transact(swap, conditions).succeeded:
                return claim
            back_off(attempt)
        raise VclustError(f"other jobs took cores of {job.host} during {ATTEMPTS} attempts.")

    def claims(self, host: str) -> list[Claim]:
        found = self._client.transact([get(records.claims_tree(host), tree=True)]).entries
        return [_claim(entry) for entry in found]

    def live(self, job_id: str) -> Job | None:
        found = self._client.transact([get(JOBS + job_id)]).entries
        return records.job_from(found[0].value) if found else None

    def release(self, job: Job, linger: int = 0, keep_record: bool = True) -> None:
        """Free its name and cores, and keep its result. If it has given none, it is lost.

        The cluster's keys go after `linger` seconds.
        """
        job_key, status_key = JOBS + job.id, records.status_key(job)
        found = {e.key: e for e in self._client.transact([get(job_key), get(status_key)]).entries}
        registered = records.job_from(found[job_key].value) if job_key in found else None
        if not registered or (registered.cluster, registered.user) != (job.cluster, job.user):
            return
        if not job.state.ended:
            last = found[status_key].value if status_key in found else None
            job = records.with_status(job, last)
            job = job if job.state.ended else job.as_lost(None)
        self._expire_cluster_keys(job, linger)
        ended = records.identity(registered) | records.status(replace(job, ended_at=time.time()))
        gone = [job_key, status_key, records.heartbeat_key(job), records.name_key(registered)]
        gone += [records.cluster_key(job)]
        gone += [records.claims_tree(registered.host, kind) + job.id for kind in KINDS]
        writes = [delete(key) for key in gone]
        if keep_record:  # a scheduler's ids do not rise with time, which `tidy` goes by
            lease = 0 if job.id.isdigit() else self._client.grant(RETENTION_SECONDS)
            writes.append(put(records.ended_key(job.id), encode(**ended), lease))
        self._client.transact(writes, [unchanged(job_key, found[job_key].revision)])
        self._expire_cluster_keys(job, linger)  # until now, its heartbeat could still write

    def tidy(self) -> None:
        """Forget a few expired results, and compact if that is set up and due."""
        now = time.time()
        found = self._client.transact([get(ENDED, tree=True, limit=8), get(COMPACTION)])
        writes: list[Operation] = []
        conditions: list[Condition] = []
        for entry in found.entries:
            fields = decode(entry.value)
            if entry.key != COMPACTION and now - (fields.get("ended_at") or 0) > RETENTION_SECONDS:
                writes.append(delete(entry.key))
            elif entry.key == COMPACTION and now - fields.get("time", now) > COMPACTION_SECONDS:
                self._client.compact(entry.revision)  # which is at least that old
                writes.append(put(COMPACTION, encode(time=now)))
                conditions.append(unchanged(COMPACTION, entry.revision))
        if writes:
            self._client.transact(writes, conditions)

    @staticmethod
    def _put_claim(job: Job, claim: Claim) -> Operation:
        key = records.claims_tree(job.host, claim.kind) + job.id
        return put(key, encode(cores=claim.cores, pinned=claim.pinned))

    def _expire_cluster_keys(self, job: Job, linger: int) -> None:
        trees = [scope(job.user, job.cluster) for scope in (keys.private, keys.granted)]
        entries = []
        if linger:
            reads = [get(tree, True, _MAX_LINGERING, keys_only=True) for tree in trees]
            entries = self._client.transact(reads).entries
        try:
            if linger and len(entries) < _MAX_LINGERING:
                lease = self._client.grant(linger) if entries else 0
                for start in range(0, len(entries), _BATCH):
                    self._client.transact([attach(e.key, lease) for e in entries[start:][:_BATCH]])
                return
        except Refused:  # the owner is changing them, and cannot keep the job alive that way
            pass
        self._client.transact([delete(tree, tree=True) for tree in trees])
