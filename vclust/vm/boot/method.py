"""What every boot method provides, and what it may ask of the guest that it boots."""

import math
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeVar

from msgspec import Struct

from ...config.settings import Settings
from ...guest.command import Command
from ...model.errors import Cause, VclustError
from ...model.report import Reporter
from ..qemu.options import Options

if TYPE_CHECKING:
    from ..console import Console
    from ..panics import Stall
    from ..qemu.process import QemuProcess

T = TypeVar("T")
MAX_RESETS = 12
# One reboot is a burst of resets: SeaBIOS asks for one in two ways, and QEMU may heed the second
# so late that SeaBIOS must ask again.
_BURST_SECONDS = 1


class Reset(VclustError):
    """The guest has rebooted. With a `stall`, a panic has caused that."""

    own_cause = Cause.GUEST

    def __init__(self, stall: "Stall | None") -> None:
        super().__init__(f"it {stall.reason if stall else 'crashed or rebooted'}.")
        self.stall = stall


class Refusal(VclustError):
    """The guest has booted, and says why it cannot be set up."""

    own_cause = Cause.GUEST


class BootingGuest(Protocol):
    """What a boot method uses of the node agent's `Guest`, which describes each member."""

    awaited: str
    console: "Console"
    qemu: "QemuProcess"

    async def watch(self, work: Coroutine[Any, Any, T]) -> T: ...
    async def greet(self) -> None: ...
    async def configure(self, *, withheld: Sequence[str] = ()) -> None: ...
    async def ask_agent(self, command: str) -> str: ...


class BootMethod(Struct, frozen=True):
    """A way to boot: its files, its arguments for QEMU, and the wait until the guest is ready."""

    # Whether the guest has an init system of its own, and so sshd, and an agent that is a service.
    has_init: ClassVar[bool]

    @property
    def files(self) -> list[str]:
        """The files that it boots from. QEMU only reads them."""
        raise NotImplementedError

    @property
    def cached_files(self) -> list[str]:
        """Those of its files that vclust makes in its cache. Each is empty until then."""
        return []

    @property
    def machine_properties(self) -> list[str]:
        """What it adds to QEMU's -machine."""
        return []

    def with_files(self, change: Callable[[str], str]) -> Self:
        raise NotImplementedError

    def with_cached_files(self, settings: Settings, reporter: Reporter) -> Self:
        """Find or make its `cached_files` on this host."""
        return self

    def for_checkpoint(self) -> Self:
        """The boot method as a checkpoint stores it, which has all of its files."""
        return self

    def adapt(self, command: Command) -> Command:
        """The command with the surroundings that it has in such a guest."""
        return command._replace(caller_env=None, caller_cwd=None)

    def arguments(self, is_emulated: bool) -> Options:
        raise NotImplementedError

    async def first_answer(self, guest: BootingGuest, deadline: float) -> bool:
        """Wait for the agent on a guest's first boot, as `find_agent` does after a reboot."""
        return await self.find_agent(guest, deadline)

    async def find_agent(self, guest: BootingGuest, deadline: float) -> bool:
        """Wait for the guest's agent to answer. Return False if it seems to have none."""
        return False

    async def finish(self, guest: BootingGuest, deadline: float) -> None:
        """Take a guest whose agent has answered to where it is ready for commands."""
        await guest.configure()


async def across_resets(guest: BootingGuest, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Do the work, and begin it again whenever the guest reboots."""
    count, counted_at = 0, -math.inf
    while count < MAX_RESETS:
        try:
            return await guest.watch(work())
        except Reset:
            if time.monotonic() > counted_at + _BURST_SECONDS:
                count, counted_at = count + 1, time.monotonic()
    raise VclustError("it reboots again and again.")
