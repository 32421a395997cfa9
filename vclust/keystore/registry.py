"""Root's part of a job in etcd: its id, its name, its cores and its result.

The setup helper plays root at a site, and the user elsewhere. Every step may be repeated.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from ..model.errors import Cause, Denied, UsageError, VclustError
from ..model.hosts.cores import EXCLUSIVE, SHARED, WAITING, Claim
from . import keys, values
from .faults import Refused
from .keys import CLUSTERS, COMPACTION, COUNTER, ENDED, JOBS, OFFSET
from .operations import Operation, attach, delete, get, nothing_new, put, unchanged
from .store import ATTEMPTS, Store, back_off
from .values import HeldCores, Identity, Status, claim_from, decode, encode, require

LOST_REASON = "its launcher was killed, or its host went down"
RETENTION_SECONDS = 7 * 86400
LINGER_SECONDS = 600  # how long a cluster's keys outlive it
COMPACTION_SECONDS = 3600
KINDS = (SHARED, EXCLUSIVE, WAITING)
_BATCH = 64  # a transaction holds 128 operations
_MAX_LINGERING = 1024
_owner = attrgetter("cluster", "user", "host")

# Gives a job's claim, from those of the host's other jobs.
Chooser = Callable[[Sequence[Claim]], Claim]


class NameTaken(UsageError):
    """Another job of the same user on the same host has the name."""

    own_cause = Cause.NAME_TAKEN


class _Offset(Struct):
    offset: Annotated[int, Meta(ge=0)]


class _Holder(Struct):
    """The job that holds a name, or a cluster's UUID."""

    id: str


