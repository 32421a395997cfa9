"""The faults and captures of a cluster's network, which its launcher holds and all hosts enforce.

Every change makes a new version of the whole, which goes to each host. A host that has not
confirmed the latest is asked again until it does, and `net show` names it meanwhile.
"""

import asyncio
import itertools
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ...jobs.vm_sets import fold
from ...model.errors import UsageError, VclustError
from ...model.net.fault import NetFault
from ...model.report import Reporter
from ...protocol import net_calls
from ...protocol.net_calls import CaptureOrder, NetCalls
from ...protocol.peer import SendUpdate
from ...system.loop import in_background, uninterrupted
from ..links import as_one

if TYPE_CHECKING:
    from ..cluster import Cluster

MAX_FAULTS = 256
MAX_CAPTURES = 8
_CAPTURE_ROOM = 16 << 20  # which the hosts share
_LEAST_CAPTURE_ROOM = 128 << 10
_RETRY_SECONDS = 2


class NetFaults:
    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster
        self.faults: tuple[NetFault, ...] = ()  # those in force, the oldest first
        self._captures: dict[int, CaptureOrder] = {}
        self._capture_numbers = itertools.count(1)
        self._last_number = 0
        self._version = self._restarts = 0
        self._confirmed: dict[str, int] = {}  # each host's version
        self._catching_up: set[str] = set()
        self._sendings: set[asyncio.Future[list[VclustError | None]]] = set()

    async def answer(self, call: NetCalls, send_update: SendUpdate) -> object:
        """Answer a client. A change is seen through, also if its client leaves."""
        links = self._cluster.links
        self._last_number = max([self._last_number, *(it.number for it in self.faults)])
        match call:
            case net_calls.AddFault(fault):
                return await uninterrupted(self._add(fault))
            case net_calls.HealFaults():
                await uninterrupted(self._heal(call))
            case net_calls.ShowFaults():
                if self._sendings:  # a host is not behind while a change is merely on its way
                    await asyncio.wait(self._sendings, timeout=_RETRY_SECONDS)
                behind = filter(self._is_behind, self._cluster.placement.hosts)
                return net_calls.FaultsInForce(self.faults, tuple(behind))
            case net_calls.OpenCapture(ranks):
                await self._capture(ranks, send_update)
            case net_calls.ReadCapture(number):
                placement = self._cluster.placement
                one_each = [placement.ranks_on(host)[0] for host in placement.hosts]
                return await links.ask(net_calls.TakeCaptured(one_each, number), "", Reporter())
        return None

    async def put_back(self, faults: tuple[NetFault, ...]) -> None:
        """Make those the faults in force on every host, with their random numbers begun anew."""
        if faults or self.faults or any(map(self._is_behind, self._confirmed)):
            self._last_number = max([self._last_number, *(it.number for it in self.faults)])
            self.faults = faults
            self._restarts += 1
            if errors := await uninterrupted(self._publish()):
                raise as_one(errors.values())

    async def _add(self, fault: NetFault) -> NetFault:
        self._check_vms(fault.ranks)
        if len(self.faults) >= MAX_FAULTS:
            raise UsageError(
                f"the network has {MAX_FAULTS} faults, which is the limit.",
                "`vclust net heal` ends them.",
            )
        self._last_number += 1
        fault = replace(fault, number=self._last_number, token=os.urandom(16).hex())
        self.faults += (fault,)
        await self._publish_or_undo(lambda: self._remove([fault]))
        await self._record("network fault", [fault])
        return fault

    async def _heal(self, call: net_calls.HealFaults) -> None:
        if unknown := {*call.numbers} - {it.number for it in self.faults}:
            raise UsageError(f"there is no fault {min(unknown)}.", "`vclust net show` lists them.")
        healed = [it for it in self.faults if it.number in call.numbers or it.token == call.token]
        if not call.numbers and not call.token:
            healed = [*self.faults]
        if not healed and not any(map(self._is_behind, self._confirmed)):
            return
        self._remove(healed)
        errors = await self._publish()
        await self._record("healed network fault", healed)
        if errors:
            raise as_one(errors.values(), "The other hosts are healed, and vclust keeps trying.")

    async def _capture(self, ranks: tuple[int, ...], send_update: SendUpdate) -> None:
        placement = self._cluster.placement
        if not any(slot.is_vm for slot in placement.slots):
            raise UsageError(f"job {self._cluster.job.label} has no VMs, and so no network.")
        self._check_vms(ranks)
        if len(self._captures) >= MAX_CAPTURES:
            raise UsageError(f"the network has {MAX_CAPTURES} captures, which is the limit.")
        number = next(self._capture_numbers)
        room = max(_CAPTURE_ROOM // placement.host_count, _LEAST_CAPTURE_ROOM)
        self._captures[number] = CaptureOrder(number, ranks, room)
        try:
            await uninterrupted(self._publish_or_undo(lambda: self._captures.pop(number)))
            send_update(number)
            await asyncio.Event().wait()
        finally:
            if self._captures.pop(number, None):
                await uninterrupted(self._publish())

    def _check_vms(self, ranks: Iterable[int]) -> None:
        slots = self._cluster.placement.slots
        if others := sorted(rank for rank in ranks if not slots[rank].is_vm):
            raise UsageError(
                f"{fold(others)}: a host rank is not on the VMs' network.", "Name only VMs."
            )

    def _remove(self, faults: list[NetFault]) -> None:
        self.faults = tuple(it for it in self.faults if it not in faults)

    async def _record(self, event: str, faults: list[NetFault]) -> None:
        from ...jobs.fault_text import describe_fault

        for fault in faults:
            await self._cluster.record(f"{event} {fault.number}: {describe_fault(fault)}")

    async def _publish_or_undo(self, undo: Callable[[], object]) -> None:
        if errors := await self._publish():
            undo()
            await self._publish(silent=[h for h in errors if not isinstance(errors[h], UsageError)])
            raise as_one(errors.values(), "The change was undone.")

    async def _publish(self, silent: Iterable[str] = ()) -> dict[str, VclustError]:
        """Send a new version to the hosts, without waiting for `silent` ones. Return the errors."""
        self._version += 1
        every, left_out = self._cluster.placement.hosts, set(silent)
        self._confirmed = dict.fromkeys(every, 0) | self._confirmed
        hosts = [host for host in every if host not in left_out]
        self._sendings.add(sending := asyncio.gather(*map(self._send, hosts)))
        sending.add_done_callback(self._sendings.discard)
        outcomes = await sending
        errors = {host: error for host, error in zip(hosts, outcomes, strict=True) if error}
        for host in (left_out | errors.keys()) - self._catching_up:
            self._catching_up.add(host)
            in_background(self._catch_up(host))
        return errors

    async def _send(self, host: str) -> VclustError | None:
        ranks, version = [*self._cluster.placement.ranks_on(host)], self._version
        captures = tuple(self._captures.values())
        call = net_calls.SetNetwork(ranks, version, self.faults, self._restarts, captures)
        try:
            await self._cluster.links.ask(call, "", Reporter())
        except VclustError as error:
            return error
        self._confirmed[host] = max(self._confirmed[host], version)
        return None

    async def _catch_up(self, host: str) -> None:
        while self._is_behind(host):
            await asyncio.sleep(_RETRY_SECONDS)
            await self._send(host)
        self._catching_up.remove(host)

    def _is_behind(self, host: str) -> bool:
        return self._confirmed.get(host, 0) < self._version
