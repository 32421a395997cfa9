"""Kills, shuts down, starts, resets and pauses a VM, and skews its clock. Each can be repeated."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

from ...guest.command import Result
from ...model.errors import UsageError
from ...model.states import VmState
from ...protocol.vm_calls import Verb
from ...vm.qemu.process import QemuFailed
from ..commands.session import Session
from .guest import Guest
from .rank import VmRank
from .shutdown import power_off

_ANSWER_SECONDS = 30
_LOOK_SECONDS = 2
_SHUT_DOWN = VmState.SHUT_DOWN.description


async def switch(vm: VmRank, verb: Verb, grace: float) -> None:
    """Carry out a verb.

    The long waits are outside the VM's turn, so that a kill can cut them short.
    """
    if verb in (Verb.START, Verb.SHUT_DOWN) and vm.shutdown:
        await asyncio.shield(vm.shutdown)
    async with vm.turn:
        await (_await_or_break_save(vm) if verb is Verb.KILL else vm.await_unreserved())
        match verb:
            case Verb.KILL:
                await _turn_off(vm, VmState.KILLED)
            case Verb.SHUT_DOWN:
                faults = vm.shutdown = await _begin_shutdown(vm, grace)
            case Verb.START:
                await _begin_start(vm)
            case Verb.PAUSE:
                await _pause(vm)
            case Verb.RESUME:
                await _resume(vm)
    if verb is Verb.START:
        await _await_boot(vm)
    elif verb is Verb.SHUT_DOWN and (fault := await asyncio.shield(faults)):
        raise vm.guest_failure(
            f"{vm.name} has not shut down: {fault}.", f"`vclust vm kill {vm.name}` cuts its power."
        )


async def reset(vm: VmRank) -> None:
    """Reset the VM.

    A QEMU that answers late still resets, so the rest of the work goes on waiting for it.
    """
    await _in_time(vm, asyncio.shield(vm.reset()))


async def skew_clock(vm: VmRank, offset: float) -> None:
    """Set its clock ahead of the host's.

    A VM that is off or paused gets the time when it runs again.
    """
    async with vm.turn:
        await vm.await_unreserved()
        session = None
        if not vm.state.is_off:
            vm.check_untroubled()
            if not (session := vm.running()[1]):
                raise UsageError(f"{vm.name} has no agent, which alone can set its clock.")
        vm.starter.identity.clock_offset = offset
        if session and vm.state is not VmState.PAUSED:
            await session.set_clock()
            if not await session.answers(_ANSWER_SECONDS):
                raise vm.guest_failure(f"{vm.name} gave no answer for {_ANSWER_SECONDS} s.")


async def _await_or_break_save(vm: VmRank) -> None:
    """Wait for whoever has reserved the VM. They would wait for ever for a QEMU that hangs."""
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS):
                return await vm.await_unreserved()
        if (guest := vm.starter.guest) and guest.qemu.silent_seconds > _ANSWER_SECONDS:
            guest.qemu.kill()


async def _turn_off(vm: VmRank, state: VmState) -> None:
    """Cut its power.

    QEMU writes out what the guest has sent to its disks. What is in the guest's memory goes.
    """
    if vm.state not in (VmState.KILLED, VmState.SHUT_DOWN):
        await vm.interrupt(state.description)
        await vm.leave_off(state, state.description)


async def _begin_shutdown(vm: VmRank, grace: float) -> "asyncio.Future[str]":
    """Begin an orderly shutdown. The future has what goes wrong, or nothing."""
    faults: asyncio.Future[str] = asyncio.get_running_loop().create_future()
    if vm.state.is_off or vm.state is VmState.HALTED:
        await _turn_off(vm, VmState.SHUT_DOWN)
        faults.set_result("")
        return faults
    await _resume(vm)
    guest, session = vm.running()
    await vm.end_life()
    if session:
        session.leaving = True  # new commands wait, and learn how this has ended
        for task in (it for it in session.commands if it.is_task):
            task.verdict = Result.lost(_SHUT_DOWN)  # so that it runs again
    vm.report(vm.state, "is shutting down")
    life = vm.begin_life(partial(_shut_down, vm, guest, session, grace, faults))

    def on_end(_: object) -> None:
        if not faults.done():
            faults.set_result("it was cut short")

    life.add_done_callback(on_end)
    return faults


async def _shut_down(
    vm: VmRank, guest: Guest, session: Session | None, grace: float, faults: "asyncio.Future[str]"
) -> None:
    if vm.own_service:
        await vm.own_service.stop_for_now()
    if fault := await power_off(guest, session, None, grace, lambda: None, keeps_disks=True):
        faults.set_result(fault)
        await vm.recover(guest)
    else:
        vm.drop_work(_SHUT_DOWN)
        await vm.leave_off(VmState.SHUT_DOWN, _SHUT_DOWN)
        faults.set_result("")


async def _begin_start(vm: VmRank) -> None:
    if vm.state is VmState.PAUSED:
        raise UsageError(f"{vm.name} is paused.", f"`vclust vm resume {vm.name}` lets it run on.")
    if not vm.state.is_off:
        vm.check_untroubled()
        return
    vm.check_disks_whole()
    await vm.await_life()
    await vm.interrupt("was started")
    if vm.own_service:
        vm.own_service.set_back()
    vm.report(VmState.BOOTING, "is starting")
    vm.begin_life(vm.power_on)


async def _await_boot(vm: VmRank) -> None:
    """The boot has the deadline."""
    while vm.state is VmState.BOOTING:
        await vm.await_change(vm.change_count)
    vm.check_state(VmState.RUNNING)


async def _pause(vm: VmRank) -> None:
    vm.check_untroubled()
    guest, _ = vm.running()
    await _in_time(vm, guest.qemu.execute("stop"))  # in any case, as gdb may have let it go
    if vm.state is not VmState.PAUSED:
        vm.report(VmState.PAUSED, "was paused")


async def _resume(vm: VmRank) -> None:
    guest, session = vm.running(is_up=False)
    vm.check_untroubled()
    if vm.is_held:
        await _in_time(vm, guest.qemu.execute("cont"))
        if vm.state is VmState.PAUSED:
            vm.report(VmState.RUNNING, "was resumed")
        if session:
            await session.set_clock()


async def _in_time(vm: VmRank, work: Awaitable[object]) -> None:
    try:
        await asyncio.wait_for(work, _ANSWER_SECONDS)
    except TimeoutError:
        raise QemuFailed(f"{vm.name}'s QEMU gave no answer for {_ANSWER_SECONDS} s.") from None
