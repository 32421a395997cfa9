"""Making, listing and healing network faults."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ...jobs.fault_text import describe_fault
from ...jobs.vm_sets import fold, fold_names
from ...model.definition import vm_name
from ...model.errors import UsageError, VclustError
from ...model.net.fault import NetFault
from ...model.net.units import checked_seed, format_delay
from ...protocol import net_calls
from ..launcher_calls import LauncherClient

Ranks = Sequence[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class FaultInfo:
    """A network fault, as `vclust net show --json` has it. What its kind lacks is None."""

    id: int
    kind: str  # partition, delay, loss or rate
    description: str
    sides: list[list[str]] | None
    one_way: bool | None
    vms: list[str] | None  # whose frames it acts on
    to: list[str] | None  # None: all
    delay: float | None  # seconds
    jitter: float | None
    percent: float | None
    rate: int | None  # bits a second
    seed: int | None
    overridden_by: int | None  # a later fault that holds wherever this one would


def fault_info(fault: NetFault, later: Sequence[NetFault] = ()) -> FaultInfo:
    def names(ranks: Ranks) -> list[str]:
        return list(map(vm_name, ranks))

    return FaultInfo(
        id=fault.number,
        kind=fault.kind,
        description=describe_fault(fault),
        sides=list(map(names, fault.sides)) or None,
        one_way=fault.is_one_way if fault.sides else None,
        vms=names(fault.senders) or None,
        to=names(fault.receivers) or None,
        delay=fault.delay if fault.kind == "delay" else None,
        jitter=fault.jitter if fault.kind == "delay" else None,
        percent=fault.percent if fault.kind == "loss" else None,
        rate=fault.rate or None,
        seed=fault.seed,
        overridden_by=next((it.number for it in reversed(later) if it.overrides(fault)), None),
    )


class Faults(LauncherClient):
    """Each change holds on every host when it returns. An empty `to` means all VMs."""

    def partition(self, sides: Sequence[Ranks], is_one_way: bool) -> NetFault:
        if len(sides) < 2:
            raise UsageError("a partition needs at least two sides.", "Write vm0 'vm*!vm0'.")
        if is_one_way and len(sides) > 2:
            raise UsageError(f"a one-way partition has two sides, not {len(sides)}.")
        seen = set[int]()
        for side in sides:
            if twice := seen.intersection(side):
                raise UsageError(f"{fold(sorted(twice))} cannot be on two sides.")
            seen.update(side)
        fault = NetFault("partition", tuple(map(tuple, sides)), is_one_way)
        return self.ask(net_calls.AddFault(fault))

    def delay(
        self, vms: Ranks, to: Ranks, time: float, jitter: float, seed: int | None
    ) -> NetFault:
        if jitter > time:
            raise UsageError(
                f"a jitter of {format_delay(jitter)} is more than the delay of "
                f"{format_delay(time)}.",
                "It goes both ways, and no frame can arrive before it is sent.",
            )
        seed = _seed(seed)
        return self._add(
            NetFault("delay", delay=time, jitter=jitter, seed=seed if jitter else None), vms, to
        )

    def loss(self, vms: Ranks, to: Ranks, percent: float, seed: int | None) -> NetFault:
        return self._add(NetFault("loss", percent=percent, seed=_seed(seed)), vms, to)

    def rate(self, vms: Ranks, to: Ranks, rate: int) -> NetFault:
        return self._add(NetFault("rate", rate=rate), vms, to)

    def heal(self, numbers: Sequence[int] = ()) -> None:
        """Heal the faults with those numbers, or else all."""
        self.ask(net_calls.HealFaults(tuple(numbers)))

    def heal_if_there(self, fault: NetFault) -> None:
        """It is no error if the fault has gone, or its job."""
        try:
            self.ask(net_calls.HealFaults(token=fault.token))
        except VclustError:
            if not self.has_ended():
                raise

    def describe(self) -> list[FaultInfo]:
        answer = self.ask(net_calls.ShowFaults())
        if answer.hosts_behind:
            self._reporter.notice(
                f"{fold_names(answer.hosts_behind)} has not confirmed the last change, and may "
                "have other faults than these"
            )
        return [fault_info(it, answer.faults[n + 1 :]) for n, it in enumerate(answer.faults)]

    def _add(self, fault: NetFault, vms: Ranks, to: Ranks) -> NetFault:
        if len(vms) == 1 and [*vms] == [*to]:
            raise UsageError(f"what {vm_name(vms[0])} sends to itself does not cross the network.")
        return self.ask(net_calls.AddFault(replace(fault, senders=(*vms,), receivers=(*to,))))


def _seed(seed: int | None) -> int:
    return int.from_bytes(os.urandom(4)) if seed is None else checked_seed(seed)
