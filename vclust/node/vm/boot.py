"""Takes a guest from its start to where it takes commands."""

import asyncio
import os
import re
import time
from collections.abc import Sequence

from ...guest.setup.machine import BLANK, Machine
from ...model.errors import VclustError
from ..rank import Node
from .guest import Guest, Refusal, Reset

_MAX_RESETS = 12  # a reboot is up to three
_LOGIN_SECONDS = 5
_IDLE_SECONDS = 15
_BUSY_SECONDS = 45  # of CPU time, which load does not stretch
_SECTORS_BY_FIRMWARE = 16


async def first_answer(guest: Guest, deadline: float) -> bool:
    """As `find_agent`. tiny has no reason to reset, though, other than a panic."""
    if guest.design.layers:
        return await find_agent(guest, deadline)
    await guest.watch(guest.session.greet())
    return True


async def find_agent(guest: Guest, deadline: float) -> bool:
    """False if a guest with a disk seems to have none."""
    if not guest.design.cloud_init:
        return False
    for _ in range(_MAX_RESETS):
        try:
            return await guest.watch(_greet(guest, deadline))
        except Reset:
            continue
    raise VclustError("it reboots again and again.")


async def _greet(guest: Guest, deadline: float) -> bool:
    greeting = asyncio.create_task(guest.session.greet())
    tasks = [greeting]
    if guest.design.layers:
        tasks.append(asyncio.create_task(_await_other_ending(guest, deadline)))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    (greeting if greeting in done else done.pop()).result()
    return greeting in done


async def _await_other_ending(guest: Guest, deadline: float) -> None:
    """Return when it has booted as far as it will. Nothing announces that, so this looks.

    cloud-init runs before the login prompt, and reads the seed early.
    """
    loop, start = asyncio.get_running_loop(), guest.console.total
    reads, since, busy_since, prompts = -1, 0.0, 0.0, 0
    guest.awaited = "cloud-init did not start (for an image without it, set `cloud-init: false`)"
    while True:
        await asyncio.sleep(1)
        said = guest.console.tail[max(0, len(guest.console.tail) - guest.console.total + start) :]
        if re.search(rb"No bootable (device|option)", said):
            raise VclustError("its disk does not boot.", "Its `firmware` may be the wrong one.")
        if re.search(rb"\(initramfs\) $", said):
            raise VclustError("its kernel did not start its system.")
        prompts += b" login: " in said
        drives = await guest.qemu.execute("query-blockstats")
        stats = {it.get("node-name"): it["stats"] for it in drives}  # an empty one has no name
        now, busy = loop.time(), guest.qemu.cpu_seconds()
        if reads != (reads := sum(it["rd_operations"] for it in stats.values())):
            since, busy_since = now, busy
        is_last_look, quiet = now > deadline - 2, now - since
        is_idle = quiet > (2 if is_last_look else _IDLE_SECONDS) and busy - busy_since < quiet / 25
        is_stalled = is_idle or busy - busy_since > _BUSY_SECONDS
        is_seed_unread = stats["seed"]["rd_bytes"] <= 512 * _SECTORS_BY_FIRMWARE
        if prompts > _LOGIN_SECONDS or (is_stalled and (is_seed_unread or is_last_look)):
            return


async def configure(
    node: Node,
    guest: Guest,
    rank: int,
    machine_id: str,
    *,
    is_clone: bool = False,
    is_restored: bool = False,
    withheld: Sequence[str] = (),
) -> None:
    """`withheld` are the tags of shares that are not to be mounted yet."""
    assembly, is_blank = guest.assembly, rank == BLANK
    # A parent before what is mounted inside it.
    shares = sorted(
        (it.guest, it.tag, it.read_only)
        for it in assembly.ends.shares
        if it.guest and it.tag not in withheld
    )
    ssh = None if not guest.design.layers else {} if is_blank else node.ssh_keys.for_guest(rank)
    machine = Machine(
        rank=rank,
        vm_count=0 if is_blank else node.job.vm_count,
        time=time.time(),
        seed=os.urandom(64).hex(),
        is_clone=is_clone,
        machine_id=machine_id,
        user=(node.job.user, os.getuid(), os.getgid()),
        mounts=[] if is_blank else [(tag, path, read_only) for path, tag, read_only in shares],
        mtus=[] if is_blank else assembly.mtus,
        share_kind=guest.design.share_kind or "9p",
        ssh=ssh,
        is_restored=is_restored,
        account=list(guest.design.account),
        own_names=list(guest.design.host_names),
        aliases={} if is_blank else node.aliases,
    )
    if refusal := await guest.watch(guest.session.configure(machine)):
        raise Refusal(refusal)


async def finish(node: Node, guest: Guest, rank: int, machine_id: str, deadline: float) -> None:
    """For an agent that has answered after a boot. The user's data may reboot the guest."""
    if not guest.design.layers:
        return await configure(node, guest, rank, machine_id)
    # A share can be mounted only once, and user-data written for pcocc does that itself.
    theirs = guest.design.self_mounted
    for _ in range(_MAX_RESETS):
        try:
            await configure(node, guest, rank, machine_id, withheld=theirs)
            guest.awaited = "cloud-init did not finish"
            error_text = await guest.watch(
                guest.session.internal_command("await-cloud-init").error_text()
            )
            if guest.session.leaving:
                await guest.watch(asyncio.Event().wait())
            if error_text:
                raise Refusal("cloud-init failed:\n  " + error_text.replace("\n", "\n  "))
            if theirs:
                await configure(node, guest, rank, machine_id)
            return None
        except Reset:
            guest.session.lose_commands("rebooted")
            if not await find_agent(guest, deadline):
                break
    raise VclustError("it rebooted while cloud-init ran, and did not come back.")