class Registry:
    def __init__(self, store: Store) -> None:
        self._store = store

    def next_id(self, highest_known: int = 0) -> str:
        """Draw an id: the version of a key that is written blindly, so writers never conflict.

        A new store starts above `highest_known`, since job directories outlive a wiped /tmp.
        """
        draw = [put(COUNTER, encode()), get(COUNTER), get(OFFSET)]
        first = [put(OFFSET, encode(_Offset(highest_known))), *draw]
        counter, offset = self._store.transact(first, [unchanged(OFFSET, 0)], draw).entries
        return str(counter.version + require(offset.value, _Offset).offset)

    def register(self, job: Identity, choose: Chooser, considers: Sequence[str] = KINDS) -> Claim:
        """Create the job, and claim its name and its cores, in one step.

        `considers` names the kinds of claim that `choose` looks at. Jobs that look only at
        exclusive ones never conflict with each other.
        """
        job_key, name_key, cluster_key = JOBS + job.id, _name_key(job), CLUSTERS + job.cluster
        indexes = [cluster_key, name_key] if job.name else [cluster_key]
        absent = [job_key, keys.ended(job.id), *indexes]
        writes = [put(job_key, encode(job))]
        writes += [put(key, encode(_Holder(job.id))) for key in indexes]
        others: list[Claim] = []  # the first attempt bets on an idle host, and reads if it loses
        revision = 0
        trees = [keys.claims(job.host, kind) for kind in considers]
        for attempt in range(ATTEMPTS):
            claim = choose(others)
            conditions = [unchanged(key, 0) for key in absent]
            conditions += [nothing_new(tree, revision) for tree in trees]
            if self._store.transact([*writes, _put_claim(job, claim)], conditions).succeeded:
                return claim
            if attempt:
                back_off(attempt)
            reads = [*map(get, absent), *(get(tree, tree=True) for tree in trees)]
            _, entries, revision = self._store.transact(reads)
            found = {entry.key: entry.value for entry in entries if entry.key in absent}
            earlier = decode(found[job_key], Identity) if job_key in found else None
            if earlier and earlier.cluster == job.cluster:  # an answer was lost
                return self.reserve(job, choose)
            if cluster_key in found:
                raise Denied("that cluster belongs to another job.")
            if found.keys() - {name_key}:
                raise VclustError(f"job {job.id} has ended, or is another job now.", "Try again.")
            if name_key in found:
                holder = require(found[name_key], _Holder).id
                raise NameTaken(
                    f"your job {holder} is already named {job.name!r}.",
                    f"Choose another name, or run: vclust cancel {holder}",
                )
            others = [claim_from(entry.key, entry.value) for entry in entries]
        raise VclustError(f"other jobs took cores of {job.host} during {ATTEMPTS} attempts.")

    def enrol(self, job: Identity) -> None:
        """Register the latest cluster of a scheduler's job, which has its id and cores already."""
        job_key, cluster_key = JOBS + job.id, CLUSTERS + job.cluster
        writes = [put(job_key, encode(job)), put(cluster_key, encode(_Holder(job.id)))]
        writes.append(delete(keys.ended(job.id)))
        absent = [unchanged(job_key, 0), unchanged(cluster_key, 0)]
        for _ in range(ATTEMPTS):
            reply = self._store.transact(writes, absent, [get(job_key)])
            earlier = decode(reply.entries[0].value, Identity) if reply.entries else None
            if reply.succeeded or (earlier and earlier.cluster == job.cluster):
                return
            if not earlier:
                raise Denied("that cluster belongs to another job.")
            self.release(earlier, Status(), keep_record=False)
        raise VclustError(f"job {job.id} was registered anew during {ATTEMPTS} attempts.")

    def reserve(self, job: Identity, choose: Chooser) -> Claim:
        """Return a registered job's claim. One that waits gets its cores, if its turn has come."""
        tree = keys.claims(job.host)
        for attempt in range(ATTEMPTS):
            _, entries, revision = self._store.transact([get(tree, tree=True)])
            claims = {claim_from(entry.key, entry.value): entry for entry in entries}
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
            swap = [delete(entry.key), _put_claim(job, claim)]
            if self._store.transact(swap, conditions).succeeded:
                return claim
            back_off(attempt)
        raise VclustError(f"other jobs took cores of {job.host} during {ATTEMPTS} attempts.")

    def claims(self, host: str) -> list[Claim]:
        found = self._store.transact([get(keys.claims(host), tree=True)]).entries
        return [claim_from(entry.key, entry.value) for entry in found]

    def identity(self, key: str) -> Identity | None:
        """Read the job in a key of `jobs/` or `ended/`."""
        entry = self._store.read(key).get(key)
        return decode(entry.value, Identity) if entry else None

    def release(
        self, job: Identity, result: Status, linger: int = LINGER_SECONDS, keep_record: bool = True
    ) -> None:
        """Free a job's name and cores, and keep its result. If it has given none, it is lost.

        The cluster's keys go after `linger` seconds.
        """
        job_key, status_key = JOBS + job.id, keys.status(job.user, job.id)
        found = self._store.read(job_key, status_key)
        registered = decode(found[job_key].value, Identity) if job_key in found else None
        if not registered or _owner(registered) != _owner(job):
            return
        if not result.has_ended and status_key in found:
            result = values.status_from(found[status_key].value)
        if not result.has_ended:
            result = replace(result, state="lost", exit_status=125, reason=LOST_REASON)
        self._expire_cluster_keys(job, linger)
        gone = [job_key, status_key, keys.heartbeat(job.user, job.id), _name_key(registered)]
        gone += [CLUSTERS + job.cluster, *(keys.claims(registered.host, k) + job.id for k in KINDS)]
        writes = [delete(key) for key in gone]
        if keep_record:  # a scheduler's ids do not rise with time, which `tidy` goes by
            lease = 0 if job.id.isdigit() else self._store.grant(RETENTION_SECONDS)
            ended = encode(registered, replace(result, ended_at=time.time()))
            writes.append(put(keys.ended(job.id), ended, lease))
        self._store.transact(writes, [unchanged(job_key, found[job_key].revision)])
        self._expire_cluster_keys(job, linger)  # until now, its heartbeat could still write

    def tidy(self) -> None:
        """Forget a few expired results, and compact if that is set up and due."""
        now, writes, conditions = time.time(), [], []
        for entry in self._store.transact([get(ENDED, True, limit=8), get(COMPACTION)]).entries:
            if entry.key != COMPACTION:
                result = decode(entry.value, Status) or Status()
                if now - (result.ended_at or 0) > RETENTION_SECONDS:
                    writes.append(delete(entry.key))
            elif now - require(entry.value, values.Compaction).time > COMPACTION_SECONDS:
                self._store.compact(entry.revision)  # which is at least that old
                writes.append(put(COMPACTION, encode(values.Compaction(now))))
                conditions.append(unchanged(COMPACTION, entry.revision))
        if writes:
            self._store.transact(writes, conditions)

    def _expire_cluster_keys(self, job: Identity, linger: int) -> None:
        tree = keys.private(job.user, job.cluster)
        read = get(tree, True, _MAX_LINGERING, keys_only=True)
        if linger and len(entries := self._store.transact([read]).entries) < _MAX_LINGERING:
            with suppress(Refused):  # the owner is changing them, and cannot keep them that way
                lease = self._store.grant(linger) if entries else 0
                for start in range(0, len(entries), _BATCH):
                    self._store.transact([attach(e.key, lease) for e in entries[start:][:_BATCH]])
                return
        self._store.transact([delete(tree, tree=True)])


def _name_key(job: Identity) -> str:
    return keys.GLOBAL + keys.tree("names", job.user, job.host) + (job.name or "")


def _put_claim(job: Identity, claim: Claim) -> Operation:
    key = keys.claims(job.host, claim.kind) + job.id
    return put(key, encode(HeldCores(claim.cores, claim.pinned)))
