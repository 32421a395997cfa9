"""Serves a cluster's own keys from etcd, and its barriers.

All clients share the launcher's one connection, so they need neither gRPC nor a password, and a
thousand that wait cost etcd nothing. Each write passes here, which is how waiters learn of it.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..jobs.record import Job
from ..keystore import keys
from ..keystore.client import Client
from ..keystore.scope import Scope
from ..model.errors import Cause, Unreachable, UsageError
from ..model.text import quoted
from ..protocol import key_calls as calls
from ..protocol.key_calls import KeyInfo
from ..system.loop import within

T = TypeVar("T")

# How long past its timeout a wait gives etcd to answer, so that even a short one looks once.
_ANSWER_SECONDS = 5


class Barriers:
    """A cluster's barriers, by name.

    One that has let its callers pass is empty again. A caller that gives up no longer counts.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, tuple[int, set[asyncio.Event]]] = {}

    async def meet(self, name: str, count: int, seconds: float | None) -> int:
        expected, arrivals = self._waiting.setdefault(name, (count, set()))
        if count != expected:
            raise UsageError(f"others wait at {quoted(name)} for {expected}, not for {count}.")
        arrivals.add(passed := asyncio.Event())
        if len(arrivals) == count:
            del self._waiting[name]
            for arrival in arrivals:
                arrival.set()
        try:
            await within(seconds, passed)
            return len(arrivals)
        finally:
            if not passed.is_set():
                arrivals.remove(passed)
                if not arrivals:
                    del self._waiting[name]


class KeyServer:
    def __init__(self, job: Job, open_store: Callable[[], Client]) -> None:
        self._job = job
        self._open_store = open_store
        self._thread = ThreadPoolExecutor(1)  # an etcd client is for one thread at a time
        self._client: Client | None = None
        self._is_closed = False
        self._barriers = Barriers()
        self._waiters: dict[asyncio.Future[KeyInfo | None], str] = {}

    async def answer(self, call: calls.KeyCalls) -> object:
        match call:
            case calls.GetKey(key):
                return await self._get(key)
            case calls.ListKeys(prefix):
                found = await self._in_etcd(lambda scope: scope.starting_with(prefix))
                return [KeyInfo(it.key, it.value, it.revision) for it in found]
            case calls.PutKey():
                return await asyncio.shield(self._put(call))
            case calls.DeleteKey(key, is_prefix, revision):
                return await self._in_etcd(lambda scope: scope.delete(key, is_prefix, revision))
            case calls.AwaitKey(key, seconds):
                return await self._await(key, seconds)
            case calls.MeetAtBarrier(name, count, seconds):
                return await self._barriers.meet(name, count, seconds)

    async def close(self) -> None:
        """When this returns, no write can follow the job's release and leave a key behind."""

        def disconnect() -> None:
            if self._client:
                self._client.close()

        self._is_closed = True
        await asyncio.wrap_future(self._thread.submit(disconnect))

    async def _get(self, key: str) -> KeyInfo | None:
        found = await self._in_etcd(lambda scope: scope.get(key))
        return KeyInfo(key, found.value, found.revision) if found else None

    async def _get_by(self, key: str, deadline: float | None) -> KeyInfo | None:
        try:
            async with asyncio.timeout_at(deadline and deadline + _ANSWER_SECONDS):
                return await self._get(key)
        except TimeoutError:
            raise Unreachable(
                f"etcd did not say in time whether {quoted(key)} exists.", cause=Cause.ETCD
            ) from None

    async def _put(self, call: calls.PutKey) -> int | None:
        written, arguments = None, (call.key, call.value, call.ttl, call.if_revision)
        try:
            if not (revision := await self._in_etcd(lambda scope: scope.put(*arguments))):
                return None
            written = KeyInfo(call.key, call.value, revision)
            return revision
        finally:  # after an error it may have been written all the same, so waiters look again
            for waiter, key in self._waiters.items():
                if key == call.key and not waiter.done():
                    waiter.set_result(written)

    async def _await(self, key: str, seconds: float | None) -> KeyInfo | None:
        loop = asyncio.get_running_loop()
        deadline = None if seconds is None else loop.time() + seconds
        while True:
            waiter = asyncio.Future[KeyInfo | None]()
            self._waiters[waiter] = key
            try:
                if found := await self._get_by(key, deadline):
                    return found
                async with asyncio.timeout_at(deadline):
                    if found := await waiter:
                        return found
            except TimeoutError:
                return None
            finally:
                del self._waiters[waiter]

    async def _in_etcd(self, work: Callable[[Scope], T]) -> T:
        def run() -> T:
            job = self._job
            if self._is_closed:
                raise Unreachable(f"job {job.label} is ending.", cause=Cause.JOB_ENDING)
            self._client = self._client or self._open_store()
            return work(Scope(self._client, keys.private(job.user, job.cluster) + "keys/"))

        return await asyncio.wrap_future(self._thread.submit(run))
