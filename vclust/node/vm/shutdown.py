"""Shuts a VM down in order, for as long as it writes to the disks that outlast that."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import psutil

from ...guest.programs import TOOLS
from ...model.errors import VclustError
from ...model.states import VmState
from ...system.debug_log import ignored
from ...vm.boot.method import Reset
from ...vm.panics import Stall
from ..commands.session import Session
from .guest import Guest, PoweredOff, Stalled

IDLE_SECONDS = 120  # systemd gives each service 90
_PRESS_SECONDS = 5  # between two presses of its power button
# Without the first sync, the init's own time limits could cut the bulk of the writing short.
_POWER_OFF = ["sh", "-c", "sync; poweroff"]
_WITHOUT_INIT = [f"{TOOLS}/poweroff"]  # which asks the agent


async def power_off(
    guest: Guest,
    session: Session | None,
    stall: Stall | None,
    grace: float,
    on_wait: Callable[[], None],
    keeps_disks: bool = False,
) -> str:
    """Shut the guest down, and return what went wrong. `on_wait` is called every second.

    A guest with a `stall` is asked too, since only its console says that it is down. Unless it
    `keeps_disks`, only its persistent drives count.
    """
    ending = asyncio.create_task(_bring_down(guest, session))
    activity, idle, waited = -1, 0, 0
    try:
        while not (await asyncio.wait([ending], timeout=1))[0]:
            on_wait()
            earlier, (written, activity) = (
                activity,
                await _activity(guest, not session, keeps_disks),
            )
            idle = 0 if activity != earlier or _is_waiting_for_disk(guest) else idle + 1
            waited += 1
            if stall and idle > grace + _PRESS_SECONDS:
                return _fault(stall)
            has_made_no_use = not session and not stall and not written and not keeps_disks
            if has_made_no_use and idle > grace:
                return ""
            if idle > IDLE_SECONDS + grace:
                return f"it neither wrote nor powered off for {idle} s"
            if not session and waited > guest.spec.boot_timeout:
                return f"it did not heed its power button for {waited} s"
        return ending.result()
    except VclustError as error:
        return str(error).partition("\n")[0].rstrip(".:")
    finally:
        ending.cancel()


async def _bring_down(guest: Guest, session: Session | None) -> str:
    while True:
        try:
            await guest.watch(_ask(guest, session))
        except PoweredOff:
            return ""
        except (Reset, Stalled) as event:  # as which the agent's leaving counts too
            if event.stall:
                return _fault(event.stall)
            session = None


async def _ask(guest: Guest, session: Session | None) -> None:
    """Keep asking it to power off: a guest that boots misses its button, and has no agent."""
    if session:
        await session.stop_commands()
    while True:
        if session:
            await session.run(
                _POWER_OFF if guest.spec.boot.has_init else _WITHOUT_INIT
            ).error_text()
        await guest.qemu.execute("system_powerdown")
        if session:
            await asyncio.sleep(_PRESS_SECONDS)
        else:
            with suppress(TimeoutError):
                await asyncio.wait_for(guest.session.greet(), _PRESS_SECONDS)
                session = guest.session


def _fault(stall: Stall) -> str:
    return "" if stall.state is VmState.HALTED else f"it {stall.reason}"


async def _activity(guest: Guest, is_booting: bool, of_all: bool) -> tuple[int, int]:
    """The bytes written to its drives, and a number that grows while it gets on."""
    try:
        devices = await asyncio.wait_for(guest.qemu.execute("query-blockstats"), IDLE_SECONDS)
    except TimeoutError:
        raise VclustError(f"its QEMU did not answer for {IDLE_SECONDS} s") from None
    drives = (it for it in devices if of_all or it.get("node-name", "").startswith("drive"))
    written = sum(it["stats"]["wr_bytes"] for it in drives)
    read = sum(it["stats"]["rd_bytes"] for it in devices) if is_booting else 0
    return written, written + read


def _is_waiting_for_disk(guest: Guest) -> bool:
    """Whether QEMU is blocked on a disk. One flush of the host's cache can take minutes."""
    with ignored(psutil.Error):
        threads = (psutil.Process(it.id) for it in psutil.Process(guest.qemu.pid).threads())
        return any(thread.status() == psutil.STATUS_DISK_SLEEP for thread in threads)
    return False
