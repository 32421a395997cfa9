"""Has hosts switch their VMs' power and skew their clocks, and waits until the job shows it."""

import asyncio
from typing import TYPE_CHECKING

from ...jobs.vm_sets import fold
from ...model.errors import UsageError, VclustError
from ...model.report import Reporter
from ...model.states import VmState
from ...protocol.vm_calls import PowerCalls, SkewClock, SwitchPower, Verb
from ...system.debug_log import ignored

if TYPE_CHECKING:
    from ..cluster import Cluster

_MENDING_SECONDS = 3
_DOING = {
    Verb.KILL: "killing",
    Verb.SHUT_DOWN: "shutting down",
    Verb.START: "starting",
    Verb.PAUSE: "pausing",
    Verb.RESUME: "resuming",
}


async def answer(cluster: "Cluster", call: PowerCalls, reporter: Reporter) -> list[object]:
    if hosts := [rank for rank in call.ranks if not cluster.placement.slots[rank].is_vm]:
        raise UsageError(f"{fold(hosts)}: a host rank has no power or clock of its own.")
    match call:
        case SkewClock(ranks, offset):
            await cluster.links.ask(call, "setting clocks", reporter)
            await cluster.record(f"the clock of {fold(ranks)} was set to the host's {offset:+g} s")
        case SwitchPower(ranks, Verb.SHUT_DOWN):
            # One with a drive may hold a volume that the others have yet to write to.
            last = set(cluster.plan.ranks_with_drives(cluster.placement))
            for group in filter(None, ({*ranks} - last, {*ranks} & last)):
                await _switch(cluster, SwitchPower(sorted(group), call.verb), reporter)
        case SwitchPower(ranks, verb):
            fitting = [it for it in ranks if _fits(verb, cluster.vm_states.of(it))]
            await _switch(cluster, SwitchPower(fitting or ranks, verb), reporter)
    return []


async def mend_for_end(cluster: "Cluster") -> None:
    """Let all services hear that they are to stop, and reach their volumes meanwhile."""

    async def mend() -> None:
        with ignored(VclustError):
            await cluster.net.put_back(())
        with ignored(VclustError):
            await cluster.links.ask(SwitchPower(vms, Verb.RESUME), "", Reporter())

    vms = [rank for rank, slot in enumerate(cluster.placement.slots) if slot.is_vm]
    if cluster.conductor:  # else each host does the same by itself, as one that is late does
        await asyncio.wait([asyncio.create_task(mend())], timeout=_MENDING_SECONDS)


def _fits(verb: Verb, state: VmState) -> bool:
    """Of several VMs, those that a verb does not fit are left as they are."""
    if verb is Verb.START:
        return state is not VmState.PAUSED
    return verb is Verb.KILL or not state.is_off


async def _switch(cluster: "Cluster", call: SwitchPower, reporter: Reporter) -> None:
    doing = f"{_DOING[call.verb]} {fold(call.ranks)}"
    await cluster.show_changes(await cluster.links.ask(call, doing, reporter))
