"""Booting a disk whose cloud-init starts the agent. It is ready when cloud-init has ended."""

import asyncio
import re
from collections.abc import Callable
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from ...config.settings import Settings
from ...model.errors import VclustError
from ...model.report import Reporter
from .disk import DiskBoot
from .method import MAX_RESETS, BootingGuest, Refusal, Reset, across_resets

_LOGIN_SECONDS = 5
_IDLE_SECONDS = 15
_BUSY_SECONDS = 45  # of CPU time, which load does not stretch
_SECTORS_BY_FIRMWARE = 16


class UserData(Struct, frozen=True):
    """The user's data for cloud-init, and what in it vclust must go along with."""

    content: str = ""  # its bytes as Latin-1
    file: str = ""  # in place of the content, if each rank has its own
    host_names: tuple[str, ...] = ()  # the host name first
    account: tuple[str, ...] = ()  # the shell and the groups that it gives the job's owner
    self_mounted: tuple[str, ...] = ()  # the tags of the shares that it mounts


class CloudInitBoot(DiskBoot, frozen=True, tag="cloud-init"):
    user_data: UserData = UserData()
    instance_id: str = ""
    seed: str = ""  # the disk with all of the above, once its host has written that
    runtime: str = ""  # the disk with the agent
    is_cached: bool = True  # vclust makes the runtime, and can again on another host

    @property
    def files(self) -> list[str]:
        return [*super().files, *filter(None, (self.runtime, self.seed))]

    @property
    def cached_files(self) -> list[str]:
        return [self.runtime] if self.is_cached else []

    def with_files(self, change: Callable[[str], str]) -> Self:
        runtime, seed = (path and change(path) for path in (self.runtime, self.seed))
        return replace(super().with_files(change), runtime=runtime, seed=seed)

    def with_cached_files(self, settings: Settings, reporter: Reporter) -> Self:
        from ...images.tiny.build import obtain_runtime

        return replace(self, runtime=obtain_runtime(settings, reporter))

    def for_checkpoint(self) -> Self:
        in_the_seed = replace(self.user_data, content="", file="")
        return replace(self, user_data=in_the_seed, is_cached=False)

    async def find_agent(self, guest: BootingGuest, deadline: float) -> bool:
        return await across_resets(guest, lambda: _greet(guest, deadline))

    async def finish(self, guest: BootingGuest, deadline: float) -> None:
        """Configure the guest, and wait for cloud-init, whose user-data may reboot it."""
        # A share can be mounted only once, and user-data written for pcocc does that itself.
        theirs = self.user_data.self_mounted
        for _ in range(MAX_RESETS):
            try:
                await guest.configure(withheld=theirs)
                guest.awaited = "cloud-init did not finish"
                if error_text := await guest.ask_agent("await-cloud-init"):
                    raise Refusal("cloud-init failed:\n  " + error_text.replace("\n", "\n  "))
                if theirs:
                    await guest.configure()
                return
            except Reset:
                if not await self.find_agent(guest, deadline):
                    break
        raise VclustError("it rebooted while cloud-init ran, and did not come back.")


async def _greet(guest: BootingGuest, deadline: float) -> bool:
    """Whether the agent answers before the guest has booted as far as it will."""
    greeting = asyncio.create_task(guest.greet())
    tasks = [greeting, asyncio.create_task(_await_end_of_boot(guest, deadline))]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    (greeting if greeting in done else done.pop()).result()
    return greeting in done


async def _await_end_of_boot(guest: BootingGuest, deadline: float) -> None:
    """Return when the guest has booted as far as it will. Nothing announces that, so this polls.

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
