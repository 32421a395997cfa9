"""Booting a kernel with an initramfs whose process 1 is the guest agent, as `tiny` does."""

from collections.abc import Callable
from typing import ClassVar, Self

from msgspec.structs import replace

from ...config.settings import Settings
from ...model.report import Reporter
from ...system.machine.resources import cpu_description
from ..qemu.options import Options
from .method import BootingGuest, BootMethod, across_resets

_ARGUMENTS = "console=ttyS0 quiet panic=-1 net.ifnames=0 cryptomgr.notests no_timer_check"


class InitramfsBoot(BootMethod, frozen=True, tag="initramfs"):
    has_init: ClassVar[bool] = False
    needs_static_tools: ClassVar[bool] = False

    kernel: str = ""
    initramfs: str = ""
    is_cached: bool = False  # vclust makes these files, and can again on another host
    chosen_kernel: str = ""  # which it makes them from
    modules: str = ""  # the disk for modprobe. A tiny that release 0.1 exported has none

    @property
    def files(self) -> list[str]:
        return self._own_files

    @property
    def cached_files(self) -> list[str]:
        return self._own_files if self.is_cached else []

    @property
    def _own_files(self) -> list[str]:
        return [self.kernel, self.initramfs, *filter(None, [self.modules])]

    def plain(self) -> "InitramfsBoot":
        """The boot method of its warm image, which is made before the agent changes the root."""
        fields = InitramfsBoot.__struct_fields__
        return InitramfsBoot(**{name: getattr(self, name) for name in fields})

    def with_files(self, change: Callable[[str], str]) -> Self:
        kernel, initramfs = change(self.kernel), change(self.initramfs)
        modules = self.modules and change(self.modules)
        return replace(self, kernel=kernel, initramfs=initramfs, modules=modules)

    def with_cached_files(self, settings: Settings, reporter: Reporter) -> Self:
        from ...images.tiny.build import obtain_tiny

        tiny = obtain_tiny(settings, self.chosen_kernel, reporter, self.needs_static_tools)
        return replace(self, **tiny._asdict())

    def for_checkpoint(self) -> Self:
        return replace(self, is_cached=False)

    def arguments(self, is_emulated: bool) -> Options:
        yield "-kernel", self.kernel
        yield "-initrd", self.initramfs
        yield "-append", f"{_ARGUMENTS} {_for_emulation()}" if is_emulated else _ARGUMENTS

    async def first_answer(self, guest: BootingGuest, deadline: float) -> bool:
        """Wait for the agent. A reset is a failure here, since only a panic can cause one."""
        await guest.watch(guest.greet())
        return True

    async def find_agent(self, guest: BootingGuest, deadline: float) -> bool:
        await across_resets(guest, guest.greet)
        return True


def _for_emulation() -> str:
    """The kernel's arguments for an emulated CPU, which does not speculate.

    Its TSC is the host's, which on a busy host the guest would take for unstable, or now and then
    measure as many times too slow, and stall.
    """
    # Twice the TSC's rate, which unlike `cpu MHz` stays as it is when the frequency scales.
    khz = round(500 * float(cpu_description().get("bogomips", 0)))
    return "mitigations=off tsc=reliable" + (f" tsc_early_khz={khz}" if khz else "")
