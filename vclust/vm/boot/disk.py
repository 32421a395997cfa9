"""Booting an image's disk as it is. Such a guest has no agent, and is ready once it runs."""

from collections.abc import Callable
from typing import ClassVar, Self

from msgspec.structs import replace

from ..qemu.options import Options, block_node, blockdev, layer_nodes
from .method import BootMethod


class DiskBoot(BootMethod, frozen=True, tag="disk"):
    has_init: ClassVar[bool] = True

    layers: tuple[str, ...]  # from the base up
    disk_size: int = 0
    image: str = ""  # the name that `save` adds a revision to
    disk_model: str = "virtio"
    kernel: str = ""  # in place of the disk's boot loader
    firmware: str = ""  # `uefi` until the host has found its file; empty for the BIOS
    firmware_variables: str = ""

    @property
    def files(self) -> list[str]:
        return [*filter(None, (self.kernel, self.firmware, self.firmware_variables)), *self.layers]

    @property
    def machine_properties(self) -> list[str]:
        flash = ["pflash0=firmware", "pflash1=variables"] if self.firmware else []
        return ["graphics=off", *flash]  # the BIOS then writes to the console

    def with_files(self, change: Callable[[str], str]) -> Self:
        return replace(
            self,
            layers=tuple(map(change, self.layers)),
            kernel=self.kernel and change(self.kernel),
            firmware=self.firmware and change(self.firmware),
            firmware_variables=self.firmware_variables and change(self.firmware_variables),
        )

    def arguments(self, is_emulated: bool) -> Options:
        if self.firmware:
            yield blockdev(block_node("firmware", self.firmware, None, kind="raw"))
            yield blockdev(block_node("variables", self.firmware_variables, "unsafe", kind="raw"))
        if self.kernel:
            disk = "vda" if self.disk_model == "virtio" else "sda"
            yield "-kernel", self.kernel
            yield "-append", f"console=ttyS0 root=/dev/{disk}1 rw"
        yield from layer_nodes(self.layers)
